"""Prints the steps or epochs with which a training takes a number of minutes on this machine."""

import argparse
import contextlib
import sys
import time
from typing import Any

import hydra
from pytorch_lightning import Callback

from bus_seg.core.case import LESION
from bus_seg.training.config import initialize_hydra, resolve_config
from bus_seg.training.job_datasets import load_job_datasets
from bus_seg.training.recipe import Recipe

WARMUP_STEPS, TIMED_SECONDS = 3, 20


class StepTimer(Callback):
    """Times some steps, with their loading, and then one validation."""

    def __init__(self) -> None:
        self.step_ends: list[float] = []

    def on_train_batch_end(self, trainer: Any, *_: Any) -> None:
        """Update the mean step time, and stop after `TIMED_SECONDS`."""
        self.step_ends.append(time.perf_counter())
        timed = self.step_ends[WARMUP_STEPS:]
        if len(timed) > 1:
            self.step_seconds = (timed[-1] - timed[0]) / (len(timed) - 1)
            trainer.should_stop = timed[-1] - timed[0] > TIMED_SECONDS

    def on_validation_end(self, *_: Any) -> None:
        """Record the time since the last step."""
        self.validation_seconds = time.perf_counter() - self.step_ends[-1]


def estimate_budget(minutes: float, overrides: list[str]) -> str:
    """Time a short training with `overrides`, and return the override that makes it last `minutes`."""
    with initialize_hydra():
        recipe = Recipe(resolve_config(hydra.compose("config", overrides), [LESION]))
    datasets = load_job_datasets(recipe.settings).training
    timer = StepTimer()
    trainer = recipe.trainer([timer], max_epochs=1, logger=False, enable_checkpointing=False)
    trainer.fit(recipe.module(), recipe.data(datasets))
    if recipe.settings.steps:
        validation_seconds = recipe.settings.trainer.max_epochs * timer.validation_seconds
        return f"steps={max(int((60 * minutes - validation_seconds) / timer.step_seconds), 1)}"
    epoch_seconds = trainer.num_training_batches * timer.step_seconds + timer.validation_seconds
    return f"trainer.max_epochs={max(round(60 * minutes / epoch_seconds), 1)}"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("minutes", type=float)
    parser.add_argument("overrides", nargs="+", help="as `bus-seg train` takes them")
    with contextlib.redirect_stdout(sys.stderr):
        setting = estimate_budget(**vars(parser.parse_args()))
    print(setting)
