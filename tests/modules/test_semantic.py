import math
from functools import partial

import pytest
import torch
from pytorch_lightning import Trainer
from torch.nn import functional as F

from bus_seg import InputError, load_dataset
from bus_seg.data import LesionDataModule
from bus_seg.modules import SegmentationLoss, SemanticModule
from bus_seg.networks import NetworkOutput, UNet

EVERY_TERM = SegmentationLoss(1, 1, 1, 1, 1)


def test_weighted_cross_entropy_equals_torch():
    torch.manual_seed(0)
    logits, labels, weights = torch.randn(2, 3, 8, 8), torch.randint(3, (2, 8, 8)), torch.tensor([0.5, 1, 3])
    labels[:, 0] = 255
    expected = F.cross_entropy(logits, labels, weights, ignore_index=255)
    assert SegmentationLoss(dice=0)(logits, labels.byte(), weights) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("term", "expected"),
    [("cross_entropy", math.log(2)), ("focal", math.log(2) / 4), ("dice", 8 / 17), ("iou", 8 / 13)],
)
def test_loss_terms_at_zero_logits(term, expected):
    labels = (torch.arange(16).reshape(1, 4, 4) < 8).byte()
    loss = SegmentationLoss(**{"cross_entropy": 0, "dice": 0, term: 1})
    assert loss(torch.zeros(1, 1, 4, 4), labels) == pytest.approx(expected)


@pytest.mark.parametrize("size", [32, 97, 180])
def test_loss_is_zero_for_perfect_logits_and_positive_for_shifted_ones(size):
    labels = torch.zeros(1, size, size, dtype=torch.uint8)
    labels[:, 8:24, 8:24] = 1
    logits, structure = 40 * labels[:, None].float() - 20, SegmentationLoss(0, 0, ms_ssim=1)
    assert EVERY_TERM(logits, labels) == pytest.approx(0, abs=1e-3)
    assert structure(logits.roll(4, -1), labels) > 0.005


def test_normal_images_give_a_gradient_and_ignored_pixels_none():
    logits, labels = torch.zeros(2, 1, 32, 32, requires_grad=True), torch.zeros(2, 32, 32, dtype=torch.uint8)
    labels[:, :8] = 255
    SegmentationLoss()(logits, labels).backward()
    assert (logits.grad[..., 8:, :] > 0).all()
    assert not logits.grad[..., :8, :].any()


def test_presence_gate_empties_images_classified_as_normal():
    class Gated(torch.nn.Module):
        def forward(self, images):
            return NetworkOutput([torch.full_like(images[:, :1], 3)], torch.tensor([1.0, -1.0]))

    (probabilities,) = SemanticModule(Gated())(torch.zeros(2, 1, 32, 32, dtype=torch.uint8))
    assert probabilities[:, 1].mean(dim=(1, 2)).tolist() == pytest.approx([1 / (1 + math.exp(-3)), 0])


def test_module_and_data_work_in_a_plain_trainer(phantoms):
    torch.manual_seed(0)
    data = LesionDataModule(load_dataset(phantoms), image_size=32, batch_size=4)
    module = SemanticModule(UNet(1, width=4), optimizer=partial(torch.optim.Adam, lr=0.01), ema_decay=0.9, ema_warmup=5)
    trainer = Trainer(max_epochs=10, logger=False, enable_checkpointing=False, enable_progress_bar=False)
    trainer.fit(module, data)
    assert trainer.test(module, data)[0]["test/dice"] > 0.6
    assert not torch.equal(module.ema_network.head.weight, module.network.head.weight)
    predictions = [prediction for batch in trainer.predict(module, data) for prediction in batch]
    assert [p.mask.shape for p in predictions] == [sample.shape for sample in data.get_samples("test")]


def test_module_refuses_data_with_other_classes(phantoms):
    data = LesionDataModule(load_dataset(phantoms), 32, classes=["benign", "malignant"])
    with pytest.raises(InputError, match="classes must be equal"):
        Trainer(logger=False, enable_checkpointing=False).fit(SemanticModule(UNet(1, width=4)), data)
