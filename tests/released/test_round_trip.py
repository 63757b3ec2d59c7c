"""Runs, exports, checkpoints and programs that each release's own code writes, taken from git history."""

import re
import shutil
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from PIL import Image

from bus_seg.modules import SemanticModule
from tests.released.inputs import FINISHED, run_released_script
from tests.support import TINY, read_csv, read_summary, run_cli, save_image

UNET = [*TINY, "trainer.max_epochs=6", "optimizer.lr=0.01", "model.standardise=true", "model.confidence=0.6"]
EXTRA_OVERRIDES = ["trainer.max_epochs=2", "model.confidence=0.001"]
ABUS = ["experiment=abus", "dataset.root=volumes", "image_size=64", "trainer.max_epochs=1", "report=false"]
ABUS += ["abus.classifier_epochs=1", "abus.samples_per_lesion=2", "abus.spacing=[2,1,1]"]
CLI_SCRIPT = """
import sys
from unittest import mock
from pytorch_lightning import Trainer
from bus_seg.cli.main import main

def run_cli(*arguments):
    sys.argv[1:] = arguments
    try:
        main()
    except SystemExit as stop:
        return stop.code

def save_and_stop(trainer, path, save=Trainer.save_checkpoint, **options):
    save(trainer, path, **options)
    raise RuntimeError("interrupted")

for command in {commands!r}:
    assert not run_cli(*command), command
with mock.patch.object(Trainer, "save_checkpoint", save_and_stop):
    run_cli(*{interrupted!r})
"""
DETECT_SCRIPT = """
from pathlib import Path
Path("detected_volume.txt").write_text(volume := str(min(Path("volumes").rglob("*.nrrd"))))
assert not run_cli("detect", str(next(Path().glob("abus_runs/abus/*/*/seed0"))), volume, "--out", "detections")
"""
# A user's network around one of the package's, with the user's own loss, which `save_run` pickles.
PYTHON_SCRIPT = """
import torch
from bus_seg import load_dataset, save_run
from bus_seg.data import LesionDataModule
from bus_seg.modules import SemanticModule
from bus_seg.networks import UNet

class Wrapper(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = UNet(outputs=1, width=4)

    def forward(self, images):
        logits = self.inner(images)
        return logits - logits.mean(dim=(2, 3), keepdim=True)  # so that the mask is neither empty nor full

data = LesionDataModule(load_dataset("clinic"), image_size=32, batch_size=4)
for name, network in (("checkpoint", UNet(outputs=1, width=4)), ("pickled", Wrapper())):
    optimizer = lambda groups: torch.optim.Adam(groups, lr=0.01)
    module = SemanticModule(network, loss=torch.nn.BCEWithLogitsLoss(), optimizer=optimizer, ema_decay=0.5)
    trainer = Trainer(max_epochs=1, logger=False, enable_checkpointing=False, enable_progress_bar=False)
    trainer.fit(module, data)
    trainer.save_checkpoint(f"{name}.ckpt")
    images = torch.randint(255, (2, 1, 32, 32), dtype=torch.uint8)
    torch.save((images, module.eval()(images)[0].detach()), f"{name}_output.pt")
save_run(module, "models/pickled", data=data)
assert not run_cli("predict", "models/pickled", "other", "--trust", "--out", "masks/pickled")
"""

pytestmark = [pytest.mark.xdist_group("released"), pytest.mark.large]
only_version_2 = pytest.mark.parametrize("version", [2], indirect=True)


def list_commands(version):
    """Return the overrides of each model that the release trains, by name."""
    others = {name: [*overrides, *EXTRA_OVERRIDES] for name, overrides in FINISHED[version].items()}
    return {
        name: [*overrides, "dataset=folder", "dataset.root=clinic"]
        for name, overrides in (others | {"unet": UNET}).items()
    }


def read_masks(directory):
    return np.concatenate([np.ravel(Image.open(path)) for path in sorted(directory.glob("*_mask.png"))])


@pytest.fixture(scope="module", params=[1, 2])
def version(request):
    return request.param


@pytest.fixture(scope="module")
def release_directories():
    return {}


@pytest.fixture
def released(version, release_directories, phantoms, other_scanner, tmp_path_factory, monkeypatch):
    """The working directory, in which the release has run its commands."""
    if version not in release_directories:
        root = tmp_path_factory.mktemp("released")
        shutil.copytree(phantoms, root / "clinic")
        shutil.copytree(other_scanner, root / "other")
        models = list_commands(version)
        commands = [["train", *overrides] for overrides in models.values()]
        commands += [["predict", f"runs/default/{m}/folder/seed0", "other", "--out", f"masks/{m}"] for m in models]
        commands += [
            ["export", "runs/default/unet/folder/seed0", "--out", "models/export"],
            ["predict", "models/export", "other", "--out", "masks/export"],
            ["evaluate", "models/export", "other", "--out", "scores"],
            ["simulate", "abus", "--out", "volumes", "--cases", "8"],
            ["train", *ABUS, "out=abus_runs"],
        ]
        script = CLI_SCRIPT.format(commands=commands, interrupted=["train", *models["yolo11n"], "out=interrupted"])
        script += DETECT_SCRIPT + (PYTHON_SCRIPT if version == 2 else "")
        if not run_released_script(version, root, script):
            pytest.skip("This checkout has no git history. test_records.py covers the migrations.")
        assert read_summary(root / "scores")["format_version"] == version
        release_directories[version] = root
    monkeypatch.chdir(release_directories[version])
    return release_directories[version]


