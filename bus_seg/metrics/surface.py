"""Distances between the boundaries of two masks."""

import math

import cv2
import numpy as np
from scipy.spatial import KDTree

from bus_seg.core.case import Spacing
from bus_seg.core.components import box_to_slices, compute_bounding_box

TOLERANCE_MM, TOLERANCE_PIXELS = 1.0, 2.0
CROSS = cv2.getStructuringElement(cv2.MORPH_CROSS, (3, 3))


def compute_surface_scores(
    prediction: np.ndarray, target: np.ndarray, spacing: Spacing | None = None
) -> tuple[float, float]:
    """Return HD95 and surface Dice. Both are NaN for an empty target; an empty prediction gets the diagonal and 0.

    Args:
        prediction: An H x W boolean mask.
        target: The ground truth, likewise.
        spacing: The millimetres between rows and between columns, or None to measure in pixels.
    """
    scale = np.array(spacing or (1.0, 1.0))
    true_points, predicted_points = _find_boundary_points(target) * scale, _find_boundary_points(prediction) * scale
    if not len(true_points):
        return math.nan, math.nan
    if not len(predicted_points):
        return math.hypot(*(target.shape * scale)), 0.0
    forward = _compute_nearest_distances(predicted_points, true_points)
    backward = _compute_nearest_distances(true_points, predicted_points)
    tolerance = (TOLERANCE_MM if spacing else TOLERANCE_PIXELS) + 1e-9  # ten steps of 0.1 mm are within 1 mm
    hd95 = max(np.percentile(forward, 95), np.percentile(backward, 95))
    return float(hd95), float(np.mean(np.concatenate([forward, backward]) <= tolerance))


def _find_boundary_points(mask: np.ndarray) -> np.ndarray:
    """Return the row and column of each pixel that is 4-adjacent to background or to the image's border."""
    box = compute_bounding_box(mask)
    if box[0] == box[2]:
        return np.zeros((0, 2))
    inside = mask[box_to_slices(box)].astype(np.uint8)
    edge = inside > cv2.erode(inside, CROSS, borderType=cv2.BORDER_CONSTANT, borderValue=0)
    return np.stack(np.divmod(np.flatnonzero(edge), edge.shape[1]), axis=1) + np.array([box[1], box[0]])


def _compute_nearest_distances(points: np.ndarray, targets: np.ndarray) -> np.ndarray:
    return KDTree(targets, leafsize=32, balanced_tree=False).query(points)[0]
