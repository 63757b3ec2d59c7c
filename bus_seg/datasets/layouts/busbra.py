"""BUS-BRA: `Images/bus_0001-l.png`, `Masks/mask_0001-l.png` and `bus_data.csv`. Two views share a `Case`."""

from collections import defaultdict
from pathlib import Path

from bus_seg.core.case import Case, Dataset
from bus_seg.core.errors import InputError
from bus_seg.datasets.file_index import FileIndex
from bus_seg.io.annotations.options import AnnotationOptions
from bus_seg.io.annotations.sources import BinaryMask
from bus_seg.io.files import find_child, list_files
from bus_seg.io.tables import read_table
from bus_seg.storage.names import normalize_name

SOURCE = "Gomez-Flores et al. 2024, doi:10.5281/zenodo.8231412"
COUNTS = {"benign": 1268, "malignant": 607}
TABLE = "bus_data.csv"
FOLD_COUNTS = (5, 10)
# Width, height and box are omitted: some published heights are wrong, so sizes come from the files.
EXTRA_COLUMNS = ("histology", "birads", "device", "side")


def recognise(root: Path, names: list[str]) -> bool:
    """Return whether the directory `root`, which holds the files `names`, has this layout."""
    return TABLE in map(normalize_name, names)


def load(root: Path, options: AnnotationOptions) -> Dataset:
    """Return the dataset in `root`. Its table determines the masks, so `options` do not apply."""
    table = find_child(root, TABLE) or root / TABLE
    dataset = Dataset("busbra", root, [], published_counts=COUNTS, tables=[table])
    files, folds = FileIndex(root, list_files(root)), _read_folds(dataset)
    for row in read_table(table, ["id", "case", "pathology"]):
        name, label = row.get_required("id"), row.get_required("pathology").lower()
        mask = BinaryMask(files.find_file(name.replace("bus_", "mask_")), label)
        extra = {column: row[column] for column in EXTRA_COLUMNS if row[column]}
        dataset.cases.append(
            Case(name, files.find_file(name), (mask,), label, row.get_required("case"), extra=extra, folds=folds[name])
        )
    return dataset


def _read_folds(dataset: Dataset) -> dict[str, dict[int, int]]:
    """Return `Case.folds` by image id. The published validation columns separate a patient's views, so are not read."""
    folds: dict[str, dict[int, int]] = defaultdict(dict)
    for fold_count in FOLD_COUNTS:
        if table := find_child(dataset.root, f"{fold_count}-fold-cv.csv"):
            dataset.tables.append(table)
            for row in read_table(table, ["id", "kfold"]):
                number = row.get_number("kfold") or 0
                if number not in range(1, fold_count + 1):
                    raise InputError(f"{row.location}: `kFold` must be from 1 to {fold_count}, got {row['kfold']!r}.")
                folds[row.get_required("id")][fold_count] = int(number) - 1
    return folds
