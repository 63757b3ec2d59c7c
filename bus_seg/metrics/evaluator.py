"""The evaluator: predictions to per-case scores, and those to a summary."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from bus_seg.core.case import LESION, MALIGNANT, NORMAL, PATHOLOGIES, Case
from bus_seg.core.components import box_to_slices, measure_longer_side
from bus_seg.core.ground_truth import IGNORE, GroundTruth
from bus_seg.core.prediction import Prediction
from bus_seg.metrics.matching import (
    DETECTION_IOU,
    UNMATCHED,
    LesionOverlaps,
    compute_mean_average_precision,
    rank_matches,
)
from bus_seg.metrics.overlap import (
    OVERLAP_SCORES,
    average_defined,
    compute_class_dice,
    compute_class_overlaps,
    compute_confusion_matrix,
    compute_lesion_overlap,
    compute_pooled_scores,
)
from bus_seg.metrics.roc import Roc
from bus_seg.metrics.surface import compute_surface_scores
from bus_seg.metrics.thresholds import REPORTED_FALSE_POSITIVE_RATE, ImageCandidates, ThresholdCurve


@dataclass(frozen=True)
class CaseScore:
    """The scores of one image.

    Attributes:
        row: Its row of cases.csv.
        confusion: Pixel counts, with the ground truth in rows and background first.
        matches: The class, score and hit at IoU 0.5 of each candidate, rejected ones included.
        lesion_counts: The number of ground-truth lesions of each class.
        added_pixels: For each candidate, the pixels that no earlier one covers, and how many of them are foreground.
        lesion_confusion: Like `confusion`, counting lesions; background stands for missed and false lesions.
    """

    row: dict[str, Any]
    confusion: np.ndarray
    matches: np.ndarray
    lesion_counts: np.ndarray
    added_pixels: np.ndarray
    lesion_confusion: np.ndarray

    @property
    def candidates(self) -> ImageCandidates:
        """The image's input to a `ThresholdCurve`."""
        return ImageCandidates(self.row["true_pixels"], self.matches[:, 1], *self.added_pixels.T)


def score_case(
    case: Case, ground_truth: GroundTruth, prediction: Prediction, classes: Sequence[str], **columns: Any
) -> CaseScore:
    """Score one prediction at the original image size. It is safe to call from several threads.

    Args:
        case: Gives the row its id, label, pixel spacing and extra columns.
        ground_truth: The image's annotation.
        prediction: The model's output for the image.
        classes: The class names, in the order of their labels from 1.
        **columns: Further cells of the row, such as `split` and `group`.
    """
    overlaps = LesionOverlaps([*prediction.lesions, *prediction.rejected], ground_truth, classes)
    labels = overlaps.draw_label_map(ground_truth.regions.shape)
    confusion = compute_confusion_matrix(prediction.mask, labels, len(classes))
    is_ignored = labels == IGNORE
    is_foreground = (labels > 0) & ~is_ignored
    hd95, nsd = compute_surface_scores((prediction.mask > 0) & ~is_ignored, is_foreground, case.spacing)
    # The accepted lesions come first, so the rejected ones do not affect their matches.
    accepted_count = len(set(prediction.lesions).intersection(overlaps.candidates))
    assignments = overlaps.match_candidates(DETECTION_IOU, by_class=False)[:accepted_count]
    matched_count = int((assignments != UNMATCHED).sum())
    has_lesion = ground_truth.n_lesions > 0
    row = {
        "id": case.id,
        "dataset": case.dataset,
        **columns,
        "label": case.label or (LESION if has_lesion else NORMAL),
        **compute_lesion_overlap(confusion),
        "hd95": hd95,
        "nsd": nsd,
        "unit": "mm" if case.spacing else "px",
        "true_pixels": int(confusion[1:].sum()),
        "predicted_pixels": int(confusion[:, 1:].sum()),
        "true_lesions": len(overlaps.true_classes),
        "found_lesions": matched_count,
        "false_lesions": accepted_count - matched_count,
        "size": measure_longer_side(overlaps.regions[1].mask, case.spacing) if has_lesion else math.nan,
    }
    if not math.isnan(prediction.doubt):
        row |= {"confidence": prediction.confidence, "doubt": prediction.doubt}
    if not math.isnan(prediction.malignancy):
        row["malignancy"] = prediction.malignancy
    if len(classes) > 1:
        row["class_dice"] = compute_class_dice(confusion)
        for name, class_scores in zip(classes, compute_class_overlaps(confusion), strict=True):
            row[f"dice_{name}"] = class_scores["dice"]
    row |= {(f"{name}_given" if name in row else name): value for name, value in case.extra.items()}
    return CaseScore(
        row,
        confusion,
        *rank_matches(overlaps, len(classes)),
        _count_added_pixels(overlaps, is_foreground, is_ignored),
        _compute_lesion_confusion(overlaps, assignments, len(classes)),
    )


def _compute_lesion_confusion(overlaps: LesionOverlaps, assignments: np.ndarray, class_count: int) -> np.ndarray:
    matrix = np.zeros((class_count + 1, class_count + 1), int)
    matrix[:, 0] = np.bincount(overlaps.true_classes, minlength=class_count + 1)
    for candidate, lesion_index in zip(overlaps.candidates, assignments.tolist(), strict=False):
        if lesion_index == UNMATCHED:
            matrix[0, candidate.class_id] += 1
        else:
            matrix[overlaps.true_classes[lesion_index], candidate.class_id] += 1
            matrix[overlaps.true_classes[lesion_index], 0] -= 1
    return matrix


