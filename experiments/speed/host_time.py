"""Measures a CPU job's time outside the network's forward and backward passes, by stage, and prints it as JSON.

It instruments Lightning and torch, so it also measures release 0.3.0. Run it as a script on one core, with
OMP_NUM_THREADS=1 and the settings of `bus-seg train`. Tensor operators, which a GPU would run, are counted apart. The
host keeps the cost of calling them.
"""

import argparse
import json
import sys
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import wraps
from importlib import import_module
from typing import Any

import torch
from pytorch_lightning import Trainer
from pytorch_lightning.callbacks import Checkpoint
from pytorch_lightning.loops import _EvaluationLoop, _TrainingEpochLoop
from pytorch_lightning.loops.fetchers import _PrefetchDataFetcher
from torch.utils._python_dispatch import TorchDispatchMode

from bus_seg import networks
from bus_seg.inference import torch_runtime
from bus_seg.modules import YoloNetwork
from bus_seg.training.sweep import run_sweep

TENSOR_STAGES = ("batches", "validation", "threshold")


class StageClock(TorchDispatchMode):
    """Attributes CPU time to one stage at a time. As a dispatch mode, it moves operators to `<stage> tensors`."""

    def __init__(self) -> None:
        super().__init__()
        self.seconds: dict[str, float] = Counter()
        self.stage, self.start_time, self.thread_state = "start", time.process_time(), threading.local()

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with self.move_time(f"{self.stage} tensors"):
            return operator(*args, **kwargs or {})

    @contextmanager
    def move_time(self, name: str) -> Iterator[None]:
        """Move this thread's CPU time in the block from the current stage to `name`, unless an outer block does."""
        if getattr(self.thread_state, "is_moving", False):
            yield
            return
        self.thread_state.is_moving, start = True, time.thread_time()
        try:
            yield
        finally:
            self.thread_state.is_moving, seconds = False, time.thread_time() - start
            self.seconds[name] += seconds
            self.seconds[self.stage] -= seconds

    def enter_stage(self, stage: str) -> str:
        """Enter `stage`, and return the previous one."""
        now, previous = time.process_time(), self.stage
        self.seconds[previous] += now - self.start_time
        self.stage, self.start_time = stage, now
        return previous

    def wrap_stage(self, owner: Any, name: str, stage: str, next_stage: str = "", only_in: str = "") -> None:
        """Count calls of `owner.name` as `stage`, optionally only from the stage `only_in`, then enter `next_stage`."""
        function: Callable[..., Any] = getattr(owner, name)

        @wraps(function)
        def measure(*args: Any, **kwargs: Any) -> Any:
            if only_in and self.stage != only_in:
                return function(*args, **kwargs)
            previous = self.enter_stage(stage)
            try:
                with self if stage in TENSOR_STAGES else nullcontext():
                    return function(*args, **kwargs)
            finally:
                self.enter_stage(next_stage or previous)

        setattr(owner, name, measure)

    def wrap_network(self, owner: Any, name: str) -> None:
        """Count calls of `owner.name`, from any thread, as the network's."""
        setattr(owner, name, self.move_time("network")(getattr(owner, name)))


def main() -> None:
    """Run the job of the command line's settings."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("settings", nargs="+")
    parser.add_argument("--training-only", action="store_true", help="stop where threshold selection would start")
    arguments, job_module = parser.parse_args(), import_module("bus_seg.training.image_job")
    is_current = hasattr(job_module, "select_thresholds")
    threshold_function = "select_thresholds" if is_current else "calibrate"
    if arguments.training_only:
        setattr(job_module, threshold_function, lambda *args, **kwargs: sys.exit("--training-only"))
    clock = StageClock()
    clock.wrap_stage(Trainer, "fit", "start", "checkpoints")
    clock.wrap_stage(_TrainingEpochLoop, "run", "step")
    clock.wrap_stage(_PrefetchDataFetcher, "__next__", "batches", only_in="step")
    clock.wrap_stage(_EvaluationLoop, "run", "validation")
    clock.wrap_stage(job_module, threshold_function, "threshold", "scoring")
    for callback in Checkpoint.__subclasses__():
        for hook in ("on_train_epoch_end", "on_train_end"):
            clock.wrap_stage(callback, hook, "checkpoints")
    clock.wrap_network(torch.Tensor, "backward")
    clock.wrap_network(getattr(networks, "EnsembleNetwork" if is_current else "Committee"), "forward")
    clock.wrap_network(YoloNetwork, "forward")
    clock.wrap_network(torch_runtime, "_call_with_array" if is_current else "_on_arrays")  # YOLO's sparse head
    with tempfile.TemporaryDirectory() as directory:
        failures = run_sweep([*arguments.settings, f"out={directory}"]).failures
        clock.enter_stage("end")
    if failures and "--training-only" not in failures[0]:
        sys.exit(failures[0])
    print(json.dumps({stage: round(seconds, 2) for stage, seconds in clock.seconds.items()}))


if __name__ == "__main__":
    main()
