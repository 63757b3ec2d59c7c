"""Segmentation and detection metrics. The torchmetrics classes and the evaluator use the same NumPy functions."""

from typing import TYPE_CHECKING

from bus_seg.utils.lazy import make_lazy_getattr

if TYPE_CHECKING:
    from bus_seg.metrics.classes import (
        F1,
        HD95,
        Dice,
        IoU,
        MaskMAP50,
        MeanIoU,
        NormalFalsePositiveRate,
        Precision,
        Recall,
        SurfaceDice,
        WeightedIoU,
    )

__all__ = [
    "F1",
    "HD95",
    "Dice",
    "IoU",
    "MaskMAP50",
    "MeanIoU",
    "NormalFalsePositiveRate",
    "Precision",
    "Recall",
    "SurfaceDice",
    "WeightedIoU",
]
__getattr__ = make_lazy_getattr(__name__, **dict.fromkeys(__all__, "classes"))
