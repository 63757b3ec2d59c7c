"""Dice by the value of a case attribute."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from bus_seg.core.errors import InputError
from bus_seg.io.tables import normalize_column_name
from bus_seg.report.aggregation import average_over_seeds
from bus_seg.report.study import BLOCK_COLUMNS, INDEX_COLUMNS, Study
from bus_seg.report.table import Table, to_file_stem

TITLES = {
    "label": "label",
    "birads": "BI-RADS",
    "size": "lesion size",
    "marks": "calipers and marks",
    "site": "site",
    "leaked": "leak",
}
SIZE_EDGES = {"mm": (10, 20), "px": (100, 200)}
SIZE_BINS = [
    name
    for unit, (small, large) in SIZE_EDGES.items()
    for name in (f"under {small} {unit}", f"{small} to {large} {unit}", f"{large} {unit} or more")
]
MAX_VALUES = 50
MISSING_VALUE = "not recorded"


def build_breakdown_tables(study: Study, by: Sequence[str] = ()) -> list[Table]:
    """Return a table for each default attribute and for each column of cases.csv in `by`."""
    requested = [normalize_column_name(name) for name in by]
    available = {column for _, entry in study.iterate_entries() for column in entry.cases.columns} - set(INDEX_COLUMNS)
    if unknown := sorted(set(requested) - available):
        raise InputError(f"No cases.csv has the column {unknown[0]!r}. Choose --by from {sorted(available)}.")
    return [_build_breakdown(study, column, column in requested) for column in dict.fromkeys([*TITLES, *requested])]


def _build_breakdown(study: Study, column: str, is_requested: bool) -> Table:
    rows, title = [], TITLES.get(column, column)
    for block, entry in study.iterate_entries():
        lesions = entry.lesions
        if column not in lesions:
            continue
        codes, values = _bin_sizes(lesions) if column == "size" else _encode_values(lesions[column])
        present_codes = np.unique(codes)
        if len(present_codes) > MAX_VALUES and is_requested:
            raise InputError(f"--by {column} has {len(present_codes)} values. Choose a column with up to {MAX_VALUES}.")
        if len(present_codes) < 2 and not is_requested:
            continue
        names = ("seed_index", "dice", "id_index", "group_index")
        seeds, dice, ids, groups = (lesions[name].to_numpy() for name in names)
        for code in present_codes:
            selected = codes == code
            row = {**block.columns, "Model": entry.name, title[0].upper() + title[1:]: values[code]}
            counts = {"Images": len(np.unique(ids[selected])), "Groups": len(np.unique(groups[selected]))}
            rows.append(row | {"Dice": average_over_seeds(seeds[selected], dice[selected])} | counts)
    note = "Mean ± SD over seeds."
    if column == "size":
        note += " Size is the longer side of the largest lesion's bounding box."
    return Table(f"by_{to_file_stem(column)}", f"Dice by {title}", note, rows, BLOCK_COLUMNS, is_collapsed=True)


def _encode_values(cells: pd.Series) -> tuple[np.ndarray, list[str]]:
    codes, values = pd.factorize(np.where(cells.isna(), "", cells.to_numpy(object)), sort=True)
    return codes, [str(value) or MISSING_VALUE for value in values]


def _bin_sizes(lesions: pd.DataFrame) -> tuple[np.ndarray, list[str]]:
    in_mm, in_pixels = (np.digitize(lesions["size"], SIZE_EDGES[unit]) for unit in ("mm", "px"))
    return np.where(lesions["unit"].to_numpy() == "mm", in_mm, 3 + in_pixels), SIZE_BINS
