"""Which directory a job writes to, what it is named, and when it is trained again."""

import json
import sys
from unittest import mock

import pytest

from bus_seg import Predictor, create_model, save_run
from bus_seg.training import job_datasets
from bus_seg.training.variants import Variant
from tests.support import (
    TINY,
    get_cli_error,
    make_box_mask,
    make_speckle,
    read_csv,
    read_summary,
    run_cli,
    save_image,
    write_pairs,
)

DATA = ["dataset=folder", "dataset.root=clinic", "trainer.max_epochs=1"]
USER_MODEL = ["--config-dir", "conf", "model=mine", "image_size=32", *DATA]
NETWORK = "import torch\ndef build():\n    return torch.nn.Conv2d(3, 1, 1)\n"


def forbid_training():
    return mock.patch("pytorch_lightning.Trainer.fit", side_effect=AssertionError("trained again"))


def list_names(directory):
    return sorted(path.parent.name for path in directory.glob("*/summary.json"))


def write_site(root, first_seed, count):
    for seed in range(first_seed, first_seed + count):
        save_image(root / f"images/{seed}.png", make_speckle(seed))
        save_image(root / f"masks/{seed}.png", make_box_mask())


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    write_pairs(tmp_path / "clinic", 6)
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def write_network(tmp_path, monkeypatch):
    """Return a function that writes the source of `model=mine` to the working directory."""
    (tmp_path / "conf/model").mkdir(parents=True)
    (tmp_path / "conf/model/mine.yaml").write_text(
        "defaults: [base/semantic, _self_]\nname: mine\nnetwork: {_target_: my_net.build}"
    )
    monkeypatch.setattr(sys, "path", [entry for entry in sys.path if entry not in ("", ".")])
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def write(source):
        (tmp_path / "my_net.py").write_text(source)
        sys.modules.pop("my_net", None)

    yield write
    sys.modules.pop("my_net", None)


def test_variant_keeps_only_recipe_keys_and_no_directories():
    typed = {"model": "unet", "seed": "1", "out": "/x", "logger.project": "p", "hydra/sweeper": "optuna"}
    typed |= {"optimizer.lr": "1e-3", "loss": "hybrid", "init": "/home/a/runs/base", "combine": "[/d/a,b/c]"}
    assert Variant(typed, ("seed", "optimizer.lr", "model", "loss")).to_record("unet") == {
        "variant": "unet (loss=hybrid, optimizer.lr=1e-3)",
        "overrides": {"combine": "[a,c]", "init": "base", "loss": "hybrid", "optimizer.lr": "1e-3"},
        "swept": ["loss", "optimizer.lr"],
    }


def test_variant_has_one_name_for_all_seeds_and_commands(tmp_path):
    parent = tmp_path / "runs/default/unet/folder"
    run_cli("train", *TINY, *DATA)
    weights_time = (parent / "seed0/weights.safetensors").stat().st_mtime_ns
    run_cli("train", *TINY, *DATA, "optimizer.lr=1e-3,1e-2")  # 1e-3 is the default
    run_cli("train", *TINY, *DATA, "optimizer.lr=0.01", "seed=1")
    run_cli("train", *TINY, *DATA, "augment=none")
    assert {name: read_summary(parent / name)["variant"] for name in list_names(parent)} == {
        "seed0": "unet (optimizer.lr=1e-3)",
        "seed0-optimizer.lr=1e-2": "unet (optimizer.lr=1e-2)",
        "seed1-optimizer.lr=1e-2": "unet (optimizer.lr=1e-2)",
        "seed0-augment=none": "unet",
    }
    assert (parent / "seed0/weights.safetensors").stat().st_mtime_ns == weights_time
    assert json.loads((parent / "seed0/job.json").read_text())["swept"] == ["optimizer.lr"]
    assert read_summary(parent / "seed0-augment=none")["overrides"]["augment"] == "none"


def test_sweep_loads_its_dataset_once(tmp_path):
    with mock.patch.object(job_datasets, "instantiate_spec", wraps=job_datasets.instantiate_spec) as load:
        run_cli("train", *TINY, *DATA, "seed=0,1", "test=false")
    assert load.call_count == 1


