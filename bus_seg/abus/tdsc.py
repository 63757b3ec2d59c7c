"""Reads the layout of the TDSC-ABUS 2023 challenge."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from bus_seg.abus.manifest import ALIASES
from bus_seg.abus.volumes import TDSC_FILE, Annotation, Volume, parse_tdsc_number
from bus_seg.core.case import Case
from bus_seg.core.errors import InputError, raise_first
from bus_seg.datasets.manifest import parse_label
from bus_seg.io.box_tables import read_box
from bus_seg.io.tables import Row, read_table
from bus_seg.io.volumes import get_volume_name
from bus_seg.storage.names import normalize_name

TDSC_TABLES = ("labels.csv", "bbx_labels.csv")


def load_tdsc_volumes(files: Sequence[Path], dataset_name: str) -> list[Volume]:
    """Return the volumes among `files`, each of which must have a mask or a box."""
    paths: dict[str, dict[int, Path]] = {"DATA": {}, "MASK": {}}
    for path in files:
        match = TDSC_FILE.fullmatch(path.name)
        if match and (first := paths[match[1].upper()].setdefault(int(match[2]), path)) != path:
            raise InputError(f"{path}: has the same number as {first}. Load them as separate datasets, or by manifest.")
    labels, boxes = (_read_rows_by_number(files, table_name) for table_name in TDSC_TABLES)
    missing = sorted({*paths["MASK"], *labels, *boxes} - set(paths["DATA"]))
    raise_first(
        [f"DATA_{number:03d}.nrrd: is missing, but has a mask or a label. Unpack it too." for number in missing]
    )
    volumes = []
    for number, path in paths["DATA"].items():
        mask, rows = paths["MASK"].get(number), [row for row in boxes.get(number, []) if read_box(row) is not None]
        if not mask and not rows:
            raise InputError(f"{path}: has no mask and no box in bbx_labels.csv. Add either, or move it out.")
        attributes = {"pathology": (number in labels and parse_label(labels[number][0], "pathology")) or ""}
        annotations = [Annotation(read_box(row), mask, row.location, attributes, len(rows) == 1) for row in rows]
        subsets = [name for name in map(normalize_name, path.parts[-4:-1]) if name in ("train", "validation", "test")]
        case = Case(get_volume_name(path), path, extra={"split": subsets[-1]} if subsets else {}, dataset=dataset_name)
        volumes.append(Volume(case, tuple(annotations or [Annotation(None, mask, str(mask), attributes)])))
    return volumes


def _read_rows_by_number(files: Sequence[Path], table_name: str) -> dict[int, list[Row]]:
    rows = defaultdict(list)
    for table in (path for path in files if normalize_name(path.name) == table_name):
        for row in read_table(table, ["volume"], ALIASES):
            if (number := parse_tdsc_number(row.get_required("volume"))) is None:
                raise InputError(f"{row.location}: the id must be a volume's number, got {row['volume']!r}.")
            rows[number].append(row)
    return dict(rows)
