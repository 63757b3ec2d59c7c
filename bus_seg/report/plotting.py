"""Styles, panel layouts and file encoding that all figures share."""

import io
import math
import textwrap
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from PIL import Image

from bus_seg.report.page import encode_data_url
from bus_seg.report.study import Block, Entry, Study

RC_PARAMETERS: dict[Any, Any] = {
    "text.parse_math": False,  # a user's name may contain $
    "pdf.fonttype": 42,  # text in a PDF stays editable
    "pdf.compression": 3,
    "font.size": 9,
    "axes.titlesize": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
}
COLOURS = [*colormaps["tab20"](np.arange(0, 20, 2)), *colormaps["tab20"](np.arange(1, 20, 2))]
MARKERS = "osD^v"
DPI = 130
MAX_PLOTTED_ENTRIES, TRUNCATED_ENTRIES = len(COLOURS), 10
TRUNCATION_NOTE = (
    f" Of more than {MAX_PLOTTED_ENTRIES} entries, the {TRUNCATED_ENTRIES} with the highest Dice are shown."
)
# Layout in inches. Fixed margins are used, because a layout engine measures every label several times.
FULL_WIDTH, SINGLE_PANEL_WIDTH = 11, 7
LEFT_MARGIN, RIGHT_MARGIN, BOTTOM_MARGIN = 0.8, 0.2, 0.55
LINE_HEIGHT, LEGEND_ROW_HEIGHT = 0.16, 0.2
CHARACTERS_PER_INCH = 13


@dataclass
class EncodedFigure:
    """A figure's `title`, `note`, `width` in CSS pixels and `data_url` for the page, and its `files` by path."""

    title: str
    note: str
    width: int
    data_url: str
    files: dict[str, bytes]


def encode_figure(name: str, title: str, note: str, figure: Figure, is_photographic: bool = False) -> EncodedFigure:
    """Render a figure as `figures/<name>.png` and `.pdf`. The page embeds a photographic one as JPEG."""
    png, pdf, jpeg = io.BytesIO(), io.BytesIO(), io.BytesIO()
    figure.savefig(png, format="png", dpi=DPI, pil_kwargs={"compress_level": 3})
    figure.savefig(pdf, format="pdf", dpi=DPI, metadata={"CreationDate": None})
    if is_photographic:
        Image.open(png).convert("RGB").save(jpeg, "JPEG", quality=85)
    data_url = encode_data_url(jpeg.getvalue(), "jpeg") if is_photographic else encode_data_url(png.getvalue(), "png")
    files = {f"figures/{name}.png": png.getvalue(), f"figures/{name}.pdf": pdf.getvalue()}
    return EncodedFigure(title, note, round(100 * figure.get_figwidth()), data_url, files)


@dataclass
class Panel:
    """The `axes` of one `block`, with the `entries` to plot."""

    axes: Axes
    block: Block
    entries: list[Entry]


class BlockPlot:
    """A figure with one titled panel for each block that has something to plot.

    Args:
        study: The blocks.
        height: Height of a plot area in inches, or a function of the largest number of entries in one.
        is_plottable: Selects the entries that have the plotted data.
        left_margin: Space for the labels of the y axis, in inches.
    """

    def __init__(
        self,
        study: Study,
        height: float | Callable[[int], float],
        is_plottable: Callable[[Entry], bool] = lambda entry: True,
        left_margin: float = LEFT_MARGIN,
    ) -> None:
        selected = {block: select_plotted_entries(block, is_plottable) for block in study.blocks}
        selected = {block: entries for block, entries in selected.items() if entries}
        self.is_truncated = any(len(block.entries) > MAX_PLOTTED_ENTRIES for block in selected)
        self.styles = assign_styles(study)
        inches = height(max(map(len, selected.values()), default=0)) if callable(height) else height
        titles = [format_title(f"{block.trained_on} → {block.tested_on}", block.protocol) for block in selected]
        self.figure, all_axes = create_panels(titles, inches, 2 if left_margin < FULL_WIDTH / 4 else 1, left_margin)
        self.panels = [Panel(axes, *item) for axes, item in zip(all_axes, selected.items(), strict=True)]

    def encode(self, name: str, title: str, note: str) -> list[EncodedFigure]:
        """Add the legend and render the figure. The list is empty if there is no panel."""
        if not self.panels:
            return []
        add_shared_legend(self.figure)
        return [encode_figure(name, title, note + (TRUNCATION_NOTE if self.is_truncated else ""), self.figure)]


