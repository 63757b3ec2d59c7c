"""Trains and predicts on a GPU from random weights, and writes the results to one JSON file."""

import argparse
import json
import re
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch

from bus_seg.training.hardware import describe_hardware, get_library_versions
from experiments.gpu import correctness, timings
from experiments.gpu.workspace import Plan, Workspace


def list_checks(plan: Plan) -> dict[str, Callable[[Workspace], dict[str, Any]]]:
    """Return the checks of `plan` by name."""
    checks: dict[str, Callable[[Workspace], dict[str, Any]]] = {"resume": correctness.check_resume}
    for precision in plan.precisions:
        for model in plan.models:
            checks[f"{model} {precision}"] = partial(correctness.check_model, model=model, precision=precision)
        for model in plan.detectors:
            checks[f"abus {model} {precision}"] = partial(correctness.check_volumes, model=model, precision=precision)
    return checks | {
        "time yolo11n epoch": timings.time_yolo_epoch,
        "time unet epoch": timings.time_unet_epoch,
        "time prediction": timings.time_prediction,
    }


def run_checks(plan: Plan, device: str, output_file: Path, pattern: str = "", dataset: Path | None = None) -> bool:
    """Run checks, and return whether all passed.

    Args:
        plan: What to check.
        device: cpu or cuda.
        output_file: Rewritten after each check, so that a crash keeps the earlier results.
        pattern: A regular expression that selects checks by name.
        dataset: The 2D dataset of the timings. By default they use simulated images.
    """
    results: dict[str, dict[str, Any]] = {}
    header = {
        "timed_data": dataset.name if dataset else "simulated",
        "hardware": describe_hardware(torch.device(device)),
        "versions": get_library_versions(),
    }
    with tempfile.TemporaryDirectory() as directory:
        workspace = Workspace(plan, device, Path(directory), dataset)
        for name, check in list_checks(plan).items():
            if not re.search(pattern, name):
                continue
            start = time.perf_counter()
            try:
                result = {"passed": True, **check(workspace)}
            except Exception:
                result = {"passed": False, "error": traceback.format_exc()}
            results[name] = result | {"total_seconds": round(time.perf_counter() - start, 1)}
            print(f"{'passed' if result['passed'] else 'FAILED'}: {name}", flush=True)
            output_file.write_text(json.dumps(header | {"checks": results}, indent=2))
    return all(result["passed"] for result in results.values())


def main() -> None:
    """Run the checks that the command line selects."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("gpu_check.json"))
    parser.add_argument("--only", default="", help="a regular expression on the checks' names, such as ^time")
    parser.add_argument("--dataset", type=Path, help="a 2D dataset for the timings, in place of simulated images")
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        sys.exit(f"torch {torch.__version__} finds no GPU.")
    has_passed = run_checks(
        Plan(), "cuda", arguments.out, arguments.only, arguments.dataset and arguments.dataset.absolute()
    )
    print(f"Wrote {arguments.out}")
    sys.exit(0 if has_passed else 1)


if __name__ == "__main__":
    main()
