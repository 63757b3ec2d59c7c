"""The receiver operating characteristic (ROC) of a score for each image."""

import math
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Roc:
    """A ROC curve at descending `thresholds`, from infinity. A rate is NaN if no image defines it."""

    thresholds: np.ndarray
    sensitivity: np.ndarray
    false_positive_rate: np.ndarray

    @classmethod
    def from_scores(cls, scores: np.ndarray, is_positive: np.ndarray, weights: np.ndarray | None = None) -> Roc:
        """Compute the curve. `weights` give the multiplicity of each image in a bootstrap sample."""
        values, steps = np.unique(-np.asarray(scores, float), return_inverse=True)
        is_positive, weights = np.asarray(is_positive, bool), np.ones(len(steps)) if weights is None else weights
        cumulative_counts = (
            np.append(0, np.bincount(steps, weights * is_member, len(values)).cumsum())
            for is_member in (is_positive, ~is_positive)
        )
        sensitivity, false_positive_rate = (counts / (counts[-1] or math.nan) for counts in cumulative_counts)
        return cls(np.append(math.inf, -values), sensitivity, false_positive_rate)

    @property
    def area(self) -> float:
        """The area under the curve."""
        return float(np.trapezoid(self.sensitivity, self.false_positive_rate)) if len(self.thresholds) > 1 else math.nan

    def find_best_threshold(self) -> float | None:
        """Return the midpoint of the two scores around the maximum of Youden's index, or None if it is at an end."""
        if math.isnan(self.area):
            return None
        best = int((self.sensitivity - self.false_positive_rate).argmax())
        return float(self.thresholds[best : best + 2].mean()) if 0 < best < len(self.thresholds) - 1 else None
