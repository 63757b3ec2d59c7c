"""FROC curves of 3D detection."""

import textwrap
from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes

from bus_seg.core.case import MALIGNANT
from bus_seg.metrics.froc import FALSE_POSITIVE_RATES, Froc
from bus_seg.report.detection import ScoredVolumes
from bus_seg.report.plotting import EncodedFigure, add_shared_legend, create_panels, encode_figure, get_style

FIGURE_NAMES = ("froc", "froc_birads", "froc_malignant")
PLOTTED_RATES = np.geomspace(FALSE_POSITIVE_RATES[0], FALSE_POSITIVE_RATES[-1], 97).tolist()
BAND_NOTE = "Bands contain 95% of 1,000 resamples of groups."
SUBGROUP_NOTE = "n counts lesions. Every curve counts all volumes and all false positives."


def plot_froc_curves(subsets: Sequence[ScoredVolumes]) -> list[EncodedFigure]:
    """Plot the FROC of all lesions and, where they are recorded, of each BI-RADS category and of malignant lesions."""
    overall = {subset: subset.froc for subset in subsets}
    malignant = {subset: froc for subset in subsets if (froc := subset.split_froc("pathology").get(MALIGNANT))}
    return [
        *_plot_subsets("froc", "FROC", f"n counts lesions. {BAND_NOTE}", overall, subsets),
        *_plot_birads_categories(subsets),
        *_plot_subsets(
            "froc_malignant", "FROC of malignant lesions", f"{SUBGROUP_NOTE} {BAND_NOTE}", malignant, subsets
        ),
    ]


def _plot_subsets(
    name: str, title: str, note: str, curves: dict[ScoredVolumes, Froc], subsets: Sequence[ScoredVolumes]
) -> list[EncodedFigure]:
    if not curves:
        return []
    figure, (axes,) = create_panels([""], 3.4)
    for subset, froc in curves.items():
        colour, label = get_style(subsets.index(subset))["color"], f"{subset.label} (n={len(froc.hit_scores)})"
        axes.plot(PLOTTED_RATES, froc.compute_sensitivity(PLOTTED_RATES), color=colour, label=label, clip_on=False)
        low, high = froc.compute_confidence_band(subset.volumes["group"].tolist(), PLOTTED_RATES)[:, :-1]
        axes.fill_between(PLOTTED_RATES, low, high, color=colour, alpha=0.15, linewidth=0)
    _format_axes(axes)
    add_shared_legend(figure)
    return [encode_figure(name, title, note, figure)]


def _plot_birads_categories(subsets: Sequence[ScoredVolumes]) -> list[EncodedFigure]:
    panels = {subset: curves for subset in subsets if (curves := subset.split_froc("BI-RADS"))}
    if not panels:
        return []
    categories = sorted({category for curves in panels.values() for category in curves})
    figure, all_axes = create_panels([textwrap.fill(subset.label, 64) for subset in panels], 3)
    for axes, curves in zip(all_axes, panels.values(), strict=True):
        for category, froc in curves.items():
            label = f"BI-RADS {category} (n={len(froc.hit_scores)})"
            colour = get_style(categories.index(category))["color"]
            axes.plot(PLOTTED_RATES, froc.compute_sensitivity(PLOTTED_RATES), color=colour, label=label, clip_on=False)
        _format_axes(axes)
        axes.legend(loc="best")
    return [encode_figure("froc_birads", "FROC by BI-RADS category", SUBGROUP_NOTE, figure)]


def _format_axes(axes: Axes) -> None:
    axes.set(xscale="log", xlabel="False positives per volume", ylabel="Sensitivity", ylim=(0, 1))
    axes.set_xticks(FALSE_POSITIVE_RATES, [f"{rate:g}" for rate in FALSE_POSITIVE_RATES])
    axes.minorticks_off()
