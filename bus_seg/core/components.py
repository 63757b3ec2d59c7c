"""Connected components of a mask, and which of them count as lesions."""

from typing import NamedTuple

import cv2
import numpy as np

from bus_seg.core.case import Spacing

MIN_LESION_PIXELS = 10

Box = tuple[int, int, int, int]  # x0, y0, x1, y1; the ends are exclusive


class Component(NamedTuple):
    """A connected component: its bounding box, and a boolean mask of the size of that box."""

    box: Box
    mask: np.ndarray


def box_to_slices(box: Box) -> tuple[slice, slice]:
    """Return the row and column slices that select `box`."""
    return slice(box[1], box[3]), slice(box[0], box[2])


def compute_bounding_box(mask: np.ndarray) -> Box:
    """Return the box around the non-zero pixels of an H x W `mask`, or zeros if it has none."""
    x, y, width, height = cv2.boundingRect(np.ascontiguousarray(mask, dtype=bool).view(np.uint8))
    return x, y, x + width, y + height


def measure_longer_side(mask: np.ndarray, spacing: Spacing | None) -> float:
    """Return the longer side of the box around `mask`: in mm with `spacing`, and otherwise in pixels."""
    x0, y0, x1, y1 = compute_bounding_box(mask)
    row_spacing, column_spacing = spacing or (1.0, 1.0)
    return max((x1 - x0) * column_spacing, (y1 - y0) * row_spacing)


def find_lesion_components(mask: np.ndarray) -> list[Component]:
    """Return the 8-connected components of an H x W boolean `mask` that have at least MIN_LESION_PIXELS.

    The largest component always counts, so a non-empty mask contains a lesion.
    """
    box = compute_bounding_box(mask)
    if box[2] == box[0]:
        return []
    _, ids, stats, _ = cv2.connectedComponentsWithStats(mask[box_to_slices(box)].astype(np.uint8), connectivity=8)
    areas = stats[1:, cv2.CC_STAT_AREA]
    left, top = box[:2]
    components = []
    for index in np.flatnonzero(areas >= min(MIN_LESION_PIXELS, areas.max())) + 1:
        x, y, width, height = stats[index, :4].tolist()
        component_box = (left + x, top + y, left + x + width, top + y + height)
        components.append(Component(component_box, ids[y : y + height, x : x + width] == index))
    return components