def _count_added_pixels(overlaps: LesionOverlaps, is_foreground: np.ndarray, is_ignored: np.ndarray) -> np.ndarray:
    is_uncovered, counts = ~is_ignored, []
    for candidate, foreground_area in zip(overlaps.candidates, overlaps.foreground_areas.tolist(), strict=True):
        slices = box_to_slices(candidate.box)
        uncovered_view = is_uncovered[slices]
        added = candidate.mask & uncovered_view
        if added_count := np.count_nonzero(added):
            uncovered_view ^= added
        counts.append(
            (added_count, added_count and foreground_area and np.count_nonzero(added & is_foreground[slices]))
        )
    return np.array(counts, int).reshape(-1, 2)


def summarize_scores(scores: Sequence[CaseScore], classes: Sequence[str]) -> dict[str, Any]:
    """Return the scores of summary.json. Means are over images with a lesion, and an undefined value is NaN."""
    lesion_scores = [score for score in scores if score.row["true_lesions"]]
    lesion_rows, all_rows = [score.row for score in lesion_scores], [score.row for score in scores]
    zeros = np.zeros((len(classes) + 1, len(classes) + 1), np.int64)
    confusion = sum((score.confusion for score in scores), zeros)
    pooled = compute_lesion_overlap(sum((score.confusion for score in lesion_scores), zeros))
    matches = np.concatenate([np.zeros((0, 3)), *(score.matches for score in lesion_scores)])
    lesion_counts = sum((score.lesion_counts for score in lesion_scores), zeros[0, 1:])
    matched_count, lesion_count = (sum(row[name] for row in lesion_rows) for name in ("found_lesions", "true_lesions"))
    return {
        **{name: average_defined(row[name] for row in lesion_rows) for name in OVERLAP_SCORES},
        "f1": pooled["dice"],
        "map50": compute_mean_average_precision(matches, lesion_counts),
        **_summarize_distances(lesion_rows),
        "n_lesion": len(lesion_rows),
        "n_normal": len(scores) - len(lesion_rows),
        "n_missed": sum(not row["predicted_pixels"] for row in lesion_rows),
        "normal_fp_rate": average_defined(row["predicted_pixels"] > 0 for row in all_rows if not row["true_lesions"]),
        "lesion_sensitivity": matched_count / (lesion_count or math.nan),
        "false_lesions_per_image": average_defined(row["false_lesions"] for row in all_rows),
        "class_dice": average_defined(compute_class_dice(score.confusion) for score in lesion_scores),
        "per_class": _summarize_per_class(lesion_scores, classes),
        "pooled": {**pooled, **compute_pooled_scores(confusion)},
        "confusion": confusion.tolist(),
        "lesion_confusion": sum((score.lesion_confusion for score in scores), zeros).tolist(),
        **compute_threshold_free_metrics(scores),
        "malignancy_auroc": compute_malignancy_roc(lesion_rows).area,
    }


def compute_malignancy_roc(rows: Sequence[Mapping[str, Any]]) -> Roc:
    """Return the ROC curve of the rows with a benign or malignant lesion. An empty prediction has malignancy 0."""
    rows = [row for row in rows if "malignancy" in row and row["true_lesions"] and row["label"] in PATHOLOGIES]
    is_malignant = np.array([row["label"] == MALIGNANT for row in rows])
    return Roc.from_scores(np.array([row["malignancy"] for row in rows]), is_malignant)


def compute_threshold_free_metrics(scores: Sequence[CaseScore]) -> dict[str, float]:
    """Return the image-level AUROC and the Dice at a false-positive rate of 10%, or NaN without candidate scores."""
    if not scores or any("confidence" not in score.row for score in scores):
        return dict.fromkeys(("auroc", "dice_at_10_percent_flagged"), math.nan)
    curve = ThresholdCurve.from_candidates([score.candidates for score in scores])
    return {"auroc": curve.auroc, "dice_at_10_percent_flagged": curve.find_dice_at_fpr(REPORTED_FALSE_POSITIVE_RATE)}


def _summarize_distances(rows: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """Average the surface scores. Millimetres and pixels are never pooled: with both, only `by_unit` is defined."""
    by_unit = {
        unit: {name: average_defined(row[name] for row in rows if row["unit"] == unit) for name in ("hd95", "nsd")}
        for unit in sorted({row["unit"] for row in rows})
    }
    unit = next(iter(by_unit)) if len(by_unit) == 1 else None
    return {"hd95": math.nan, "nsd": math.nan, **by_unit.get(unit, {}), "unit": unit, "by_unit": by_unit}


def _summarize_per_class(scores: Sequence[CaseScore], classes: Sequence[str]) -> dict[str, dict[str, float]]:
    overlaps = [compute_class_overlaps(score.confusion) for score in scores]
    return {
        name: {
            **{score: average_defined(image[index][score] for image in overlaps) for score in OVERLAP_SCORES},
            "n_images": sum(not math.isnan(image[index]["dice"]) for image in overlaps),
        }
        for index, name in enumerate(classes)
    }