def select_plotted_entries(block: Block, is_plottable: Callable[[Entry], bool] = lambda entry: True) -> list[Entry]:
    """Return the entries of `block` that a panel shows, in name order."""
    best = set(truncate_series(block.ranked_entries))
    return [entry for entry in block.entries if entry in best and is_plottable(entry)]


def truncate_series[Series](ranked: Sequence[Series]) -> Sequence[Series]:
    """Return all of `ranked` if each can have its own colour, and otherwise the first `TRUNCATED_ENTRIES`."""
    return ranked if len(ranked) <= MAX_PLOTTED_ENTRIES else ranked[:TRUNCATED_ENTRIES]


def create_panels(
    titles: Sequence[str], height: float, max_columns: int = 2, left_margin: float = LEFT_MARGIN
) -> tuple[Figure, list[Axes]]:
    """Return a figure with a grid of axes.

    Args:
        titles: The title of each panel, in row-major order.
        height: Height of each plot area, in inches.
        max_columns: Largest number of panels in a row.
        left_margin: Space to the left of each plot area, in inches.
    """
    column_count = max(min(len(titles), max_columns), 1)
    width = FULL_WIDTH if len(titles) > 1 else min(SINGLE_PANEL_WIDTH + left_margin - LEFT_MARGIN, FULL_WIDTH)
    top_margin = LINE_HEIGHT * (max((title.count("\n") for title in titles), default=0) + 2)
    cell_width, cell_height = width / column_count, BOTTOM_MARGIN + height + top_margin
    total_height = cell_height * max(math.ceil(len(titles) / column_count), 1)
    figure, size = Figure((width, total_height)), (cell_width - left_margin - RIGHT_MARGIN, height)
    for index, title in enumerate(titles):
        row, column = divmod(index, column_count)
        corner = (column * cell_width + left_margin, total_height - (row + 1) * cell_height + BOTTOM_MARGIN)
        axes = figure.add_axes(tuple(np.divide([*corner, *size], [width, total_height] * 2)))
        axes.set_title(title, y=1)  # an explicit y skips the search for a free position on every draw
    return figure, figure.axes


def format_title(data: str, protocol: str) -> str:
    """Return a panel's title: the training `data` above the split `protocol`."""
    return "\n".join(textwrap.fill(line, 64) for line in (f"Trained on {data}", protocol))


def get_style(index: int) -> dict[str, Any]:
    """Return the colour and the marker of series `index`. The first 100 pairs are distinct."""
    cycle, colour_index = divmod(index, len(COLOURS))
    return {"color": COLOURS[colour_index], "marker": MARKERS[(index + cycle) % len(MARKERS)]}


def assign_styles(study: Study) -> dict[str, dict[str, Any]]:
    """Return a style for each entry name, which is the same in every figure. Plotted entries get the first styles."""
    plotted = [entry.name for block in study.blocks for entry in select_plotted_entries(block)]
    names = dict.fromkeys([*plotted, *(entry.name for _, entry in study.iterate_entries())])
    return {name: get_style(index) for index, name in enumerate(names)}


def add_shared_legend(figure: Figure) -> None:
    """Add one legend for the labelled lines of all axes below them, and make the figure taller by its height."""
    lines = {str(line.get_label()): line for axes in figure.axes for line in axes.lines}
    lines = {label: line for label, line in lines.items() if not label.startswith(("_child", "_nolegend_"))}
    if lines:
        line_length = int(figure.get_figwidth() * CHARACTERS_PER_INCH)
        labels = [textwrap.fill(label, line_length - 8) for label in lines]
        column_count = max(1, min(7, line_length // (max(map(len, labels)) + 8)))
        row_count = math.ceil(sum(label.count("\n") + 1 for label in labels) / column_count)
        height, extra_height = figure.get_figheight(), LEGEND_ROW_HEIGHT * (row_count + 1)
        total_height = height + extra_height
        figure.set_figheight(total_height)
        for axes in figure.axes:
            left, bottom, width, fraction = axes.get_position().bounds
            bottom, fraction = (bottom * height + extra_height) / total_height, fraction * height / total_height
            axes.set_position((left, bottom, width, fraction))
        figure.legend(lines.values(), labels, loc="lower center", ncols=column_count)
