"""The network of the recommended models: an encoder with a light top-down decoder."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from bus_seg.networks.encoders import build_conv_block, build_timm_encoder
from bus_seg.networks.heads import NetworkOutput
from bus_seg.networks.weights import Pretrained
from bus_seg.utils.specs import capture_init_args

LESION_PRIOR_LOGIT = -2.5  # lesions cover under a tenth of an image


@capture_init_args
class ConvEncoder(nn.Module):
    """A convolutional timm encoder that returns its four coarsest feature maps.

    Args:
        name: A timm model name.
        pretrained: True for timm's weights, false, or the path of a weights file.
        lr_multiplier: The learning rate multiplier, relative to the decoder.
    """

    def __init__(self, name: str, pretrained: Pretrained, lr_multiplier: float = 1.0) -> None:
        super().__init__()
        self.lr_multiplier = lr_multiplier
        self.body = build_timm_encoder(name, pretrained, out_indices=(-4, -3, -2, -1))
        self.channels = self.body.feature_info.channels()

    def forward(self, images: Tensor) -> list[Tensor]:
        """Return the feature maps of B x 3 x H x W images, from fine to coarse."""
        return self.body(images)

    def get_lr_multipliers(self) -> dict[nn.Parameter, float]:
        """Return the learning rate multiplier of each parameter."""
        return dict.fromkeys(self.parameters(), self.lr_multiplier)


@capture_init_args
class LesionNet(nn.Module):
    """An encoder with a top-down decoder that adds a lateral connection at each scale.

    Args:
        encoder: Returns feature maps with `encoder.channels` channels, from fine to coarse.
        outputs: The channel count of the logits.
        widths: The decoder's channel count for each feature map.
        diagnoses: Whether to add a malignancy head on the coarsest features.
    """

    def __init__(self, encoder: Any, outputs: int, widths: list[int], diagnoses: bool = False) -> None:
        super().__init__()
        self.encoder = encoder
        self.laterals = nn.ModuleList(
            nn.Sequential(nn.Conv2d(channels, width, 1, bias=False), nn.BatchNorm2d(width))
            for channels, width in zip(encoder.channels, widths, strict=True)
        )
        self.blocks = nn.ModuleList(map(build_conv_block, widths, [widths[0], *widths[:-1]], strict=True))
        self.logits = nn.Conv2d(widths[0], outputs, 1)
        self.malignancy = nn.Conv2d(encoder.channels[-1], 1, 1) if diagnoses else None
        with torch.no_grad():
            lesion_channels = slice(0 if outputs == 1 else 1, None)
            self.logits.bias[lesion_channels] = LESION_PRIOR_LOGIT  # type: ignore[index]
            for parameter in self.malignancy.parameters() if self.malignancy else ():
                parameter.zero_()

    def forward(self, images: Tensor) -> Tensor | NetworkOutput:
        """Return B x `outputs` x H x W logits, in a `NetworkOutput` if there is a malignancy head."""
        features = self.encoder(images)
        *skips, x = (lateral(maps) for lateral, maps in zip(self.laterals, features, strict=True))
        x = self.blocks[-1](x)
        for level, skip in reversed(list(enumerate(skips))):
            x = self.blocks[level](skip + F.interpolate(x, skip.shape[2:], mode="bilinear"))
        logits = F.interpolate(self.logits(x).float(), images.shape[2:], mode="bilinear")
        if self.malignancy is None:
            return logits
        return NetworkOutput([logits], malignancy=[self.malignancy(features[-1])])

    def get_lr_multipliers(self) -> dict[nn.Parameter, float]:
        """Return the encoder's learning rate multipliers, if it defines any."""
        return getattr(self.encoder, "get_lr_multipliers", dict)()
