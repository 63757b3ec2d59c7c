import re
import shutil
from unittest import mock
from zipfile import ZipFile

import cv2
import numpy as np
import pytest
import torch
import yaml
from PIL import Image
from pytorch_lightning import Callback

from bus_seg import InputError, Predictor
from tests.support import (
    TINY,
    get_cli_error,
    make_box_mask,
    make_speckle,
    read_csv,
    read_summary,
    run_cli,
    save_image,
    write_busi,
    write_pairs,
    write_uclm,
)

QUICK = [*TINY, "trainer.max_epochs=1"]


@pytest.fixture(scope="module")
def downloads(tmp_path_factory):
    root = tmp_path_factory.mktemp("März 2024_01, (a) ${x} it's")
    write_busi(root / "archive/anything")
    write_uclm(root / "BUS-UCLM Breast ultrasound/BUS-UCLM")
    return root


def test_sweep_over_downloads_writes_one_run_per_job(downloads, tmp_path):
    sweep = [
        "model=yolov5n,yolo11n",
        "model.pretrained=false",
        "model.nominal_batch=8",
        "-m",
        "dataset=busi,uclm",
        "external=[busi,uclm]",
    ]
    run_cli("train", *sweep, "image_size=32", "trainer.max_epochs=1", f"data_dir={downloads}", f"out={tmp_path}")
    runs = sorted(path.parent for path in tmp_path.rglob("summary.json"))
    names = [f"default/{model}/{data}/seed0" for model in ("yolo11n", "yolov5n") for data in ("busi", "uclm")]
    assert [run.relative_to(tmp_path).as_posix() for run in runs] == names
    assert (runs[0] / "split.csv").read_text() == (runs[2] / "split.csv").read_text()
    assert read_csv(runs[0] / "cases.csv").query("split == 'external'")["dataset"].tolist() == ["uclm"] * 18
    assert yaml.safe_load((runs[0] / "config.yaml").read_text())["dataset"]["root"] == str(downloads)
    expected = (
        "cases.csv config.yaml history.csv job.json masks.zip matches.csv model.json seen.npz split.csv summary.json"
    )
    assert sorted(path.name for path in runs[0].glob("[!.]*")) == [*expected.split(), "weights.safetensors"]
    assert len({path.stat().st_mode for path in runs[0].glob("[!.]*")}) == 1


def test_only_the_same_settings_and_data_reuse_a_run(tmp_path):
    data = write_busi(tmp_path / "data")
    command = ["train", *QUICK, "dataset=busi", f"out={tmp_path}"]
    parent = tmp_path / "default/unet/busi"
    run_cli(*command, f"data_dir={data}")
    summary_time = (parent / "seed0/summary.json").stat().st_mtime_ns
    run_cli(*command, f"data_dir={shutil.copytree(data, tmp_path / 'moved')}", "workers=1")
    assert len(list(parent.glob("seed*"))) == 1
    run_cli(*command, f"data_dir={data}", "optimizer.lr=0.1")
    save_image(data / "benign/benign (1)_mask.png", make_box_mask(x1=51))
    run_cli(*command, f"data_dir={data}")
    digest_name, typed_name = sorted(path.parent.name for path in parent.glob("seed0-*/summary.json"))
    assert re.fullmatch("seed0-[0-9a-f]{8}", digest_name)
    assert typed_name == "seed0-optimizer.lr=0.1"
    assert (parent / "seed0/summary.json").stat().st_mtime_ns == summary_time


class HeadEraser(Callback):
    """Zeroes the network's last layer before each validation from the fourth epoch on."""

    def on_validation_start(self, trainer, module):
        if trainer.current_epoch >= 3:
            module.network.head.weight.data.zero_()
            module.network.head.bias.data.fill_(-9)


