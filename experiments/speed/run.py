"""Runs bus_seg beside its peers, and prints a table of times, peak memory and ratios."""

import argparse
import os
from pathlib import Path

from experiments.speed import forms, prediction, scaling, scores, training, volumes
from experiments.speed.harness import Setup

BENCHMARKS = {
    "scores": scores.run,
    "sweep": training.benchmark_sweep,
    "predict": prediction.benchmark_single_images,
    "directory": prediction.benchmark_directory,
    "forms": forms.run,
    "volume": volumes.benchmark_volume,
    "scaling": scaling.run,
}


def _parse_path(text: str) -> Path:
    return Path(text).expanduser().absolute()


def main() -> None:
    """Run the benchmarks that the command line selects."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("busi", type=_parse_path, help="the directory that holds benign/, malignant/ and normal/")
    parser.add_argument("output_directory", type=_parse_path, help="a new directory")
    parser.add_argument("--only", nargs="+", choices=BENCHMARKS, default=list(BENCHMARKS))
    parser.add_argument("--threads", type=int, default=os.process_cpu_count())
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu", help="for `predict` and `directory`")
    parser.add_argument(
        "--yolo", type=_parse_path, help="a run of yolo11n at 512 px, which `predict` and `directory` need"
    )
    for model in ("fast", "accurate"):
        parser.add_argument(f"--{model}", type=_parse_path, help=f"a run of model={model}, for `predict` or `forms`")
    parser.add_argument("--abus", type=_parse_path, help="a run of experiment=abus, which `volume` needs")
    arguments = vars(parser.parse_args())
    selected, setup = arguments.pop("only"), Setup(**arguments)
    setup.output_directory.mkdir(parents=True, exist_ok=True)
    os.environ.update(OMP_NUM_THREADS=str(setup.threads), MKL_NUM_THREADS=str(setup.threads))
    print("| Work | bus_seg | Peer | Ratio |\n|---|---|---|--:|", flush=True)
    for name in selected:
        BENCHMARKS[name](setup)


if __name__ == "__main__":
    main()
