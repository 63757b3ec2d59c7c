"""Conversion of samples to batches: the image cache, batched augmentation and the DataModule."""

from bus_seg.data.augmentation import Augmentation
from bus_seg.data.datamodule import LesionDataModule
from bus_seg.datasets.layouts import load_dataset
from bus_seg.datasets.splits import Split

__all__ = ["Augmentation", "LesionDataModule", "Split", "load_dataset"]