def test_best_epoch_is_kept_and_early_stopping_ends_training(phantoms, tmp_path):
    settings = ["trainer.max_epochs=15", "optimizer.lr=0.01", "callbacks=early_stopping", "scheduler=constant"]
    eraser = f"+callbacks.eraser._target_={__name__}.HeadEraser"
    run_cli("train", *TINY, *settings, eraser, "dataset=folder", f"dataset.root={phantoms}", f"out={tmp_path / 'runs'}")
    run = tmp_path / "runs/default/unet/folder/seed0"
    history, result = read_csv(run / "history.csv"), read_summary(run)
    assert result["val_dice"] == pytest.approx(history["val_dice"].max())
    assert result["val_dice"] > 0.3 > history["val_dice"].iloc[-1]
    assert result["epochs"] == result["best_epoch"] + 3
    split = read_csv(run / "split.csv")
    split.assign(split=split["split"].replace({"test": "val", "val": "test"})).to_csv(tmp_path / "swapped.csv")
    run_cli("predict", run, phantoms, "--out", tmp_path / "masks")
    run_cli("score", phantoms, tmp_path / "masks", "--split", tmp_path / "swapped.csv", "--out", tmp_path / "out")
    # val_dice is computed at the network's image size, and `score` at the original size.
    assert read_summary(tmp_path / "out")["dice"] == pytest.approx(result["val_dice"], abs=0.03)


def test_new_external_set_is_scored_without_retraining(run, phantoms, other_scanner, downloads, tmp_path):
    copy = shutil.copytree(run, tmp_path / "default/unet/clinic/seed0")
    data = ["dataset=folder", "dataset.name=clinic", f"dataset.root={phantoms}", f"data_dir={downloads}"]
    with mock.patch("pytorch_lightning.Trainer.fit", side_effect=AssertionError):
        run_cli(
            "train", *TINY, *data, "trainer.max_epochs=12", "optimizer.lr=0.01", "external=[busi]", f"out={tmp_path}"
        )
    assert list(tmp_path.rglob("summary.json")) == [copy / "summary.json"]
    run_cli("evaluate", run, downloads / "archive", "--out", tmp_path / "alone")
    assert (
        read_summary(copy)["datasets"] == read_summary(run)["datasets"] | read_summary(tmp_path / "alone")["datasets"]
    )
    assert read_csv(copy / "cases.csv").query("dataset != 'busi'")["dice"].equals(read_csv(run / "cases.csv")["dice"])
    assert len(ZipFile(copy / "masks.zip").namelist()) == len(read_csv(run / "cases.csv")) + 12


class StepCounter(Callback):
    """Counts the training batches of all jobs, and fails when `count` reaches `limit`."""

    count, limit = 0, None

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        if StepCounter.count == StepCounter.limit:
            raise RuntimeError("interrupted")
        StepCounter.count += 1


@pytest.fixture
def counted_command(downloads, monkeypatch):
    monkeypatch.setattr(StepCounter, "count", 0)
    counter = f"+callbacks.counter._target_={__name__}.StepCounter"
    return ["train", *TINY, "dataset=uclm", f"data_dir={downloads}", "steps=15", "checkpoint_seconds=0", counter]


def test_steps_is_the_exact_batch_count_also_after_a_resume(counted_command, tmp_path, monkeypatch):
    whole, resumed = (tmp_path / name / "default/unet/uclm/seed0" for name in ("whole", "resumed"))
    run_cli(*counted_command, f"out={tmp_path / 'whole'}")
    assert StepCounter.count == 15
    monkeypatch.setattr(StepCounter, "limit", 15 + 5)
    assert "interrupted" in get_cli_error(*counted_command, f"out={tmp_path / 'resumed'}")
    StepCounter.limit = None
    run_cli(*counted_command, f"out={tmp_path / 'resumed'}")
    assert StepCounter.count in (30, 31)  # an epoch has one or two batches, and the interrupted one is repeated
    assert (whole / "weights.safetensors").read_bytes() == (resumed / "weights.safetensors").read_bytes()
    assert read_csv(whole / "history.csv")["train_loss"].equals(read_csv(resumed / "history.csv")["train_loss"])
    assert read_summary(whole)["steps"] == read_summary(resumed)["steps"] == 15


def test_max_epochs_overrides_steps_and_the_summary_describes_the_training(counted_command, tmp_path):
    run_cli(*counted_command, "trainer.max_epochs=2", "+trainer.check_val_every_n_epoch=2", f"out={tmp_path}")
    summary = read_summary(tmp_path / "default/unet/uclm/seed0")
    assert StepCounter.count == summary["steps"] == 4
    assert (summary["epochs"], summary["n_validations"], summary["stopped_early"]) == (2, 1, False)
    assert summary["optimizer"] == {"name": "AdamW", "lr": 0.001, "weight_decay": 0.01}


