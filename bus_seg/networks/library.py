"""Architectures of segmentation_models_pytorch on timm encoders."""

from typing import Any

import segmentation_models_pytorch as smp
from torch import nn

from bus_seg.core.errors import InputError
from bus_seg.networks.classic import UNet
from bus_seg.networks.encoders import resolve_weights_source
from bus_seg.networks.weights import Pretrained
from bus_seg.utils.specs import capture_init_args


@capture_init_args
def smp_network(architecture: str, encoder: str, outputs: int, pretrained: Pretrained, **options: Any) -> nn.Module:
    """Build a network of segmentation_models_pytorch (smp) on a timm encoder.

    Args:
        architecture: smp's name for it, such as fpn.
        encoder: A timm model name.
        outputs: The channel count of the logits.
        pretrained: True for timm's weights, false, or the path of a weights file.
        **options: Further arguments of the smp class.
    """
    if architecture.lower() not in smp.MODEL_ARCHITECTURES_MAPPING:
        names = sorted(smp.MODEL_ARCHITECTURES_MAPPING)
        raise InputError(f"architecture must be one of {names}, got {architecture!r}.")
    with resolve_weights_source(encoder, pretrained) as source:
        # "tu-" takes the encoder and its weights from timm, not from smp's own hub.
        weights: Any = True if pretrained else None
        return smp.create_model(architecture, f"tu-{encoder}", weights, classes=outputs, **source, **options)


def unet(encoder: str | None, outputs: int, pretrained: Pretrained, **options: Any) -> nn.Module:
    """Build smp's U-Net on a timm `encoder`, or the classic `UNet` if it is None. See `smp_network`."""
    if encoder is None:
        return UNet(outputs, pretrained, **options)
    return smp_network("unet", encoder, outputs, pretrained, **options)
