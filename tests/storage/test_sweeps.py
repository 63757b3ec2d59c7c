"""Sweep records, written as `bus-seg train` writes them."""

import json
import shutil
from dataclasses import replace

import pytest

from bus_seg.core.errors import InputError
from bus_seg.storage.run_directory import FORMAT_VERSION
from bus_seg.storage.sweeps import JobRecord, JobStatus, SweepDirectory, read_jobs


def make_request(out, model, seed):
    return JobRecord(f"{model}{seed}", "default", model, "busi", seed, None, model, out / "default" / model / "busi")


def start_job(request, status, **files):
    directory = request.parent_directory / f"seed{request.seed}"
    directory.mkdir(parents=True, exist_ok=True)
    origin = {"experiment": "default", "model": request.model, "trained_on": "busi", "seed": request.seed, "fold": 0}
    origin |= {"format_version": FORMAT_VERSION, "settings": {"split": {"folds": None}}}
    (directory / "job.json").write_text(json.dumps(origin))
    for name, text in files.items():
        (directory / name.replace("_", ".")).write_text(text)
    return replace(request, status=status, directory=directory)


def get_statuses(*roots):
    return [f"{job.model}{job.seed} {job.status}" for job in read_jobs(roots)]


@pytest.fixture
def out(tmp_path):
    (tmp_path / "runs").mkdir()
    return tmp_path / "runs"


@pytest.fixture
def sweep(out):
    sweep = SweepDirectory.create(out)
    sweep.write_job(0, start_job(make_request(out, "unet", 0), JobStatus.FINISHED, summary_json="{}"))
    sweep.write_job(1, start_job(make_request(out, "unet", 1), JobStatus.FAILED, failure_txt="NaN loss\n\nTraceback"))
    sweep.write_job(2, start_job(make_request(out, "fast", 0), JobStatus.RUNNING))
    sweep.write_job(3, make_request(out, "fast", 1))
    return sweep


def test_job_is_running_only_while_its_process_holds_the_lock(sweep, out):
    with sweep.lock_job(2):
        assert get_statuses(out) == ["unet0 finished", "unet1 failed", "fast0 running", "fast1 pending"]
    errors = [job.error for job in read_jobs([out])]
    assert errors == [None, "NaN loss", "interrupted; repeat the command to resume", None]


def test_only_jobs_under_a_root_are_listed(sweep, out):
    assert get_statuses(out / "default/fast") == ["fast0 failed", "fast1 pending"]
    assert get_statuses(out / "default/fast/busi/seed0") == ["fast0 failed"]
    assert (
        len(get_statuses(out.parent)) == len(get_statuses(sweep.path)) == len(get_statuses(out, out / "default")) == 4
    )
    with pytest.raises(InputError, match="is not a directory"):
        read_jobs([out / "missing"])


def test_repeated_command_lists_each_job_once(sweep, out):
    repeat = SweepDirectory.create(out)
    for index, seed in enumerate((0, 1, 2)):
        repeat.write_job(index, make_request(out, "unet", seed))
    assert get_statuses(out) == ["unet0 finished", "unet1 pending", "fast0 failed", "fast1 pending", "unet2 pending"]


def test_records_survive_a_move_and_a_deleted_run_is_pending(sweep, out):
    moved = out.rename(out.with_name("moved"))
    assert read_jobs([moved])[0].directory == moved / "default/unet/busi/seed0"
    shutil.rmtree(moved / "default/unet/busi/seed0")
    assert get_statuses(moved)[0] == "unet0 pending"


def test_runs_without_a_record_are_listed(sweep, out):
    shutil.rmtree(out / ".sweeps")
    assert get_statuses(out) == ["fast0 failed", "unet0 finished", "unet1 failed"]
