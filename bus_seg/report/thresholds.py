"""Dice against false positives on normal images, over all score thresholds."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from bus_seg.metrics.thresholds import REPORTED_FALSE_POSITIVE_RATE, ThresholdCurve
from bus_seg.report.aggregation import compute_mean_sd
from bus_seg.report.plotting import BlockPlot, EncodedFigure
from bus_seg.report.saved_results import SCORE_KIND, DatasetResult
from bus_seg.report.study import BLOCK_COLUMNS, Entry, Study
from bus_seg.report.table import MeanSd, Table


def build_threshold_curve(datasets: Sequence[DatasetResult]) -> ThresholdCurve | None:
    """Return the curve of the pooled cases of `datasets`, or None if their predictions have no scores."""
    true_pixels, image_indices, candidates, offset = [], [], [], 0
    for dataset in datasets:
        cases, matches = dataset.result.cases, dataset.result.matches
        if dataset.result.kind == SCORE_KIND or "pixels" not in matches:
            return None
        is_case, is_match = (table["dataset"].to_numpy() == dataset.key for table in (cases, matches))
        ids = pd.Index(cases["id"].to_numpy()[is_case], dtype=object)
        true_pixels.append(cases["true_pixels"].to_numpy()[is_case])
        image_indices.append(offset + ids.get_indexer(pd.Index(matches["id"].to_numpy()[is_match], dtype=object)))
        candidates.append([matches[column].to_numpy()[is_match] for column in ("score", "pixels", "shared")])
        offset += len(ids)
    scores, pixels, intersections = np.concatenate(candidates, axis=1)
    if np.isnan(scores).any():
        return None
    return ThresholdCurve.from_arrays(
        np.concatenate(true_pixels), np.concatenate(image_indices), scores, pixels, intersections
    )


def build_threshold_table(study: Study) -> Table:
    """Tabulate the scores that do not depend on a run's score threshold."""
    rows = []
    for block, entry in study.iterate_entries(ranked=True):
        if curves := list(filter(None, map(build_threshold_curve, entry.folds_by_seed))):
            limited_dice = (curve.find_dice_at_fpr(REPORTED_FALSE_POSITIVE_RATE) for curve in curves)
            rows.append(
                {
                    **block.columns,
                    "Model": entry.name,
                    "Threshold": compute_mean_sd(result.summary.get("confidence") for result in entry.results).mean,
                    "Dice": MeanSd(entry.dice.mean, entry.dice.sd),
                    "Dice at 10% flagged": compute_mean_sd(limited_dice),
                    "Dice with no threshold": compute_mean_sd(curve.dice[-1] for curve in curves),
                    "AUROC": compute_mean_sd(curve.auroc for curve in curves),
                }
            )
    note = (
        "AUROC separates lesion images from normal ones by the score of their best candidate. Dice at 10% flagged is "
        "at the threshold that gives a false-positive rate of 10% on these normal test images. Both need normal "
        "images, and neither depends on the run's threshold."
    )
    return Table("thresholds", "Threshold-free scores", note, rows, BLOCK_COLUMNS)


def plot_threshold_curves(study: Study) -> list[EncodedFigure]:
    """Plot Dice against the false-positive rate on normal images, for each entry's first seed."""
    curves: dict[Entry, ThresholdCurve] = {}

    def has_curve(entry: Entry) -> bool:
        if 0 < len(entry.lesions) < len(entry.cases) and (curve := build_threshold_curve(entry.folds_by_seed[0])):
            curves[entry] = curve
        return entry in curves

    plot = BlockPlot(study, 2.8, has_curve)
    for panel in plot.panels:
        for entry in panel.entries:
            curve, style = curves[entry], plot.styles[entry.name]
            panel.axes.plot(curve.false_positive_rate, curve.dice, drawstyle="steps-post", color=style["color"], lw=1)
            cases = entry.cases.loc[entry.cases["seed_index"] == 0, ["true_lesions", "predicted_pixels", "dice"]]
            rate = (cases["predicted_pixels"][cases["true_lesions"] == 0] > 0).mean()
            panel.axes.plot(rate, cases["dice"].mean(), label=entry.name, clip_on=False, **style)
        panel.axes.set(xlabel="False-positive rate on normal images", ylabel="Dice", xlim=(0, 1), ylim=(0, 1))
    note = (
        "For each model's first seed. The marker is the threshold that was scored. The curves describe test data, so "
        "do not choose a threshold from them."
    )
    return plot.encode("thresholds", "Dice against false positives on normal images", note)
