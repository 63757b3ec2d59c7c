"""Scores from a confusion matrix, whose rows are the ground truth and columns the prediction, background first."""

import math
from collections.abc import Iterable

import numpy as np

from bus_seg.core.components import box_to_slices, compute_bounding_box
from bus_seg.core.ground_truth import IGNORE

OVERLAP_SCORES = ("dice", "iou", "precision", "recall")


def compute_confusion_matrix(prediction: np.ndarray, target: np.ndarray, class_count: int) -> np.ndarray:
    """Count the pixels of two uint8 label maps by pair of labels, except those that `target` ignores."""
    size = class_count + 1
    if (
        class_count == 1 and prediction.max() <= 1 and target.max() <= 1
    ):  # counting is several times faster than bincount
        both, true_area, predicted_area = map(np.count_nonzero, (prediction & target, target, prediction))
        neither = target.size - true_area - predicted_area + both
        return np.array([[neither, predicted_area - both], [true_area - both, both]])
    slices = box_to_slices(compute_bounding_box((prediction | target) > 0))  # the rest is background in both
    rows, columns = target[slices].ravel(), prediction[slices].ravel()
    is_valid = rows != IGNORE
    pairs = rows[is_valid].astype(np.intp) * size + columns[is_valid]
    if pairs.size and (columns[is_valid].max() > class_count or pairs.max() >= size * size):
        max_label = max(rows[is_valid].max(), columns.max())
        raise ValueError(f"Label maps must have values up to class_count={class_count}, got {max_label}.")
    matrix = np.bincount(pairs, minlength=size * size).reshape(size, size)
    matrix[0, 0] += target.size - rows.size
    return matrix


def compute_overlap_scores(intersection: float, true_area: float, predicted_area: float) -> dict[str, float]:
    """Return the `OVERLAP_SCORES` of three areas: NaN for a normal image, and 0 for an empty prediction."""
    if not true_area:
        return dict.fromkeys(OVERLAP_SCORES, math.nan)
    return {
        "dice": float(2 * intersection / (true_area + predicted_area)),
        "iou": float(intersection / (true_area + predicted_area - intersection)),
        "precision": float(intersection / predicted_area) if predicted_area else 0.0,
        "recall": float(intersection / true_area),
    }


def compute_lesion_overlap(matrix: np.ndarray) -> dict[str, float]:
    """Return the `OVERLAP_SCORES` of lesion against background, with all classes merged."""
    return compute_overlap_scores(matrix[1:, 1:].sum(), matrix[1:].sum(), matrix[:, 1:].sum())


def compute_class_overlaps(matrix: np.ndarray) -> list[dict[str, float]]:
    """Return the `OVERLAP_SCORES` of each class from 1."""
    return [compute_overlap_scores(matrix[k, k], matrix[k].sum(), matrix[:, k].sum()) for k in range(1, len(matrix))]


def compute_class_dice(matrix: np.ndarray) -> float:
    """Return the mean Dice of the classes that occur in the ground truth."""
    return average_defined(scores["dice"] for scores in compute_class_overlaps(matrix))


def compute_pooled_scores(matrix: np.ndarray) -> dict[str, float]:
    """Return accuracies, IoUs and F1 with background as a class. Classes that occur nowhere are excluded."""
    correct, true, predicted = np.diag(matrix), matrix.sum(axis=1), matrix.sum(axis=0)
    with np.errstate(invalid="ignore"):
        iou = correct / (true + predicted - correct)
        f1 = 2 * correct / (true + predicted)
        weights = true / true.sum()
        return {
            "global_accuracy": float(correct.sum() / true.sum()),
            "mean_accuracy": average_defined(correct / true),
            "mean_iou": average_defined(iou),
            "weighted_iou": float(weights @ np.nan_to_num(iou)),
            "weighted_f1": float(weights @ np.nan_to_num(f1)),
        }


def average_defined(values: Iterable[float]) -> float:
    """Return the mean of the values that are not NaN, or NaN if there are none."""
    defined = [value for value in values if not math.isnan(value)]
    return math.fsum(defined) / len(defined) if defined else math.nan
