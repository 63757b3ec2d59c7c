"""Dice and image-level detection rates as functions of the score threshold."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

REPORTED_FALSE_POSITIVE_RATE = 0.1  # on normal images; summaries also give the Dice at this rate


class ImageCandidates(NamedTuple):
    """The candidates of one image, in descending order of score.

    Attributes:
        true_pixels: The area of the ground truth, which is 0 for a normal image.
        scores: The score of each candidate.
        pixels: The area that each candidate adds to the union of the earlier ones.
        intersections: The part of that area which is in the ground truth.
    """

    true_pixels: int
    scores: np.ndarray
    pixels: np.ndarray
    intersections: np.ndarray


@dataclass(frozen=True)
class ThresholdCurve:
    """Scores at each threshold. A score that no image defines is NaN.

    Attributes:
        thresholds: In descending order, from infinity.
        dice: The mean over lesion images.
        true_positive_rate: The fraction of lesion images with a detection.
        false_positive_rate: The fraction of normal images with a detection.
    """

    thresholds: np.ndarray
    dice: np.ndarray
    true_positive_rate: np.ndarray
    false_positive_rate: np.ndarray

    @classmethod
    def from_candidates(cls, images: Sequence[ImageCandidates]) -> ThresholdCurve:
        """Compute the curve from each image's candidates."""
        image_indices = np.repeat(np.arange(len(images)), [len(image.scores) for image in images])
        fields = ("scores", "pixels", "intersections")
        columns = (np.concatenate([[], *(getattr(image, field) for image in images)]) for field in fields)
        return cls.from_arrays(np.array([image.true_pixels for image in images], int), image_indices, *columns)

    @classmethod
    def from_arrays(
        cls,
        true_pixels: np.ndarray,
        image_indices: np.ndarray,
        scores: np.ndarray,
        pixels: np.ndarray,
        intersections: np.ndarray,
    ) -> ThresholdCurve:
        """Compute the curve from the concatenated fields of `ImageCandidates`.

        Args:
            true_pixels: One value for each image.
            image_indices: The image of each candidate. An image's candidates are adjacent, in descending score order.
            scores: One value for each candidate, as are `pixels` and `intersections`.
        """
        negated_thresholds, steps = np.unique(-np.append(math.inf, scores), return_inverse=True)
        is_first = np.diff(image_indices, prepend=-1) != 0
        first_indices = np.maximum.accumulate(np.where(is_first, np.arange(len(scores)), 0))
        area, overlap = (np.cumsum(v) - (np.cumsum(v) - v)[first_indices] for v in (pixels, intersections))
        true_area = true_pixels[image_indices]
        image_dice = 2 * overlap / np.maximum(true_area + area, 1)
        dice_gain = np.where(is_first, image_dice, np.diff(image_dice, prepend=0))
        dice, true_positives, false_positives = (
            np.bincount(steps[1:], weights, len(negated_thresholds)).cumsum()
            for weights in (dice_gain, is_first & (true_area > 0), is_first & (true_area == 0))
        )
        lesion_count = np.count_nonzero(true_pixels) or math.nan
        normal_count = np.count_nonzero(true_pixels == 0) or math.nan
        rates = true_positives / lesion_count, false_positives / normal_count
        return cls(-negated_thresholds, dice / lesion_count, *rates)

    @property
    def auroc(self) -> float:
        """The area under the ROC curve of lesion against normal images, ranked by their highest score."""
        return float(np.trapezoid(np.append(self.true_positive_rate, 1), np.append(self.false_positive_rate, 1)))

    def find_dice_at_fpr(self, max_rate: float) -> float:
        """Return the Dice at the lowest threshold whose false-positive rate is at most `max_rate`."""
        return float(next(iter(self.dice[self.false_positive_rate <= max_rate + 1e-9][::-1]), math.nan))

    def find_max_threshold_within_dice_drop(self, max_drop: float) -> float:
        """Return the highest threshold up to which Dice stays within `max_drop` of its value with no threshold."""
        too_low = np.flatnonzero(self.dice < self.dice[-1] - max_drop)
        return float(self.thresholds[too_low[-1] + 1]) if len(too_low) else math.inf
