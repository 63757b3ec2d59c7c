"""A timm vision transformer as an encoder of feature maps."""

import math
from typing import Any

import timm
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from bus_seg.core.errors import InputError
from bus_seg.networks.encoders import build_conv_block, resolve_weights_source
from bus_seg.networks.weights import Pretrained
from bus_seg.utils.specs import capture_init_args

STRIDE = 16  # the image is resized so that this many pixels make one of the transformer's patches
DETAIL_CHANNELS = (16, 32)
TAPS = 3  # the number of blocks whose tokens the decoder receives


@capture_init_args
class TransformerEncoder(nn.Module):
    """A vision transformer's tokens from three blocks at stride 16, and convolutional maps at strides 4 and 8.

    Args:
        name: A timm model name.
        pretrained: True for timm's weights, false, or the path of a weights file.
        image_size: The side of the training images, for which the position embedding is resized once.
        blocks: The number of blocks to keep, or None for all.
        lr_multiplier: The learning rate multiplier of the last block.
        layer_decay: The ratio of each block's learning rate to that of the next.
    """

    vit: Any

    def __init__(
        self,
        name: str,
        pretrained: Pretrained,
        image_size: int,
        blocks: int | None = None,
        lr_multiplier: float = 0.1,
        layer_decay: float = 0.8,
    ) -> None:
        super().__init__()
        with resolve_weights_source(name, pretrained) as source:
            self.vit = timm.create_model(name, pretrained=bool(pretrained), dynamic_img_size=True, **source)
        self.patch = self.vit.patch_embed.patch_size[0]
        self.vit.set_input_size((math.ceil(image_size / (2 * STRIDE)) * 2 * self.patch,) * 2)
        blocks = blocks or len(self.vit.blocks)
        if not TAPS <= blocks <= len(self.vit.blocks):
            raise InputError(f"blocks must be in [{TAPS}, {len(self.vit.blocks)}] for {name}, got {blocks}.")
        self.vit.prune_intermediate_layers([blocks - 1], prune_norm=False)
        self.taps = [blocks * (tap + 1) // TAPS - 1 for tap in range(TAPS)]
        self.lr_multiplier, self.layer_decay = lr_multiplier, layer_decay
        fine, coarse = DETAIL_CHANNELS
        self.fine = nn.Sequential(build_conv_block(3, fine // 2, stride=2), build_conv_block(fine // 2, fine, stride=2))
        self.coarse = build_conv_block(fine, coarse, stride=2)
        self.channels = [*DETAIL_CHANNELS, TAPS * self.vit.embed_dim]

    def forward(self, images: Tensor) -> list[Tensor]:
        """Return the three feature maps of B x 3 x H x W images, from fine to coarse."""
        select_attention_kernel(self.vit, images)
        resized = F.interpolate(images, [side // STRIDE * self.patch for side in images.shape[2:]], mode="bilinear")
        tokens = self.vit.forward_intermediates(resized, self.taps, norm=True, intermediates_only=True)
        fine = self.fine(images)
        return [fine, self.coarse(fine), torch.cat(tokens, dim=1).contiguous(memory_format=torch.channels_last)]

    def get_lr_multipliers(self) -> dict[nn.Parameter, float]:
        """Return the transformer's learning rate multipliers, which decay towards the input."""
        multipliers = compute_layer_lr_multipliers(self.vit, self.lr_multiplier, self.layer_decay)
        return multipliers | dict.fromkeys(self.vit.norm.parameters(), self.lr_multiplier)


def compute_layer_lr_multipliers(transformer: Any, last_multiplier: float, decay: float) -> dict[nn.Parameter, float]:
    """Return `last_multiplier` for the last block's parameters, multiplied by `decay` for each earlier block."""
    depth = len(transformer.blocks)
    multipliers = dict.fromkeys(transformer.parameters(), last_multiplier * decay**depth)
    for number, block in enumerate(transformer.blocks, 1):
        multipliers |= dict.fromkeys(block.parameters(), last_multiplier * decay ** (depth - number))
    return multipliers


def select_attention_kernel(transformer: Any, images: Tensor) -> None:
    """Use unfused attention for eager training on a CPU, where the fused kernel's backward pass is slower.

    A traced graph must not mutate modules, and both kernels compute the same function, so tracing skips this.
    """
    if torch.compiler.is_compiling():
        return
    for block in transformer.blocks:
        block.attn.fused_attn = not (transformer.training and images.is_cpu)
