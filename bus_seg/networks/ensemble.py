"""An ensemble of networks with different encoders, which train together and average their logits."""

from typing import Any

import timm
import torch
from torch import Tensor, nn

from bus_seg.networks import hiera
from bus_seg.networks.heads import NetworkOutput, normalize_output
from bus_seg.networks.lesion_net import ConvEncoder, LesionNet
from bus_seg.networks.transformer import TransformerEncoder
from bus_seg.networks.weights import Pretrained
from bus_seg.utils.specs import capture_init_args

TRANSFORMER_FAMILIES = ("vision_transformer", "eva", "deit", "beit")  # timm's modules
DECODER_WIDTHS = [24, 48, 96, 96]
CONVOLUTION_LR_MULTIPLIER = 0.15


@capture_init_args
class EnsembleNetwork(nn.Module):
    """A network that predicts the mean logits of its members.

    To decorrelate their errors, each member has its own loss term, and every second one gets the mirrored image.

    Args:
        members: Networks that return logits or a `NetworkOutput`.
    """

    def __init__(self, members: list[nn.Module]) -> None:
        super().__init__()
        self.members: Any = nn.ModuleList(members)

    def forward(self, images: Tensor) -> NetworkOutput:
        """Return each member's logits in training mode, and their mean otherwise."""
        outputs = [_run_member(member, images, index % 2 == 1) for index, member in enumerate(self.members)]
        logits = [output.logits[0] for output in outputs]
        malignancy = [maps for output in outputs for maps in output.malignancy]
        return NetworkOutput(logits if self.training else [torch.stack(logits).mean(dim=0)], malignancy=malignancy)

    def get_lr_multipliers(self) -> dict[nn.Parameter, float]:
        """Return the members' learning rate multipliers."""
        return dict(item for member in self.members for item in member.get_lr_multipliers().items())


def _run_member(member: nn.Module, images: Tensor, is_mirrored: bool) -> NetworkOutput:
    output = normalize_output(member(images.flip(3) if is_mirrored else images), images.shape[2:])
    if not is_mirrored:
        return output
    return NetworkOutput([output.logits[0].flip(3)], malignancy=[maps.flip(3) for maps in output.malignancy])


def build_ensemble(
    encoders: dict[str, dict[str, Any]], outputs: int, image_size: int, diagnoses: bool = False
) -> EnsembleNetwork:
    """Build an ensemble with a `LesionNet` on each encoder.

    Args:
        encoders: The arguments of `build_encoder` for each member. An entry whose `name` is None is skipped.
        outputs: The channel count of the logits.
        image_size: The side of the training images, in pixels.
        diagnoses: Whether the first member has a malignancy head. One on Hiera too transferred worse to other sites.
    """
    backbones = [build_encoder(image_size=image_size, **config) for config in encoders.values() if config["name"]]
    return EnsembleNetwork(
        [
            LesionNet(backbone, outputs, DECODER_WIDTHS[: len(backbone.channels)], diagnoses and index == 0)
            for index, backbone in enumerate(backbones)
        ]
    )


def build_encoder(name: str, pretrained: Pretrained, image_size: int, **options: Any) -> Any:
    """Build the encoder class that suits a timm model.

    Args:
        name: A timm model name.
        pretrained: True for the published weights, false, or the path of a weights file.
        image_size: The side of the training images, in pixels.
        **options: Further arguments of the encoder's class.
    """
    if name.startswith(hiera.PREFIX):
        return hiera.HieraEncoder(name, pretrained, **options)
    if ":" in name or timm.models.is_model_in_modules(name, TRANSFORMER_FAMILIES):
        return TransformerEncoder(name, pretrained, image_size, **options)
    return ConvEncoder(name, pretrained, **{"lr_multiplier": CONVOLUTION_LR_MULTIPLIER, **options})
