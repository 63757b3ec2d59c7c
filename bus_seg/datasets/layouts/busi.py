"""BUSI: `benign/benign (1).png` with `benign (1)_mask.png`, `benign (1)_mask_1.png`, ... No patient ids."""

import re
from pathlib import Path

from bus_seg.core.case import NORMAL, Case, Dataset
from bus_seg.datasets.layouts.by_name import pair_masks_by_name
from bus_seg.io.annotations.options import AnnotationOptions
from bus_seg.io.annotations.sources import BinaryMask
from bus_seg.io.files import find_child, get_stem

SOURCE = "Al-Dhabyani et al. 2020, doi:10.1016/j.dib.2019.104863"
COUNTS = {"benign": 437, "malignant": 210, NORMAL: 133}
NAME = re.compile(r"(benign|malignant) \(\d+\)\.\w+", re.IGNORECASE)


def recognise(root: Path, names: list[str]) -> bool:
    """Return whether the directory `root`, which holds the files `names`, has this layout."""
    directories = (find_child(root, label) for label in ("benign", "malignant"))
    return any(NAME.fullmatch(path.name) for directory in directories if directory for path in directory.glob("*"))


def load(root: Path, options: AnnotationOptions) -> Dataset:
    """Return the dataset in `root`."""
    dataset = Dataset("busi", root, [], published_counts=COUNTS)
    for label in COUNTS:
        for image, masks in pair_masks_by_name(dataset, options, find_child(root, label)).items():
            sources = tuple(BinaryMask(mask, label) for mask in masks)
            dataset.cases.append(
                Case(get_stem(image), image, sources, label, is_annotated=bool(masks) or label == NORMAL)
            )
    return dataset
