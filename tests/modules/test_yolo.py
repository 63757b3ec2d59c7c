import json
import os
import subprocess
import sys
from functools import partial
from itertools import product
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch
from pytorch_lightning import Trainer

from bus_seg import InputError, Predictor, load_dataset
from bus_seg.core.geometry import Geometry
from bus_seg.data import LesionDataModule
from bus_seg.decoding.decoder import Decoder
from bus_seg.inference.onnx_files import write_onnx
from bus_seg.inference.onnx_runtime import OnnxRuntime, list_installed_engines
from bus_seg.inference.torch_runtime import TorchRuntime
from bus_seg.modules import YoloModule, YoloNetwork
from bus_seg.modules.ultralytics import import_ultralytics
from tests.support import make_box_mask, run_cli


@pytest.mark.parametrize(("variant", "epochs"), [("yolo11n", 100), ("yolo26n", 20_000)])
def test_optimizer_equals_ultralytics(phantoms, variant, epochs):
    module = YoloModule(YoloNetwork(variant, pretrained=False), ema_decay=0)
    trainer = Trainer(max_epochs=epochs, max_steps=1, limit_val_batches=0, logger=False, enable_checkpointing=False)
    trainer.fit(module, LesionDataModule(load_dataset(phantoms), 32))
    from ultralytics.engine.trainer import BaseTrainer

    reference_trainer = SimpleNamespace(args=import_ultralytics().get_cfg(), data={"nc": 1})
    reference = BaseTrainer.build_optimizer(reference_trainer, module.network.yolo, decay=5e-4, iterations=epochs)

    def describe_groups(optimizer, lr):
        groups = [(p, g) for g in optimizer.param_groups for p in g["params"] if p.requires_grad]
        return {id(p): (g[lr], g["weight_decay"], g.get("betas"), bool(g.get("use_muon"))) for p, g in groups}

    assert type(trainer.optimizers[0]) is type(reference)
    assert describe_groups(trainer.optimizers[0], "full_lr") == describe_groups(reference, "lr")


@pytest.mark.parametrize("variant", ["yolo11n", "yolo26n"])
def test_boxes_equal_ultralytics_and_keep_subpixel_precision_in_bfloat16(variant):
    network, images = YoloNetwork(variant, 2, pretrained=False).eval(), torch.rand(1, 3, 320, 480)
    with torch.no_grad():
        (expected, _), raw = network.yolo.eval().predict(images)
        assert torch.allclose(network.decode_anchors(raw), expected, atol=1e-3)
        with torch.autocast("cpu", torch.bfloat16):
            centres = network.decode_anchors(network.eval()(images))[:, :2]
    assert (centres - expected[:, :2]).abs().max() < 0.5


def save_checkpoint(path, definition):
    """As Ultralytics releases them: a pickled, frozen, half-precision model with COCO's 80 classes."""
    tasks = import_ultralytics().tasks
    model = (tasks.SegmentationModel if "seg" in definition else tasks.DetectionModel)(definition, verbose=False)
    torch.save({"model": model.half().requires_grad_(False)}, path)
    return model.float()


def test_run_from_coco_shaped_checkpoint_trains_and_loads(tmp_path, phantoms):
    source = save_checkpoint(tmp_path / "coco.pt", "yolo11n-seg.yaml")
    network = YoloNetwork("yolo11n", pretrained=str(tmp_path / "coco.pt"))
    assert torch.equal(network.head.cv3[0][1][1].conv.weight, source.model[-1].cv3[0][1][1].conv.weight)
    assert [name for name, p in network.named_parameters() if not p.requires_grad] == ["yolo.model.23.dfl.conv.weight"]
    settings = ["model=yolo11n", "dataset=folder", f"dataset.root={phantoms}", "image_size=32", "trainer.max_epochs=1"]
    run_cli("train", *settings, f"model.pretrained={tmp_path / 'coco.pt'}", f"out={tmp_path}")
    with pytest.raises(InputError, match="not those of an unfused yolov8n"):
        YoloNetwork("yolov8n", pretrained=str(tmp_path / "coco.pt"))
    trainer = Trainer(max_steps=1, limit_val_batches=0, logger=False, enable_checkpointing=False)
    trainer.fit(YoloModule(network), LesionDataModule(load_dataset(phantoms), 32))
    trainer.save_checkpoint(tmp_path / "own.ckpt")
    (tmp_path / "coco.pt").unlink()
    assert YoloModule.load_from_checkpoint(tmp_path / "own.ckpt").ema_network.head.cv3[0][2].in_channels == 80
    assert Predictor.load(tmp_path / "default/yolo11n/folder/seed0")(make_box_mask()).mask.shape == (60, 80)