def test_image_combined_leave_one_out_and_kfold_splits(downloads, tmp_path):
    command = ["train", *QUICK, f"data_dir={downloads}", f"out={tmp_path}", "dataset=uclm"]
    run_cli(*command, "split=image", "name=image")
    image = tmp_path / "image/unet/uclm/seed0"
    assert read_summary(image)["n_leaked"] == read_csv(image / "cases.csv")["leaked"].sum() > 0
    run_cli(*command, "combine=[busi]", "name=both")
    assert set(read_csv(tmp_path / "both/unet/uclm+busi/seed0/split.csv").query("split == 'train'")["dataset"]) == {
        "uclm",
        "busi",
    }
    run_cli(*command, "split=leave_one_out", "combine=[busi,uclm]", "name=left")
    assert read_summary(tmp_path / "left/unet/busi/seed0")["datasets"]["uclm"]["n_lesion"] == 12
    run_cli(*command, "split=kfold", "split.folds=3", "fold=0,1,2", "name=folds", "report=true")
    assert read_csv(tmp_path / "folds/report/tables/leaderboard.csv")[
        ["Images", "Groups", "Seeds"]
    ].values.tolist() == [[12, 5, 1]]


def test_external_copy_of_a_training_image_is_excluded(tmp_path):
    write_busi(tmp_path / "data/busi")
    for name, seed in (("copy", 1), ("fresh", 77)):
        save_image(tmp_path / f"data/site/{name}.png", make_speckle(seed))
        save_image(tmp_path / f"data/site/{name}_mask.png", make_box_mask())
    run_cli("train", *QUICK, "dataset=busi", "external=[site]", f"data_dir={tmp_path / 'data'}", f"out={tmp_path}")
    run = tmp_path / "default/unet/busi/seed0"
    assert read_csv(run / "split.csv").set_index("id")["split"]["benign (1)"] != "test"
    assert read_csv(run / "cases.csv").query("dataset == 'site'")["id"].tolist() == ["fresh"]
    assert read_summary(run)["datasets"]["site"]["n_left_out"] == 1


def test_lexicon_experiment_trains_and_scores_label_maps(lexicon, tmp_path):
    data = ["dataset=folder", f"dataset.root={lexicon}", "class_weights={calcification:3}"]
    run_cli("train", "experiment=unet3plus_lexicon", *QUICK, *data, f"out={tmp_path}")
    run = tmp_path / "unet3plus_lexicon/unet/folder/seed0"
    assert np.shape(read_summary(run)["confusion"]) == (8, 8)
    assert "dice_calcification" in read_csv(run / "cases.csv")
    assert read_csv(run.parents[2] / "report/tables/pooled.csv")["Mean IoU"][0] == pytest.approx(
        read_summary(run)["pooled"]["mean_iou"]
    )
    run_cli("predict", run, lexicon, "--out", tmp_path / "masks")
    run_cli("score", lexicon, tmp_path / "masks", "--split", run / "split.csv", "--out", tmp_path / "score")
    assert np.abs(np.subtract(read_summary(tmp_path / "score")["confusion"], read_summary(run)["confusion"])).sum() < 50


def test_saved_run_cleans_screen_captures_and_returns_full_size_masks(phantoms, tmp_path):
    data = ["dataset=folder", f"dataset.root={phantoms}", "trainer.max_epochs=12", "optimizer.lr=0.01"]
    run_cli("train", *TINY, *data, "clean=true", f"out={tmp_path}")
    run = tmp_path / "default/unet/folder/seed0"
    best = read_csv(run / "cases.csv").sort_values("dice", ascending=False)["id"].iloc[0]
    scan, ground_truth = (
        np.pad(Image.open(phantoms / kind / f"{best}.png"), ((90, 60), (200, 120))) for kind in ("images", "masks")
    )
    mask = Predictor.load(run)(cv2.putText(scan, "LEFT 10:00", (10, 40), 0, 0.8, 255)).mask > 0
    assert 2 * (mask & (ground_truth > 0)).sum() / (mask.sum() + (ground_truth > 0).sum()) > 0.7


