"""YOLO's fixed-shape loss and validation labels, against Ultralytics and the decoder."""

from copy import deepcopy
from unittest import mock

import numpy as np
import pytest
import torch

from bus_seg.core.geometry import Geometry
from bus_seg.data.user_batches import to_batch
from bus_seg.decoding.decoder import Decoder
from bus_seg.modules import YoloModule, YoloNetwork
from bus_seg.modules.ultralytics import import_ultralytics
from bus_seg.modules.yolo_labels import decode_yolo_labels
from bus_seg.modules.yolo_loss import compute_yolo_loss
from tests.support import make_box_mask

CLASSES = ("benign", "malignant")
SHAPE = (64, 96)
# Image, class, box. Edges on multiples of 4 make the mask at a quarter of the size unambiguous.
LESIONS = [(0, 1, 8, 12, 40, 44), (0, 2, 44, 4, 60, 28), (2, 2, 16, 20, 56, 48), (2, 1, 60, 28, 68, 36)]


def make_batch(lesions=LESIONS):
    labels = np.zeros((3, *SHAPE), np.uint8)
    for index, label, *corners in lesions:
        labels[index] += make_box_mask(*corners, SHAPE, label)
    images = torch.randint(256, (3, 1, *SHAPE), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    return to_batch((images, torch.tensor(labels)), CLASSES)


def make_reference_batch(images):
    """The same lesions as polygons, through Ultralytics' own formatting."""
    from ultralytics.data import YOLODataset
    from ultralytics.data.augment import Format
    from ultralytics.utils.instance import Instances

    items = []
    for index, image in enumerate(images.numpy()):
        rows = np.array([row[1:] for row in LESIONS if row[0] == index], np.float32).reshape(-1, 5)
        polygons = (rows[:, 1:] - (0, 0, 1, 1))[:, [0, 1, 2, 1, 2, 3, 0, 3]].reshape(-1, 4, 2)
        instances = Instances(rows[:, 1:].copy(), polygons, bbox_format="xyxy", normalized=False)
        item = {"img": np.dstack([image[0]] * 3), "cls": rows[:, :1] - 1, "instances": instances}
        items.append(Format(return_mask=True)(item))
    batch = YOLODataset.collate_fn(items)
    return {**batch, "img": batch["img"] / 255}


@pytest.mark.parametrize("variant", ["yolov5n", "yolov8n", "yolov9c", "yolo11n", "yolo26n"])
def test_module_loss_equals_ultralytics(variant):
    torch.manual_seed(0)
    module = YoloModule(YoloNetwork(variant, 2, pretrained=False), CLASSES, ema_decay=0)
    reference = deepcopy(module.network.yolo)
    reference.args = import_ultralytics().get_cfg()
    expected = reference(make_reference_batch(make_batch()["image"]))[0]
    assert (expected[:4] > 0).all()
    assert module.compute_step(make_batch()).item() == pytest.approx(expected.sum().item(), rel=1e-4)


@pytest.mark.parametrize("is_padded", [False, True])
@pytest.mark.parametrize(("variant", "masks"), [("yolo11n", True), ("yolo26n", True), ("yolov5n", False)])
def test_loss_and_gradient_equal_ultralytics_on_random_outputs(variant, masks, is_padded):
    network, batch = YoloNetwork(variant, 2, pretrained=False, masks=masks), make_batch()
    network.yolo.args, network.yolo.class_weights = import_ultralytics().get_cfg(), torch.tensor([1.0, 3])
    reference_batch, criterion = make_reference_batch(batch["image"]), network.yolo.init_criterion()
    template = network(reference_batch["img"])
    if is_padded:  # as on a GPU, where every slot is computed
        batch |= {
            key: torch.cat([batch[key], 0 * batch[key]], 1).to(batch[key].dtype)
            for key in ("valid", "classes", "boxes")
        }
    for seed in range(5):
        torch.manual_seed(seed)
        outputs = torch.utils._pytree.tree_map(lambda x: torch.randn_like(x, requires_grad=True), template)
        with torch.no_grad():  # boxes of about the lesions' size, so that anchors compete
            for head in [outputs["one2many"], outputs["one2one"]] if "one2one" in outputs else [outputs]:
                if variant == "yolo26n":
                    head["boxes"].abs_().add_(0.5)
                else:
                    head["boxes"].sub_(0.7 * torch.arange(16).repeat(4)[:, None])
        with mock.patch("torch.compiler.is_compiling", return_value=is_padded):
            actual = compute_yolo_loss(outputs, batch, network.yolo.class_weights, torch.tensor(0.8))
        expected = criterion(outputs, reference_batch)[0].sum()
        torch.testing.assert_close(actual, expected, rtol=1e-5, atol=0)
        leaves = torch.utils._pytree.tree_leaves(outputs)
        gradients = (torch.autograd.grad(loss, leaves, materialize_grads=True) for loss in (actual, expected))
        torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize("variant", ["yolo11n", "yolo26n"])
def test_ignored_pixels_give_no_gradient_and_every_parameter_gets_one(variant):
    module, batch = YoloModule(YoloNetwork(variant, 2, pretrained=False), CLASSES, ema_decay=0), make_batch([])
    batch["mask"].fill_(255)
    module.compute_step(batch).backward()
    assert not any(parameter.grad.any() for parameter in module.parameters() if parameter.requires_grad)


@pytest.mark.parametrize("is_padded", [False, True])
@pytest.mark.parametrize("seed", range(4))
def test_validation_labels_equal_the_decoder(seed, is_padded):
    torch.manual_seed(seed)
    boxes = torch.cat([20 + 20 * torch.rand(2, 2, 40), 20 + 10 * torch.rand(2, 2, 40)], dim=1)
    anchors = torch.cat([boxes, 0.3 * torch.rand(2, 2, 40), torch.randn(2, 32, 40)], dim=1)
    prototypes = torch.randn(2, 32, 16, 24)
    with mock.patch("torch.compiler.is_compiling", return_value=is_padded):
        labels = decode_yolo_labels(anchors, prototypes, 0.25, class_agnostic=False)
    geometries = [Geometry.create_identity(*SHAPE)] * 2
    predictions = Decoder("instance", 0.25).decode_batch([anchors.numpy(), prototypes.numpy()], geometries)
    for actual, expected in zip(labels.numpy(), predictions, strict=True):
        assert set(np.unique(expected.mask)) == {0, 1, 2}
        assert np.count_nonzero(actual != expected.mask) <= 0.01 * np.count_nonzero(expected.mask)
