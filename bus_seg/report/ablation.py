"""Scores by the value of each swept setting."""

import math
from collections.abc import Sequence

from matplotlib.axes import Axes

from bus_seg.report.aggregation import compute_fraction_interval, group_by
from bus_seg.report.plotting import (
    MAX_PLOTTED_ENTRIES,
    TRUNCATION_NOTE,
    EncodedFigure,
    add_shared_legend,
    create_panels,
    encode_figure,
    format_title,
    get_style,
    truncate_series,
)
from bus_seg.report.study import Block, Entry, Study
from bus_seg.report.table import MeanSd, Row, Table, to_file_stem
from bus_seg.report.variants import NamedVariant
from bus_seg.storage.sweeps import JobStatus

PROVENANCE_COLUMNS = ("variant", "seed", "fold", "status", "run_directory")
MAX_LABELLED_VALUES = 8
MIN_LOG_SCALE_RATIO = 8


def build_ablation_table(study: Study) -> Table:
    """Tabulate the variants of each model that has several, with the column names of `load_results`."""
    entries = _select_entries(study)
    keys = _list_keys(entries)
    statuses = {(job.variant, job.trained_on): str(job.status) for job in study.unfinished_jobs}
    rows = []
    for block, entry in entries:
        row: Row = {"train_dataset": block.trained_on.name, "dataset": block.tested_on.name, "protocol": block.protocol}
        row |= {"model": entry.variant.model} | {key: entry.variant.values.get(key) for key in keys}
        results = entry.results
        rows.append(
            row
            | {
                "val_dice": entry.val_dice,
                "dice": MeanSd(entry.dice.mean, entry.dice.sd),
                "95% interval": compute_fraction_interval(entry.dice),
                "iou": entry.average_column("iou").mean,
                "mean_iou": entry.pooled_scores["mean_iou"].mean,
                "weighted_iou": entry.pooled_scores["weighted_iou"].mean,
                "n_seeds": len(entry.folds_by_seed),
                "variant": entry.name,
                "seed": " ".join(map(str, sorted({result.seed for result in results}))),
                "fold": " ".join(map(str, sorted({result.fold for result in results}))),
                "status": statuses.get((entry.name, results[0].summary["trained_on"]), str(JobStatus.FINISHED)),
                "run_directory": " ".join("/".join(result.directory.path.parts[-4:]) for result in results),
            }
        )
    note = (
        "A row for each variant, with its settings as typed and its means over seeds. A dash stands for a setting that "
        "was not typed. Choose between variants by val_dice; the other scores are on test data."
    )
    names = dict.fromkeys(name for block, _ in entries for name in (block.trained_on, block.tested_on))
    if simulated := [name.name for name in names if name.is_simulated]:
        note += f" Simulated data: {', '.join(simulated)}."
    headings = ("train_dataset", "dataset", "protocol")
    return Table("ablation", "Scores by setting", note, rows, headings, csv_only_columns=PROVENANCE_COLUMNS)


def plot_ablations(study: Study) -> list[EncodedFigure]:
    """Plot Dice against each numeric setting, with a line for each combination of the other settings."""
    entries = _select_entries(study)
    return [figure for key in _list_keys(entries) for figure in _plot_setting(entries, key)]


def _select_entries(study: Study) -> list[tuple[Block, Entry]]:
    by_model = group_by((entry.variant for _, entry in study.iterate_entries()), lambda variant: variant.model)
    models = {model for model, variants in by_model.items() if len({variant.name for variant in variants}) > 1}
    return [(block, entry) for block, entry in study.iterate_entries() if entry.variant.model in models]


def _list_keys(entries: Sequence[tuple[Block, Entry]]) -> list[str]:
    return sorted({key for _, entry in entries for key in entry.variant.labels})


def _parse_number(entry: Entry, key: str) -> float:
    try:
        return float(entry.variant.values.get(key, "nan"))
    except ValueError:
        return math.nan


def _plot_setting(entries: Sequence[tuple[Block, Entry]], key: str) -> list[EncodedFigure]:
    def get_series_name(entry: Entry) -> str:
        labels = {name: value for name, value in entry.variant.labels.items() if name != key}
        return NamedVariant(entry.variant.model, labels, {}).name

    panels: dict[Block, dict[str, list[Entry]]] = {}
    numeric = (pair for pair in entries if math.isfinite(_parse_number(pair[1], key)) and len(pair[1].lesions))
    for block, pairs in group_by(numeric, lambda pair: pair[0]).items():
        if len({_parse_number(entry, key) for _, entry in pairs}) > 1:
            ranked = sorted((entry for _, entry in pairs), key=lambda entry: -entry.dice.mean)
            panels[block] = group_by(ranked, get_series_name)
    if not panels:
        return []
    titles = [format_title(f"{block.trained_on} → {block.tested_on}", block.protocol) for block in panels]
    figure, all_axes = create_panels(titles, 2.8)
    plotted = [dict(truncate_series(list(series.items()))) for series in panels.values()]
    names = sorted({name for series in plotted for name in series})
    for axes, series in zip(all_axes, plotted, strict=True):
        for name in sorted(series):
            _draw_series(axes, series[name], key, name, names.index(name))
        _format_setting_axis(axes, [entry for members in series.values() for entry in members], key)
    add_shared_legend(figure)
    note = "Test Dice, as a mean over seeds. Vertical lines span ± one SD over seeds."
    if any(len(series) > MAX_PLOTTED_ENTRIES for series in panels.values()):
        note += TRUNCATION_NOTE
    return [encode_figure(f"ablation_{to_file_stem(key)}", f"Dice against {key}", note, figure)]


def _draw_series(axes: Axes, entries: Sequence[Entry], key: str, name: str, style_index: int) -> None:
    points = sorted((_parse_number(entry, key), entry.dice.mean, entry.dice.sd) for entry in entries)
    values, means, _ = zip(*points, strict=True)
    style = get_style(style_index)
    axes.plot(values, means, label=name, markersize=4, linewidth=1.2, **style)
    lows, highs = ([min(max(mean + sign * sd, 0), 1) for _, mean, sd in points] for sign in (-1, 1))
    axes.vlines(values, lows, highs, color=style["color"], linewidth=0.8)


def _format_setting_axis(axes: Axes, entries: Sequence[Entry], key: str) -> None:
    ticks = {_parse_number(entry, key): entry.variant.values[key] for entry in entries}
    if min(ticks) > 0 and max(ticks) >= MIN_LOG_SCALE_RATIO * min(ticks):
        axes.set_xscale("log")
        axes.xaxis.set_major_formatter("{x:g}")  # the default labels need mathtext, which is off
        axes.minorticks_off()
    if len(ticks) <= MAX_LABELLED_VALUES:
        axes.set_xticks(list(ticks), [text if len(text) < 9 else f"{value:.3g}" for value, text in ticks.items()])
    axes.set(xlabel=key, ylabel="Dice")
