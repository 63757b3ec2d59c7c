"""Free-response ROC (FROC): lesion sensitivity against false positives per volume, from boxes matched once."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from bus_seg.core.boxes import Box3D
from bus_seg.core.errors import InputError
from bus_seg.metrics.matching import UNMATCHED, match_greedily
from bus_seg.metrics.statistics import compute_bootstrap_interval

FALSE_POSITIVE_RATES = (0.125, 0.25, 0.5, 1, 2, 4, 8)
OPERATING_RATE = 1  # false positives per volume at a run's threshold
FALSE_POSITIVE, IGNORED = UNMATCHED, -2
ALL_STAGES = "all stages"  # the variant of a run's matches that is no ablation
HIT_RULES = {
    "iou": "A box hits at a 3D IoU of 0.1, one to one and most confident first; a repeat hit is a false positive.",
    "centre": "A box hits the lesion whose box holds its centre; a repeat hit is ignored.",
    "tdsc": "A box hits the lesion it overlaps most, at a 3D IoU over 0.3; a repeat hit is ignored (TDSC-ABUS).",
}
TDSC_THRESHOLDS = np.arange(199, -1, -1) / 200


def validate_hit_rule(rule: str) -> None:
    """Raise an `InputError` unless `rule` is in `HIT_RULES`."""
    if rule not in HIT_RULES:
        raise InputError(f"The hit rule must be one of {list(HIT_RULES)}, got {rule!r}.")


def match_boxes(boxes: Box3D, lesions: Box3D, rule: str, min_iou: float = 0.1) -> np.ndarray:
    """Return, for each box of one volume, the index of the lesion that it hits, `FALSE_POSITIVE` or `IGNORED`.

    Args:
        boxes: The detections, with scores.
        lesions: The ground-truth boxes.
        rule: A key of `HIT_RULES`.
        min_iou: The IoU that a hit needs under the rule `iou`.
    """
    if rule == "centre":
        centres = boxes.centre[:, None]
        affinities = ((centres >= lesions.low) & (centres < lesions.high)).all(axis=2) * (
            1 + boxes.compute_iou(lesions)
        )
    elif rule == "tdsc":  # its boxes run between voxel centres
        affinities = Box3D(boxes.low + 0.5, boxes.high - 0.5).compute_iou(Box3D(lesions.low + 0.5, lesions.high - 0.5))
        affinities *= affinities > 0.3
    else:
        affinities = boxes.compute_iou(lesions)
        affinities *= affinities >= min_iou
    ignores_repeats = rule != "iou"
    if ignores_repeats and len(lesions):  # a box may then match only its best lesion
        affinities *= np.arange(len(lesions)) == affinities.argmax(axis=1, keepdims=True)
    order, assignments = np.argsort(-boxes.score, kind="stable"), np.zeros(len(boxes), int)
    assignments[order] = match_greedily(affinities[order])
    return np.where(ignores_repeats & (assignments == FALSE_POSITIVE) & affinities.any(axis=1), IGNORED, assignments)


@dataclass(frozen=True)
class Froc:
    """The matched detections of a set of volumes.

    Attributes:
        rule: A key of `HIT_RULES`.
        hit_scores: For each lesion, the score of the box that hits it, or NaN.
        hit_volumes: The index of each lesion's volume.
        false_positive_scores: The score of each false positive.
        false_positive_volumes: The index of each false positive's volume.
        n_volumes: The number of volumes, lesion-free ones included.
    """

    rule: str
    hit_scores: np.ndarray
    hit_volumes: np.ndarray
    false_positive_scores: np.ndarray
    false_positive_volumes: np.ndarray
    n_volumes: int

    @classmethod
    def from_rows(
        cls, rule: str, ids: Sequence[str], lesions: Sequence[Mapping[str, Any]], matches: Sequence[Mapping[str, Any]]
    ) -> Froc:
        """Collect the rows of lesions.csv and matches.csv that belong to the volumes `ids`."""
        volumes = {volume: index for index, volume in enumerate(ids)}
        scores = {(row["id"], row["lesion"]): row["probability"] for row in matches}
        hits = [(scores.get((r["id"], r["lesion"]), math.nan), volumes[r["id"]]) for r in lesions if r["id"] in volumes]
        false_positives = [
            (r["probability"], volumes[r["id"]])
            for r in matches
            if r["lesion"] == FALSE_POSITIVE and r["id"] in volumes
        ]
        return cls(rule, *_split_pairs(hits), *_split_pairs(false_positives), len(ids))

    def select_lesions(self, is_selected: np.ndarray) -> Froc:
        """Return the FROC of the lesions that a boolean array selects, with all volumes and false positives."""
        return replace(self, hit_scores=self.hit_scores[is_selected], hit_volumes=self.hit_volumes[is_selected])

    def compute_curve(self, weights: np.ndarray | None = None) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return descending thresholds, and the false positives per volume and the sensitivity at each.

        Args:
            weights: The multiplicity of each volume in a bootstrap sample.
        """
        weights = np.ones(self.n_volumes) if weights is None else weights
        is_hit = ~np.isnan(self.hit_scores)
        all_scores = np.unique(np.concatenate([self.hit_scores[is_hit], self.false_positive_scores, [math.inf]]))[::-1]
        thresholds = TDSC_THRESHOLDS if self.rule == "tdsc" else all_scores
        false_positives = _sum_weights_above(
            thresholds, self.false_positive_scores, weights[self.false_positive_volumes]
        )
        hits = _sum_weights_above(thresholds, self.hit_scores[is_hit], weights[self.hit_volumes[is_hit]])
        return thresholds, false_positives / weights.sum(), hits / (weights[self.hit_volumes].sum() or math.nan)

    def compute_sensitivity(
        self, rates: Sequence[float] = FALSE_POSITIVE_RATES, weights: np.ndarray | None = None
    ) -> np.ndarray:
        """Return the sensitivity at the lowest threshold within each rate. The rule `tdsc` interpolates instead."""
        _, curve_rates, sensitivities = self.compute_curve(weights)
        if self.rule == "tdsc":
            return np.interp(rates, curve_rates, sensitivities, left=0 * sensitivities[0])
        return sensitivities[np.searchsorted(curve_rates, np.add(rates, 1e-9)) - 1]

    def find_false_positive_rate(self, sensitivity: float) -> float:
        """Return the fewest false positives per volume at which `sensitivity` is reached, or NaN if it never is."""
        _, rates, sensitivities = self.compute_curve()
        return float(next(iter(rates[sensitivities >= sensitivity - 1e-9]), math.nan))

    def find_threshold(self, rate: float) -> float:
        """Return the lowest threshold that gives at most `rate` false positives per volume."""
        thresholds, rates, _ = self.compute_curve()
        return float(min(thresholds[rates <= rate + 1e-9], default=math.inf))

    def compute_confidence_band(self, groups: Sequence[str], rates: Sequence[float]) -> np.ndarray:
        """Return 2 x (N + 1) bootstrap 95% limits of the sensitivity at N `rates`, and of its mean.

        Args:
            groups: The group of each volume. Groups are resampled whole.
            rates: False positives per volume.
        """

        def measure(weights: np.ndarray) -> list[float]:
            sensitivities = self.compute_sensitivity(rates, weights)
            return [*sensitivities, sensitivities.mean()]

        return compute_bootstrap_interval(measure, groups)


def _split_pairs(pairs: Sequence[tuple[float, int]]) -> tuple[np.ndarray, np.ndarray]:
    scores, volume_indices = np.array(pairs, float).reshape(-1, 2).T
    return scores, volume_indices.astype(int)


def _sum_weights_above(thresholds: np.ndarray, scores: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Sum the weights of the scores at or above each of the descending thresholds."""
    return np.bincount(np.searchsorted(-thresholds, -scores), weights, len(thresholds) + 1)[:-1].cumsum()
