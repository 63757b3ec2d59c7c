"""The record, the progress lines and the names of a sweep's jobs."""

import importlib
import json
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from unittest import mock

import pytest
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.plugins import Plugins
from pytorch_lightning import Trainer

from bus_seg.storage.sweeps import JobRecord, JobStatus, read_jobs
from bus_seg.training.launcher import count_parallel_jobs
from bus_seg.training.overrides import expand_override, split_override
from bus_seg.training.progress import estimate_remaining_seconds
from tests.support import TINY, get_cli_error, read_summary, run_cli, write_pairs

SWEEPER_PLUGIN = """
from hydra._internal.core_plugins.basic_sweeper import BasicSweeper

scores = []


class Sweeper(BasicSweeper):
    def sweep(self, arguments):
        scores.extend(result.return_value for result in super().sweep(arguments)[0])
"""


@pytest.fixture
def command(tmp_path, monkeypatch):
    write_pairs(tmp_path / "own", 6)
    monkeypatch.chdir(tmp_path)
    return ["train", *TINY, "trainer.max_epochs=1", "dataset=folder", "dataset.root=own"]


@pytest.mark.parametrize(
    ("argument", "expected"),
    [
        ("optimizer.lr=1e-3,0.010", ["1e-3", "0.010"]),
        ("optimizer.lr=choice(1e-3, 1e-2)", ["1e-3", "1e-2"]),
        ("++seed=range(3)", ["0", "1", "2"]),
        ("seed=sort(2,1)", ["1", "2"]),
        ("classes=['a','b'],['c']", ["[a,b]", "[c]"]),
        (r"name='a,\'b\' \${c}'", ["a,'b' ${c}"]),
    ],
)
def test_swept_values_keep_their_typed_spelling(argument, expected):
    override = OverridesParser.create().parse_override(argument)
    assert [split_override(line)[1] for line in expand_override(override)] == expected


def test_status_follows_an_interrupted_and_then_repeated_sweep(command, capsys):
    arguments = [*command, "optimizer.lr=1e-3,1e-2", "seed=0,1"]
    errors, snapshots, real_fit = [None, RuntimeError("bad batch"), KeyboardInterrupt()], [], Trainer.fit

    def fit(*args, **kwargs):
        snapshots.append([job.status for job in read_jobs(["runs"])])
        if error := errors.pop(0):
            raise error
        real_fit(*args, **kwargs)

    with mock.patch.object(Trainer, "fit", fit), pytest.raises(AssertionError, match="130"):
        run_cli(*arguments)
    assert snapshots[0] == ["running", "pending", "pending", "pending"]
    assert snapshots[2] == ["finished", "failed", "running", "pending"]
    log = capsys.readouterr().err
    assert "job 1/4: unet (optimizer.lr=1e-3) on folder, seed 0\n" in log
    assert "job 3/4: unet (optimizer.lr=1e-2) on folder, seed 0 (about " in log

    run_cli("status", "runs")
    assert capsys.readouterr().out.splitlines() == [
        "finished  default: unet (optimizer.lr=1e-3) on folder, seed 0",
        "failed    default: unet (optimizer.lr=1e-3) on folder, seed 1: RuntimeError: bad batch",
        "failed    default: unet (optimizer.lr=1e-2) on folder, seed 0: interrupted; repeat the command to resume",
        "pending   default: unet (optimizer.lr=1e-2) on folder, seed 1",
        "4 jobs: 1 finished, 2 failed, 1 pending",
    ]

    run_cli(*command, "seed=1", "optimizer.lr=0.01", "workers=0")  # the pending job, typed differently
    assert [job.status for job in read_jobs(["runs"])] == ["finished", "failed", "failed", "finished"]
    status = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "bus_seg", "status", "runs"], capture_output=True, text=True
    )
    assert status.stdout.endswith("4 jobs: 2 finished, 2 failed\n")
    assert not {line.split()[-1] for line in status.stderr.splitlines()} & {"torch", "hydra", "pandas"}


def test_experiment_preset_sweeps_and_typed_values_replace_its_own(command, tmp_path):
    (tmp_path / "conf/experiment").mkdir(parents=True)
    preset = "# @package _global_\nhydra: {sweeper: {params: {loss: 'dice,hybrid', seed: 'range(8)'}}}"
    (tmp_path / "conf/experiment/losses.yaml").write_text(preset)
    launcher = ["launcher=joblib", "hydra.launcher.n_jobs=1"]
    run_cli(*command, "--config-dir", "conf", "experiment=losses", "seed=3", *launcher)
    jobs = read_jobs(["runs"])
    assert [(job.variant, job.seed) for job in jobs] == [("unet (loss=dice)", 3), ("unet (loss=hybrid)", 3)]
    assert [json.loads((job.directory / "job.json").read_text())["variant"] for job in jobs] == [
        job.variant for job in jobs
    ]


def test_sweeper_plugin_receives_validation_scores_and_its_jobs_are_recorded(command, tmp_path, monkeypatch):
    (tmp_path / "hydra_plugins").mkdir()
    (tmp_path / "hydra_plugins/recording.py").write_text(SWEEPER_PLUGIN)
    monkeypatch.syspath_prepend(tmp_path)
    plugin = importlib.import_module("hydra_plugins.recording")
    Plugins.instance().register(plugin.Sweeper)
    run_cli(*command, "hydra.sweeper._target_=hydra_plugins.recording.Sweeper", "seed=3,4")
    jobs = read_jobs(["runs"])
    assert [(job.seed, job.status) for job in jobs] == [(3, "finished"), (4, "finished")]
    assert plugin.scores == [job.score for job in jobs] == [read_summary(job.directory)["val_dice"] for job in jobs]


def test_remaining_time_uses_each_models_mean_and_the_parallel_job_count():
    def make_job(model, status, seconds=None):
        job = JobRecord("key", "default", model, "busi", 0, None, model, Path())
        return replace(job, status=JobStatus(status), training_seconds=seconds)

    finished = [make_job("a", "finished", 10), make_job("a", "finished", 30), make_job("b", "finished", 80)]
    skipped, running = make_job("a", "finished"), make_job("b", "running")
    assert estimate_remaining_seconds([skipped, running], 5) is None
    jobs = [*finished, skipped, running, make_job("a", "pending"), make_job("c", "pending")]
    assert estimate_remaining_seconds(jobs, 7) == 80 + 20 + 40
    assert estimate_remaining_seconds([*jobs, running], 9) == (80 + 80 / 2 + 20 + 40 + 40) / 2


@pytest.mark.parametrize(("gpu_count", "devices", "expected"), [(0, 1, 3), (4, 1, 12), (4, 2, 6), (4, "auto", 3)])
def test_parallel_job_count_is_jobs_per_gpu_times_the_gpus(gpu_count, devices, expected):
    with mock.patch("torch.cuda.device_count", return_value=gpu_count):
        assert count_parallel_jobs(3, devices) == expected


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["optimizer.lr=interval(0.1,1)"], "Add hydra/sweeper=optuna"),
        (["launcher=joblib", "jobs_per_gpu=0"], "jobs_per_gpu must be an integer of at least 1, got 0"),
        (["+sede=1"], "There is no setting 'sede'"),
    ],
)
def test_invalid_sweep_is_rejected_before_any_job(command, tmp_path, arguments, expected):
    assert expected in get_cli_error(*command, *arguments)
    assert not list(tmp_path.rglob("job.json"))
