"""Semantic networks as plain `nn.Module`s, imported on first use.

Each maps B x 3 x H x W images to logits with one channel for one class, else background plus each class.
"""

from typing import TYPE_CHECKING

from bus_seg.utils.lazy import make_lazy_getattr

if TYPE_CHECKING:
    from bus_seg.networks.classic import FCN32s, SegNet, UNet
    from bus_seg.networks.ensemble import EnsembleNetwork, build_ensemble
    from bus_seg.networks.heads import NetworkOutput
    from bus_seg.networks.hiera import HieraEncoder
    from bus_seg.networks.lesion_net import ConvEncoder, LesionNet
    from bus_seg.networks.library import smp_network, unet
    from bus_seg.networks.transformer import TransformerEncoder
    from bus_seg.networks.unet3plus import UNet3Plus

__all__ = [
    "ConvEncoder",
    "EnsembleNetwork",
    "FCN32s",
    "HieraEncoder",
    "LesionNet",
    "NetworkOutput",
    "SegNet",
    "TransformerEncoder",
    "UNet",
    "UNet3Plus",
    "build_ensemble",
    "smp_network",
    "unet",
]
__getattr__ = make_lazy_getattr(
    __name__,
    ConvEncoder="lesion_net",
    EnsembleNetwork="ensemble",
    FCN32s="classic",
    HieraEncoder="hiera",
    LesionNet="lesion_net",
    NetworkOutput="heads",
    SegNet="classic",
    TransformerEncoder="transformer",
    UNet="classic",
    UNet3Plus="unet3plus",
    build_ensemble="ensemble",
    unet="library",
    smp_network="library",
)
