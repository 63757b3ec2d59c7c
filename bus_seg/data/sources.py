"""The tiles that training draws from, and their residence on the training device."""

import math
from collections.abc import Mapping, Sequence
from typing import Protocol

import numpy as np
import torch

from bus_seg.core.case import NORMAL
from bus_seg.data.batches import Tile
from bus_seg.data.cache import ImageCache
from bus_seg.datasets.samples import Sample

RESIDENT_GPU_FRACTION = 0.2  # of the free memory, for each of the training and the validation images
RESIDENT_CPU_BYTES = 2**29


class TileSource(Protocol):
    """An endless sequence of passes over some images. Its length is that of one pass."""

    size: int  # the side of the network's input, in pixels
    max_lesions: int  # in one tile
    reflect: bool  # see `Augmentation.__call__`

    def __len__(self) -> int: ...

    def load_tile(self, position: int, generator: np.random.Generator, device: torch.device | None) -> Tile:
        """Return the tile at `position` in the sequence, on `device`, or as NumPy arrays if that is None."""
        ...


class CachedImageSource:
    """The training images of a cache. They stay on the device while they fit, and otherwise stream from the cache.

    Args:
        cache: The resized images.
        indices: The training images in `cache`.
        classes: Class names in the order of their labels from 1.
        seed: Fixes the order of the images.
        max_normal_fraction: The largest fraction of a pass that normal images take. The rest follow in later passes.
        weights: How often a pass draws an image, by its dataset's name. The weight of `normal` multiplies that.
    """

    def __init__(
        self,
        cache: ImageCache,
        indices: Sequence[int],
        classes: Sequence[str],
        seed: int,
        max_normal_fraction: float | None = None,
        weights: Mapping[str, float] | None = None,
    ) -> None:
        self.cache, self.classes, self.size = cache, classes, cache.preprocess.size
        self.reflect = cache.preprocess.resize == "stretch"  # such a network never sees padding
        self.max_lesions = max(cache.samples[index].n_lesions for index in indices)
        generator = np.random.default_rng(seed)
        shuffled = generator.permutation(indices).tolist()
        if weights:
            counts = _count_draws([cache.samples[index] for index in shuffled], weights)
            shuffled = generator.permutation(np.repeat(shuffled, counts)).tolist()
        self.lesion_indices = [index for index in shuffled if cache.samples[index].has_lesion]
        self.normal_indices = [index for index in shuffled if not cache.samples[index].has_lesion]
        self.normals_per_pass = len(self.normal_indices)
        if max_normal_fraction:
            limit = math.ceil(len(self.lesion_indices) * max_normal_fraction / (1 - max_normal_fraction))
            self.normals_per_pass = min(limit, self.normals_per_pass)
        self.resident_tiles = ResidentStore[Tile]()

    def __len__(self) -> int:
        return len(self.lesion_indices) + self.normals_per_pass

    def load_tile(self, position: int, generator: np.random.Generator, device: torch.device | None) -> Tile:
        """Return the tile at `position` in the sequence, on `device`, or as NumPy arrays if that is None."""
        # Normal images are spread evenly through the sequence.
        normals_before, normals_after = (end * self.normals_per_pass // len(self) for end in (position, position + 1))
        if normals_after > normals_before:
            index = self.normal_indices[normals_before % len(self.normal_indices)]
        else:
            index = self.lesion_indices[(position - normals_before) % len(self.lesion_indices)]
        if device and (tile := self.resident_tiles.get((index, device))):
            return tile
        tile = Tile.from_ground_truth(*self.cache[index], self.classes)
        if device:
            tile = tile.to(device)
            self.resident_tiles.add(index, device, tile, tile.image.nbytes + tile.ids.nbytes)
        return tile


def _count_draws(samples: Sequence[Sample], weights: Mapping[str, float]) -> np.ndarray:
    """Round each sample's weight to a count, carrying the remainder to the next sample."""
    products = [weights.get(s.case.dataset, 1) * (1 if s.has_lesion else weights.get(NORMAL, 1)) for s in samples]
    return np.diff(np.cumsum([0, *products]).round().astype(int))


class ResidentStore[Value](dict[tuple[int, torch.device], Value]):
    """Values by index and device, up to a memory limit."""

    free_bytes: float | None = None

    def add(self, index: int, device: torch.device, value: Value, byte_count: int) -> None:
        """Keep `value`, which takes `byte_count` bytes on `device`, under `index` if it still fits."""
        if self.free_bytes is None:
            is_gpu = device.type == "cuda"
            self.free_bytes = (
                RESIDENT_GPU_FRACTION * torch.cuda.mem_get_info(device)[0] if is_gpu else RESIDENT_CPU_BYTES
            )
        if byte_count <= self.free_bytes:
            self[index, device] = value
            self.free_bytes -= byte_count
