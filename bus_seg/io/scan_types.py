"""The records that the readers of 2D scans return."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from bus_seg.core.case import Spacing


@dataclass(frozen=True)
class PixelCalibration:
    """The physical size of an image's pixels, as its file declares it.

    Args:
        spacing: Millimetres between rows and between columns, or None if unknown.
        top: Index of the row at which the tissue begins.
        aspect: Height of a pixel divided by its width, for images without `spacing`.
        problem: Why a spacing in the file is not used.
    """

    spacing: Spacing | None = None
    top: int = 0
    aspect: float = 1.0
    problem: str = ""


@dataclass(frozen=True)
class Scan:
    """A single-frame image or a clip.

    Args:
        frames: Decodes one H x W uint8 frame at a time.
        is_clip: Whether the file is a video or has several frames.
        calibration: The size of the pixels.
    """

    frames: Iterator[np.ndarray]
    is_clip: bool = False
    calibration: PixelCalibration = PixelCalibration()
