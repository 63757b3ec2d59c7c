"""BUS-UCLM: `images/ALWI_000.png`, `masks/ALWI_000.png` and `INFO.csv`. The four letters are the patient."""

import re
from pathlib import Path

from bus_seg.core.case import NORMAL, Case, Dataset
from bus_seg.core.errors import InputError
from bus_seg.datasets.layouts.by_name import pair_masks_by_name
from bus_seg.io.annotations.options import AnnotationOptions
from bus_seg.io.annotations.sources import PathologyColours
from bus_seg.io.files import find_child, get_stem
from bus_seg.io.tables import Row, read_table
from bus_seg.storage.names import normalize_name

SOURCE = "Vallez et al. 2025, doi:10.17632/7fvgj4jsp7.3"
COUNTS = {"benign": 174, "malignant": 90, NORMAL: 419}
NAME = re.compile(r"[A-Z]{4}_\d{3}")
FLAGS = ("doppler", "marks", "combined")
# This patient's images were published smaller than their masks.
STRETCHED_PATIENT = "HESN"


def recognise(root: Path, names: list[str]) -> bool:
    """Return whether the directory `root`, which holds the files `names`, has this layout."""
    images = find_child(root, "images")
    has_entries = images and find_child(root, "masks") and "info.csv" in map(normalize_name, names)
    return bool(images and has_entries and any(NAME.fullmatch(path.stem) for path in images.glob("*")))


def load(root: Path, options: AnnotationOptions) -> Dataset:
    """Return the dataset in `root`."""
    table = find_child(root, "INFO.csv") or root / "INFO.csv"
    info = {
        normalize_name(get_stem(Path(row.get_required("image")))): row for row in read_table(table, ["image", "label"])
    }
    dataset = Dataset("uclm", root, [], published_counts=COUNTS, tables=[table])
    for image, masks in pair_masks_by_name(
        dataset, options, find_child(root, "images"), find_child(root, "masks")
    ).items():
        row = info.get(normalize_name(get_stem(image)))
        if row is None:
            dataset.problems.append(f"{image}: has no row in {table.name}. Use the published table.")
        else:
            dataset.cases.append(_create_case(image, masks[:1], row))
    return dataset


def _create_case(image: Path, masks: list[Path], row: Row) -> Case:
    patient, label = get_stem(image)[:4], row.get_required("label").lower()
    if label not in COUNTS:
        raise InputError(f"{row.location}: `Label` must be one of {list(COUNTS)}, got {label!r}.")
    flags = {flag: "yes" if row[flag].lower() in {"y", "yes", "true", "1"} else "no" for flag in FLAGS if row[flag]}
    sources = tuple(PathologyColours(mask, stretch=patient == STRETCHED_PATIENT) for mask in masks)
    return Case(get_stem(image), image, sources, label, patient, extra=flags, is_annotated=bool(masks))
