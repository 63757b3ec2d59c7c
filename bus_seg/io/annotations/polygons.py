"""Conversion between polygons and raster masks. Coordinates are x, y in pixels; pixel n spans n to n + 1."""

from collections.abc import Sequence

import cv2
import numpy as np

from bus_seg.core.case import Shape
from bus_seg.core.components import MIN_LESION_PIXELS
from bus_seg.core.prediction import Lesion

TOLERANCES = (8, 6, 4, 3, 2, 1.5, 1.25, 1, 0.75, 0.5, 0.35)  # Douglas-Peucker distances in pixels
PREFERRED_DICE, MIN_DICE = 0.99, 0.984
MAX_EDITABLE_VERTICES = 50
ROUNDING_ERROR = 0.002  # in pixels, of coordinates that are stored as text


def fill_rings(rings: Sequence[np.ndarray], shape: Shape) -> np.ndarray:
    """Return the boolean mask of the pixels whose centres lie inside any ring, by the even-odd rule.

    OpenCV's `fillPoly` would also draw the boundary, which enlarges every lesion.

    Args:
        rings: Polygons, each N x 2.
        shape: Height and width of the mask.
    """
    mask, size = np.zeros(shape, bool), np.array(shape[::-1])
    for ring in rings:
        x0, y0 = np.clip(np.floor(ring.min(axis=0)), 0, size - 1).astype(int)
        x1, y1 = np.clip(np.ceil(ring.max(axis=0)), (x0 + 1, y0 + 1), size).astype(int)
        inside = _fill_scanlines(ring.round(6) - (x0 + 0.5, y0 + 0.5), y1 - y0, x1 - x0)
        mask[y0:y1, x0:x1] |= inside
        mask[(y0 + y1) // 2, (x0 + x1) // 2] |= not inside.any()  # a polygon between pixel centres is still a lesion
    return mask


def sample_ellipse(x: float, y: float, radius_x: float, radius_y: float, degrees: float = 0) -> np.ndarray:
    """Return a 180 x 2 ring around the centre `x`, `y`, rotated clockwise by `degrees`."""
    angles = np.linspace(0, 2 * np.pi, 180, endpoint=False)
    offsets = radius_x * np.cos(angles) + 1j * radius_y * np.sin(angles)
    points = complex(x, y) + offsets * np.exp(1j * np.radians(degrees))
    return np.column_stack([points.real, points.imag])


def trace_rings(lesion: Lesion, exact: bool = False) -> tuple[list[np.ndarray], bool]:
    """Return a simplified ring for each connected component, with its holes joined to it, and whether any has a hole.

    Args:
        lesion: The lesion to trace.
        exact: Whether the rings must rasterise to the same mask. Otherwise Dice stays at `PREFERRED_DICE`, or at
            `MIN_DICE` where that would leave over `MAX_EDITABLE_VERTICES` vertices. Holes and components under
            `MIN_LESION_PIXELS` may then be dropped.
    """
    # At twice the resolution, contours run near the pixels' edges instead of through their centres.
    upsampled = np.repeat(np.repeat(lesion.mask, 2, axis=0), 2, axis=1).astype(np.uint8)
    contours, hierarchy = cv2.findContours(upsampled, cv2.RETR_CCOMP, cv2.CHAIN_APPROX_SIMPLE)
    components: dict[int, list[np.ndarray]] = {}
    for index, (contour, (*_, parent)) in enumerate(zip(contours, hierarchy[0], strict=True)):
        components.setdefault(index if parent < 0 else parent, []).append(contour)

    def simplify(tolerance: float) -> list[np.ndarray]:
        min_area = 0 if exact or not tolerance else min(4 * MIN_LESION_PIXELS, max(map(cv2.contourArea, contours)))
        kept = ([part for part in parts if cv2.contourArea(part) >= min_area] for parts in components.values())
        return [(join_rings([_simplify_contour(p, 2 * tolerance) for p in parts]) + 0.5) / 2 for parts in kept if parts]

    def is_accurate(rings: list[np.ndarray]) -> bool:
        if exact:
            offsets = ((ROUNDING_ERROR, 0), (-ROUNDING_ERROR, 0))
            return all(_compute_dice([ring + offset for ring in rings], lesion.mask) == 1 for offset in offsets)
        is_editable = sum(map(len, rings)) <= MAX_EDITABLE_VERTICES
        return _compute_dice(rings, lesion.mask) >= (PREFERRED_DICE if is_editable else MIN_DICE)

    rings = next(filter(is_accurate, map(simplify, TOLERANCES)), None) or simplify(0)
    return [ring + lesion.box[:2] for ring in rings], len(components) < len(contours)


def join_rings(rings: Sequence[np.ndarray]) -> np.ndarray:
    """Join N x 2 rings by zero-width cuts, for formats that store neither holes nor several components."""
    joined, *others = rings
    for other in others:
        i, j = divmod(int(np.square(joined[:, None] - other).sum(axis=2).argmin()), len(other))
        joined = np.concatenate([joined[: i + 1], other[j:], other[: j + 1], joined[i:]])
    return joined


def _fill_scanlines(ring: np.ndarray, height: int, width: int) -> np.ndarray:
    """Rasterise a ring whose coordinates have the pixel centres at integers."""
    following = np.roll(ring, -1, axis=0)
    # Both directions of an edge must give the same crossings, so that a zero-width cut cancels out.
    is_downward = ring[:, 1:] < following[:, 1:]
    top, bottom = np.where(is_downward, ring, following), np.where(is_downward, following, ring)
    first_rows, end_rows = (np.clip(np.floor(point[:, 1]) + 1, 0, height).astype(int) for point in (top, bottom))
    row_counts = end_rows - first_rows
    rows = np.arange(row_counts.sum()) + np.repeat(end_rows - row_counts.cumsum(), row_counts)
    (x0, y0), (x1, y1) = (np.repeat(point, row_counts, axis=0).T for point in (top, bottom))
    columns = np.clip(np.floor(x0 + (rows - y0) * (x1 - x0) / (y1 - y0)) + 1, 0, width).astype(int)
    crossings = np.zeros((height, width + 1), np.uint8)
    np.bitwise_xor.at(crossings, (rows, columns), 1)
    return np.bitwise_xor.accumulate(crossings, axis=1, out=crossings)[:, :width].view(bool)


def _simplify_contour(contour: np.ndarray, tolerance: float) -> np.ndarray:
    """Lower `tolerance` for a small hole or component until it keeps an area."""
    while tolerance > 0.5:
        if len(simplified := cv2.approxPolyDP(contour, tolerance, True)) > 3:
            return simplified.reshape(-1, 2)
        tolerance /= 2
    return contour.reshape(-1, 2)


def _compute_dice(rings: Sequence[np.ndarray], mask: np.ndarray) -> float:
    filled = fill_rings(rings, (mask.shape[0], mask.shape[1]))
    return float(2 * np.count_nonzero(filled & mask) / (np.count_nonzero(filled) + np.count_nonzero(mask)))