def test_user_network_needs_only_a_yaml_file(downloads, tmp_path):
    (tmp_path / "conf/model").mkdir(parents=True)
    network = "{_target_: torch.nn.Conv2d, in_channels: 3, out_channels: '${model.outputs}', kernel_size: 1}"
    (tmp_path / "conf/model/mine.yaml").write_text(f"defaults: [base/semantic, _self_]\nname: mine\nnetwork: {network}")
    settings = ["model=mine", "dataset=busi", "image_size=32", "trainer.max_epochs=1", f"data_dir={downloads}"]
    run_cli("train", "--config-dir", tmp_path / "conf", *settings, f"out={tmp_path}")
    run = tmp_path / "default/mine/busi/seed0"
    assert read_summary(run)["parameters"] == 4
    assert Predictor.load(run, trust=True)(make_speckle(0)).mask.shape == (60, 80)
    with pytest.raises(InputError, match=r"torch\.nn\.Conv2d"):
        Predictor.load(run)


@pytest.mark.parametrize(
    ("override", "cause"),
    [
        ("model=unet,unett", "no config 'model/unett'. Choose from: accurate"),
        ("dataset=busi,breast", "holds no breast dataset"),
        ("external=[ucml]", "'ucml'"),
        ("trainer.max_epoch=3", "trainer.max_epoch"),
        ("+trainer.max_epoch=3", "max_epoch"),
        ("+optimizer.learning_rate=3", "learning_rate"),
        ("image_size=32,big", "from 32 to 4096, got 'big'"),
        ("+max_epochs=3", "no setting 'max_epochs'"),
        ("+model.dropout=3", "no setting 'model.dropout'"),
        ("steps=0", "steps must be an integer of at least 1, got 0"),
        ("seed=-1", "seed must be an integer of at least 0, got -1"),
        ("model.normal_fp_target=1.5", "model.normal_fp_target must be in [0, 1) or null, got 1.5"),
        ("checkpoint_seconds=soon", "checkpoint_seconds must be a number of at least 0, got 'soon'"),
        ("init=gone", "gone"),
        ("fold=1", "needs split=kfold"),
        ("classes=[benign,cyst]", "['malignant']"),
        ("class_weights={cyst:2}", "class_weights must name classes among ['background', 'lesion'], got ['cyst']"),
        ("model.pretrained=gone.pt", "gone.pt"),
        ("model.encoder=resnet19", "got 'resnet19'"),
        ("unet", "key=value"),
    ],
)
def test_invalid_override_stops_the_sweep_before_any_job(downloads, tmp_path, override, cause):
    message = get_cli_error("train", "-m", *QUICK, "dataset=busi", override, f"data_dir={downloads}", f"out={tmp_path}")
    assert cause in message
    assert len(message.splitlines()) <= 2
    assert not any(tmp_path.iterdir())


def test_outputs_inside_a_dataset_are_not_read_as_data(tmp_path):
    write_pairs(tmp_path, 6)
    for seed in (0, 1):
        run_cli(
            "train", *QUICK, "dataset=folder", f"dataset.root={tmp_path}", f"seed={seed}", f"out={tmp_path / 'runs'}"
        )
        run_cli("predict", tmp_path / "runs/default/unet/folder/seed0", tmp_path, "--out", tmp_path / "predictions")
    assert len(read_csv(tmp_path / "runs/default/unet/folder/seed1/split.csv")) == 6
    assert len(list(tmp_path.glob("predictions/*.png"))) == 6


def test_error_names_the_corrupt_image(tmp_path):
    (write_busi(tmp_path) / "benign/benign (2).png").write_bytes(b"\x89PNG")
    message = get_cli_error("train", *QUICK, "dataset=busi", f"data_dir={tmp_path}", f"out={tmp_path / 'runs'}")
    assert "benign (2).png: is not a readable image" in message


@pytest.mark.large
def test_compilation_changes_the_loss_only_by_rounding(phantoms, tmp_path):
    graphs = torch._dynamo.utils.counters["stats"]
    for compiled in ("true", "false"):
        before = graphs["unique_graphs"]
        run_cli(
            "train",
            *QUICK,
            "dataset=folder",
            f"dataset.root={phantoms}",
            f"compile={compiled}",
            f"out={tmp_path / compiled}",
        )
        assert (graphs["unique_graphs"] > before) == (compiled == "true")
    first, second = (read_csv(path)["train_loss"][0] for path in tmp_path.rglob("history.csv"))
    assert first == pytest.approx(second, rel=0.01)
