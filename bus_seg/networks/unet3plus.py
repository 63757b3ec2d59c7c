"""UNet3+ (Huang et al. 2020)."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from bus_seg.networks.classic import PlainEncoder
from bus_seg.networks.encoders import build_conv_block, build_timm_encoder
from bus_seg.networks.heads import NetworkOutput
from bus_seg.networks.weights import Pretrained
from bus_seg.utils.specs import capture_init_args

PLAIN_WIDTHS = (64, 128, 256, 512, 1024)


class FullScaleStage(nn.Module):
    """A decoder stage that resizes the maps of every scale to one size, and fuses them.

    Args:
        level: The index of the map whose size the output has.
        in_channels: The channel count of each map, from fine to coarse.
        width: The channel count of each branch.
    """

    def __init__(self, level: int, in_channels: list[int], width: int) -> None:
        super().__init__()
        self.level = level
        self.branches = nn.ModuleList(build_conv_block(channels, width, bias=True) for channels in in_channels)
        self.fuse = build_conv_block(width * len(in_channels), width * len(in_channels), bias=True)

    def forward(self, maps: list[Tensor]) -> Tensor:
        """Return the fused map, with `width` channels for each of `maps`."""
        size = maps[self.level].shape[2:]
        finer = [F.max_pool2d(x, x.shape[2] // size[0]) for x in maps[: self.level]]
        coarser = [F.interpolate(x, size, mode="bilinear") for x in maps[self.level + 1 :]]
        resized = [*finer, maps[self.level], *coarser]
        return self.fuse(torch.cat([branch(x) for branch, x in zip(self.branches, resized, strict=True)], dim=1))


@capture_init_args
class UNet3Plus(nn.Module):
    """UNet3+ with full-scale skip connections.

    Args:
        outputs: The channel count of the logits.
        encoder: A timm model name, or None for the published encoder.
        pretrained: True for timm's weights, false, or the path of a weights file.
        width: The channel count of each decoder branch.
        deep_supervision: Whether training mode returns logits from every scale.
        gate: Whether to add the classifier that predicts if the image contains a lesion.
    """

    def __init__(
        self,
        outputs: int,
        encoder: str | None = None,
        pretrained: Pretrained = False,
        width: int = 64,
        deep_supervision: bool = True,
        gate: bool = False,
    ) -> None:
        super().__init__()
        body: Any = build_timm_encoder(encoder, pretrained) if encoder else PlainEncoder(PLAIN_WIDTHS, pretrained, True)
        self.encoder = body
        channels = list(body.feature_info.channels() if encoder else PLAIN_WIDTHS)
        self.decoder = nn.ModuleList()
        for level in reversed(range(len(channels) - 1)):
            self.decoder.append(FullScaleStage(level, channels, width))
            channels[level] = width * len(channels)
        supervised = channels if deep_supervision else channels[:1]
        self.heads = nn.ModuleList(nn.Conv2d(inputs, outputs, 3, padding=1) for inputs in supervised)
        self.gate = nn.Sequential(nn.Dropout(0.5), nn.Conv2d(channels[-1], 1, 1)) if gate else None

    def forward(self, images: Tensor) -> NetworkOutput:
        """Return the logits at the input's size, and the gate's logit for each image."""
        maps = list(self.encoder(images))
        for level, stage in zip(reversed(range(len(maps) - 1)), self.decoder, strict=True):
            maps[level] = stage(maps)
        supervised = zip(self.heads, maps if self.training else maps[:1], strict=False)
        logits = [F.interpolate(head(x), images.shape[2:], mode="bilinear") for head, x in supervised]
        return NetworkOutput(logits, self.gate(maps[-1]).amax(dim=(1, 2, 3)) if self.gate is not None else None)
