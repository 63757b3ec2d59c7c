"""Loads a dataset by the layout of its files. A public layout is a module with `recognise`, `load` and `SOURCE`."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from bus_seg.core.case import Dataset
from bus_seg.core.errors import InputError, raise_first
from bus_seg.datasets.file_index import FileIndex
from bus_seg.datasets.identity import find_patient_columns
from bus_seg.datasets.layouts import breast, busbra, busi, folder, uclm
from bus_seg.datasets.manifest import read_manifest
from bus_seg.datasets.subsets import parse_subset_names
from bus_seg.io.annotations.options import AnnotationOptions
from bus_seg.io.annotations.selection import UNEDITED
from bus_seg.io.files import is_image, list_files, require_directory, summarize_reasons, walk_directory
from bus_seg.io.inventory import describe_unused_file
from bus_seg.io.tables import TABLE_SUFFIXES
from bus_seg.storage.names import normalize_name
from bus_seg.utils.progress import warn_once

PUBLISHED = {"busi": busi, "uclm": uclm, "breast": breast, "busbra": busbra}
AUDIT_HINT = "`bus-seg audit` lists them."


def load_dataset(
    root: str | Path,
    layout: str | None = None,
    name: str | None = None,
    values: Mapping[int, str] | None = None,
    strict: bool = True,
    beside: Sequence[Dataset] = (),
    accept_predictions: bool = False,
    empty_is_normal: bool | None = None,
    lesions: Sequence[str] | None = None,
    masks: str | None = None,
) -> Dataset:
    """Return the dataset in or under `root`.

    Args:
        root: A directory.
        layout: busi, uclm, breast, busbra or folder. None recognises it from the files.
        name: Name in results. By default that of the public dataset, or of the directory.
        values: Class name of each value in label maps, as a classes.csv gives it.
        strict: Raise the first problem. Otherwise problems are listed in `Dataset.problems`.
        beside: Datasets loaded earlier. If one has the same name, this one gets a numeric suffix.
        accept_predictions: Use the output of `predict` as ground truth, even if it is unedited.
        empty_is_normal: Treat an image that an export lists without a shape as normal, and not as unannotated.
        lesions: The class names that denote lesions. Shapes of other classes are ignored.
        masks: Glob pattern of the ground-truth files, such as `*_mask.png`.
    """
    class_values = {int(value): class_name for value, class_name in values.items()} if values else None
    lesions = [lesions] if isinstance(lesions, str) else lesions
    options = AnnotationOptions(class_values, bool(accept_predictions), bool(empty_is_normal), lesions, masks)
    root = require_directory(root)
    if layout not in {None, "folder", *PUBLISHED}:
        raise InputError(f"layout must be one of {[*PUBLISHED, 'folder']}, got {layout!r}.")
    if layout is None:
        matches = find_public_datasets(root)
    else:
        matches = [] if layout == "folder" else [match for match in _recognise_layouts(root) if match[0] == layout]
    if len(matches) > 1:
        directories = ", ".join(str(directory) for _, directory in matches)
        raise InputError(f"{root}: holds several datasets ({directories}). Name one of these directories.")
    if matches:
        ((registry, directory),) = matches
        dataset = PUBLISHED[registry].load(directory, options)
        dataset.cases = [replace(case, registry=registry) for case in dataset.cases]
    elif layout in PUBLISHED:
        raise InputError(
            f"{root}: holds no {layout} dataset. Unpack it there ({PUBLISHED[layout].SOURCE}), "
            "or point data_dir or dataset.root at it."
        )
    else:
        dataset = folder.load(root, options)
    name = name or dataset.name
    _finalize_dataset(dataset, f"{name}-{len(beside) + 1}" if name in (other.name for other in beside) else name)
    _account_for_files(dataset, dataset.root if layout else root)
    if strict:
        raise_first(dataset.problems, AUDIT_HINT)
        for note in dataset.notes:
            warn_once(f"{dataset.name}: {note}")
    return dataset


def find_dataset_directories(root: Path) -> list[Path]:
    """Return the directory of each public dataset if `root` holds several, and otherwise `root`."""
    directories = [directory for _, directory in find_public_datasets(root)]
    return directories if len(directories) > 1 else [root]


def find_public_datasets(root: Path) -> list[tuple[str, Path]]:
    """Return the layout and directory of each public dataset under `root`, or none if the user has reorganised them."""
    matches = _recognise_layouts(root)
    return [] if not matches or _is_custom_dataset(root, matches) else matches


def _recognise_layouts(root: Path) -> list[tuple[str, Path]]:
    return [
        (name, directory)
        for directory, file_names in walk_directory(root)
        for name, layout in PUBLISHED.items()
        if layout.recognise(directory, file_names)
    ]


def _is_custom_dataset(root: Path, matches: Sequence[tuple[str, Path]]) -> bool:
    """Return whether the user has split the public files, or describes them in a table of their own."""
    directories = [directory for _, directory in matches]
    if len({parse_subset_names(directory.relative_to(root).parts) for directory in directories} - {None}) > 1:
        return True
    files = list_files(root)
    images = FileIndex(root, filter(is_image, files))
    for path in files:
        if path.suffix.lower() not in TABLE_SUFFIXES or (path.parent / "job.json").exists():
            continue
        if normalize_name(path.stem) == "manifest":
            return True
        is_above = all(path.parent in directory.parents for directory in directories)
        # BUSI has no table, so one with patients is the user's, whose files may only be named like BUSI's.
        if is_above or matches == [("busi", path.parent)]:
            rows = read_manifest(path, images.anchor_at_table(path), FileIndex(root, []))
            if rows and (is_above or find_patient_columns(rows[0].cells)):
                return True
    return False


def _account_for_files(dataset: Dataset, root: Path) -> None:
    """Record the reason for each file under `root` that is not used, and add the notes on them."""
    cases = [*dataset.cases, *dataset.unannotated_cases]
    used = {*dataset.tables, *(case.image for case in cases), *(mask.path for case in cases for mask in case.masks)}
    reasons = dataset.excluded_files
    unused = [path for path in list_files(root) if path not in used]
    dataset.excluded_files = {path: reasons.get(path) or describe_unused_file(path) for path in unused}
    if dataset.unannotated_cases:
        example = dataset.unannotated_cases[0].image.name
        cause = f" (some have {UNEDITED})" if UNEDITED in reasons.values() else ""
        dataset.notes.append(
            f"{len(dataset.unannotated_cases)} images, such as {example}, are not annotated{cause}. "
            "They are neither trained on nor scored."
        )
    if dataset.excluded_files and not dataset.problems:
        dataset.notes.append(f"{len(unused)} files are not used ({summarize_reasons(dataset.excluded_files)}).")
    if not dataset.cases and not dataset.problems:
        details = " ".join(dataset.notes) or "Check the path, and unpack any archive."
        content = "no annotated image. The manual's page on datasets lists the formats" if cases else "no images"
        dataset.problems.append(f"{dataset.root}: holds {content}. {details}")


def _finalize_dataset(dataset: Dataset, name: str) -> None:
    """Name the dataset, sort its cases, separate the unannotated ones, and compare the counts with the published."""
    dataset.name = name
    cases = sorted((replace(case, dataset=name) for case in dataset.cases), key=lambda case: case.id)
    for case_id, count in Counter(case.id for case in cases).items():
        if count > 1:
            dataset.problems.append(f"{dataset.root}: has the image {case_id!r} {count} times. Keep one.")
    dataset.cases = [case for case in cases if case.is_annotated]
    dataset.unannotated_cases = [case for case in cases if not case.is_annotated]
    counts = Counter(case.label for case in dataset.cases)
    if any(counts[label] != count for label, count in dataset.published_counts.items()):
        listed = ", ".join(f"{counts[label]} of {count} {label}" for label, count in dataset.published_counts.items())
        dataset.notes.append(f"the counts differ from the published ones: {listed}.")
