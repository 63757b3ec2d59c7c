"""Helpers of the benchmarks. Each side runs in a new process, so that it has its own imports and peak memory."""

import json
import os
import resource
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from multiprocessing import get_context
from pathlib import Path
from typing import Any, NamedTuple


class Timing(NamedTuple):
    """One side's duration, a remark for its table cell, and its peak memory."""

    seconds: float
    note: str = ""
    megabytes: float = 0.0


@dataclass(frozen=True)
class Setup:
    """The arguments of `experiments.speed.run`. The last four are run directories."""

    busi: Path
    output_directory: Path
    threads: int
    device: str
    yolo: Path | None
    fast: Path | None
    accurate: Path | None
    abus: Path | None


def time_command(*arguments: object) -> Timing:
    """Time `bus-seg` with `arguments`."""
    return time_program(sys.executable, "-m", "bus_seg", *arguments)


def time_program(*arguments: object) -> Timing:
    """Time the command line `arguments`, and exit if it fails."""
    start = time.perf_counter()
    _, status, usage = os.wait4(subprocess.Popen(list(map(str, arguments)), stdout=sys.stderr).pid, 0)
    if status:
        sys.exit(f"Failed: {arguments}")
    return Timing(time.perf_counter() - start, "", usage.ru_maxrss / 1024)


def run_in_subprocess(function: Callable[..., Any], *arguments: Any) -> Any:
    """Return `function(*arguments)` from a new process. A `Timing` gets that process's peak memory."""
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(_call_and_measure_memory, function, *arguments).result()


def _call_and_measure_memory(function: Callable[..., Any], *arguments: Any) -> Any:
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # the table alone goes to standard output
    result, peak = function(*arguments), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    return result._replace(megabytes=peak) if isinstance(result, Timing) else result


def time_alternately(sides: Mapping[str, Callable[[], Timing]], rounds: int) -> dict[str, Timing]:
    """Return the median of each of `sides` over `rounds`. They alternate, since a shared machine's speed drifts."""
    timings = [{name: side() for name, side in sides.items()} for _ in range(rounds)]
    return {name: statistics.median_low(timing[name] for timing in timings) for name in sides}


def measure_median_seconds(function: Callable[[Any], object], items: Iterable[Any]) -> float:
    """Return the median duration of `function` over `items`."""
    seconds = []
    for item in items:
        start = time.perf_counter()
        function(item)
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds)


def print_row(description: str, timing: Timing, peer: Timing | None = None) -> None:
    """Print a Markdown row with `description`, `timing`, the `peer`'s timing and their ratio."""
    ratio = f"{peer.seconds / timing.seconds:.2f}x" if peer else ""
    print(f"| {description} | {_format_cell(timing)} | {_format_cell(peer) if peer else ''} | {ratio} |", flush=True)


def _format_cell(timing: Timing) -> str:
    duration = f"{timing.seconds:.1f} s" if timing.seconds >= 1 else f"{1000 * timing.seconds:.3g} ms"
    return ", ".join(filter(None, [duration, timing.megabytes and f"{timing.megabytes:,.0f} MB", timing.note]))


def read_summary(run: Path) -> dict[str, Any]:
    """Return the summary of `run`."""
    return json.loads((run / "summary.json").read_text())
