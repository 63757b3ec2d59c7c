"""Plots of Dice by model."""

import textwrap

import numpy as np
from matplotlib.font_manager import FontProperties
from matplotlib.textpath import text_to_path

from bus_seg.report.aggregation import compute_fraction_interval
from bus_seg.report.plotting import BlockPlot, EncodedFigure, select_plotted_entries
from bus_seg.report.study import Study

MIN_WRAP_LENGTH, MAX_WRAP_LENGTH = 36, 90  # characters in a line of a tick label
TICK_FONT_SIZE = 8


def plot_mean_dice(study: Study) -> list[EncodedFigure]:
    """Plot each entry's mean Dice as a bar with its confidence interval."""
    plot = _create_plot(study, 0.3)
    for panel in plot.panels:
        means = np.array([entry.dice.mean for entry in panel.entries])
        intervals = [compute_fraction_interval(entry.dice) for entry in panel.entries]
        errors = np.abs(np.array([(interval.low, interval.high) for interval in intervals]).T - means)
        colours = [plot.styles[entry.name]["color"] for entry in panel.entries]
        panel.axes.barh(range(len(means)), means, 0.7, xerr=errors, color=colours)
    return plot.encode("dice", "Dice by model", "Lines span the 95% interval, over groups and seeds.")


def plot_dice_distributions(study: Study) -> list[EncodedFigure]:
    """Plot each lesion image's Dice as a dot, with the median and the interquartile range."""
    plot, generator = _create_plot(study, 0.35), np.random.default_rng(0)
    for panel in plot.panels:
        quartiles = []
        for index, entry in enumerate(panel.entries):
            dice = entry.lesions.groupby("id_index")["dice"].mean().to_numpy()
            positions = index + generator.uniform(-0.3, 0.3, len(dice))
            colour = plot.styles[entry.name]["color"]
            panel.axes.plot(dice, positions, ".", markersize=3, alpha=0.5, color=colour, clip_on=False, zorder=-1)
            quartiles.append(np.percentile(dice, (25, 50, 75)))
        panel.axes.set_rasterization_zorder(0)  # all dots become one image in the PDF
        low, median, high = np.transpose(quartiles)
        errors = [median - low, high - median]
        panel.axes.errorbar(median, range(len(median)), xerr=errors, fmt="|", color="black", markersize=12)
    note = "A dot is a lesion image, averaged over seeds. The line spans the interquartile range and marks the median."
    return plot.encode("distribution", "Dice of each case", note)


def _create_plot(study: Study, row_height: float) -> BlockPlot:
    names = {entry.name for block in study.blocks for entry in select_plotted_entries(block)}
    line_length = min(max(max(map(len, names), default=0) * 2 // 3, MIN_WRAP_LENGTH), MAX_WRAP_LENGTH)
    labels = {name: textwrap.fill(name, line_length) for name in names}
    font = FontProperties(size=TICK_FONT_SIZE)
    lines = {line for label in labels.values() for line in label.splitlines()}
    points = max((text_to_path.get_text_width_height_descent(line, font, False)[0] for line in lines), default=0)
    left_margin = 1.05 * points / 72 + 0.25
    plot = BlockPlot(study, lambda count: 0.3 + row_height * count, lambda entry: len(entry.lesions) > 0, left_margin)
    for panel in plot.panels:
        panel.axes.set(xlim=(0, 1), xlabel="Dice", ylim=(len(panel.entries) - 0.5, -0.5))
        ticks = [labels[entry.name] for entry in panel.entries]
        panel.axes.set_yticks(range(len(ticks)), ticks, size=TICK_FONT_SIZE)
    return plot
