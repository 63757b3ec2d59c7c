"""What every model config must do."""

import shutil
from pathlib import Path

import bus_seg.conf
import hydra
import numpy as np
import pytest
import torch
from PIL import Image
from pytorch_lightning import Trainer

from bus_seg import Predictor
from bus_seg.simulate.phantom import write_phantoms
from bus_seg.training.job import create_job
from tests.support import read_csv, read_summary, run_cli, save_image

SLICE_DETECTORS = {"fasterrcnn", "retinanet", "fcos"}
MODELS = sorted({path.stem for path in (Path(bus_seg.conf.__file__).parent / "model").glob("*.yaml")} - SLICE_DETECTORS)
# Exporting takes long, so only one model of each kind of output does it in the quick suite.
EXPORTED_ALWAYS = {"accurate", "fast", "yolo11n"}
LARGE = {
    "yolov5s",
    "yolov8s",
    "yolov8m",
    "yolov9e",
    "yolo11s",
    "yolo11m",
    "yolo11l",
    "yolo11x",
    "yolo26s",
    "accurate_large",
}
SAME_LOSS_AS_YOLO11 = {"yolov5n", "yolov8n", "yolov9c"}
LIGHT = ["model.encoder=test_resnet"]
OVERFIT = {
    "accurate": ["model.encoder=test_vit", "model.second_encoder=null", "optimizer.lr=0.005"],
    "fast": [*LIGHT, "model.ema_decay=0"],
    "unet": [*LIGHT, "+model.network.decoder_channels=[32,16,16,8,8]"],
    "unet3plus": [*LIGHT, "model.network.width=4"],
    "deeplabv3plus": [*LIGHT, "+model.network.decoder_channels=32"],
    "pspnet": [*LIGHT, "+model.network.psp_out_channels=16"],
    "fcn32s": LIGHT,
    "segnet": ["model.encoder=vgg11_bn", "image_size=32", "trainer.max_epochs=25"],
    **{
        name: ["model.nominal_batch=1", "image_size=128", "trainer.max_epochs=80"]
        for name in ("yolov5n", "yolov8n", "yolov9c", "yolo11n", "yolo26n")
    },
}


@pytest.fixture(scope="module")
def pool(tmp_path_factory):
    root = tmp_path_factory.mktemp("pool")
    write_phantoms(root, 30, seed=4)
    return root, read_csv(root / "manifest.csv").drop_duplicates("patient")


def write_dataset(root, source, rows, subsets):
    rows = rows.assign(id=[f"c{n}" for n in range(len(rows))], split=subsets)
    for row in rows.itertuples():
        save_image(root / row.label / f"{row.id}.png", Image.open(source / row.image))
        save_image(root / row.label / f"{row.id}_mask.png", Image.open(source / row.mask))
    rows[["id", "split"]].to_csv(root / "split.csv", index=False)
    return ["dataset=folder", f"dataset.root={root}", f"split.file={root / 'split.csv'}", "model.pretrained=false"]


def train_briefly(directory, pool, model, size, classes):
    """Three training images in batches of two: the last batch has one image, and one batch has no lesion."""
    source, rows = pool
    selected = rows.loc[[*rows.query("label == 'normal'").index[:2], *rows.query("label != 'normal'").index[:3]]]
    data = write_dataset(directory / "data", source, selected, ["train", "train", "train", "val", "test"])
    settings = [f"model={model}", f"image_size={size}", f"classes={classes}", "batch_size=2", "trainer.max_epochs=1"]
    run_cli("train", *data, *settings, "normal_share=null", f"out={directory}")
    return directory / "default" / model / "folder/seed0", np.array(Image.open(source / selected["image"].iloc[-1]))


def load_and_check(run, image):
    predictor = Predictor.load(run)
    mask = predictor(image).mask
    assert mask.shape == image.shape
    assert mask.max() <= len(read_summary(run)["classes"])
    assert np.count_nonzero(mask) == pytest.approx(read_csv(run / "cases.csv")["predicted_pixels"][0], abs=2)
    assert 0 < read_csv(run / "history.csv")["train_loss"][0] < np.inf
    return predictor


def mark_quick(models, among=MODELS):
    return [pytest.param(model, marks=() if model in models else pytest.mark.large) for model in among]


@pytest.mark.parametrize(
    ("size", "classes"), [pytest.param(96, "[lesion]", marks=pytest.mark.large), (97, "[benign,malignant]")]
)
@pytest.mark.parametrize("model", mark_quick(set(MODELS) - LARGE - EXPORTED_ALWAYS))  # the export's test checks as much
def test_trains_saves_and_loads(tmp_path, pool, model, size, classes):
    load_and_check(*train_briefly(tmp_path, pool, model, size, classes))
    shutil.rmtree(tmp_path)  # the suite's directories would otherwise take gigabytes


@pytest.mark.parametrize("model", mark_quick(EXPORTED_ALWAYS))
def test_exports(tmp_path, pool, model):
    run, image = train_briefly(tmp_path, pool, model, 97, "[benign,malignant]")
    run_cli("export", run, "--out", tmp_path / "export", "--float32")
    source, exported = load_and_check(run, image), Predictor.load(tmp_path / "export")
    square = source.card.preprocess(image)[0][None, None]
    for actual, expected in zip(exported.runtimes[0](square), source.runtimes[0](square), strict=True):
        assert np.isclose(actual, expected, rtol=0.01, atol=0.01).mean() > 0.995
    assert exported(image).mask.shape == image.shape
    shutil.rmtree(tmp_path)


@pytest.mark.parametrize("model", mark_quick(OVERFIT.keys() - SAME_LOSS_AS_YOLO11, among=OVERFIT))
def test_each_family_can_overfit(tmp_path, pool, model):
    source, rows = pool
    # The largest lesions: an untrained YOLO's boxes are 120 pixels wide, and a far smaller lesion gets no anchor.
    lesions = rows.iloc[np.argsort([-np.mean(Image.open(source / mask)) for mask in rows["mask"]])]
    data = write_dataset(tmp_path / "data", source, lesions.iloc[[0, 1, 2] * 3], np.repeat(["train", "val", "test"], 3))
    settings = [f"model={model}", "augment=none", "split.allow_leaks=true", "image_size=64", "trainer.max_epochs=50"]
    with hydra.initialize_config_module("bus_seg.conf", version_base="1.3"):
        job = create_job(hydra.compose("config", [*data, *settings, *OVERFIT[model]]))
    torch.manual_seed(0)
    module, epochs = job.recipe.module(), job.settings.trainer.max_epochs
    for layer in module.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.momentum = 0.5  # YOLO's 0.03 needs hundreds of steps to forget its starting statistics
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = Trainer(max_epochs=epochs, limit_val_batches=0, **quiet)
    trainer.fit(module, job.data)
    assert trainer.test(module, job.data)[0]["test/dice"] > 0.7