def test_runs_and_exports_give_the_same_masks(released, version, tmp_path):
    models = {name: f"runs/default/{name}/folder/seed0" for name in FINISHED[version]}
    for name, model in (models | {path.name: path for path in released.glob("models/*")}).items():
        run_cli("predict", model, "other", "--out", tmp_path / name, *(["--trust"] if name == "pickled" else []))
        expected = read_masks(released / "masks" / name)
        assert expected.any(), name
        assert np.array_equal(read_masks(tmp_path / name), expected), name


def test_finished_runs_are_skipped_and_are_reported_with_new_ones(released, version, tmp_path):
    runs, commands = shutil.copytree("runs", tmp_path / "runs"), list_commands(version)
    with mock.patch("pytorch_lightning.Trainer.fit", side_effect=AssertionError):
        for name in set(commands) - ({"accurate"} if version == 1 else set()):
            run_cli("train", *commands[name], "external=[other]", f"out={runs}")
    expected_dice = read_summary(released / "scores")["dice"]
    scores = read_summary(runs / "default/unet/folder/seed0")["datasets"]["other"]
    assert scores["dice"] == pytest.approx(expected_dice, abs=1e-3)
    run_cli("train", *commands["yolo11n"], "seed=1", f"out={runs}")
    run_cli("report", runs, "--out", tmp_path / "report")
    seed_counts = read_csv(tmp_path / "report/tables/matrix.csv").set_index("Model")["Seeds"].to_dict()
    assert seed_counts == dict.fromkeys(commands, 1) | {"yolo11n": 2}
    assert (tmp_path / "report/figures/cases_1.png").exists()


def test_interrupted_run_resumes(released, version, tmp_path):
    out = shutil.copytree("interrupted", tmp_path / "runs")
    run = out / "default/yolo11n/folder/seed0"
    (first_epoch,) = torch.load(run / "resume.ckpt")["callbacks"]["EpochKeeper"]["history"]
    run_cli("train", *list_commands(version)["yolo11n"], f"out={out}")
    history = read_csv(run / "history.csv")
    assert history["epoch"].tolist() == [1, 2]
    assert history["seconds"][0] == first_epoch["seconds"]


def test_abus_run_is_skipped_and_gives_the_same_detections(released, tmp_path):
    out = shutil.copytree("abus_runs", tmp_path / "runs")
    (run,) = out.glob("abus/*/*/seed*")
    with mock.patch("pytorch_lightning.Trainer.fit", side_effect=AssertionError):
        run_cli("train", *ABUS, f"out={out}")
    assert list(out.glob("abus/*/*/seed*")) == [run]
    run_cli("detect", run, Path("detected_volume.txt").read_text(), "--out", tmp_path / "detections")
    expected, actual = (read_csv(root / "detections/detections.csv") for root in (released, tmp_path))
    assert actual["probability"].tolist() == pytest.approx(expected["probability"].tolist(), abs=1e-3)


def test_export_excludes_its_training_data_and_mirrored_copies(released, tmp_path):
    run_cli("evaluate", "models/export", "clinic", "--out", tmp_path / "scores")
    test_cases = read_csv("runs/default/unet/folder/seed0/cases.csv")
    assert read_csv(tmp_path / "scores/cases.csv")["id"].tolist() == test_cases["id"].tolist()
    first_ids = read_csv("runs/default/unet/folder/seed0/split.csv").groupby("split")["id"].first()
    for subset in ("train", "test"):
        for kind in ("images", "masks"):
            image = Image.open(f"clinic/{kind}/{first_ids[subset]}.png")
            save_image(tmp_path / "data" / kind / f"{subset}.png", image.transpose(Image.Transpose.FLIP_LEFT_RIGHT))
    run_cli("evaluate", "models/export", tmp_path / "data", "--out", tmp_path / "mirrored")
    assert read_csv(tmp_path / "mirrored/cases.csv")["id"].tolist() == ["test"]


@only_version_2
def test_lightning_checkpoint_gives_the_same_output(released):
    images, expected = torch.load("checkpoint_output.pt")
    torch.testing.assert_close(SemanticModule.load_from_checkpoint("checkpoint.ckpt").eval()(images)[0], expected)


@only_version_2
def test_program_of_the_released_manual_runs(released, tmp_path, monkeypatch):
    (tmp_path / "my_images").symlink_to(released / "clinic")
    (tmp_path / "my_run").symlink_to(released / "runs/default/unet/folder/seed0")
    monkeypatch.chdir(tmp_path)
    names = {}
    exec(
        "\n".join(re.findall(r"```python\n(.*?)```", (released / ".code/docs/python.md").read_text(), re.DOTALL)), names
    )
    assert names["dice"].compute().item() == pytest.approx(names["trainer"].callback_metrics["test/dice"].item())
