"""Knowledge distillation from a trained run."""

import math
from pathlib import Path
from typing import Any

import torch
from pytorch_lightning import Callback, LightningModule, Trainer
from torch.nn import functional as F

from bus_seg.core.errors import InputError
from bus_seg.data.datamodule import LesionDataModule
from bus_seg.datasets.training_index import TrainingIndex
from bus_seg.inference.card import ModelCard
from bus_seg.inference.torch_runtime import load_module
from bus_seg.io.tables import read_result_rows
from bus_seg.training.fine_tuning import list_trained_runs
from bus_seg.training.hardware import create_inference_autocast

DISTILLED_FRACTION = 0.25  # of each batch; a teacher costs ten times as much as its student


class Teacher(Callback):
    """Adds a teacher's probabilities to each training batch.

    Args:
        run: A run or a directory of runs. The teacher is the one with the student's data and split, since any other
            would leak the student's test images.
        data: The student's data.
        fingerprint: The fingerprint of that data.
    """

    def __init__(self, run: str | Path, data: LesionDataModule, fingerprint: str) -> None:
        cohort = data.cohort
        split = [(s.case.dataset, s.case.id, subset) for s, subset in zip(cohort.samples, cohort.subsets, strict=True)]
        for directory in list_trained_runs(run, "teacher"):
            rows = read_result_rows(directory.split) if directory.split.exists() else []
            self.directory, self.card = directory, ModelCard.read(directory.card)
            has_same_data = self.card.origin.get("fingerprint") == fingerprint
            if has_same_data and [(row["dataset"], row["id"], row["split"]) for row in rows] == split:
                break
        else:
            raise InputError(
                f"teacher={run} was trained on other data or another split, possibly on this run's test images. "
                "Give the teacher's dataset, split, seed and fold."
            )
        if self.card.decoder.kind != "semantic" or self.card.classes != data.classes:
            raise InputError(
                f"teacher={run} must be a semantic model with classes={list(data.classes)}, "
                f"got kind={self.card.decoder.kind!r} and classes={list(self.card.classes)}."
            )
        self.training_index = TrainingIndex.load(self.directory.training_index)
        self.module: Any = None

    def on_train_start(self, trainer: Trainer, module: LightningModule) -> None:
        """Load the teacher on the student's device."""
        self.module = load_module(self.directory, self.card).to(module.device).eval()

    def on_train_batch_start(self, trainer: Trainer, module: LightningModule, batch: Any, batch_idx: int) -> None:
        """Run the teacher on the first augmented images of `batch`, at its own size."""
        images = batch["image"][: math.ceil(DISTILLED_FRACTION * len(batch["image"]))]
        resized = F.interpolate(images.float(), self.card.preprocess.size, mode="bilinear").round().to(torch.uint8)
        with torch.no_grad(), create_inference_autocast(module.device):
            probabilities = self.module(resized)[0]
        batch["teacher_probabilities"] = F.interpolate(probabilities, images.shape[2:], mode="bilinear")
