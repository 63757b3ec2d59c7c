"""The paired Dice difference between two entries."""

from dataclasses import dataclass, field

import numpy as np
import pandas as pd

from bus_seg.metrics.statistics import Estimate, ResampledMean
from bus_seg.report.study import Entry


@dataclass
class _Alignment:
    """The cases that two layouts share. A cell is a set of rows whose Dice is averaged before pairing."""

    row_cells: list[np.ndarray]  # for each side, the cell of each lesion row
    shared_cells: list[np.ndarray]  # for each side, the cell of each pair
    groups: np.ndarray
    seeds: np.ndarray
    image_count: int
    means: dict[tuple[Entry, int], ResampledMean] = field(default_factory=dict)

    def resample(self, entry: Entry, side: int) -> ResampledMean:
        if (entry, side) not in self.means:
            cells = self.row_cells[side]
            dice = np.bincount(cells, entry.lesions["dice"].to_numpy()) / np.bincount(cells)
            self.means[entry, side] = ResampledMean.from_values(dice[self.shared_cells[side]], self.groups, self.seeds)
        return self.means[entry, side]


class PairedEstimator:
    """Estimates Dice differences. Entries with the same cases are aligned once, and each is resampled once."""

    def __init__(self) -> None:
        self._layout_indices: dict[tuple[object, ...], int] = {}
        self._layouts: dict[Entry, int] = {}
        self._alignments: dict[tuple[int, int], _Alignment] = {}

    def estimate_difference(self, first: Entry, second: Entry) -> tuple[Estimate, int]:
        """Return the Dice of `first` minus that of `second` on their shared cases, and the number of those images.

        Folds that scored the same image are averaged. If the entries share no seed, each seed of the one with more
        seeds is paired with the other's mean.
        """
        key = (self._get_layout(first), self._get_layout(second))
        if key not in self._alignments:
            self._alignments[key] = _align_cases(first, second)
        alignment = self._alignments[key]
        if not alignment.image_count:
            return Estimate(), 0
        return (alignment.resample(first, 0) - alignment.resample(second, 1)).to_estimate(), alignment.image_count

    def _get_layout(self, entry: Entry) -> int:
        if entry not in self._layouts:
            layout = tuple(tuple(entry.lesions[column].tolist()) for column in ("seed", "id", "group_index"))
            self._layouts[entry] = self._layout_indices.setdefault(layout, len(self._layout_indices))
        return self._layouts[entry]


def _align_cases(first: Entry, second: Entry) -> _Alignment:
    keys = [["seed", "id"], ["seed", "id"]]
    first_seeds, second_seeds = ({result.seed for result in entry.results} for entry in (first, second))
    if first_seeds.isdisjoint(second_seeds):
        keys[0 if len(first_seeds) < len(second_seeds) else 1] = ["id"]
    row_cells, tables = [], []
    for entry, columns in zip((first, second), keys, strict=True):
        row_cells.append(entry.lesions.groupby(columns).ngroup().to_numpy())
        tables.append(entry.lesions[[*columns, "group_index"]].assign(cell=row_cells[-1]).drop_duplicates("cell"))
    shared = pd.merge(*tables, on=min(keys, key=len), suffixes=("", "_second"))
    shared_cells = [shared[column].to_numpy() for column in ("cell", "cell_second")]
    groups, seeds = (shared[column].to_numpy() for column in ("group_index", "seed"))
    return _Alignment(row_cells, shared_cells, groups, seeds, shared["id"].nunique())
