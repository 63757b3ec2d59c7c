"""Tensor layouts that networks and losses share."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from bus_seg.core.geometry import STRIDE


def to_network_input(images: Tensor) -> Tensor:
    """Pad B x 1 x H x W `images` to the stride, and repeat them to the three channels of pretrained weights."""
    return pad_to_stride(images).expand(-1, 3, -1, -1).contiguous(memory_format=torch.channels_last)


def pad_to_stride(maps: Tensor) -> Tensor:
    """Pad `maps` with zeros at the right and the bottom, which moves no coordinate."""
    return F.pad(maps, (0, -maps.shape[-1] % STRIDE, 0, -maps.shape[-2] % STRIDE))


def to_channels_last(network: nn.Module) -> nn.Module:
    """Convert `network` in place to the memory format in which convolutions are fastest, on CPUs and GPUs."""
    is_3d = any(parameter.ndim == 5 for parameter in network.parameters())
    return network.to(memory_format=torch.channels_last_3d if is_3d else torch.channels_last)  # type: ignore[call-overload]


def count_used_slots(is_used: Tensor, limit: int) -> int:
    """Return how many slots to compute so that every true value in each row of the B x N `is_used` has one.

    On a GPU and under compilation that is `limit`, since shapes must be fixed and reading a count would stall the
    host. On a CPU the read is free and padding is not.
    """
    if is_used.is_cpu and not torch.compiler.is_compiling():
        return min(max(int(is_used.sum(dim=1).max()), 1), limit)
    return limit


def gather_slots(values: Tensor, indices: Tensor) -> Tensor:
    """Select B x K `indices` along the last axis of B x C x N `values`, giving B x C x K."""
    return values.gather(2, indices[:, None].expand(-1, values.shape[1], -1))


def compute_box_interiors(boxes: Tensor, height: int, width: int, *, offset: float = 0.0) -> Tensor:
    """Return B x K x `height` x `width`: whether each position plus `offset` is in the B x 4 x K `boxes`."""
    x0, y0, x1, y1 = boxes[..., None].unbind(1)
    rows, columns = (torch.arange(side, device=boxes.device) + offset for side in (height, width))
    return ((rows >= y0) & (rows < y1))[..., None] & ((columns >= x0) & (columns < x1))[..., None, :]
