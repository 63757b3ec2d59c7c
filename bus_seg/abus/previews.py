"""Preview images of a detected lesion."""

from collections.abc import Sequence

import cv2
import numpy as np

from bus_seg.core.boxes import Box3D
from bus_seg.io.masks import get_class_colour

PIXELS_PER_MM = 5


def draw_orthogonal_planes(voxels: np.ndarray, box: Box3D, spacing: Sequence[float]) -> np.ndarray:
    """Draw three planes through a box's centre, to scale: transverse above coronal, and sagittal beside them.

    Args:
        voxels: A uint8 volume on the working grid.
        box: One box on that grid.
        spacing: The grid's mm per voxel.
    """
    scale = np.multiply(spacing, PIXELS_PER_MM)
    slices, depth, width = size = np.maximum(voxels.shape * scale, 1).astype(int)
    image = np.zeros((depth + slices + 4, width + slices + 4, 3), np.uint8)
    for title, normal_axis, rows, columns, top, left in (
        ("transverse", 0, 1, 2, 0, 0),
        ("coronal", 1, 0, 2, depth + 4, 0),
        ("sagittal", 2, 1, 0, 0, width + 4),
    ):
        plane = voxels.take(int(box.centre[normal_axis]), axis=normal_axis)
        panel = cv2.resize(plane if rows < columns else plane.T, (size[columns], size[rows]))
        panel = cv2.cvtColor(panel, cv2.COLOR_GRAY2RGB)
        low, high = ((edge * scale)[[columns, rows]].astype(int).tolist() for edge in (box.low, box.high))
        cv2.rectangle(panel, low, high, get_class_colour(1), 2)
        cv2.putText(panel, title, (4, size[rows] - 6), cv2.FONT_HERSHEY_SIMPLEX, 0.5, (255, 255, 255), 1, cv2.LINE_AA)
        image[top : top + size[rows], left : left + size[columns]] = panel
    return image
