"""Time of each command on a simulated dataset, and on one ten times as large."""

import os
from collections.abc import Iterator

from experiments.speed.harness import Setup, Timing, print_row, time_command
from experiments.speed.training import TINY

BASE_CASE_COUNT = 500


def run(setup: Setup) -> None:
    """Print the growth of each command's time."""
    os.environ["BUS_SEG_CACHE"] = str(setup.output_directory / "cache")  # An empty cache.
    small, large = (dict(_time_commands(setup, cases)) for cases in (BASE_CASE_COUNT, 10 * BASE_CASE_COUNT))
    for name in small:
        print_row(f"`{name}` of {BASE_CASE_COUNT} cases, beside {10 * BASE_CASE_COUNT}", small[name], large[name])
    del os.environ["BUS_SEG_CACHE"]


def _time_commands(setup: Setup, cases: int) -> Iterator[tuple[str, Timing]]:
    out = setup.output_directory / f"scaling{cases}"
    data, run_directory = out / "data", out / "default/unet/folder/seed0"
    yield "simulate", time_command("simulate", "2d", "--cases", cases, "--seed", cases, "--out", data)
    yield "audit", time_command("audit", data, "--out", out / "audit")
    settings = ["dataset=folder", f"dataset.root={data}", "trainer.max_epochs=2", "optimizer.lr=0.01", f"out={out}"]
    yield "train", time_command("train", *TINY, *settings)
    yield "export", time_command("export", run_directory, "--data-dir", data, "--out", out / "export")
    yield "evaluate", time_command("evaluate", out / "export", data, "--out", out / "evaluate")
    yield "predict", time_command("predict", out / "export", data / "images", "--out", out / "masks")
    yield "score", time_command("score", data, out / "masks", "--out", out / "score")
    yield "report", time_command("report", run_directory, out / "score", "--out", out / "report")
    yield "convert", time_command("convert", data, "--to", "ultralytics", "--out", out / "converted")
