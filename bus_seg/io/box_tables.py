"""Conversion between 3D boxes and table cells, in bus_seg's columns and in those of TDSC-ABUS."""

import numpy as np

from bus_seg.core.boxes import Box3D
from bus_seg.core.errors import InputError
from bus_seg.io.tables import Row

BOX_COLUMNS = ("k0", "j0", "i0", "k1", "j1", "i1")
# TDSC-ABUS stores centres and lengths, under other names in its data than for its scorer. Its x is a file's k.
TDSC_COLUMNS = ("c_x", "c_y", "c_z", "len_x", "len_y", "len_z")
TDSC_SCORER_COLUMNS = ("coordX", "coordY", "coordZ", "x_length", "y_length", "z_length")
BOX_ALIASES = {
    name: (alias.lower(), alias.lower().replace("coord", "coord_"))
    for name, alias in zip(TDSC_COLUMNS, TDSC_SCORER_COLUMNS, strict=True)
}


def read_box(row: Row) -> Box3D | None:
    """Return the box in the `BOX_COLUMNS` or `TDSC_COLUMNS` of a `row`, in voxels, or None if they are empty."""
    columns = BOX_COLUMNS if any(row[name] for name in BOX_COLUMNS) else TDSC_COLUMNS
    if not any(row[name] for name in columns):
        return None
    first, second = np.array([row.get_required(name) and row.get_number(name) for name in columns], float).reshape(2, 3)
    if columns is TDSC_COLUMNS:  # its length is the last voxel's index minus the first's
        box, min_side = Box3D(first - second / 2, first + second / 2 + 1), 1
    else:
        box, min_side = Box3D(first, second), 0
    if not np.isfinite(box.edges).all() or (box.sides < min_side - 1e-9).any():
        cells = {name: row[name] for name in columns}
        raise InputError(f"{row.location}: the box has a side that is negative or not finite, in {cells}. Correct it.")
    return box


def to_box_cells(box: Box3D) -> dict[str, int]:
    """Return the rounded edges of a `box` as the cells `i0, j0, k0, i1, j1, k1`."""
    cells = dict(zip(BOX_COLUMNS, map(round, box.edges), strict=True))
    return {f"{axis}{end}": cells[f"{axis}{end}"] for end in "01" for axis in "ijk"}


def to_tdsc_cells(box: Box3D) -> dict[str, float]:
    """Return the centre and lengths of a `box` as the cells of `TDSC_SCORER_COLUMNS`."""
    return dict(zip(TDSC_SCORER_COLUMNS, [*(box.centre - 0.5), *(box.sides - 1)], strict=True))
