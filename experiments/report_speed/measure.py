"""Times `bus-seg status`, `load_results` and `bus-seg report` on a sweep that is copied from two real runs."""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd

from bus_seg.storage.sweeps import JobRecord, JobStatus, SweepDirectory

RUNS_PER_DATASET = 252
LEARNING_RATES = ("1e-4", "3e-4", "1e-3", "3e-3")


def copy_run(source: Path, out: Path, variant_index: int, seed: int) -> JobRecord:
    """Copy the results of `source` as another variant and seed, with noise on Dice, and return the job's record."""
    summary = json.loads((source / "summary.json").read_text())
    model_index, rate_index = divmod(variant_index, len(LEARNING_RATES))
    model, overrides = f"model{model_index}", {"optimizer.lr": LEARNING_RATES[rate_index]}
    variant = f"{model} (optimizer.lr={LEARNING_RATES[rate_index]})"
    target = out / "default" / model / summary["trained_on"] / f"seed{seed}-{rate_index}"
    shutil.copytree(source, target, ignore=shutil.ignore_patterns("*.safetensors", "*.npz"))
    summary["settings"]["optimizer"]["lr"] = float(LEARNING_RATES[rate_index])
    summary |= {"model": model, "seed": seed, "variant": variant, "overrides": overrides, "swept": list(overrides)}
    (target / "summary.json").write_text(json.dumps(summary))
    cases = pd.read_csv(source / "cases.csv")
    noise = np.random.default_rng([variant_index, seed]).normal(0, 0.05, len(cases))
    cases.assign(dice=(cases["dice"] + noise).clip(0, 1)).to_csv(target / "cases.csv", index=False)
    keys = (str(target), "default", model, summary["trained_on"], seed, None, variant, target.parent)
    return JobRecord(*keys, overrides, list(overrides), status=JobStatus.FINISHED, directory=target)


def write_sweep(sources: list[Path], out: Path, seed_count: int) -> int:
    """Write `RUNS_PER_DATASET` copies of each of the `sources` with their sweep record, and return their number."""
    out.mkdir(parents=True)
    sweep = SweepDirectory.create(out)
    jobs = list(product(sources, range(RUNS_PER_DATASET // seed_count), range(seed_count)))
    for index, (source, variant_index, seed) in enumerate(jobs):
        sweep.write_job(index, copy_run(source, out.resolve(), variant_index, seed))
    return len(jobs)


def measure_command(*arguments: str | Path) -> str:
    """Run Python with `arguments` in a new process, and return its wall time, CPU time and peak memory."""
    start = time.perf_counter()
    process = subprocess.Popen([sys.executable, *arguments], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"{arguments} failed.")
    seconds = time.perf_counter() - start
    return f"{seconds:.1f} s, {usage.ru_utime + usage.ru_stime:.1f} s of CPU, {usage.ru_maxrss / 1e6:.2f} GB"


def main() -> None:
    """Print a line for each command and each number of seeds."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", type=Path, nargs=2, help="a run on each of two datasets, scored on the other too")
    parser.add_argument("--seeds", type=int, nargs="+", default=[9, 3], help="seeds of each variant")
    arguments = parser.parse_args()
    for seed_count in arguments.seeds:
        with tempfile.TemporaryDirectory() as scratch:
            runs = Path(scratch, "runs")
            print(f"{write_sweep(arguments.runs, runs, seed_count)} runs, {seed_count} seeds of each variant")
            commands = {
                "status": ["-m", "bus_seg", "status", str(runs)],
                "load_results": ["-c", "import sys, bus_seg; bus_seg.load_results(sys.argv[1])", str(runs)],
                "report": ["-m", "bus_seg", "report", str(runs), "--out", f"{scratch}/report"],
            }
            for name, command in commands.items():
                print(f"  {name}: {measure_command(*command)}")


if __name__ == "__main__":
    main()
