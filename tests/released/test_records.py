"""Runs and checkpoints of each released format, rebuilt from the text that `record.py` saved."""

import json
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file, save_file

from bus_seg import Predictor
from bus_seg.inference.card import ModelCard
from bus_seg.modules import SemanticModule, YoloModule
from bus_seg.training.image_job import ImageJob
from bus_seg.utils.specs import instantiate_spec
from tests.released import inputs
from tests.support import read_csv, read_summary, run_cli

RUNS = [(version, name) for version, runs in inputs.FINISHED.items() for name in runs]


@pytest.fixture
def record(version, tmp_path, monkeypatch):
    """Write the inputs and the text files of `version` to the working directory, and return its record."""
    record = json.loads(Path(__file__).with_name(f"version{version}.json").read_text())
    inputs.write_inputs(tmp_path)
    for name, text in record["files"].items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield record
    sys.modules.pop("released_net", None)


def restore_weights(record, name):
    run = Path(f"runs/default/{name}/folder/seed0")
    card = ModelCard.read(run / "model.json")
    state = instantiate_spec(card.module, classes=card.classes).inference_network.state_dict()
    save_file(inputs.generate_weights(state, record["runs"][name]["seed"]), run / "weights.safetensors")
    return run


def restore_checkpoint_object(values):
    if "tensor_shape" in values:
        return torch.full(values["tensor_shape"], 1.0)
    return {int(key) if key.isdigit() else key: value for key, value in values.items()}


def list_jobs():
    return sorted(Path("runs").rglob("job.json"))


@pytest.mark.parametrize(("version", "name"), RUNS)
def test_run_predicts_the_same_mask(record, name):
    mask = Predictor.load(restore_weights(record, name))("data/images/scan0.bmp").mask > 0
    # Another processor may round a pixel on the threshold differently.
    assert (mask != inputs.decode_mask(record["runs"][name]["mask"])).sum() <= 3


@pytest.mark.parametrize(("version", "name"), [run for run in RUNS if run[0] > 1])  # version 1 saved no arguments
def test_lightning_checkpoint_loads(record, name):
    weights, saved = load_file(restore_weights(record, name) / "weights.safetensors"), record["runs"][name]
    checkpoint = {
        "pytorch-lightning_version": json.loads(record["checkpoint"])["pytorch-lightning_version"],
        "hyper_parameters": json.loads(saved["hyper_parameters"]),
        "state_dict": {f"{prefix}.{key}": tensor for prefix in saved["prefixes"] for key, tensor in weights.items()},
    }
    torch.save(checkpoint, "user.ckpt")
    module = (YoloModule if name == "yolo11n" else SemanticModule).load_from_checkpoint("user.ckpt")
    torch.testing.assert_close(module.inference_network.state_dict(), weights, rtol=0, atol=0)


@pytest.mark.parametrize("version", [1, 2])
def test_finished_command_is_not_trained_again_and_shares_a_row_with_a_new_seed(record, version):
    jobs = list_jobs()
    with mock.patch.object(ImageJob, "validate_dry_run", side_effect=AssertionError("not recognised as finished")):
        for name, command in inputs.FINISHED[version].items():
            if (version, name) != (1, "accurate"):
                run_cli("train", *inputs.DATA, *command)
    assert list_jobs() == jobs
    run_cli("train", *inputs.DATA, *inputs.UNET, "seed=1")
    run_cli("report", "runs/default/unet", "--out", "report", "--no-images")
    assert read_csv("report/tables/matrix.csv")[["Model", "Seeds"]].values.tolist() == [["unet", 2]]


@pytest.mark.parametrize("version", [2])
def test_other_models_and_options_keep_their_run_directories(record):
    jobs = list_jobs()
    restore_weights(record, "unet")
    with (
        mock.patch.object(ImageJob, "validate_dry_run"),
        mock.patch.object(ImageJob, "run", return_value={"val_dice": 0.0}) as run,
    ):
        for name, command in inputs.REQUESTED.items():
            run_cli("train", *inputs.DATA, *command, f"name={name}", "report=false")
    assert (run.call_count, list_jobs()) == (11, jobs)


@pytest.mark.parametrize("version", [1, 2])
def test_interrupted_run_of_a_user_network_resumes_and_then_ignores_comments(record, version):
    run, jobs = Path("runs/default/mine/folder/seed0"), list_jobs()
    checkpoint = json.loads(record["checkpoint"], object_hook=restore_checkpoint_object)
    (first_epoch,) = checkpoint["callbacks"]["EpochKeeper"]["history"]
    torch.save(checkpoint, run / "resume.ckpt")
    run_cli("train", *inputs.DATA, *inputs.INTERRUPTED[version])
    history = read_csv(run / "history.csv")
    assert history["epoch"].tolist() == [1, 2]
    assert history["train_loss"][0] == pytest.approx(first_epoch["train_loss"], abs=1e-5)
    # The checkpoint's weights are all 1, and new ones would be at most 3 ** -0.5.
    assert load_file(run / "weights.safetensors")["weight"].min() > 0.99
    Path("released_net.py").write_text(inputs.USER_NETWORK.replace("version 1", "version 2"))
    run_cli("train", *inputs.DATA, *inputs.INTERRUPTED[version])
    assert (list_jobs(), read_summary(run)["epochs"]) == (jobs, 2)
