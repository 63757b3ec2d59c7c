"""Progress output, warnings, and thread pools for work that releases the global interpreter lock."""

import logging
import os
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor

from rich.console import Console
from rich.markup import escape
from rich.progress import track

LOG_INTERVAL_SECONDS = 15

emitted_warnings: set[str] = set()


def get_cpu_count() -> int:
    """Return the number of CPUs that this process may use, which on a cluster is fewer than the node has."""
    return os.process_cpu_count() or 1


def get_compute_thread_count() -> int:
    """Return the CPU count, limited by OMP_NUM_THREADS."""
    limit = os.environ.get("OMP_NUM_THREADS", "")
    return min(int(limit), get_cpu_count()) if limit.isdigit() and int(limit) else get_cpu_count()


def log_to_terminal() -> None:
    """Send the package's log messages, from level INFO, to standard error."""
    logger = logging.getLogger("bus_seg")
    logger.handlers, logger.propagate = [logging.StreamHandler()], False
    logger.setLevel(logging.INFO)


def warn_once(message: str) -> None:
    """Log a warning unless this command has already logged it, since every job of a sweep loads its datasets."""
    if message not in emitted_warnings:
        emitted_warnings.add(message)
        logging.getLogger(__name__).warning(message)


def track_progress[Item](items: Iterable[Item], description: str, total: int) -> Iterable[Item]:
    """Iterate over `total` `items`, with a progress bar on a terminal and occasional log lines otherwise."""
    console = Console(stderr=True)
    if console.is_terminal:
        return track(items, escape(description), total, console=console, transient=True)
    return _log_progress(items, description, total)


def _log_progress[Item](items: Iterable[Item], description: str, total: int) -> Iterator[Item]:
    """Log the progress every `LOG_INTERVAL_SECONDS`."""
    last_log_time = time.monotonic()
    for completed_count, item in enumerate(items):
        if time.monotonic() - last_log_time > LOG_INTERVAL_SECONDS:
            logging.getLogger(__name__).info("  %s: %d of %d", description, completed_count, total)
            last_log_time = time.monotonic()
        yield item


def map_in_threads[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item], description: str | None = None, max_workers: int = 16
) -> Iterable[Result]:
    """Apply `function` to `items` in a thread pool, and yield the results in order.

    Only a few results are pending at a time, so memory does not grow with the number of items.

    Args:
        function: Called once for each item.
        items: They must have a length if there is a `description`.
        description: The label of a progress bar, or None for no bar.
        max_workers: A limit on the thread count, which is at most the CPU count.
    """
    worker_count = min(get_cpu_count(), max_workers)

    def generate_results() -> Iterator[Result]:
        with ThreadPoolExecutor(worker_count) as pool:
            pending: deque[Future[Result]] = deque()
            for item in items:
                pending.append(pool.submit(function, item))
                if len(pending) > 2 * worker_count:
                    yield pending.popleft().result()
            while pending:
                yield pending.popleft().result()

    results = generate_results()
    return track_progress(results, description, len(items)) if description else results  # type: ignore[arg-type]
