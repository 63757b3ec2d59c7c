"""The name `pretrained`, with a small run in place of the bundled model."""

import shutil
from pathlib import Path

import pytest
from safetensors.torch import load_file, save_file

from bus_seg import InputError, Predictor
from bus_seg.datasets.training_index import TrainingIndex
from bus_seg.inference import runs
from tests.support import compute_dice, get_cli_error, read_csv, read_summary, run_cli

BUNDLED_FILES = ["model.json", "seen.npz", "weights.safetensors"]


@pytest.fixture(autouse=True)
def bundle(run, tmp_path, monkeypatch):
    (directory := tmp_path / "package/pretrained").mkdir(parents=True)
    shutil.copy(run / "model.json", directory)
    (directory / "seen.npz").write_bytes(TrainingIndex.load(run / "seen.npz").to_compact().to_bytes())
    weights = load_file(run / "weights.safetensors")
    half_weights = {name: tensor.half() if tensor.is_floating_point() else tensor for name, tensor in weights.items()}
    save_file(half_weights, directory / "weights.safetensors")
    monkeypatch.setattr(runs, "PRETRAINED_DIRECTORY", directory)
    monkeypatch.chdir(tmp_path)
    yield directory
    assert sorted(path.name for path in directory.iterdir()) == BUNDLED_FILES


def test_predict_and_evaluate_use_the_bundled_model(run, phantoms):
    run_cli("predict", "pretrained", min(phantoms.glob("images/*")), "--out", "masks")
    assert len(read_csv("masks/images.csv")) == 1
    run_cli("evaluate", "pretrained", phantoms)
    (directory,) = Path("evaluations/pretrained").iterdir()
    assert (
        read_csv(directory / "cases.csv")["id"].tolist()
        == read_csv(run / "cases.csv").query("split == 'test'")["id"].tolist()
    )
    assert read_summary(directory)["dice"] == pytest.approx(read_summary(run)["dice"], abs=0.005)


def test_bundled_model_exports_without_its_data(run, phantoms):
    assert "Omit --int8" in get_cli_error("export", "pretrained", "--out", "export", "--int8")
    run_cli("export", "pretrained", "--out", "export", "--float32")
    case_id = read_csv(run / "cases.csv").query("split == 'test'").sort_values("dice", ascending=False)["id"].iloc[0]
    masks = [Predictor.load(model)(phantoms / f"images/{case_id}.png").mask for model in ("export", "pretrained")]
    assert compute_dice(*masks) > 0.999


def test_local_directory_is_ambiguous_only_if_it_holds_a_run(run, bundle):
    Path("pretrained").mkdir()
    Path("pretrained/yolo11n-seg.pt").touch()
    assert runs.resolve_run("pretrained") == bundle
    shutil.copytree(run, "pretrained/seed0")
    for name in ("pretrained", Path("pretrained")):
        with pytest.raises(InputError, match="may mean the bundled model or the runs in"):
            Predictor.load(name)
    assert [member.path for member in runs.find_members("./pretrained")] == [Path("pretrained/seed0")]
    assert [member.path for member in runs.find_members(bundle)] == [bundle]


def test_init_starts_from_the_bundled_weights(bundle, other_scanner):
    data = ["dataset=folder", f"dataset.root={other_scanner}", "same_patients=false"]
    run_cli("train", "init=pretrained", *data, "steps=1", "optimizer.lr=0", "out=runs")
    (path,) = Path("runs").rglob("weights.safetensors")
    actual, expected = load_file(path), load_file(bundle / "weights.safetensors")
    assert actual.keys() == expected.keys()
    assert all((actual[name] - expected[name]).abs().max() < 1e-6 for name in expected)
