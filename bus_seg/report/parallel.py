"""Execution of the report's tasks on several cores. Matplotlib holds the GIL, so threads would not help."""

import multiprocessing
import os
import sys
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import Any

from threadpoolctl import threadpool_limits

MAX_WORKERS = 4

_tasks: Sequence[Callable[[], Any]] = ()


def run_tasks[Result](tasks: Sequence[Callable[[], Result]], parallel: bool) -> list[Result]:
    """Return the result of each task.

    Args:
        tasks: Functions with picklable results, slowest first.
        parallel: Use forked processes, which inherit the loaded results, if forking is safe. Otherwise the tasks run
            in this process.
    """
    worker_count = min(os.process_cpu_count() or 1, MAX_WORKERS)
    is_safe = sys.platform == "linux" and threading.active_count() == 1 and not multiprocessing.current_process().daemon
    if not parallel or not is_safe or worker_count == 1:
        return [task() for task in tasks]
    with ProcessPoolExecutor(worker_count, multiprocessing.get_context("fork"), _start_worker, (tasks,)) as pool:
        return list(pool.map(_run_task, range(len(tasks))))


def _start_worker(tasks: Sequence[Callable[[], Any]]) -> None:
    global _tasks
    _tasks = tasks
    threadpool_limits(1)  # idle BLAS threads spin on the cores of the other workers


def _run_task(index: int) -> Any:
    return _tasks[index]()
