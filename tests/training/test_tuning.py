"""Hyperparameter search, with real Optuna and real training."""

from unittest import mock

import pytest
from pytorch_lightning import Trainer

from bus_seg.storage.sweeps import read_jobs
from tests.support import TINY, get_cli_error, read_summary, run_cli

LEARNING_RATES = "optimizer.lr=tag(log,interval(3e-3,5e-2))"


@pytest.fixture
def command(phantoms, tmp_path):
    data = ["dataset=folder", f"dataset.root={phantoms}", "trainer.max_epochs=1"]
    return ["train", *TINY, *data, "hydra/sweeper=optuna", f"out={tmp_path}"]


def patch_fit(*errors):
    """Make successive calls of `Trainer.fit` raise `errors`; None trains."""
    remaining, real_fit = iter(errors), Trainer.fit

    def fit(*args, **kwargs):
        if error := next(remaining, None):
            raise error
        real_fit(*args, **kwargs)

    return mock.patch.object(Trainer, "fit", fit)


def test_search_survives_a_failure_resumes_and_tests_only_the_best_trial(command, other_scanner, tmp_path, capsys):
    arguments = [
        *command,
        LEARNING_RATES,
        "hydra.sweeper.n_trials=4",
        "trainer.max_epochs=4",
        f"external=['{other_scanner}']",
    ]
    with patch_fit(None, RuntimeError("diverged"), KeyboardInterrupt()), pytest.raises(AssertionError, match="130"):
        run_cli(*arguments)
    assert not list(tmp_path.rglob("cases.csv"))
    first_variants = [job.variant for job in read_jobs([tmp_path])]

    capsys.readouterr()
    run_cli(*arguments)
    output, jobs = capsys.readouterr(), read_jobs([tmp_path])
    assert [(job.trial, job.status) for job in jobs] == list(enumerate(["finished", "failed", "finished", "finished"]))
    assert [job.variant for job in jobs[:3]] == first_variants
    assert all(3e-3 <= float(job.overrides["optimizer.lr"]) <= 5e-2 for job in jobs)
    scores = {job.trial: read_summary(job.directory)["val_dice"] for job in jobs if job.status == "finished"}
    assert len(set(scores.values())) == 3
    best = jobs[max(scores, key=scores.get)]
    assert output.out == f"optimizer.lr={best.overrides['optimizer.lr']}\n"
    assert [path.parent for path in tmp_path.rglob("cases.csv")] == [best.directory]
    assert set(read_summary(best.directory)["datasets"]) == {"folder", "other"}

    with patch_fit(RuntimeError("a finished search must not train")):
        run_cli(*arguments)
    assert capsys.readouterr().out == output.out


def test_swept_seeds_are_averaged_and_not_searched(command, tmp_path, capsys):
    space = ["batch_size=range(8,17,8)", "loss=dice,hybrid", "model.ema_warmup=int(interval(3,5))"]
    run_cli(*command, *space, "seed=0,1", "hydra.sweeper.n_trials=1")
    jobs = read_jobs([tmp_path])
    assert [(job.trial, job.seed) for job in jobs] == [(0, 0), (0, 1)]
    assert jobs[0].overrides["batch_size"] in ("8", "16")
    assert jobs[0].overrides["model.ema_warmup"] in ("3", "4", "5")
    mean = sum(read_summary(job.directory)["val_dice"] for job in jobs) / 2
    assert f"with validation Dice {mean:.4f}" in capsys.readouterr().err
    assert len(list(tmp_path.rglob("cases.csv"))) == 2


def test_search_fails_if_every_trial_fails(command):
    with patch_fit(RuntimeError("diverged"), RuntimeError("diverged")):
        assert "All 2 trials failed" in get_cli_error(*command, LEARNING_RATES, "hydra.sweeper.n_trials=2")


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["seed=0,1"], "has no setting to search"),
        ([LEARNING_RATES, "hydra.sweeper.direction=minimize"], "must be maximize, got 'minimize'"),
        (["optimizer.lr=tag(log,interval(0,1))"], "is not a valid search space"),
        ([LEARNING_RATES, "+hydra.sweeper.trials=3"], "trials"),
    ],
)
def test_invalid_search_is_rejected(command, arguments, expected):
    assert expected in get_cli_error(*command, *arguments)


@pytest.mark.large
@pytest.mark.parametrize(
    "launcher", [["launcher=joblib", "jobs_per_gpu=2"], ["hydra/launcher=submitit_local", "hydra.sweeper.n_jobs=2"]]
)
def test_search_runs_under_a_launcher(command, tmp_path, launcher):
    run_cli(*command, *launcher, LEARNING_RATES, "hydra.sweeper.n_trials=2")
    jobs = read_jobs([tmp_path])
    assert [job.status for job in jobs] == ["finished", "finished"]
    best = max(jobs, key=lambda job: read_summary(job.directory)["val_dice"])
    assert [path.parent for path in tmp_path.rglob("cases.csv")] == [best.directory]
