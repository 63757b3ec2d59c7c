"""LightningModules and losses."""

from typing import TYPE_CHECKING

from bus_seg.utils.lazy import make_lazy_getattr

if TYPE_CHECKING:
    from bus_seg.modules.losses import SegmentationLoss
    from bus_seg.modules.schedule import Schedule
    from bus_seg.modules.semantic import SemanticModule
    from bus_seg.modules.ultralytics import YoloNetwork
    from bus_seg.modules.yolo import YoloModule

__all__ = ["Schedule", "SegmentationLoss", "SemanticModule", "YoloModule", "YoloNetwork"]

__getattr__ = make_lazy_getattr(
    __name__,
    Schedule="schedule",
    SegmentationLoss="losses",
    SemanticModule="semantic",
    YoloModule="yolo",
    YoloNetwork="ultralytics",
)
