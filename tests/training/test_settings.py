"""Settings reach the run as typed, and its records describe what was done."""

import errno
from pathlib import Path
from unittest import mock

import pytest
import torch

from bus_seg.storage.run_directory import RunDirectory
from bus_seg.training.checkpoints import read_checkpoint
from bus_seg.training.hardware import resolve_trainer_options
from bus_seg.training.recipe import create_model
from tests.support import TINY, get_cli_error, read_summary, run_cli, write_pairs


@pytest.fixture
def train(tmp_path, monkeypatch):
    write_pairs(tmp_path / "clinic", 6)
    monkeypatch.chdir(tmp_path)
    return ["train", *TINY, "trainer.max_epochs=1", "dataset=folder", "dataset.root=clinic"]


def test_names_and_paths_are_taken_as_typed(train, other_scanner, tmp_path):
    (tmp_path / "2024_01").symlink_to(other_scanner)
    run_cli(*train, "out=o ${y}", "external=[2024_01]", "dataset.name=Klinik Süd (2024)", "augment.scanner=0.5")
    (run,) = (tmp_path / "o ${y}").glob("default/unet/*/seed0")
    assert read_summary(run)["trained_on"] == "Klinik Süd (2024)"
    assert len(read_summary(run)["datasets"]) == 2
    assert read_summary(run)["settings"]["augment"]["scanner"] == 0.5


def test_gradients_are_clipped_in_bfloat16(train, tmp_path):
    with mock.patch("torch.nn.utils.clip_grad_norm_", wraps=torch.nn.utils.clip_grad_norm_) as clip:
        run_cli(*train, "trainer.precision=bf16-mixed", "+trainer.gradient_clip_val=0.5")
    assert clip.call_args.args[-1] == 0.5


@pytest.mark.parametrize("deterministic", [True, False])
def test_deterministic_gpu_run_disables_cudnn_benchmark(deterministic):
    settings = {"accelerator": "auto", "devices": 1, "precision": "32-true", "deterministic": deterministic}
    with mock.patch("torch.cuda.is_available", return_value=True):
        assert resolve_trainer_options(settings)["benchmark"] != deterministic


def test_weights_of_another_network_are_refused(train, run):
    overrides = ["model=fast", f"model.pretrained={run / 'weights.safetensors'}", "trainer.max_epochs=1"]
    assert "cannot be loaded" in get_cli_error("train", *overrides, "dataset=folder", "dataset.root=clinic")


def test_methods_text_reports_no_threshold_rule_or_patient_ids_that_were_not_used(train, tmp_path):
    run_cli(*train, "model.normal_fp_target=0.1", "report=true")
    text = (tmp_path / "runs/default/report/methods.txt").read_text()
    assert "threshold set" not in text
    assert "No patient ids were known" in text


def test_job_starts_inside_a_slurm_allocation_of_several_tasks(train, tmp_path, monkeypatch):
    variables = {"JOB_ID": "7", "JOB_NAME": "sweep", "NTASKS": "8", "PROCID": "0", "LOCALID": "0", "NODEID": "0"}
    for name, value in variables.items():
        monkeypatch.setenv(f"SLURM_{name}", value)
    run_cli(*train)
    assert read_summary(tmp_path / "runs/default/unet/folder/seed0")["epochs"] == 1


def test_io_error_is_not_treated_as_a_corrupt_checkpoint(tmp_path):
    directory = RunDirectory(tmp_path)
    directory.checkpoint.write_bytes(b"half")
    assert read_checkpoint(directory) is None
    failing = mock.patch.object(Path, "read_bytes", side_effect=OSError(errno.EIO, "Input/output error"))
    with failing, pytest.raises(OSError, match="Input/output"):
        read_checkpoint(directory)


def test_normalization_uses_the_encoder_mean_and_std():
    assert create_model("accurate", pretrained=False, encoder="test_vit", second_encoder=None).statistics == (0.5, 0.5)


def test_standardization_excludes_padding():
    module = create_model("unet", pretrained=False, encoder="test_resnet", standardise=True)
    image = torch.randint(1, 255, (1, 1, 20, 32)).float()
    tissue = module._normalize_images(torch.nn.functional.pad(image, (0, 0, 6, 6)))[..., 6:-6, :]
    assert (tissue.mean().item(), tissue.std(correction=0).item()) == pytest.approx((0, 1), abs=1e-4)


def test_yolo_decodes_boxes_in_float32_under_bfloat16():
    module = create_model("yolo11n", pretrained=False).eval()
    with torch.no_grad(), torch.autocast("cpu", torch.bfloat16):
        anchors, _ = module(torch.zeros(1, 1, 32, 640, dtype=torch.uint8))
    centres = anchors[0, 0, :80]  # of the finest grid's first row; an untrained head reaches as far to either side
    assert centres.tolist() == pytest.approx(torch.arange(4, 640, 8).tolist(), abs=0.3)
    assert anchors.dtype == torch.float32
