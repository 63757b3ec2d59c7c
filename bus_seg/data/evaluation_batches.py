"""Batches for validation, testing and prediction."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch.utils.data import Dataset

from bus_seg.data.batches import Batch, Tile, collate_tiles
from bus_seg.data.cache import ImageCache
from bus_seg.data.sources import ResidentStore

BYTES_PER_PIXEL = 4  # the image and three maps


class EvaluationBatchDataset(Dataset):
    """Whole batches without augmentation, each of images that have one shape. They stay on the device while they fit.

    Args:
        cache: The resized images.
        indices: The images of `cache` to serve.
        classes: Class names in the order of their labels from 1.
        batch_size: The largest number of images in a batch.
        device: Where batches are built.
    """

    def __init__(
        self, cache: ImageCache, indices: Sequence[int], classes: Sequence[str], batch_size: int, device: torch.device
    ) -> None:
        self.cache, self.classes, self.device = cache, classes, device
        self.batch_indices: list[list[int]] = []
        self.resident_batches = ResidentStore[Batch]()
        open_batches: dict[tuple[int, int], list[int]] = {}
        for index in indices:
            shape = cache.geometries[index].canvas
            if shape not in open_batches or len(open_batches[shape]) == batch_size:
                open_batches[shape] = []
                self.batch_indices.append(open_batches[shape])
            open_batches[shape].append(index)

    def __len__(self) -> int:
        return len(self.batch_indices)

    def __getitem__(self, batch_index: int) -> Batch:
        batch = self.resident_batches.get((batch_index, self.device))
        if batch is None:
            indices = self.batch_indices[batch_index]
            batch = collate_tiles([self._load_tile(index) for index in indices], self.device)
            batch["samples"] = np.array([self.cache.samples[index] for index in indices])
            batch["geometry"] = np.array([self.cache.geometries[index] for index in indices])
            batch["index"] = indices
            self.resident_batches.add(batch_index, self.device, batch, BYTES_PER_PIXEL * batch["mask"].numel())
        return batch.copy()

    def _load_tile(self, index: int) -> Tile:
        (image, ground_truth), geometry = self.cache[index], self.cache.geometries[index]
        padded = replace(ground_truth, regions=geometry.pad_to_canvas(ground_truth.regions))
        return Tile.from_ground_truth(geometry.pad_to_canvas(image), padded, self.classes)
