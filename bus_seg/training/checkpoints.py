"""The best weights and the history of a training, and its resume checkpoint."""

import io
import logging
import math
import pickle
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from pytorch_lightning import LightningModule, Trainer
from pytorch_lightning.callbacks import Checkpoint
from pytorch_lightning.plugins.io import TorchCheckpointIO
from safetensors.torch import save

from bus_seg.io.tables import write_table
from bus_seg.storage.files import write_atomically
from bus_seg.storage.migrations import migrate_checkpoint
from bus_seg.storage.run_directory import RunDirectory
from bus_seg.training.logs import configure_logging

log = logging.getLogger(__name__)


class AtomicCheckpointIO(TorchCheckpointIO):
    """Writes beside the old checkpoint. Lightning's own writes through the temporary directory, often another disk."""

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        """Replace the file at `path` by `checkpoint`."""
        with write_atomically(Path(path)) as temporary_path, temporary_path.open("wb") as file:
            torch.save(checkpoint, file)

    def load_checkpoint(self, *args: Any, **kwargs: Any) -> dict[str, Any]:
        """Read a checkpoint, and migrate it from the format of an earlier release."""
        return migrate_checkpoint(super().load_checkpoint(*args, **kwargs))


class ResumableCheckpoint(Checkpoint):
    """Tracks the weights with the highest `module.monitor`, and writes checkpoints by elapsed time.

    The best weights are part of the one checkpoint, so a kill cannot leave the two inconsistent. When training ends
    they become the run's weights, and the checkpoint shrinks to this callback's state, with a `result`.

    Args:
        directory: The run directory.
        seed: With the epoch and the rank, it seeds torch at each epoch's start, so a resume changes nothing.
        interval_seconds: The first epoch to end this long after the last checkpoint writes the next.
    """

    def __init__(self, directory: RunDirectory, seed: int, interval_seconds: float) -> None:
        self.directory, self.seed, self.interval_seconds = directory, seed, interval_seconds
        self.history: list[dict[str, float]] = []
        self.best_weights: dict[str, torch.Tensor] = {}
        self.epoch_start_time = self.checkpoint_time = 0.0

    def setup(self, trainer: Trainer, module: LightningModule, stage: str) -> None:
        """Configure logging in a DDP process, and start the checkpoint interval."""
        if trainer.world_size > 1:
            configure_logging()
        self.checkpoint_time = time.monotonic()

    def on_train_batch_start(self, trainer: Trainer, module: LightningModule, batch: Any, batch_idx: int) -> None:
        """Start an epoch. Lightning skips `on_train_epoch_start` in the first epoch after a resume."""
        if batch_idx == 0:
            # An epoch that is not validated must not inherit a score.
            for name in [name for name in trainer.callback_metrics if name.startswith("val/")]:
                del trainer.callback_metrics[name]
            self.epoch_start_time = time.perf_counter()
            entropy = np.random.SeedSequence([self.seed, trainer.current_epoch, trainer.global_rank])
            torch.manual_seed(int(entropy.generate_state(1)[0]))

    def on_train_batch_end(self, trainer: Trainer, module: LightningModule, *step: Any) -> None:
        """Validate the last epoch when training stops early, as at a time limit."""
        if trainer.should_stop:
            trainer.check_val_every_n_epoch = 1

    def on_train_epoch_end(self, trainer: Trainer, module: Any) -> None:
        """Record the epoch, keep its weights if they are the best, and write a checkpoint if one is due."""
        logged: dict[str, Any] = {"train/loss": math.nan, module.monitor: math.nan, **trainer.callback_metrics}
        values = {name: float(value) for name, value in logged.items() if name.startswith(("train/", "val/"))}
        epoch = trainer.current_epoch + 1
        if not math.isfinite(values["train/loss"]):
            raise FloatingPointError(f"The loss became {values['train/loss']} in epoch {epoch}. Lower optimizer.lr.")
        # Of equal scores the later wins, since it has trained longer.
        is_best = (
            values[module.monitor] >= find_best_epoch(self.history, module.monitor)[to_column_name(module.monitor)]
        )
        if is_best:
            self.best_weights = {name: tensor.clone() for name, tensor in module.inference_network.state_dict().items()}
        seconds = time.perf_counter() - self.epoch_start_time
        columns = {to_column_name(name): value for name, value in values.items()}
        self.history.append({"epoch": epoch, **columns, "seconds": round(seconds, 3)})
        is_due = time.monotonic() - self.checkpoint_time >= self.interval_seconds
        if trainer.strategy.broadcast(is_due) and not (trainer.should_stop or epoch == trainer.max_epochs):
            self._save_checkpoint(trainer, module, is_best)
        if trainer.is_global_zero:
            write_table(self.directory.history, self.history)
            shown = [
                name
                for name in ("train/loss", "val/loss", module.monitor)
                if not math.isnan(values.get(name, math.nan))
            ]
            scores = "  ".join(f"{name} {values[name]:.4f}" for name in shown)
            log.info("  epoch %d/%s  %s  %.0f s", epoch, trainer.max_epochs, scores, seconds)

    def state_dict(self) -> dict[str, Any]:
        """Return the history and the best weights."""
        return {"history": self.history, "best": self.best_weights}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Restore what `state_dict` returned."""
        self.history, self.best_weights = state_dict["history"], state_dict["best"]

    def _save_checkpoint(self, trainer: Trainer, module: Any, is_best: bool) -> None:
        snapshot = self.best_weights
        if is_best:  # torch stores shared memory once
            self.best_weights = module.inference_network.state_dict()
        trainer.save_checkpoint(self.directory.checkpoint, weights_only=False)
        self.best_weights, self.checkpoint_time = snapshot, time.monotonic()

    def on_train_end(self, trainer: Trainer, module: LightningModule) -> None:
        """Write the best weights, and mark the training as finished."""
        if not (trainer.is_global_zero and self.best_weights):
            return
        optimizer = trainer.optimizers[0]
        weight_decay = max(group.get("weight_decay", 0) for group in optimizer.param_groups)
        result = {
            "step_count": trainer.fit_loop.total_batch_idx + 1,
            "optimizer": {
                "name": type(optimizer).__name__,
                "lr": optimizer.defaults["lr"],
                "weight_decay": weight_decay,
            },
            "stopped_early": len(self.history) != trainer.max_epochs,
        }
        save_weights(self.directory, self.best_weights)
        state = {self.state_key: {"history": self.history, "stopped": True, "result": result}}
        AtomicCheckpointIO().save_checkpoint({"callbacks": state}, self.directory.checkpoint)


def to_column_name(logged_name: str) -> str:
    """Return the history column of `logged_name`, such as val_dice for val/dice."""
    return logged_name.replace("/", "_")


def find_best_epoch(history: list[dict[str, float]], monitor: str) -> dict[str, float]:
    """Return the last row of `history` with the highest `monitor`, or one with epoch 0 if none was validated."""
    column = to_column_name(monitor)
    validated = [row for row in reversed(history) if not math.isnan(row[column])]
    return max(validated, key=lambda row: row[column], default={"epoch": 0, column: -1.0})


def save_weights(directory: RunDirectory, weights: Mapping[str, torch.Tensor]) -> None:
    """Write `weights` as the weights of the run in `directory`."""
    with write_atomically(directory.weights) as temporary_path:
        # `save_file` would make it unreadable to colleagues.
        temporary_path.write_bytes(save({name: tensor.cpu().contiguous() for name, tensor in weights.items()}))


def read_checkpoint(directory: RunDirectory) -> dict[str, Any] | None:
    """Return the state of `ResumableCheckpoint` in `directory`, or None if there is no usable checkpoint."""
    if not directory.checkpoint.exists():
        return None
    # Reading is apart from decoding, so that a disk error is raised and only a damaged file restarts a run.
    content = io.BytesIO(directory.checkpoint.read_bytes())
    try:
        return migrate_checkpoint(torch.load(content, "cpu", weights_only=True))["callbacks"][
            ResumableCheckpoint.__qualname__
        ]
    except (RuntimeError, pickle.UnpicklingError, EOFError, ValueError, LookupError) as error:
        if "allocate" in str(error):  # torch has no exception type for exhausted CPU memory
            raise
        log.warning("%s is damaged, so this run starts again.", directory.checkpoint)
        return None
