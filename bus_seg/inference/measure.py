"""Measurement of a lesion's size and orientation."""

import re
from typing import Any

import cv2
import numpy as np

from bus_seg.core.case import MAX_SPACING_MM, Spacing
from bus_seg.core.errors import InputError
from bus_seg.core.prediction import Lesion

# The contour passes half a pixel beyond the outermost pixel centres.
PIXEL_EDGE_OFFSETS = np.array([(0.5, 0), (-0.5, 0), (0, 0.5), (0, -0.5)], np.float32)


def parse_spacing(text: str) -> Spacing:
    """Return the mm between rows and between columns, from `0.08` or from `0.08x0.07` (horizontal x vertical)."""
    match = re.fullmatch(r"(\d*[.,]?\d+)(?:x(\d*[.,]?\d+))?", text.lower().replace(" ", ""))
    x, y = (float(number.replace(",", ".")) for number in match.groups(match[1])) if match else (0, 0)
    if not (0 < x <= MAX_SPACING_MM and 0 < y <= MAX_SPACING_MM):
        raise InputError(
            f"--spacing must be mm per pixel in (0, {MAX_SPACING_MM}], as 0.08 or 0.08x0.07, got {text!r}."
        )
    return y, x


def measure(lesion: Lesion, spacing: Spacing | None = None, top: int = 0, aspect: float = 1) -> dict[str, Any]:
    """Return a lesion's measurements. Each name ends in its unit: mm with `spacing`, and otherwise px.

    Args:
        lesion: Lesion to measure.
        spacing: Millimetres between rows and between columns.
        top: Image row from which the depth of the lesion's upper edge is measured.
        aspect: Pixel height divided by pixel width, which determines `taller_than_wide` if there is no `spacing`.
    """
    (dy, dx), unit = (spacing, "mm") if spacing else ((1.0, 1.0), "px")
    x0, y0, x1, y1 = lesion.box
    longest, perpendicular = _measure_diameters(lesion.mask, dx, dy)
    width, height = (x1 - x0) * dx, (y1 - y0) * dy
    lengths = {
        "longest": longest,
        "perpendicular": perpendicular,
        "width": width,
        "height": height,
        "depth": (y0 - top) * dy,
    }
    return {
        "unit": unit,
        "area_mm2" if spacing else "area_px": round(np.count_nonzero(lesion.mask) * dx * dy, 3),
        **{f"{name}_{unit}": round(value, 3) for name, value in lengths.items()},
        "taller_than_wide": height * (1 if spacing else aspect) > width,
    }


def _measure_diameters(mask: np.ndarray, dx: float, dy: float) -> tuple[float, float]:
    """Return the maximum Feret diameter and the extent perpendicular to it."""
    contours, _ = cv2.findContours(mask.astype(np.uint8), cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)
    edge_points = (cv2.convexHull(np.concatenate(contours)).reshape(-1, 1, 2) + PIXEL_EDGE_OFFSETS).astype(np.float32)
    hull = cv2.convexHull(edge_points.reshape(-1, 2)).reshape(-1, 2) * np.array([dx, dy])
    chords = (hull[:, None] - hull).reshape(-1, 2)
    x, y = chords[np.hypot(*chords.T).argmax()]
    longest = float(np.hypot(x, y))
    return longest, float(np.ptp(hull @ np.array([-y, x]))) / longest
