"""Training cost, inference cost and learning curves."""

import math
from itertools import batched

import pandas as pd
from matplotlib.ticker import MaxNLocator

from bus_seg.report.aggregation import average_over_seeds, compute_mean_sd
from bus_seg.report.plotting import (
    MAX_PLOTTED_ENTRIES,
    TRUNCATION_NOTE,
    BlockPlot,
    EncodedFigure,
    add_shared_legend,
    assign_styles,
    create_panels,
    encode_figure,
    format_title,
    select_plotted_entries,
)
from bus_seg.report.saved_results import RUN_KIND, SavedResult
from bus_seg.report.study import Entry, Study, Training
from bus_seg.report.table import Row, Table

CURVE_TITLES = {
    "train_loss": "Training loss",
    "val_loss": "Validation loss",
    "train_mean_iou": "Training mean IoU",
    "val_mean_iou": "Validation mean IoU",
    "val_dice": "Validation Dice",
}


def build_cost_table(study: Study) -> Table:
    """Tabulate the size, the training time and the latency of each trained variant."""
    rows = []
    for training in study.trainings:
        for name, results in training.results.items():
            if runs := [result for result in results if result.kind == RUN_KIND]:
                keys = {"Protocol": training.protocol, "Trained on": str(training.trained_on), "Model": name}
                rows.append(keys | _summarize_costs(runs) | {"Leak (%)": _compute_leak(training, name)})
    hardware = {row["Hardware"] for row in rows}
    note = (
        "Means over runs. GFLOPs are for one image at the training size; a multiply-add counts as two. Latency is from "
        "one decoded image to its full-size mask, on the hardware that trained the model"
        + (f" ({next(iter(hardware))})" if len(hardware) == 1 else "")
        + ". The leak is the fraction of lesion images in the test subset whose group is in training or validation."
    )
    digits = {"Epochs": 0, "Steps": 0, "Parameters (M)": 2, "GFLOPs": 2, "Training (s)": 0, "Latency (ms)": 1}
    table = Table("costs", "Training and cost", note, rows, ("Protocol", "Trained on"), digits | {"Leak (%)": 0})
    table.csv_only_columns = ("Hardware",) if len(hardware) == 1 else ()
    return table


def plot_latency(study: Study) -> list[EncodedFigure]:
    """Plot Dice against latency."""

    def get_latency(entry: Entry) -> float:
        return compute_mean_sd(result.summary.get("latency_ms") for result in entry.results).mean

    plot = BlockPlot(study, 2.8, lambda entry: not math.isnan(get_latency(entry)))
    for panel in plot.panels:
        for entry in panel.entries:
            panel.axes.plot(get_latency(entry), entry.dice.mean, ls="", label=entry.name, **plot.styles[entry.name])
        panel.axes.set(xlabel="Latency at batch size 1 (ms)", ylabel="Dice")
        panel.axes.set(xlim=(0, 1.1 * panel.axes.get_xlim()[1]), ylim=(0, 1))
    return plot.encode("latency", "Latency against Dice", "Each model was timed on the hardware that trained it.")


def plot_learning_curves(study: Study) -> list[EncodedFigure]:
    """Plot the losses and the scores of history.csv by epoch, with a row of panels for each training dataset."""
    rows = [(training, curves) for training in study.trainings if (curves := _average_histories(training))]
    histories = [history for _, curves in rows for history in curves.values()]
    columns = [name for name in CURVE_TITLES if any(name in history for history in histories)]
    if not columns:
        return []
    titles = [
        format_title(str(training.trained_on), training.protocol) if index == len(columns) // 2 else ""
        for training, _ in rows
        for index in range(len(columns))
    ]
    (figure, all_axes), styles = create_panels(titles, 1.9, len(columns), 0.6), assign_styles(study)
    for row, (_, curves) in zip(batched(all_axes, len(columns), strict=True), rows, strict=True):
        for axes, column in zip(row, columns, strict=True):
            for name, history in curves.items():
                if column in history:
                    values = history[column].dropna()
                    marker_step = max(len(values) // 10, 1)
                    axes.plot(values, label=name, markersize=3, markevery=marker_step, linewidth=1, **styles[name])
            top = 1.05 * axes.get_ylim()[1] if column.endswith("loss") else 1
            axes.set(xlabel="Epoch", ylabel=CURVE_TITLES[column], ylim=(0, top))
            axes.xaxis.set_major_locator(MaxNLocator(4, integer=True, min_n_ticks=1))
    add_shared_legend(figure)
    note = "Means over seeds and folds. Training scores are on augmented batches. Different losses are not comparable."
    if any(len(training.results) > MAX_PLOTTED_ENTRIES for training, _ in rows):
        note += TRUNCATION_NOTE
    return [encode_figure("curves", "Training curves", note, figure)]


def _summarize_costs(runs: list[SavedResult]) -> Row:
    means = {
        name: compute_mean_sd(run.summary.get(name) for run in runs)
        for name in ("epochs", "steps", "parameters", "flops", "training_seconds", "latency_ms")
    }
    return {
        "Starting weights": runs[0].summary["starting_weights"],
        "Size": runs[0].settings["image_size"],
        "Epochs": means["epochs"].mean,
        "Steps": means["steps"].mean,
        "Parameters (M)": means["parameters"].mean / 1e6,
        "GFLOPs": means["flops"].mean / 1e9,
        "Training (s)": means["training_seconds"],
        "Latency (ms)": means["latency_ms"],
        "Hardware": ", ".join(dict.fromkeys(run.summary["hardware"]["name"] for run in runs)),
    }


def _compute_leak(training: Training, name: str) -> float:
    """Pool the test subsets of all training datasets."""
    entries = [entry for block in training.blocks for entry in block.entries if entry.name == name]
    tables = [e.lesions[["seed", "leaked"]] for e in entries if e.datasets[0].is_test_subset and "leaked" in e.lesions]
    if not tables:
        return math.nan
    lesions = pd.concat(tables)
    return 100 * average_over_seeds(lesions["seed"].factorize()[0], lesions["leaked"] == "True").mean


def _average_histories(training: Training) -> dict[str, pd.DataFrame]:
    """Return each variant's history by epoch, without the columns that are empty."""
    block = max(training.blocks, key=lambda block: (len(block.entries), not block.is_external))
    curves = {}
    for name in (entry.name for entry in select_plotted_entries(block)):
        if histories := [result.history for result in training.results[name] if result.history is not None]:
            curves[name] = pd.concat(histories).groupby("epoch").mean(numeric_only=True).dropna(axis=1, how="all")
    return curves
