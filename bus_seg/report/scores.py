"""The main tables of test scores."""

import math
from collections.abc import Iterable

import numpy as np

from bus_seg.report.aggregation import (
    average_over_seeds,
    clip_interval,
    compute_fraction_interval,
    compute_mean_sd,
    estimate_score,
)
from bus_seg.report.study import BLOCK_COLUMNS, Entry, Study
from bus_seg.report.table import MeanSd, Row, Table

SURFACE_TOLERANCES = {"mm": "1 mm", "px": "2 px"}


def build_matrix(study: Study) -> Table:
    """Tabulate Dice with a row for each trained variant and a column for each test dataset."""
    rows: dict[tuple[str, ...], Row] = {}
    for block, entry in study.iterate_entries():
        keys = {"Protocol": block.protocol, "Trained on": str(block.trained_on), "Model": entry.name}
        starting_weights = entry.results[0].summary.get("starting_weights")
        row = rows.setdefault(tuple(keys.values()), keys | {"Starting weights": starting_weights, "Seeds": 0})
        row["Seeds"] = max(row["Seeds"], len(entry.folds_by_seed))
        row[f"Dice on {block.tested_on}"] = MeanSd(entry.dice.mean, entry.dice.sd)
    note = "Mean Dice on lesion images ± SD over seeds. Methods says which images of each dataset were scored."
    return Table("matrix", "Dice by training and test dataset", note, list(rows.values()), ("Protocol", "Trained on"))


def build_leaderboard(study: Study) -> Table:
    """Rank the entries of each block by Dice, with their other overlap scores."""
    rows = []
    for block, entry in study.iterate_entries(ranked=True):
        lesions, dice = entry.lesions, entry.dice
        pixel_counts = lesions["true_pixels"].to_numpy() + lesions["predicted_pixels"].to_numpy()
        f1 = average_over_seeds(lesions["seed_index"], lesions["dice"].to_numpy() * pixel_counts, pixel_counts)
        rows.append(
            {
                **block.columns,
                "Model": entry.name,
                "Dice": MeanSd(dice.mean, dice.sd),
                "95% interval": compute_fraction_interval(dice),
                "IoU": entry.average_column("iou").mean,
                "Mean IoU": entry.pooled_scores["mean_iou"].mean,
                "Weighted IoU": entry.pooled_scores["weighted_iou"].mean,
                "Precision": entry.average_column("precision").mean,
                "Recall": entry.average_column("recall").mean,
                "F1": f1.mean,
                "mAP@0.5": compute_mean_sd(dataset.facts["map50"] for dataset in entry.datasets).mean,
                "Images": lesions["id_index"].nunique(),
                "Groups": dice.n_groups,
                "Seeds": dice.n_seeds,
                **({"Folds": folds} if (folds := describe_folds([entry])) else {}),
            }
        )
    note = (
        "Dice, IoU, precision and recall are means over lesion images; a missed lesion scores 0. ± is the SD over "
        "seeds. The interval resamples groups and adds the variance between seeds; with one seed it applies to that "
        "trained model alone. Mean IoU (mIoU) and frequency-weighted IoU are from the pixels of all images, with "
        "background as a class. F1 is pooled over the pixels of lesion images, and mAP is a mean over runs. Images and "
        "groups count the lesion images that any seed tested."
    )
    return Table("leaderboard", "Leaderboard", note, rows, BLOCK_COLUMNS)


def describe_folds(entries: Iterable[Entry]) -> str | None:
    """Return how many folds each seed of the `entries` has, as in "4 of 5", or None without k-fold."""
    counts, totals = set(), set()
    for entry in entries:
        result = entry.results[0]
        if (total := result.settings.get("split", {}).get("folds")) and "members" not in result.summary:
            totals.add(total)
            counts |= set(map(len, entry.folds_by_seed))
    return f"{format_range(counts)} of {format_range(totals)}" if counts else None


def format_range(values: Iterable[int]) -> str:
    """Return the only value, or the smallest and the largest, as in "3 to 5"."""
    ordered = sorted(values)
    return str(ordered[0]) if ordered[0] == ordered[-1] else f"{ordered[0]} to {ordered[-1]}"


def build_error_table(study: Study) -> Table:
    """Tabulate false positives, missed lesions and surface distances."""
    rows = [
        {**block.columns, "Model": entry.name, **_compute_detection_errors(entry), **_compute_surface_scores(entry)}
        for block, entry in study.iterate_entries(ranked=True)
    ]
    note = (
        "The normal FP rate is the fraction of normal images with any predicted lesion. Lesions are matched one to one "
        "at an IoU of 0.1. Empty predictions are a fraction of the lesion images; their HD95 is the image diagonal."
    )
    digits = {f"HD95 ({unit}){suffix}": 1 for unit in SURFACE_TOLERANCES for suffix in ("", " 95%")}
    digits["False lesions per image"] = 2
    return Table("errors", "False positives, misses and surface distances", note, rows, BLOCK_COLUMNS, digits)


def _compute_detection_errors(entry: Entry) -> Row:
    cases, seeds = entry.cases, entry.cases["seed_index"].to_numpy()
    is_normal, is_empty = (cases[column].to_numpy() == 0 for column in ("true_lesions", "predicted_pixels"))
    rate = estimate_score(cases, np.where(is_normal, ~is_empty, math.nan))
    return {
        "Normal FP rate": MeanSd(rate.mean, rate.sd),
        "95% interval": compute_fraction_interval(rate),
        "Normal images": len(np.unique(cases["id_index"].to_numpy()[is_normal])),
        "Lesion sensitivity": average_over_seeds(seeds, cases["found_lesions"], cases["true_lesions"]).mean,
        "False lesions per image": average_over_seeds(seeds, cases["false_lesions"]).mean,
        "Empty predictions": average_over_seeds(seeds[~is_normal], is_empty[~is_normal]).mean,
    }


def _compute_surface_scores(entry: Entry) -> Row:
    row: Row = {}
    for unit, tolerance in SURFACE_TOLERANCES.items():
        if (has_unit := entry.lesions["unit"].to_numpy() == unit).any():
            hd95, nsd = (
                estimate_score(entry.lesions, np.where(has_unit, entry.lesions[column], math.nan))
                for column in ("hd95", "nsd")
            )
            row |= {f"HD95 ({unit})": hd95.mean, f"HD95 ({unit}) 95%": clip_interval(hd95, 0, math.inf)}
            name = f"Surface Dice ({tolerance})"
            row |= {name: nsd.mean, f"{name} 95%": compute_fraction_interval(nsd)}
    return row
