"""The image encoder of SAM 2.1, a Hiera transformer, as an encoder of feature maps."""

from typing import Any

import timm
from huggingface_hub import hf_hub_download
from torch import Tensor, nn

from bus_seg.networks.encoders import load_strictly
from bus_seg.networks.transformer import compute_layer_lr_multipliers, select_attention_kernel
from bus_seg.networks.weights import Pretrained, make_weights_error, resolve_weights_file
from bus_seg.utils.specs import capture_init_args

PREFIX = "sam2_hiera_"
WINDOWS = (8, 4, 16, 8)  # SAM's own 14 and 7 would be mostly padding at 256 px
# Meta's checkpoints contain all of SAM, and their keys differ from timm's.
BACKBONE_PREFIX = "vision_encoder.backbone."
SAM_TO_TIMM_NAMES = {
    "layer_norm": "norm",
    "proj_in": "fc1",
    "proj_out": "fc2",
    "patch_embed.projection": "patch_embed.proj",
}


@capture_init_args
class HieraEncoder(nn.Module):
    """A Hiera encoder that returns feature maps at strides 4 to 32.

    Args:
        name: A timm model name, such as sam2_hiera_tiny.
        pretrained: True for Meta's weights, false, or the path of a checkpoint of Meta's or of timm's.
        lr_multiplier: The learning rate multiplier of the last block.
        layer_decay: The ratio of each block's learning rate to that of the next.
    """

    body: Any

    def __init__(
        self, name: str, pretrained: Pretrained, lr_multiplier: float = 0.15, layer_decay: float = 0.9
    ) -> None:
        super().__init__()
        self.body = timm.create_model(name, window_spec=WINDOWS)
        if pretrained:
            _load_weights(self.body, name, pretrained)
        self.body.head = nn.Identity()
        self.lr_multiplier, self.layer_decay = lr_multiplier, layer_decay
        self.channels = [stage["num_chs"] for stage in self.body.feature_info]
        self.norms = nn.ModuleList(nn.GroupNorm(1, channels) for channels in self.channels)

    def forward(self, images: Tensor) -> list[Tensor]:
        """Return the four feature maps of B x 3 x H x W images."""
        select_attention_kernel(self.body, images)
        stages = self.body.forward_intermediates(images, intermediates_only=True)
        return [norm(maps) for norm, maps in zip(self.norms, stages, strict=True)]

    def get_lr_multipliers(self) -> dict[nn.Parameter, float]:
        """Return the learning rate multipliers, which decay towards the input."""
        return compute_layer_lr_multipliers(self.body, self.lr_multiplier, self.layer_decay)


def _load_weights(body: nn.Module, name: str, pretrained: Pretrained) -> None:
    file = pretrained if isinstance(pretrained, bool) else str(resolve_weights_file(pretrained))
    repository = "facebook/sam2.1-hiera-" + name.removeprefix(PREFIX).partition(".")[0].replace("_", "-")
    try:
        state = timm.models.load_state_dict(
            file if isinstance(file, str) else hf_hub_download(repository, "model.safetensors")
        )
        backbone = {_to_timm_key(key): tensor for key, tensor in state.items() if key.startswith(BACKBONE_PREFIX)}
        load_strictly(body, backbone or state, name)
    except Exception as error:  # the hub client and the file formats raise many exception types
        raise make_weights_error(file if isinstance(file, str) else repository, error) from error


def _to_timm_key(key: str) -> str:
    for sam_name, timm_name in SAM_TO_TIMM_NAMES.items():
        key = key.replace(sam_name, timm_name)
    return key.removeprefix(BACKBONE_PREFIX)