def test_only_a_code_change_in_the_user_module_makes_a_new_run(write_network, tmp_path):
    parent = tmp_path / "runs/default/mine/folder"
    write_network(NETWORK)
    run_cli("train", *USER_MODEL)
    write_network(
        '"""A module."""\nimport torch  # why\n\n\ndef build( ):\n  "Doc."\n  return (torch.nn.Conv2d(3,1,1,))\n'
    )
    with forbid_training():
        run_cli("train", *USER_MODEL)
    write_network(NETWORK.replace("1, 1)", "1, 3, padding=1)"))
    run_cli("train", *USER_MODEL)
    summaries = [read_summary(parent / name) for name in list_names(parent)]
    assert [summary["parameters"] for summary in summaries] == [4, 28]
    # A multiply-add for each of 3 or 27 weights, at each of 32 x 32 pixels.
    assert [summary["flops"] for summary in summaries] == [2 * 3 * 1024, 2 * 27 * 1024]


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("import torch\nimport einopz\n", ["No module named 'einopz'", "my_net.py, line 2"]),
        ("raise ImportError('needs a kernel.\\nRun make first.')", ["needs a kernel.\nRun make first."]),
        ("def build():\n    import einopz\n", ["No module named 'einopz'", "my_net.py, line 2"]),
        ("def build(:\n", ["SyntaxError", "my_net.py, line 1"]),
        ("import torch\n", ["my_net.build cannot be imported", "no attribute 'build'"]),
        (NETWORK.replace("(3,", "(1,"), ["model=mine fails on a 3-channel image with image_size=32", "RuntimeError"]),
    ],
)
def test_error_in_the_user_module_is_shown_before_any_job(write_network, tmp_path, source, expected):
    write_network(source)
    message = get_cli_error("train", *USER_MODEL)
    assert [phrase for phrase in expected if phrase not in message] == []
    assert not (tmp_path / "runs").exists()


def test_fine_tuned_run_stays_outside_the_base_directory(tmp_path):
    base = tmp_path / "runs/default/unet/folder"
    write_site(tmp_path / "hospital", 100, 6)
    run_cli("train", *TINY, *DATA)
    command = ["train", "dataset=folder", "dataset.root=hospital", "steps=1"]
    assert "Give `init` a run's directory, or another `out`" in get_cli_error(*command, "init=runs")
    run_cli(*command, f"init={base}", "seed=0,1")
    with forbid_training():
        run_cli(*command, f"init={base / 'seed0'}")
    assert (list_names(base), list_names(base.with_name("folder-fine-tuned"))) == (["seed0"], ["seed0", "seed1"])
    assert read_summary(base.with_name("folder-fine-tuned") / "seed0")["overlap_checked"]["images"]
    assert Predictor.load(base)(make_speckle(0)).mask.shape == (60, 80)


def test_fine_tuning_records_that_overlap_with_unknown_data_was_not_checked(tmp_path):
    save_run(create_model("unet", pretrained=False, encoder="test_resnet"), "unknown", image_size=32)
    write_site(tmp_path / "site", 100, 2)
    run_cli("train", "init=unknown", "dataset=folder", "dataset.root=clinic", "steps=1", "external=[site]")
    summary = read_summary(tmp_path / "runs/default/unknown/folder/seed0")
    checks = [record["overlap_checked"] for record in (summary, *summary["datasets"].values())]
    assert checks == [{"images": False, "patients": False}] * 3


def test_external_sets_with_one_directory_name_are_all_kept(tmp_path):
    for site, count in (("siteA", 2), ("siteB", 3), ("siteC", 4)):
        write_site(tmp_path / site / "test", 100 * count, count)
    run_cli("train", *TINY, *DATA, "external=[siteA/test]")
    with forbid_training():
        run_cli("train", *TINY, *DATA, "external=[siteB/test,siteC/test,siteA/test]")
    run = tmp_path / "runs/default/unet/folder/seed0"
    counts = read_csv(run / "cases.csv").query("split == 'external'")["dataset"].value_counts().to_dict()
    assert sorted(counts.values()) == [2, 3, 4]
    assert {name: read_summary(run)["datasets"][name]["n_lesion"] for name in counts} == counts


def test_run_without_test_is_scored_later_as_if_at_once(tmp_path):
    write_site(tmp_path / "site", 100, 2)
    command = ["train", *TINY, *DATA, "external=[site]", "optimizer.lr=0.03", "trainer.max_epochs=3"]
    later, at_once = (tmp_path / out / "default/unet/folder/seed0" for out in ("later", "at_once"))
    run_cli(*command, "out=later", "test=false")
    summary = read_summary(later)
    assert (summary["tested"], summary["datasets"], "dice" in summary) == (False, {}, False)
    assert not (later / "cases.csv").exists()
    with forbid_training():
        run_cli(*command, "out=later")
    run_cli(*command, "out=at_once")
    assert (later / "cases.csv").read_text() == (at_once / "cases.csv").read_text()
    summaries = [read_summary(run) for run in (later, at_once)]
    for summary in summaries:
        assert list(summary.pop("seconds")) == ["start", "training", "threshold", "scoring"]
        del summary["latency_ms"], summary["training_seconds"]
    assert summaries[0] == summaries[1]
