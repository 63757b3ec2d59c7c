import os

import pytest

from bus_seg.core.errors import InputError
from bus_seg.report.parallel import run_tasks


@pytest.fixture(autouse=True)
def allow_forking(monkeypatch):
    monkeypatch.setattr("os.process_cpu_count", lambda: 2)
    monkeypatch.setattr("threading.active_count", lambda: 1)


@pytest.mark.parametrize("parallel", [False, True])
def test_results_keep_the_order_of_the_tasks(parallel):
    results = run_tasks([lambda index=index: (index, os.getpid()) for index in range(5)], parallel)
    assert [index for index, _ in results] == [0, 1, 2, 3, 4]
    assert {process_id != os.getpid() for _, process_id in results} == {parallel}


def test_input_error_of_a_worker_reaches_the_caller():
    def fail():
        raise InputError("unknown column")

    with pytest.raises(InputError, match="unknown column"):
        run_tasks([fail], parallel=True)


def test_a_process_with_other_threads_does_not_fork(monkeypatch):
    monkeypatch.setattr("threading.active_count", lambda: 2)
    assert run_tasks([os.getpid], parallel=True) == [os.getpid()]
