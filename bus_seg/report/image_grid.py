"""A grid of images, drawn as a single image with text on top, which is many times faster than a grid of axes."""

from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

TILE_SIZE = 256
TILE_INCHES, MARGIN_INCHES, TITLE_LINE_INCHES = 1.7, 0.5, 0.14
LABEL_BOX = {"facecolor": "black", "linewidth": 0, "pad": 1.5}


class ImageGrid:
    """A figure that is filled row by row.

    Args:
        titles: The title of each column, which may have several lines.
        row_count: The number of rows that will be added.
    """

    def __init__(self, titles: Sequence[str], row_count: int) -> None:
        title_inches = TITLE_LINE_INCHES * (max(title.count("\n") for title in titles) + 2)
        width = TILE_INCHES * len(titles) + MARGIN_INCHES
        height = TILE_INCHES * row_count + MARGIN_INCHES + title_inches
        left, bottom = MARGIN_INCHES / width, MARGIN_INCHES / height
        self.figure = Figure((width, height))
        self.axes = self.figure.add_axes((left, bottom, 1 - left, TILE_INCHES * row_count / height))
        self.pixels = np.full((TILE_SIZE * row_count, TILE_SIZE * len(titles), 3), 255, np.uint8)
        self.top = 0
        for column, title in enumerate(titles):
            self.axes.text((column + 0.5) * TILE_SIZE, -8, title, ha="center", va="bottom", size=8)

    def add_row(self, caption: str, tiles: Sequence[np.ndarray], labels: Sequence[str]) -> None:
        """Append a row.

        Args:
            caption: Text to the left of the row.
            tiles: One H x W x 3 uint8 image for each column, with sides of at most `TILE_SIZE`.
            labels: Text for the top left corner of each tile.
        """
        for left, tile, label in zip(range(0, self.pixels.shape[1], TILE_SIZE), tiles, labels, strict=True):
            self.pixels[self.top : self.top + tile.shape[0], left : left + tile.shape[1]] = tile
            self.axes.text(left + 6, self.top + 6, label, color="white", va="top", bbox=LABEL_BOX)
        middle = self.top + len(tiles[0]) / 2
        self.axes.text(-8, middle, caption, rotation=90, ha="right", va="center", ma="center", size=8)
        self.top += TILE_SIZE

    def to_figure(self, legend: Mapping[str, tuple[int, int, int]]) -> Figure:
        """Draw the rows and a `legend`, which maps names to RGB colours from 0 to 255."""
        self.axes.imshow(self.pixels, interpolation="none")
        self.axes.set_axis_off()
        lines = [Line2D([], [], color=tuple(np.divide(colour, 255)), linewidth=3) for colour in legend.values()]
        self.figure.legend(lines, legend, loc="lower center", ncols=int(self.figure.get_figwidth() / 1.6))
        return self.figure
