"""A training step stays on its device, reads nothing back, and compiles whole and once."""

import logging
from unittest import mock

import numpy as np
import pytest
import torch
from pytorch_lightning import Trainer
from torch._dynamo.testing import CompileCounter
from torch._subclasses.fake_tensor import DataDependentOutputException, FakeTensorMode
from torch.utils._pytree import tree_map_only
from torch.utils.data import DataLoader

from bus_seg import create_model
from bus_seg.abus.modules import CandidateModule
from bus_seg.abus.networks import CandidateNetwork
from bus_seg.core.ground_truth import GroundTruth
from bus_seg.data import Augmentation
from bus_seg.data.batches import Tile
from bus_seg.data.user_batches import to_batch
from bus_seg.modules import SemanticModule
from tests.support import make_box_mask, make_speckle

CLASSES = ["benign", "malignant"]
SMALL_ENCODER = {"encoder": "test_resnet"}
MODEL_SETTINGS = {
    "accurate": {"encoder": "test_vit", "diagnoses": True},
    "fast": {"diagnoses": True, "standardise": True},
    "unet": SMALL_ENCODER,
    "unet3plus": SMALL_ENCODER,
    "deeplabv3plus": SMALL_ENCODER,
    "pspnet": SMALL_ENCODER,
    "fcn32s": SMALL_ENCODER,
    "segnet": {"encoder": "vgg11_bn"},
    "yolo11n": {},
    "yolo26n": {},
}


def make_model(name):
    return create_model(name, CLASSES, pretrained=False, class_weights={"benign": 2}, **MODEL_SETTINGS[name])


def make_batch(classes=CLASSES, width=30):
    images, masks = make_speckle(0, (64, 96)), make_box_mask(x1=20 + width, shape=(64, 96), value=1)
    return to_batch((torch.tensor(images).expand(2, 1, -1, -1), torch.tensor(masks).expand(2, -1, -1)), classes)


def run_on_fake_gpu(module, batch, step="training_step"):
    """Fake tensors raise where devices are mixed, or where the host would wait for a value."""
    with FakeTensorMode(allow_non_fake_inputs=True) as mode, torch.no_grad(), mock.patch.object(module, "log"):

        def to_fake_gpu(tensor):
            return mode.from_tensor(tensor).to("cuda")

        for layer in module.modules():
            for tensors in (layer._parameters, layer._buffers):
                tensors.update({name: to_fake_gpu(tensor) for name, tensor in tensors.items() if tensor is not None})
        module.trainer = mock.Mock(world_size=1, accumulate_grad_batches=1)
        return getattr(module.train(step == "training_step"), step)(tree_map_only(torch.Tensor, to_fake_gpu, batch))


def test_fake_tensors_detect_host_reads_and_mixed_devices():
    module = make_model("unet")
    module.loss = lambda logits, *_: logits.mean() * logits.mean().item()
    with pytest.raises(DataDependentOutputException):
        run_on_fake_gpu(module, make_batch())
    module = make_model("unet")
    module.loss = lambda logits, *_: (logits * torch.ones(96)).mean()
    with pytest.raises(RuntimeError, match="device"):
        run_on_fake_gpu(module, make_batch())


@pytest.mark.parametrize("name", MODEL_SETTINGS)
def test_training_step_makes_no_host_read(name):
    assert run_on_fake_gpu(make_model(name), make_batch()).device.type == "cuda"


@pytest.mark.parametrize("name", ["fast", "yolo11n"])
def test_validation_step_makes_no_host_read(name):
    module = make_model(name)
    run_on_fake_gpu(module, make_batch(), "validation_step")
    (matrices,) = module.evaluation_scores.matrices
    assert (matrices.device.type, matrices.shape) == ("cuda", (2, 3, 3))


def test_classifier_step_makes_no_host_read():
    batch = [torch.zeros(2, 16, 16, 16, dtype=torch.uint8), torch.ones(2, 3), torch.ones(2, 3), torch.ones(2)]
    assert run_on_fake_gpu(CandidateModule(CandidateNetwork(4)), batch).device.type == "cuda"


def test_augmentation_makes_no_host_read():
    """Meta tensors hold no values, so any read raises."""
    ground_truth = GroundTruth.from_labels(make_box_mask(value=1), ["lesion"])
    tile = Tile.from_ground_truth(make_speckle(0), ground_truth, ["lesion"]).to(torch.device("meta"))
    augment = Augmentation(0.3, 0.1, 10, 0.5, 0.5, scanner=1, calipers=1, gamma=1, blur=1)
    with mock.patch("torch.Generator", return_value=mock.Mock(manual_seed=lambda seed: None)):
        batch = augment([[tile] * 4, [tile]], (80, 80), np.random.default_rng(0), max_lesions=1, reflect=True)
    assert {tensor.device.type for tensor in batch.values()} == {"meta"}
    assert batch["boxes"].shape == (2, 4, 4)


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=() if name == "yolo11n" else pytest.mark.large) for name in MODEL_SETTINGS],
)
def test_step_compiles_as_one_graph_that_a_second_seed_reuses(name):
    torch.compiler.reset()
    counter = CompileCounter()
    for seed in range(2):
        torch.manual_seed(seed)
        step = torch.compile(make_model(name).compute_step, backend=counter, fullgraph=True, dynamic=False)
        step(make_batch(width=30 + 8 * seed))
    assert counter.frame_count == 1


def test_failed_compilation_falls_back_to_eager(caplog):
    def train(compiled):
        torch.manual_seed(0)
        module = SemanticModule(torch.nn.Conv2d(3, 3, 1), CLASSES)
        module.compiled = compiled
        trainer = Trainer(max_epochs=2, logger=False, enable_checkpointing=False, enable_progress_bar=False)
        trainer.fit(module, DataLoader([make_batch()], batch_size=None))
        return module.network.weight

    logging.getLogger("bus_seg.modules").addHandler(caplog.handler)
    with mock.patch("torch._inductor.compile_fx.compile_fx", side_effect=RuntimeError("no compiler")):
        assert torch.equal(train(compiled=True), train(compiled=False))
    logging.getLogger("bus_seg.modules").removeHandler(caplog.handler)
    assert "training continues eagerly" in caplog.text
