"""The training of one module in one directory, resumed where possible."""

import logging
from collections.abc import Sequence
from typing import Any, NamedTuple

from pytorch_lightning import Callback, LightningDataModule

from bus_seg.core.errors import InputError
from bus_seg.io.tables import write_table
from bus_seg.modules.ema import EmaModule
from bus_seg.storage.run_directory import RunDirectory
from bus_seg.training.checkpoints import AtomicCheckpointIO, ResumableCheckpoint, read_checkpoint, save_weights
from bus_seg.training.preemption import DeferRequeue
from bus_seg.training.recipe import Recipe

log = logging.getLogger(__name__)


class FitResult(NamedTuple):
    """What a training did. The last three fields are None if an earlier release had run its last epoch."""

    history: list[dict[str, float]]  # a row for each epoch
    device: str
    step_count: int | None = None  # in batches
    optimizer: dict[str, Any] | None = None  # name, lr and weight_decay
    stopped_early: bool | None = None


def train_module(
    recipe: Recipe,
    module: EmaModule,
    data: LightningDataModule,
    directory: RunDirectory,
    callbacks: Sequence[Callback] = (),
    **trainer_options: Any,
) -> FitResult:
    """Train or resume `module`, and write its history and the weights with the best validation score.

    Args:
        recipe: Builds the Trainer.
        module: The module to train.
        data: Its training and validation data.
        directory: Receives the history, the checkpoint and the weights.
        callbacks: Further callbacks of the Trainer.
        **trainer_options: Further arguments of the Trainer.
    """
    settings = recipe.settings
    module.compiled = settings.compile
    callbacks = [*callbacks, DeferRequeue(), ResumableCheckpoint(directory, settings.seed, settings.checkpoint_seconds)]
    trainer = recipe.trainer(
        callbacks, plugins=[AtomicCheckpointIO()], default_root_dir=directory.path, **trainer_options
    )
    state = read_checkpoint(directory)
    log.info("%s: %s", directory.path, f"resuming after epoch {len(state['history'])}" if state else "training")
    if not (state and state.get("stopped")):
        trainer.fit(module, datamodule=data, ckpt_path=directory.checkpoint if state else None, weights_only=True)
        state = read_checkpoint(directory)  # from the file, since DDP trains in other processes
    if not state or not (state.get("result") or state["best"]):
        raise InputError("No epoch was validated, so there is no model to keep. Check the `trainer` settings.")
    if not state.get("result"):
        save_weights(directory, state["best"])
    write_table(directory.history, state["history"])
    return FitResult(state["history"], str(trainer.strategy.root_device), **state.get("result", {}))
