"""The batch format of the LightningModules, and its construction from images and region id maps."""

from collections.abc import Sequence
from typing import Any, NamedTuple, NotRequired, TypedDict

import numpy as np
import torch
from torch import Tensor

from bus_seg.core.case import PATHOLOGIES
from bus_seg.core.ground_truth import IGNORE, GroundTruth

MAX_INSTANCES = 100  # in one image; further lesions keep their class in `mask`, but get no box
LABEL, PATHOLOGY, IS_LESION, AREA = range(4)  # the columns of a region table


class Batch(TypedDict):
    """B images of H x W pixels. Each has L lesion slots, so that shapes do not depend on the images' content."""

    image: Tensor  # B x 1 x H x W, uint8
    mask: Tensor  # B x H x W, uint8: 0 background, classes from 1, 255 ignored
    instances: Tensor  # B x H x W, uint8: 0 background, otherwise the lesion's slot plus 1
    pathology: Tensor  # B x H x W, uint8: 1 in benign lesions, 2 in malignant ones
    valid: Tensor  # B x L, bool: whether the slot holds a lesion
    classes: Tensor  # B x L, int64: from 1, and 0 in an empty slot
    boxes: Tensor  # B x L x 4, float32: x0, y0, x1, y1 in pixels, and 0 in an empty slot
    teacher_probabilities: NotRequired[Tensor]  # for the first images, each (1 + classes) x H x W
    # From the DataModule, outside training, so that each image is scored once and at its original size:
    samples: NotRequired[np.ndarray]  # of `Sample`s; Lightning would recurse into a list of dataclasses
    geometry: NotRequired[np.ndarray]  # of `Geometry`s
    index: NotRequired[list[int]]


class Tile(NamedTuple):
    """One annotated image before batching. `image` and `ids` are NumPy arrays, or tensors on any device."""

    image: Any  # H x W, uint8
    ids: Any  # H x W, int16: each pixel's row in `regions`
    regions: np.ndarray  # R x 4, int32: `LABEL`, `PATHOLOGY`, `IS_LESION` and `AREA` in pixels; row 0 is background

    @classmethod
    def from_ground_truth(cls, image: np.ndarray, ground_truth: GroundTruth, classes: Sequence[str]) -> Tile:
        """Copy an image and its annotation into a tile.

        Args:
            image: H x W, uint8.
            ground_truth: The annotation, at the image's size.
            classes: Class names in the order of their labels from 1.
        """
        regions = np.zeros((len(ground_truth.names) + 1, 4), np.int32)
        regions[:, LABEL] = ground_truth.build_label_table(classes)
        for region, name in zip(regions[1:], ground_truth.names[: ground_truth.n_lesions], strict=False):
            pathology = name if name in PATHOLOGIES else ground_truth.pathology
            if region[LABEL] != IGNORE:
                region[IS_LESION] = 1
                region[PATHOLOGY] = PATHOLOGIES.index(pathology) + 1 if pathology in PATHOLOGIES else 0
        return cls(image, None, regions).replace_pixels(image, ground_truth.regions)

    def replace_pixels(self, image: np.ndarray, ids: np.ndarray) -> Tile:
        """Return a tile with copies of `image` and `ids`, both H x W, and with the regions' new areas."""
        regions = self.regions.copy()
        regions[:, AREA] = np.bincount(ids[ids > 0], minlength=len(regions))
        return Tile(image.copy(), ids.astype(np.int16), regions)

    def to(self, device: torch.device) -> Tile:
        """Return the tile with its pixels on `device`."""
        return Tile(copy_to_device(self.image, device), copy_to_device(self.ids, device), self.regions)


def copy_to_device(array: Any, device: torch.device, dtype: torch.dtype | None = None) -> Tensor:
    """Convert `array` to a tensor on `device`, without waiting for the work that is queued there."""
    return torch.as_tensor(array, dtype=dtype).to(device, non_blocking=True)


