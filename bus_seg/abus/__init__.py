"""Lesion detection in 3D automated breast ultrasound. Arrays are slice x depth x lateral."""

from typing import TYPE_CHECKING

from bus_seg.utils.lazy import make_lazy_getattr

if TYPE_CHECKING:
    from bus_seg.abus.dataset import load_volumes as load_volumes
    from bus_seg.abus.pipeline import VolumeDetector as VolumeDetector

__getattr__ = make_lazy_getattr(__name__, VolumeDetector="pipeline", load_volumes="dataset")
