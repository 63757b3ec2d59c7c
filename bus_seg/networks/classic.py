"""U-Net, FCN-32s and SegNet."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from bus_seg.core.errors import InputError
from bus_seg.networks.encoders import build_conv_block, build_timm_encoder
from bus_seg.networks.weights import Pretrained
from bus_seg.utils.specs import capture_init_args

UNNORMALIZED_LR_MULTIPLIER = 0.1


def build_double_conv(in_channels: int, hidden_channels: int, out_channels: int, bias: bool = False) -> nn.Sequential:
    """Build two consecutive blocks of 3 x 3 convolution, batch normalisation and ReLU."""
    return nn.Sequential(
        build_conv_block(in_channels, hidden_channels, bias), build_conv_block(hidden_channels, out_channels, bias)
    )


class PlainEncoder(nn.ModuleList):
    """An encoder with two convolutions at each scale, starting at the input's size.

    Args:
        widths: The channel count at each scale.
        pretrained: Must be false, since this encoder has no published weights.
        bias: Whether the convolutions have a bias.
    """

    def __init__(self, widths: Sequence[int], pretrained: Pretrained, bias: bool = False) -> None:
        if pretrained:
            raise InputError(
                f"model.pretrained={pretrained} needs an encoder with published weights, got model.encoder=null. "
                "Set model.pretrained=false or model.encoder."
            )
        super().__init__(build_double_conv(a, b, b, bias) for a, b in pairwise([3, *widths]))

    def forward(self, images: Tensor) -> list[Tensor]:
        """Return the feature maps at strides 1, 2, 4 and so on."""
        features: list[Tensor] = []
        for stage in self:
            features.append(stage(F.max_pool2d(features[-1], 2) if features else images))
        return features


@capture_init_args
class UNet(nn.Module):
    """U-Net (Ronneberger et al. 2015) with padding, batch normalisation and bilinear upsampling.

    Args:
        outputs: The channel count of the logits.
        pretrained: Must be false.
        width: The channel count of the first stage.
    """

    def __init__(self, outputs: int, pretrained: Pretrained = False, width: int = 64) -> None:
        super().__init__()
        self.encoder = PlainEncoder([width * n for n in (1, 2, 4, 8, 8)], pretrained)
        self.decoder = nn.ModuleList(
            build_double_conv(2 * width * n, width * n, width * max(n // 2, 1)) for n in (8, 4, 2, 1)
        )
        self.head = nn.Conv2d(width, outputs, 1)

    def forward(self, images: Tensor) -> Tensor:
        """Map B x 3 x H x W images to B x `outputs` x H x W logits."""
        *skips, x = self.encoder(images)
        for stage, skip in zip(self.decoder, reversed(skips), strict=True):
            x = stage(torch.cat([skip, F.interpolate(x, skip.shape[2:], mode="bilinear")], dim=1))
        return self.head(x)


class VggBasedNetwork(nn.Module):
    """Base class of networks whose encoder may lack normalisation layers."""

    encoder: Any

    def get_lr_multipliers(self) -> dict[nn.Parameter, float]:
        """Return learning rate multipliers for an encoder without normalisation.

        At the full learning rate its activations grow ten thousandfold, and most of its ReLUs output only zeros.
        """
        norms = (nn.BatchNorm2d, nn.GroupNorm, nn.LayerNorm)
        if any(isinstance(layer, norms) for layer in self.encoder.modules()):
            return {}
        return dict.fromkeys(self.encoder.parameters(), UNNORMALIZED_LR_MULTIPLIER)


@capture_init_args
class FCN32s(VggBasedNetwork):
    """FCN-32s (Long et al. 2015): the stride-32 features, upsampled by five transposed convolutions.

    Args:
        encoder: A timm model name.
        outputs: The channel count of the logits.
        pretrained: True for timm's weights, false, or the path of a weights file.
    """

    def __init__(self, encoder: str, outputs: int, pretrained: Pretrained) -> None:
        super().__init__()
        self.encoder = build_timm_encoder(encoder, pretrained, out_indices=(-1,))
        widths = [*self.encoder.feature_info.channels(), 512, 256, 128, 64, 32]
        stages = (
            nn.Sequential(nn.ConvTranspose2d(a, b, 3, 2, padding=1, output_padding=1), nn.ReLU(), nn.BatchNorm2d(b))
            for a, b in pairwise(widths)
        )
        self.decoder = nn.Sequential(*stages, nn.Conv2d(widths[-1], outputs, 1))

    def forward(self, images: Tensor) -> Tensor:
        """Map B x 3 x H x W images to B x `outputs` x H x W logits."""
        return self.decoder(self.encoder(images)[0])


@capture_init_args
class SegNet(VggBasedNetwork):
    """SegNet (Badrinarayanan et al. 2017): the decoder mirrors a VGG, and unpools by its pooling indices.

    Args:
        encoder: The timm name of a VGG.
        outputs: The channel count of the logits.
        pretrained: True for timm's weights, false, or the path of a weights file.
    """

    def __init__(self, encoder: str, outputs: int, pretrained: Pretrained) -> None:
        super().__init__()
        if not encoder.startswith("vgg"):
            raise InputError(f"model.encoder must be a VGG for SegNet, got {encoder!r}. Use vgg16_bn.tv_in1k.")
        stages: list[list[nn.Module]] = [[]]
        for layer in build_timm_encoder(encoder, pretrained).children():
            if isinstance(layer, nn.MaxPool2d):
                stages.append([])
            else:
                stages[-1].append(layer)
        self.encoder = nn.ModuleList(nn.Sequential(*stage) for stage in stages if stage)
        mirrored = [
            [
                build_conv_block(conv.out_channels, conv.in_channels)
                for conv in reversed(stage)
                if isinstance(conv, nn.Conv2d)
            ]
            for stage in reversed(stages[:-1])
        ]
        width = mirrored[-1][-1][0].in_channels
        mirrored[-1][-1] = nn.Sequential(nn.Conv2d(width, outputs, 3, padding=1))  # type: ignore[arg-type]
        self.decoder = nn.ModuleList(nn.Sequential(*stage) for stage in mirrored)

    def forward(self, images: Tensor) -> Tensor:
        """Map B x 3 x H x W images to B x `outputs` x H x W logits."""
        x, pooling_indices = images, []
        for stage in self.encoder:
            x, indices = F.max_pool2d(stage(x), 2, return_indices=True)
            pooling_indices.append(indices)
        for stage in self.decoder:
            x = stage(F.max_unpool2d(x, pooling_indices.pop(), (2, 2)))
        return x
