"""Convolutions with prepacked oneDNN weights, for inference on a CPU."""

from typing import Any

import torch
from torch import nn


class PackedConvolution:
    """Runs a convolution whose weights are reordered for oneDNN once per input shape instead of on each call.

    Args:
        convolution: A `Conv2d` with zero padding.
        silu: Whether to fuse a SiLU activation into the convolution.
    """

    def __init__(self, convolution: Any, silu: bool = False) -> None:
        self.options = (convolution.padding, convolution.stride, convolution.dilation, convolution.groups)
        self.bias, self.activation = convolution.bias, "swish" if silu else "none"
        self.weight = convolution.weight.detach()
        self.weights_by_shape: dict[torch.Size, torch.Tensor] = {}
        self.weights_by_layout: dict[bytes, torch.Tensor] = {}

    def get_packed_weight(self, shape: torch.Size) -> torch.Tensor:
        """Return the weight in oneDNN's layout for an input `shape`. Another layout can be ten times slower."""
        if shape not in self.weights_by_shape:
            packed = torch.ops.mkldnn._reorder_convolution_weight(self.weight, *self.options, shape)
            # Most shapes have the same layout, and share one copy.
            layout = torch.ops.mkldnn._get_mkldnn_serialized_md(packed).numpy().tobytes()
            self.weights_by_shape[shape] = self.weights_by_layout.setdefault(layout, packed)
        return self.weights_by_shape[shape]

    def __call__(self, maps: torch.Tensor) -> torch.Tensor:
        """Apply the convolution to B x C x H x W feature maps."""
        maps = maps.contiguous(memory_format=torch.channels_last)
        return torch.ops.mkldnn._convolution_pointwise(
            maps, self.get_packed_weight(maps.shape), self.bias, *self.options, self.activation, [], ""
        )


def pack_convolutions(module: nn.Module) -> None:
    """Replace the `forward` of each convolution in `module`. The layers stay, since other code reads them."""
    if not all(hasattr(torch.ops.mkldnn, name) for name in ("_convolution_pointwise", "_get_mkldnn_serialized_md")):
        return
    children = dict(module.named_children())
    # This is Ultralytics' convolution block after its batch normalization has been fused.
    is_block = (
        type(module).__module__.startswith("ultralytics.")
        and set(children) == {"conv", "act"}
        and isinstance(children["act"], nn.SiLU)
    )
    layer = children["conv"] if is_block else module
    if type(layer) is nn.Conv2d and layer.padding_mode == "zeros" and not isinstance(layer.padding, str):
        module.forward = PackedConvolution(layer, is_block)  # type: ignore[method-assign]
    else:
        for child in children.values():
            pack_convolutions(child)
