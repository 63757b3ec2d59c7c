"""Square tiles of slices, for training a slice detector."""

from collections.abc import Sequence
from itertools import batched
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader

from bus_seg.abus.cache import CachedVolume
from bus_seg.core.boxes import Box3D
from bus_seg.core.case import LESION
from bus_seg.core.ground_truth import GroundTruth
from bus_seg.data.augmentation import Augmentation
from bus_seg.data.batches import Tile, collate_tiles
from bus_seg.data.loading import ResumableDataModule, keep_item

RANDOM_TILE_FRACTION = 0.5  # tiles at random positions, for each tile at a lesion
VALIDATION_TILES = 4  # for each lesion


class SliceTileSource:
    """A `TileSource` that oversamples lesions, since they fill little of a volume. Volumes stream from the cache.

    Args:
        volumes: The volumes to cut tiles from.
        size: The side of a tile, in pixels.
        tiles_per_lesion: The tiles through each lesion in one pass, whatever its size.
    """

    reflect = False

    def __init__(self, volumes: Sequence[CachedVolume], size: int, tiles_per_lesion: int) -> None:
        self.volumes, self.size = volumes, size
        self.lesions = [(volume, box) for volume in volumes for box in volume.boxes] * tiles_per_lesion
        self.max_lesions = max(len(volume.lesions) for volume in volumes)

    def __len__(self) -> int:
        return round(len(self.lesions) * (1 + RANDOM_TILE_FRACTION))

    def load_tile(self, position: int, generator: np.random.Generator, device: torch.device | None) -> Tile:
        """Return a random tile for `position` in the sequence, on `device`, or as NumPy arrays if that is None."""
        if (index := position % len(self)) < len(self.lesions):
            volume, box = self.lesions[index]
        else:
            volume = self.volumes[int(generator.integers(len(self.volumes)))]
            box = Box3D(np.zeros(3), np.array(volume.grid.shape))
        z, *point = generator.uniform(box.low, box.high)
        corner = (point - self.size * generator.uniform(0.15, 0.85, 2)).astype(int)
        top, left = corner.clip(0, np.maximum(np.array(volume.grid.shape[1:]) - self.size, 0))
        area = np.s_[min(int(z), volume.grid.shape[0] - 1), top : top + self.size, left : left + self.size]
        # Padded right and below, as a whole slice is at inference.
        padding = [(0, self.size - side) for side in volume.voxels[area].shape]
        ids, lesion_count = np.pad(volume.instance_ids[area], padding), len(volume.lesions)
        ground_truth = GroundTruth(ids, (LESION,) * lesion_count, lesion_count)
        tile = Tile.from_ground_truth(np.pad(volume.voxels[area], padding), ground_truth, [LESION])
        return tile.to(device) if device else tile


class TileDataModule(ResumableDataModule):
    """Serves tiles of slices as `Batch`es.

    Args:
        training: The training volumes.
        validation: The validation volumes.
        size: The side of a tile, in pixels.
        per_lesion: The training tiles through each lesion in one epoch.
        augment: The training augmentation.
        **loader_options: The arguments of `ResumableDataModule`.
    """

    def __init__(
        self,
        training: Sequence[CachedVolume],
        validation: Sequence[CachedVolume],
        size: int,
        per_lesion: int,
        augment: Augmentation,
        **loader_options: Any,
    ) -> None:
        super().__init__(**loader_options)
        self.training_source = SliceTileSource(training, size, per_lesion)
        self.validation_source = SliceTileSource(validation, size, VALIDATION_TILES)
        self.augment = augment

    def train_dataloader(self) -> DataLoader:
        """Return the loader of augmented training tiles."""
        return self.build_tile_loader(self.training_source, self.augment)

    def val_dataloader(self) -> DataLoader:
        """Return a loader of the same validation tiles in every epoch."""
        source, generator = self.validation_source, np.random.default_rng(self.seed)
        tiles = (source.load_tile(position, generator, None) for position in range(len(source)))
        batches: Any = [collate_tiles(batch) for batch in batched(tiles, self.batch_size, strict=False)]
        return DataLoader(batches, batch_size=None, collate_fn=keep_item)
