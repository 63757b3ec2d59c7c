"""Jobs that joblib or submitit runs in other processes."""

import os
import signal
import subprocess
import sys
from unittest import mock

import pytest
from submitit.core.job_environment import SignalHandler

from bus_seg.storage.sweeps import read_jobs
from tests.support import TINY, get_cli_error, read_csv, read_summary, run_cli

CALLBACKS = """
import os, signal
from pathlib import Path

import cv2, torch
from pytorch_lightning import Callback


class RecordCores(Callback):
    def on_train_start(self, trainer, module):
        counts = os.process_cpu_count(), torch.get_num_threads(), cv2.getNumThreads()
        Path(trainer.default_root_dir, "cores.txt").write_text(str(counts))


class SendSignal(Callback):
    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        if trainer.current_epoch == 1 and batch_idx == 1:
            os.kill(os.getpid(), int(os.environ["TEST_SIGNAL"]))
"""


@pytest.fixture
def command(phantoms, tmp_path, monkeypatch):
    (tmp_path / "launcher_callbacks.py").write_text(CALLBACKS)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    return ["train", *TINY, "dataset=folder", f"dataset.root={phantoms}", "trainer.max_epochs=3"]


def add_callback(name):
    return f"+callbacks.test._target_=launcher_callbacks.{name}"


def test_parallel_jobs_divide_the_cores_and_never_write_the_same_run(command, tmp_path):
    environment = {key: value for key, value in os.environ.items() if key != "OMP_NUM_THREADS"}
    arguments = [*command, "launcher=joblib", "jobs_per_gpu=2", "workers=1", "seed=0,0,1", add_callback("RecordCores")]
    result = subprocess.run(
        [sys.executable, "-m", "bus_seg", *arguments],
        env=environment | {"PYTHON_CPU_COUNT": "2", "CUDA_VISIBLE_DEVICES": ""},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    lines = ("seed0: training", "seed0: finished earlier", "seed1: training", "job 3/3")
    assert [result.stderr.count(line) for line in lines] == [1, 1, 1, 1]
    assert [path.read_text() for path in tmp_path.rglob("cores.txt")] == ["(1, 1, 1)"] * 2


@pytest.mark.large
def test_killed_worker_is_reported_without_a_traceback(command, monkeypatch):
    monkeypatch.setenv("TEST_SIGNAL", str(signal.SIGKILL.value))
    arguments = [*command, "launcher=joblib", "jobs_per_gpu=2", "seed=0,1", add_callback("SendSignal")]
    result = subprocess.run([sys.executable, "-m", "bus_seg", *arguments], capture_output=True, text=True)
    assert result.returncode == 1
    assert "2 jobs failed" in result.stderr
    assert "Traceback" not in result.stderr


def test_submitit_runs_a_job(command, tmp_path):
    run_cli(*command, "hydra/launcher=submitit_local")
    assert read_summary(tmp_path / "runs/default/unet/folder/seed0")["epochs"] == 3
    assert list(tmp_path.glob("runs/.sweeps/*/.submitit/*/*_log.out"))


def test_rejected_submission_is_an_input_error(command):
    with mock.patch("submitit.AutoExecutor.map_array", side_effect=RuntimeError("sbatch: invalid partition")):
        message = get_cli_error(*command, "hydra/launcher=submitit_local")
    assert "sbatch: invalid partition\nNo job has run" in message


def test_timeout_signal_requeues_after_the_checkpoint_of_the_current_epoch(command, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("TEST_SIGNAL", str(signal.SIGUSR2.value))
    arguments = [*command, "checkpoint_seconds=3600", add_callback("SendSignal")]
    previous_handler = signal.signal(signal.SIGUSR2, lambda *_: SignalHandler._exit(mock.Mock()))
    try:
        with pytest.raises(AssertionError, match="-1"):
            run_cli(*arguments)
    finally:
        signal.signal(signal.SIGUSR2, previous_handler)
    (job,) = read_jobs(["runs"])
    assert job.status == "pending"
    run_cli(*arguments)
    assert "resuming after epoch 2" in capsys.readouterr().err
    assert len(read_csv(job.directory / "history.csv")) == 3
