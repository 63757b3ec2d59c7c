"""Tables for models with several classes."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from bus_seg.report.aggregation import compute_mean_sd
from bus_seg.report.saved_results import DatasetResult
from bus_seg.report.study import BLOCK_COLUMNS, Study
from bus_seg.report.table import Row, Table

POOLED_TITLES = {
    "global_accuracy": "Global accuracy",
    "mean_accuracy": "Mean accuracy",
    "mean_iou": "Mean IoU",
    "weighted_iou": "Weighted IoU",
    "weighted_f1": "Weighted F1",
}
CLASS_TITLES = {"dice": "Dice", "iou": "IoU", "precision": "Precision", "recall": "Recall"}


def build_class_tables(study: Study) -> list[Table]:
    """Tabulate pooled scores, per-class scores, and the confusion matrices of lesions and of pixels."""
    pooled = Table("pooled", "Scores from the pooled confusion matrix", "Background is a class.", [], BLOCK_COLUMNS)
    note = "Means over the images that contain the class."
    by_class = Table("classes", "Scores by class", note, [], BLOCK_COLUMNS, is_collapsed=True)
    note = (
        "Lesions are matched one to one at an IoU of 0.1, and counts are summed over seeds. The first row counts false "
        "positives, and the first column missed lesions."
    )
    lesions = Table("confusion", "Confusion of lesions", note, [], BLOCK_COLUMNS)
    pixels = Table("pixel_confusion", "Confusion of pixels", "Summed over seeds.", [], BLOCK_COLUMNS, is_collapsed=True)
    for block, entry in study.iterate_entries():
        classes = entry.results[0].summary["classes"]
        if len(classes) == 1:
            continue
        keys: Row = {**block.columns, "Model": entry.name}
        pooled.rows.append(keys | {title: entry.pooled_scores[score] for score, title in POOLED_TITLES.items()})
        for name in classes:
            means = {
                title: compute_mean_sd(_pool_class_score(folds, name, score) for folds in entry.folds_by_seed)
                for score, title in CLASS_TITLES.items()
            }
            by_class.rows.append(keys | {"Class": name} | means)
        pixels.rows += _build_confusion_rows(keys, ["background", *classes], entry.confusion_matrices)
        if all(matrices := [dataset.facts.get("lesion_confusion") for dataset in entry.datasets]):
            lesions.rows += _build_confusion_rows(keys, ["no lesion", *classes], matrices)
    return [pooled, by_class, lesions, pixels]


def _pool_class_score(folds: Sequence[DatasetResult], class_name: str, score: str) -> float:
    present = [facts for fold in folds if (facts := fold.facts["per_class"][class_name])["n_images"]]
    image_count = sum(facts["n_images"] for facts in present)
    return sum(facts[score] * facts["n_images"] for facts in present) / image_count if present else math.nan


def _build_confusion_rows(keys: Row, names: Sequence[str], matrices: Sequence[Any]) -> list[Row]:
    return [
        keys | {"Ground truth": name} | {f"as {other}": count for other, count in zip(names, counts, strict=True)}
        for name, counts in zip(names, np.sum(matrices, axis=0).tolist(), strict=True)
    ]
