"""DDP with two CPU processes."""

import os
import subprocess
import sys

import pytest
from pytorch_lightning import Trainer

from bus_seg import load_dataset
from bus_seg.datasets.splits import Split
from bus_seg.inference.card import ModelCard
from bus_seg.inference.torch_runtime import load_module
from bus_seg.storage.run_directory import RunDirectory
from bus_seg.training.recipe import Recipe
from tests.support import TINY, read_csv, read_summary, run_cli, write_pairs

DDP = ["trainer.devices=2", "trainer.accelerator=cpu", "batch_size=2"]


def test_each_case_of_uneven_subsets_is_scored_once(phantoms, tmp_path):
    rows = read_csv(phantoms / "manifest.csv")[["image", "label"]].sort_values("label", kind="stable")
    rows["image"] = rows["image"].str.removeprefix("images/")
    subsets = ["val"] * 3 + ["test"] * 5 + ["train"] * 40
    rows[["image"]].assign(split=subsets).to_csv(tmp_path / "split.csv", index=False)
    data = ["dataset=folder", f"dataset.root={phantoms}", f"split.file={tmp_path}/split.csv", "split.allow_leaks=true"]
    run_cli("train", "-m", *TINY, *data, *DDP, "trainer.max_epochs=4", "optimizer.lr=0.02", f"out={tmp_path}")
    run = tmp_path / "default/unet/folder/seed0"
    assert read_csv(run / "cases.csv")["id"].nunique() == len(read_csv(run / "cases.csv")) == 5
    module = load_module(RunDirectory(run), ModelCard.read(run / "model.json"))
    split = Split(file=str(tmp_path / "split.csv"), allow_leaks=True)
    datamodule = Recipe.load("unet", image_size=32).data(load_dataset(phantoms), split=split)
    (single_process,) = Trainer(accelerator="cpu", logger=False).validate(module, datamodule=datamodule)
    assert read_summary(run)["val_dice"] == pytest.approx(single_process["val/dice"], abs=1e-4)
    assert read_summary(run)["val_dice"] > 0.3


@pytest.fixture
def unlabelled_command(tmp_path):
    """Two epochs on masks without benign or malignant labels."""
    data = ["dataset=folder", f"dataset.root={write_pairs(tmp_path / 'data', 12)}", f"out={tmp_path / 'runs'}"]
    return ["train", *data, *DDP, "model.pretrained=false", "image_size=64", "trainer.max_epochs=2"]


@pytest.mark.large
def test_yolo_trains_with_1024_open_files_and_leaves_the_users_settings_alone(unlabelled_command, tmp_path):
    (home := tmp_path / "home").mkdir()
    environment = {key: value for key, value in os.environ.items() if not key.startswith(("YOLO_", "XDG_"))}
    (home / ".config").mkdir()  # without it, Ultralytics would fall back on /tmp
    limited = ["bash", "-c", 'ulimit -n 1024 && exec "$@"', "bash", sys.executable, "-m", "bus_seg"]
    result = subprocess.run(
        [*limited, *unlabelled_command, "model=yolo11n"],
        env=environment | {"HOME": str(home)},
        cwd=home,
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    assert read_summary(tmp_path / "runs/default/yolo11n/folder/seed0")["epochs"] == 2
    assert not list(home.rglob("Ultralytics"))


@pytest.mark.parametrize(
    "model",
    [
        pytest.param(["model=fast"], marks=pytest.mark.large, id="fast"),
        pytest.param(
            ["model=accurate", "model.encoder=test_resnet", "model.second_encoder=null"],
            marks=pytest.mark.large,
            id="accurate",
        ),
    ],
)
def test_model_with_a_malignancy_head_trains_without_pathology_labels(unlabelled_command, tmp_path, model):
    run_cli(*unlabelled_command, *model)
    (summary_file,) = tmp_path.glob("runs/default/*/folder/seed0/summary.json")
    assert read_summary(summary_file.parent)["epochs"] == 2


@pytest.mark.large
def test_user_network_with_an_unused_parameter_trains(unlabelled_command, tmp_path, monkeypatch):
    (tmp_path / "conf/model").mkdir(parents=True)
    (tmp_path / "conf/model/mine.yaml").write_text(
        "defaults: [base/semantic, _self_]\nname: mine\nnetwork: {_target_: unused_head.build_network}"
    )
    (tmp_path / "unused_head.py").write_text(
        "from torch import nn\n"
        "class Network(nn.Conv2d): pass\n"
        "def build_network():\n"
        "    network = Network(3, 1, 1)\n"
        "    network.unused_head = nn.Linear(1, 1)\n"
        "    return network\n"
    )
    monkeypatch.chdir(tmp_path)
    run_cli(*unlabelled_command, "--config-dir", "conf", "model=mine")
    assert read_summary(tmp_path / "runs/default/mine/folder/seed0")["epochs"] == 2
