"""Sweeps that are killed, or in which some jobs fail."""

import errno
import gc
import hashlib
import signal
import subprocess
import sys
import time
from unittest import mock

import pytest
import torch
from pytorch_lightning import LightningModule, Trainer

from bus_seg.storage.sweeps import read_jobs
from tests.support import TINY, get_cli_error, read_csv, run_cli

YOLO = ["model=yolo26n", "model.pretrained=false", "image_size=32", "batch_size=8", "augment.close_mosaic=1"]
DROPOUT = ["model=unet3plus", "model.encoder=test_resnet", "model.network.width=4", *TINY[3:], "model.ema_decay=0.9"]


@pytest.fixture
def data(phantoms):
    return ["dataset=folder", f"dataset.root={phantoms}", "trainer.max_epochs=4", "checkpoint_seconds=0"]


def read_outputs(output_directory):
    """Return the training losses and the digests of the result files."""
    names = ("cases.csv", "matches.csv", "weights.safetensors")
    digests = {
        path.relative_to(output_directory): hashlib.sha256(path.read_bytes()).digest()
        for name in names
        for path in output_directory.rglob(name)
    }
    assert digests
    return [read_csv(path)["train_loss"].tolist() for path in output_directory.rglob("history.csv")], digests


@pytest.mark.parametrize("model", [YOLO, DROPOUT], ids=["yolo", "semantic"])
def test_killed_and_resumed_run_equals_an_uninterrupted_run(data, tmp_path, model):
    run_cli("train", *model, *data, f"out={tmp_path / 'reference'}")
    process = subprocess.Popen([sys.executable, "-m", "bus_seg", "train", *model, *data, f"out={tmp_path / 'killed'}"])
    while process.poll() is None and not any(tmp_path.glob("killed/*/*/*/seed0/history.csv")):
        time.sleep(0.01)
    process.kill()
    assert process.wait() == -signal.SIGKILL
    (job,) = read_jobs([tmp_path / "killed"])
    assert job.error.startswith("interrupted")
    history = read_csv(job.directory / "history.csv")
    assert len(history) < 4
    run_cli("train", *model, *data, f"out={tmp_path / 'killed'}", "workers=2")
    assert read_csv(job.directory / "history.csv")["seconds"][0] == history["seconds"][0]  # epoch 1 was not repeated
    assert read_outputs(tmp_path / "killed") == read_outputs(tmp_path / "reference")


@pytest.mark.parametrize("fault", ["full disk", "corrupt checkpoint", "scoring error"])
def test_fault_does_not_change_the_result(data, tmp_path, fault):
    run_cli("train", *TINY, *data, f"out={tmp_path / 'reference'}")
    real_save, run = torch.save, tmp_path / "faulty/default/unet/folder/seed0"

    def save_until_disk_is_full(checkpoint, file):
        if checkpoint["epoch"] < 2:
            return real_save(checkpoint, file)
        file.write(b"truncated")
        raise OSError(errno.ENOSPC, "No space left on device")

    if fault == "scoring error":
        patch = mock.patch("bus_seg.evaluation.results.score_case", side_effect=OSError("No space left on device"))
    else:
        patch = mock.patch("torch.save", save_until_disk_is_full)
    with patch:
        assert "No space left" in get_cli_error("train", *TINY, *data, f"out={tmp_path / 'faulty'}")
    epoch_seconds = read_csv(run / "history.csv")["seconds"].tolist()
    if fault == "corrupt checkpoint":
        (run / "resume.ckpt").write_bytes((run / "resume.ckpt").read_bytes()[:5000])
    run_cli("train", *TINY, *data, f"out={tmp_path / 'faulty'}")
    assert read_outputs(tmp_path / "faulty") == read_outputs(tmp_path / "reference")
    if fault != "corrupt checkpoint":
        assert read_csv(run / "history.csv")["seconds"].tolist()[: len(epoch_seconds)] == epoch_seconds
    assert not (run / "failure.txt").exists()


def test_failed_job_stops_no_other_and_jobs_release_their_memory(data, tmp_path):
    def count_live_objects():
        return sum(issubclass(type(value), (Trainer, LightningModule)) for value in gc.get_objects())

    gc.collect()
    initial_count = count_live_objects()
    message = get_cli_error("train", *TINY, *data, "optimizer.lr=1e30,0.001,0.002", "report=true", f"out={tmp_path}")
    assert "seed0-optimizer.lr=1e30: FloatingPointError" in message
    assert len(list(tmp_path.rglob("summary.json"))) == 2
    (state,) = read_csv(tmp_path / "default/report/tables/absent.csv")["State"]
    assert state.startswith("failed: FloatingPointError")
    assert count_live_objects() <= initial_count


@pytest.mark.parametrize("error", [torch.OutOfMemoryError("out of memory"), SystemExit("aborted")])
def test_out_of_memory_error_or_exit_fails_only_its_job(data, tmp_path, error):
    errors, real_fit = [error], Trainer.fit

    def fit(*args, **kwargs):
        if errors:
            raise errors.pop()
        real_fit(*args, **kwargs)

    with mock.patch.object(Trainer, "fit", fit):
        assert str(error) in get_cli_error("train", *TINY, *data, "seed=0,1", f"out={tmp_path}")
    assert [path.parent.name for path in tmp_path.rglob("summary.json")] == ["seed1"]
