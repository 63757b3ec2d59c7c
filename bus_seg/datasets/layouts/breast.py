"""BrEaST: a workbook, and a directory of `case001.png`, `case001_tumor.png`, `case022_other1.png`."""

from dataclasses import replace
from pathlib import Path

from bus_seg.core.case import NORMAL, UNCLASSIFIED, Case, Dataset
from bus_seg.datasets.file_index import FileIndex
from bus_seg.datasets.manifest import read_spacing
from bus_seg.io.annotations.options import AnnotationOptions
from bus_seg.io.annotations.sources import BinaryMask
from bus_seg.io.files import get_stem, list_files
from bus_seg.io.tables import TABLE_SUFFIXES, read_table
from bus_seg.storage.names import normalize_name

SOURCE = "Pawlowska et al. 2024, doi:10.7937/9WKK-Q141"
COUNTS = {"benign": 154, "malignant": 98, NORMAL: 4}
COLUMNS = ("caseid", "image_filename", "mask_tumor_filename", "mask_other_filename", "pixel_size", "classification")
MM_PER_CM = 10


def recognise(root: Path, names: list[str]) -> bool:
    """Return whether the directory `root`, which holds the files `names`, has this layout."""
    return any(map(_is_workbook, names))


def load(root: Path, options: AnnotationOptions) -> Dataset:
    """Return the dataset in `root`. Its table determines the masks, so `options` do not apply."""
    workbook = min(path for path in root.iterdir() if _is_workbook(path.name))
    dataset = Dataset("breast", root, [], published_counts=COUNTS, tables=[workbook])
    files = FileIndex(root, list_files(root))
    for row in read_table(workbook, COLUMNS):
        image, label = files.find_file(row.get_required("image_filename")), row.get_required("classification").lower()
        # The classification is that of the main tumour; the table does not say what the other lesions are.
        masks = [
            BinaryMask(files.find_file(name), class_name)
            for column, class_name in (("mask_tumor_filename", label), ("mask_other_filename", UNCLASSIFIED))
            for name in filter(None, row[column].split("&"))
        ]
        spacing = read_spacing(row, "pixel_size", "pixel_size", MM_PER_CM)
        extra = {column: value for column, value in row.cells.items() if value and column not in COLUMNS}
        case = Case(get_stem(image), image, tuple(masks), label, row["caseid"], spacing, extra)
        dataset.cases.append(replace(case, is_annotated=bool(masks) or label == NORMAL))
    return dataset


def _is_workbook(name: str) -> bool:
    return normalize_name(name).startswith("breast-lesions") and Path(name).suffix.lower() in TABLE_SUFFIXES
