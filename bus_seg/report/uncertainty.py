"""How well a model's uncertainty (the column `doubt`) identifies its worst cases."""

import math

import numpy as np
import pandas as pd

from bus_seg.report.aggregation import compute_mean_sd
from bus_seg.report.plotting import BlockPlot, EncodedFigure
from bus_seg.report.study import BLOCK_COLUMNS, Entry, Study
from bus_seg.report.table import Row, Table

PLOTTED_FRACTIONS = np.linspace(0, 1, 51)
TABULATED_FRACTIONS = np.array([0.1, 0.2, 0.5])


def compute_dice_after_review(uncertainty: np.ndarray, dice: np.ndarray, fractions: np.ndarray) -> np.ndarray:
    """Return the mean Dice if each of the `fractions` of images, most uncertain first, were corrected to a Dice of 1.

    Args:
        uncertainty, dice: One value for each lesion image.
        fractions: Values in [0, 1].
    """
    gains = np.append(0, np.cumsum(1 - dice[np.argsort(-uncertainty, kind="stable")])) / len(dice)
    return dice.mean() + np.interp(fractions, np.linspace(0, 1, len(gains)), gains)


def build_uncertainty_table(study: Study) -> Table:
    """Tabulate the rank correlation of uncertainty with low Dice, and the gain from reviewing uncertain images."""
    rows = []
    for block, entry in study.iterate_entries():
        if seeds := _split_by_seed(entry):
            row: Row = {**block.columns, "Model": entry.name}
            row["Spearman"] = compute_mean_sd(-_correlate_ranks(*seed) for seed in seeds)
            means = np.mean([compute_dice_after_review(*seed, TABULATED_FRACTIONS) for seed in seeds], axis=0)
            titles = (f"Dice after {fraction:.0%}" for fraction in TABULATED_FRACTIONS)
            rows.append(row | dict(zip(titles, means.tolist(), strict=True)))
    note = (
        "On lesion images. Spearman's correlation is between uncertainty (doubt) and low Dice. The other columns give "
        "the mean Dice if that fraction of the images, most uncertain first, were corrected to a Dice of 1."
    )
    return Table("doubt", "Uncertainty", note, rows, BLOCK_COLUMNS)


def plot_review_curves(study: Study) -> list[EncodedFigure]:
    """Plot Dice against the fraction of images that are reviewed."""
    plot = BlockPlot(study, 2.6, lambda entry: bool(_split_by_seed(entry)))
    for panel in plot.panels:
        for entry in panel.entries:
            dice = np.mean([compute_dice_after_review(*seed, PLOTTED_FRACTIONS) for seed in _split_by_seed(entry)], 0)
            colour = plot.styles[entry.name]["color"]
            panel.axes.plot(PLOTTED_FRACTIONS, dice, color=colour, label=entry.name)
            panel.axes.plot((0, 1), (dice[0], 1), ":", color=colour, linewidth=0.8)
        panel.axes.set(xlabel="Fraction of lesion images reviewed", ylabel="Dice", xlim=(0, 1), ylim=(None, 1))
    note = "The most uncertain images are reviewed first, and then count as correct. Dotted lines are a random order."
    return plot.encode("review", "Dice against the fraction of images reviewed", note)


def _split_by_seed(entry: Entry) -> list[tuple[np.ndarray, np.ndarray]]:
    """Return the uncertainty and the Dice of each seed's lesion images."""
    if "doubt" not in entry.lesions:
        return []
    seeds, uncertainty, dice = (entry.lesions[column].to_numpy() for column in ("seed_index", "doubt", "dice"))
    selections = ((seeds == seed) & ~np.isnan(uncertainty) for seed in range(len(entry.folds_by_seed)))
    return [(uncertainty[selected], dice[selected]) for selected in selections if selected.any()]


def _correlate_ranks(first: np.ndarray, second: np.ndarray) -> float:
    if not np.ptp(first) or not np.ptp(second):
        return math.nan
    return float(np.corrcoef(pd.Series(first).rank(), pd.Series(second).rank())[0, 1])