def test_coco_weights_are_downloaded_once_and_a_failure_names_the_remedy():
    with (
        mock.patch("torch.hub.download_url_to_file", side_effect=OSError("no route")),
        pytest.raises(InputError, match=r"yolov5nu\.pt cannot be loaded \(no route\)"),
    ):
        YoloNetwork("yolov5n")
    with mock.patch(
        "torch.hub.download_url_to_file", side_effect=lambda _, path: save_checkpoint(path, "yolov5n.yaml")
    ) as download:
        first, second = YoloNetwork("yolov5n"), YoloNetwork("yolov5n")
    assert [call.args[0].rpartition("/")[2] for call in download.call_args_list] == ["yolov5nu.pt"]
    assert torch.equal(first.yolo.model[4].cv1.conv.weight, second.yolo.model[4].cv1.conv.weight)


PROBE = """
import json, os, sys, cv2, torch, PIL.Image
import bus_seg.data.augmentation
from bus_seg.modules import YoloNetwork
traffic = []
def refuse(event, arguments):
    if event in ("socket.getaddrinfo", "socket.connect"):
        traffic.append(event)
        raise OSError
sys.addaudithook(refuse)
def get_state():
    return dict(os.environ), torch.save, PIL.Image.open, torch.get_num_threads(), cv2.getNumThreads()
before = get_state()
YoloNetwork("yolo11n", pretrained=False)
unchanged = get_state() == before
import albumentations
print(json.dumps([traffic, unchanged]))
"""


def test_imports_stay_offline_and_change_neither_process_nor_user_settings(tmp_path):
    environment = {k: v for k, v in os.environ.items() if k not in ("OMP_NUM_THREADS", "NO_ALBUMENTATIONS_UPDATE")}
    environment |= {"XDG_CONFIG_HOME": str(tmp_path)}
    output = subprocess.run([sys.executable, "-c", PROBE], env=environment, capture_output=True, text=True, check=True)
    assert json.loads(output.stdout) == [[], True]
    assert not (tmp_path / "Ultralytics").exists()


@pytest.mark.parametrize(("variant", "exported"), [("yolov5n", False), ("yolov8n", True), ("yolo11n", False)])
def test_sparse_head_gives_the_same_lesions(variant, exported, tmp_path):
    torch.manual_seed(0)
    module = YoloModule(YoloNetwork(variant, pretrained=False), ema_decay=0)
    image, geometry = torch.randint(256, (1, 1, 320, 384), dtype=torch.uint8), Geometry.create_identity(320, 384)
    with torch.no_grad():
        for layer in module.modules():
            if isinstance(layer, torch.nn.BatchNorm2d):
                layer.momentum = 1  # untrained statistics would make every anchor alike
        for level in module.network.head.cv3:
            level[-1].bias.fill_(-3)
        for level in module.network.head.cv2:
            level[-1].bias.copy_(-0.5 * torch.arange(16).repeat(4))  # small boxes
        module.network(torch.rand(2, 3, 320, 384))
        dense = [output[0].numpy() for output in module.eval()(image)]
    if exported:
        write_onnx(module, np.zeros((1, 1, 128, 192), np.uint8), tmp_path / "model.onnx", any_shape=True)
        runtimes = [OnnxRuntime(tmp_path / "model.onnx", engine) for engine in list_installed_engines()]
    else:
        runtimes = [TorchRuntime(module, "cpu")]
    scores = dense[0][4]
    for runtime, count in product(runtimes, (1, 2, 20)):
        decoder = Decoder("instance", np.sort(scores)[-count] - 1e-5)
        sparse = [output[0] for output in runtime(image.numpy(), partial(decoder.get_min_score, rejected=False))]
        expected, actual = decoder(dense, geometry), decoder(sparse, geometry)
        assert expected.mask.any()
        assert np.count_nonzero(expected.mask != actual.mask) <= 2
        assert count <= sparse[0].shape[1] < len(scores) / 10
