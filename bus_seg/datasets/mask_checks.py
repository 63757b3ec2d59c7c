"""Checks for binary masks that would be misread, or that need review."""

from pathlib import Path

import cv2
import numpy as np

from bus_seg.core.components import MIN_LESION_PIXELS, box_to_slices, compute_bounding_box
from bus_seg.core.errors import InputError

MIN_CHECKED_SIDE = 32  # smaller masks are not checked
STRAY_PIXELS = "only a few stray pixels in the mask"
SMALL_COMPONENTS = f"components under {MIN_LESION_PIXELS} pixels, which count as no lesion"


def check_mask_shape(mask: np.ndarray, path: Path) -> None:
    """Raise `InputError` if the H x W boolean `mask` from `path` is inverted or is an unfilled contour."""
    if min(mask.shape) < MIN_CHECKED_SIDE or not mask.any():
        return
    if is_inverted(mask):
        raise InputError(f"{path}: is white along its border, so it is black on white. Invert it: lesions are white.")
    cropped = np.pad(mask[box_to_slices(compute_bounding_box(mask))], 1).astype(np.uint8)
    contours, _ = cv2.findContours(cropped, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)
    filled = cv2.fillPoly(np.zeros_like(cropped), contours, 1)  # type: ignore[call-overload]
    half_width = cv2.distanceTransform(cropped, cv2.DIST_L2, 3).max()
    if filled.sum() > 2 * cropped.sum() and half_width <= max(3, max(mask.shape) / 150):
        raise InputError(f"{path}: holds a thin contour, not a filled lesion. Fill it.")


def is_inverted(mask: np.ndarray) -> bool:
    """Return whether an H x W boolean `mask` has its foreground and background swapped."""
    border = np.concatenate([mask[0], mask[-1], mask[:, 0], mask[:, -1]])
    return bool(border.mean() > 0.85 and mask.mean() > 0.4)


def has_only_stray_pixels(mask: np.ndarray) -> bool:
    """Return whether an H x W boolean `mask` has foreground, but too little to be a lesion."""
    return 0 < int(np.count_nonzero(mask)) < min(MIN_LESION_PIXELS, mask.size / 1000)
