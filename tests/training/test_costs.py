import torch
from torch import nn

from bus_seg.inference.card import ModelCard
from bus_seg.modules import SemanticModule
from bus_seg.training.costs import count_flops
from bus_seg.transforms.preprocess import Preprocess


class PixelAttention(nn.Module):
    """Self-attention over all pixels, with 3 features."""

    def __init__(self):
        super().__init__()
        self.attention = nn.MultiheadAttention(3, 1, batch_first=True)

    def forward(self, images):
        tokens = images.flatten(2).transpose(1, 2)
        attended = self.attention(tokens, tokens, tokens, need_weights=False)[0]
        return attended.transpose(1, 2).reshape(images.shape)[:, :1]


def test_flops_include_attention():
    module = SemanticModule(PixelAttention())
    card = ModelCard(module.classes, Preprocess(32), module.decoder, {}, {"settings": {"model": {"network": "test"}}})
    tokens = 32 * 32
    projections, products = 4 * tokens * 3 * 3, 2 * tokens * tokens * 3
    assert count_flops(module, card) == 2 * (projections + products)
    assert torch.backends.mha.get_fastpath_enabled()
