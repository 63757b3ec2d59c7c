"""Decoding of YOLO's boxes, always in float32, since bfloat16 would move them in steps of 2 pixels."""

from collections.abc import Sequence

import torch
from torch import Tensor

from bus_seg.decoding.sparse_head import STRIDES


def decode_distances(raw_boxes: Tensor) -> Tensor:
    """Return each anchor's distances to its box's left, top, right and bottom along axis 1, in cells.

    Args:
        raw_boxes: The distances themselves along axis 1, or for each one the logits of its bins.
    """
    distances, bin_count = raw_boxes.float(), raw_boxes.shape[1] // 4
    if bin_count == 1:
        return distances
    # Without reshaping, which in an export would need the size of the whole image.
    bins = torch.arange(bin_count, device=distances.device).view(bin_count, *[1] * (distances.ndim - 2))
    return torch.cat([(side.softmax(1) * bins).sum(1, keepdim=True) for side in distances.chunk(4, 1)], dim=1)


def decode_offsets(raw_boxes: Tensor) -> Tensor:
    """Return centre x, centre y, width and height along axis 1 of `raw_boxes`, in cells from each anchor's centre."""
    before, after = decode_distances(raw_boxes).chunk(2, dim=1)
    return torch.cat([(after - before) / 2, before + after], dim=1)


def decode_boxes(offsets: Tensor, feature_maps: Sequence[Tensor]) -> Tensor:
    """Convert the B x 4 x N `offsets` of all anchors of the `feature_maps` to centres and sides in pixels."""
    centres, strides = build_anchor_grid(feature_maps)
    shifts, sides = offsets.chunk(2, dim=1)
    return torch.cat([centres + shifts, sides], dim=1) * strides


def build_anchor_grid(feature_maps: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """Return the 2 x N centres, in cells, and the N strides of the anchors of the head's `feature_maps`."""
    centres, strides = [], []
    for stride, level in zip(STRIDES, feature_maps, strict=True):
        rows, columns = (torch.arange(side, device=level.device) + 0.5 for side in level.shape[2:])
        centres.append(torch.stack(torch.meshgrid(columns, rows, indexing="xy")).flatten(1))
        strides.append(torch.full_like(centres[-1][0], stride))
    return torch.cat(centres, dim=1), torch.cat(strides)
