"""The sizes, the data and the training command that the GPU checks share."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from bus_seg.io.tables import read_result_rows
from bus_seg.simulate.phantom import write_phantoms
from bus_seg.training.sweep import run_sweep

MODELS = "accurate fast unet unet3plus deeplabv3plus pspnet fcn32s segnet yolov5n yolov9c yolo11n yolo26n"


@dataclass(frozen=True)
class Plan:
    """What the checks cover, and at which sizes."""

    models: tuple[str, ...] = tuple(MODELS.split())
    precisions: tuple[str, ...] = ("bf16-mixed", "16-mixed")
    detectors: tuple[str, ...] = ("yolov5n", "retinanet")
    compile_modes: tuple[bool, ...] = (False, True)
    image_size: int = 96
    timed_yolo_size: int = 512
    timed_unet_size: int = 256
    timed_cases: int = 780
    timed_epochs: int = 6
    predicted_files: int = 500


SMALL_PLAN = Plan(("fast",), ("bf16-mixed",), ("yolov5n",), (False,), 32, 64, 32, 24, 2, 4)


@dataclass(frozen=True)
class Workspace:
    """A temporary `directory` in which `plan` runs on `device`. Timings use `dataset`, or else simulated images."""

    plan: Plan
    device: str
    directory: Path
    dataset: Path | None = None

    @cached_property
    def small_dataset(self) -> Path:
        """24 simulated images."""
        write_phantoms(self.directory / "small", 24)
        return self.directory / "small"

    @cached_property
    def timed_dataset(self) -> Path:
        """The dataset of the timings."""
        if not self.dataset:
            write_phantoms(self.directory / "timed", self.plan.timed_cases, seed=1)
        return self.dataset or self.directory / "timed"

    def train(self, *settings: str) -> Path:
        """Run `bus-seg train` with `settings` from random weights, and return the run directory."""
        common = [f"out={self.directory / 'runs'}", f"trainer.accelerator={self.device}", "model.pretrained=false"]
        result = run_sweep([*settings, *common])
        if result.failures:
            raise RuntimeError(result.failures[0])
        return result.folders[0]


def read_history(run: Path, column: str) -> list[float]:
    """Return `column` of the history of `run`."""
    return [float(row[column]) for row in read_result_rows(run / "history.csv")]