def stack_region_tables(tables: Sequence[np.ndarray]) -> np.ndarray:
    """Stack B region `tables` into B x R x 4, padded with background rows."""
    stacked = np.zeros((len(tables), max(map(len, tables)), 4), np.int32)
    for rows, table in zip(stacked, tables, strict=True):
        rows[: len(table)] = table
    return stacked


def collate_tiles(tiles: Sequence[Tile], device: torch.device | str = "cpu") -> Batch:
    """Stack NumPy `tiles` of one size into a batch on `device`, without augmentation."""
    device, regions = torch.device(device), stack_region_tables([tile.regions for tile in tiles])
    regions[..., AREA] = 0
    images = copy_to_device(np.stack([tile.image for tile in tiles]), device)
    ids = copy_to_device(np.stack([tile.ids for tile in tiles]), device)
    # Powers of two limit the number of shapes that a compiled step sees.
    slot_count = 1 << (max(int(regions[..., IS_LESION].sum(axis=1).max()), 1) - 1).bit_length()
    return build_batch(images[:, None], ids, regions, slot_count)


def build_batch(images: Tensor, ids: Tensor, regions: np.ndarray, slot_count: int) -> Batch:
    """Derive masks, instances and boxes from id maps, on their device and without a host read.

    Args:
        images: B x 1 x H x W, uint8.
        ids: B x H x W, each pixel's row in its image's region table.
        regions: B x R x 4 region tables. A region with fewer pixels in `ids` than its `AREA` is ignored.
        slot_count: The lesion slots of each image, capped at `MAX_INSTANCES`.
    """
    ids, slot_count = ids.long(), min(slot_count, MAX_INSTANCES)
    labels, pathologies, is_lesion, min_areas = copy_to_device(regions, ids.device).unbind(2)
    areas, boxes = _measure_regions(ids, regions.shape[1])
    labels = labels.masked_fill(areas < min_areas, IGNORE)
    is_lesion = is_lesion * (areas >= min_areas.clamp(min=1))
    numbers = is_lesion.cumsum(dim=1) * is_lesion
    numbers = numbers.masked_fill(numbers > slot_count, 0)

    def to_map(values: Tensor) -> Tensor:
        return values.to(torch.uint8).gather(1, ids.flatten(1)).view_as(ids)

    # Regions that are no lesion all land in slot 0, which is dropped.
    lesions = torch.cat([labels[..., None].float(), boxes.float()], dim=2)
    slots = lesions.new_zeros(len(ids), slot_count + 1, 5).scatter_(1, numbers[..., None].expand_as(lesions), lesions)
    classes = slots[:, 1:, 0].long()
    return Batch(
        image=images,
        mask=to_map(labels),
        instances=to_map(numbers),
        pathology=to_map(pathologies * is_lesion),
        valid=classes > 0,
        classes=classes,
        boxes=slots[:, 1:, 1:].contiguous(),
    )


def _measure_regions(ids: Tensor, region_count: int) -> tuple[Tensor, Tensor]:
    """Return each region's area, B x R, and its box, B x R x 4, from its pixel counts by row and by column."""
    batch_size, height, width = ids.shape
    ones = ids.new_ones((), dtype=torch.int32).expand_as(ids)
    by_row = ones.new_zeros(batch_size, height, region_count).scatter_add_(2, ids, ones).mT
    by_column = ones.new_zeros(batch_size, region_count, width).scatter_add_(1, ids, ones)
    starts, ends = [], []
    for counts in (by_column, by_row):
        positions, is_empty = torch.arange(counts.shape[2], device=ids.device), counts == 0
        starts.append(torch.where(is_empty, counts.shape[2], positions).amin(dim=2))
        ends.append(torch.where(is_empty, 0, positions + 1).amax(dim=2))
    return by_row.sum(dim=2), torch.stack([*starts, *ends], dim=2)
