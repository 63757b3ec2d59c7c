"""Validation of a user's own batches, and their conversion to a `Batch`."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bus_seg.core.errors import InputError
from bus_seg.core.ground_truth import GroundTruth, to_checked_label_map
from bus_seg.data.batches import Batch, Tile, collate_tiles

LUMA_WEIGHTS = (0.299, 0.587, 0.114)
MAX_OVERSHOOT = 0.15  # bicubic resizing leaves values slightly outside 0 to 1


def to_batch(batch: Any, classes: Sequence[str], ignore_index: int | None = None, stage: str = "test") -> Batch:
    """Convert a user's batch to a `Batch`. A `Batch` is returned unchanged.

    Args:
        batch: `(image, mask)`, or a mapping with `image` and `mask`, or with MONAI's `label` in place of `mask`.
        classes: Class names in the order of their labels from 1.
        ignore_index: The mask value of pixels to ignore.
        stage: train, test or predict. To predict, the images alone suffice.
    """
    if isinstance(batch, Mapping) and {"valid", "instances"} <= set(batch):
        return batch  # type: ignore[return-value]
    if isinstance(batch, Mapping):
        images, masks = batch.get("image"), batch.get("mask", batch.get("label"))
    else:
        images, masks, *_ = [*batch, None, None] if isinstance(batch, list | tuple) else [batch, None]
    if not isinstance(images, Tensor) or (stage != "predict" and not isinstance(masks, Tensor)):
        received = f"the keys {list(batch)}" if isinstance(batch, Mapping) else type(batch).__name__
        raise InputError(
            f'A batch must be two tensors, as (image, mask) or as {{"image": ..., "mask": ...}}, got {received}.'
        )
    arrays = to_grayscale(images).cpu().numpy()[:, 0]
    if stage == "predict":
        label_maps = list(np.zeros_like(arrays))
    else:
        label_maps = _to_label_maps(masks, arrays.shape, len(classes), ignore_index)
    tiles = [
        Tile.from_ground_truth(image, GroundTruth.from_labels(labels, classes), classes)
        for image, labels in zip(arrays, label_maps, strict=True)
    ]
    # Batch normalisation of a pooled feature needs two images.
    return collate_tiles(tiles * 2 if stage == "train" and len(tiles) == 1 else tiles, images.device)


def to_grayscale(images: Tensor) -> Tensor:
    """Convert `images` with 1 or 3 channels, uint8 or floats from 0 to 1, to B x 1 x H x W uint8."""
    if images.ndim != 4 or images.shape[1] not in (1, 3):
        raise InputError(f"image must be B x 1 x H x W or B x 3 x H x W, got the shape {tuple(images.shape)}.")
    if images.dtype == torch.uint8 and images.shape[1] == 1:
        return images
    intensities = images.float()
    if images.dtype != torch.uint8:
        minimum, maximum = intensities.min().item(), intensities.max().item()
        if not (images.is_floating_point() and minimum >= -MAX_OVERSHOOT and maximum <= 1 + MAX_OVERSHOOT):
            raise InputError(
                f"image must be uint8 or floats from 0 to 1, got {images.dtype} from {minimum:.3g} to {maximum:.3g}. "
                "The module normalises images, so do not normalise them yourself."
            )
        intensities = 255 * intensities.clamp(0, 1)
    if images.shape[1] == 3:
        intensities = (intensities * intensities.new_tensor(LUMA_WEIGHTS)[:, None, None]).sum(dim=1, keepdim=True)
    return intensities.round().to(torch.uint8)


def _to_label_maps(masks: Any, shape: tuple[int, ...], class_count: int, ignore_index: int | None) -> list[np.ndarray]:
    if (masks.squeeze(1) if masks.ndim == 4 else masks).shape != shape:
        raise InputError(
            f"mask must have the shape {shape}, with or without one channel, got {tuple(masks.shape)}. "
            "Give class labels at the images' size, and not one-hot."
        )
    arrays = masks.reshape(shape).float().cpu().numpy()
    return [to_checked_label_map(mask, class_count, ignore_index) for mask in arrays]
