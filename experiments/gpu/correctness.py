"""Checks that training and prediction work on a device. Each raises on a fault, and returns what it measured."""

from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from pytorch_lightning import Callback, Trainer

from bus_seg import Predictor, load_dataset
from bus_seg.abus import VolumeDetector
from bus_seg.simulate.abus.write import write_volumes
from experiments.gpu.workspace import Workspace, read_history

MAX_DIFFERENCE = 0.02  # of a prediction's score or its mask's pixels; a GPU's convolutions round to TF32


class FailOnce(Callback):
    """Raises in the second epoch of the first run that has it."""

    has_failed = False

    def on_train_batch_start(self, trainer: Trainer, *step: Any) -> None:
        """Raise once."""
        if trainer.current_epoch == 1 and not FailOnce.has_failed:
            FailOnce.has_failed = True
            raise RuntimeError("stopped on purpose")


class ForbidHostReads(Callback):
    """Makes CUDA raise at any synchronisation, from the second batch of the second epoch to that epoch's last."""

    def on_train_batch_end(self, trainer: Trainer, module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        """Set the mode for the next batch and its step."""
        if module.device.type == "cuda":
            is_checked = trainer.current_epoch == 1 and batch_idx + 1 < trainer.num_training_batches
            torch.cuda.set_sync_debug_mode("error" if is_checked else "default")

    def on_exception(self, trainer: Trainer, module: Any, exception: BaseException) -> None:
        """Restore the default mode."""
        if module.device.type == "cuda":
            torch.cuda.set_sync_debug_mode("default")


def check_model(workspace: Workspace, model: str, precision: str) -> dict[str, Any]:
    """Train `model` in `precision` with clipping and no host read, and compare its predictions with the CPU's."""
    run = _train_briefly(
        workspace,
        f"model={model}",
        f"trainer.precision={precision}",
        "+trainer.gradient_clip_val=1",
        # float16's loss scaler reads whether the gradients overflowed.
        *([f"+callbacks.sync._target_={__name__}.ForbidHostReads"] if precision != "16-mixed" else []),
    )
    image = load_dataset(workspace.small_dataset)[0].image
    actual, expected = (Predictor.load(run, device=device)(image) for device in (workspace.device, "cpu"))
    difference = max(abs(actual.confidence - expected.confidence), float(np.mean(actual.mask != expected.mask)))
    if not difference <= MAX_DIFFERENCE:
        raise ValueError(f"The prediction differs from the CPU's by {difference}, over {MAX_DIFFERENCE}.")
    (run / "weights.safetensors").unlink()  # those of all models would take gigabytes
    return {"difference_from_cpu": difference, "losses": read_history(run, "train_loss")}


def check_resume(workspace: Workspace) -> dict[str, Any]:
    """Interrupt a run in its second epoch, and check that its repeat keeps the first."""
    settings = ["model=fast", f"+callbacks.fail._target_={__name__}.FailOnce", "name=resume", "checkpoint_seconds=0"]
    with suppress(RuntimeError):
        _train_briefly(workspace, *settings)
    (run,) = workspace.directory.glob("runs/resume/*/*/seed0")
    before = read_history(run, "seconds")
    after = read_history(_train_briefly(workspace, *settings), "seconds")
    if (len(before), len(after)) != (1, 2) or before[0] != after[0]:
        raise ValueError(f"The run did not resume: its epochs took {before}, and then {after}.")
    return {}


def check_volumes(workspace: Workspace, model: str, precision: str) -> dict[str, Any]:
    """Train the ABUS stages with the slice detector `model` in `precision`, and detect on the device and the CPU."""
    if not (root := workspace.directory / "volumes").exists():
        write_volumes(root, 12, 0)
    budget = ["trainer.max_epochs=1", "abus.classifier_epochs=1", "abus.spacing=[4,1,1]", "abus.samples_per_lesion=2"]
    data = ["experiment=abus", f"dataset.root={root}", "image_size=64", "report=false"]
    run = workspace.train(*data, *budget, f"model={model}", f"trainer.precision={precision}")
    volume = min(root.glob("volumes/*"))
    detections = {device: VolumeDetector.load(run, device=device)(volume) for device in (workspace.device, "cpu")}
    return {"candidates": {device: len(result.probabilities) for device, result in detections.items()}}


def _train_briefly(workspace: Workspace, *settings: str) -> Path:
    data = ["dataset=folder", f"dataset.root={workspace.small_dataset}", f"image_size={workspace.plan.image_size}"]
    return workspace.train(*data, "batch_size=4", "trainer.max_epochs=2", *settings)
