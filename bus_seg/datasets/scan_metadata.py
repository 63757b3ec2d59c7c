"""The patients, labels and spacing of the files that `predict` is given, read without decoding an image."""

import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from bus_seg.core.case import Case
from bus_seg.core.errors import InputError
from bus_seg.datasets.file_index import FileIndex
from bus_seg.datasets.identity import identify_cases
from bus_seg.datasets.layouts import PUBLISHED, find_public_datasets, load_dataset
from bus_seg.datasets.manifest import SpacingError
from bus_seg.datasets.tables import DIRECTORY_LABELS, Tables
from bus_seg.io.files import get_stem, is_image, is_video
from bus_seg.io.inventory import Inventory
from bus_seg.io.naming import IMAGE_DIRECTORY, select_mask_names
from bus_seg.io.tables import TABLE_SUFFIXES, MissingColumnError
from bus_seg.storage.names import is_system_file, normalize_name
from bus_seg.utils.progress import warn_once

DOCUMENT_SUFFIXES = (".json", ".xml", ".yaml", ".txt")  # whose class names may label the images


@dataclass
class ScanMetadata:
    """What the surroundings of input files say about them.

    Attributes:
        with_spacing: See `describe_scans`.
        cases: A case for each input file.
        tables: The tables that were used.
    """

    with_spacing: bool = True
    cases: dict[Path, Case] = field(default_factory=dict)
    tables: list[Path] = field(default_factory=list)


def describe_scans(paths: Sequence[Path], directories: Sequence[Path], with_spacing: bool = True) -> ScanMetadata:
    """Return a case for each of `paths`, as it would be in a dataset.

    Args:
        paths: Absolute paths of images and clips.
        directories: The directories that the user named. A path outside them was named individually.
        with_spacing: Whether to read the spacing columns of the user's tables.

    Raises:
        SpacingError: If a table gives one of `paths` an invalid spacing.
    """
    metadata, remaining = ScanMetadata(with_spacing), list(paths)
    for directory in directories:
        prefix = os.path.join(directory, "")  # noqa: PTH118 (a trailing separator)
        _describe_directory(metadata, directory, [path for path in remaining if str(path).startswith(prefix)])
        remaining = [path for path in remaining if path not in metadata.cases]
    if remaining:
        _describe_files(metadata, remaining)
    # The named directories themselves may be the patients', as after `predict RUN data/*`.
    anonymous = [case for case in metadata.cases.values() if not (case.patient or case.registry)]
    if anonymous and (parents := {path.parent for path in (*directories, *(path.parent for path in remaining))}):
        for case, identified in zip(
            anonymous, identify_cases(anonymous, Path(os.path.commonpath(parents))), strict=True
        ):
            metadata.cases[case.image] = replace(case, patient=identified.patient, identifiers=identified.identifiers)
    return metadata


def _describe_directory(metadata: ScanMetadata, directory: Path, paths: Sequence[Path]) -> None:
    for name, root in find_public_datasets(directory):
        _add_public_dataset(metadata, name, root, paths)
    _add_enclosing_dataset(metadata, directory, paths)
    if not (paths := [path for path in paths if path not in metadata.cases]):
        return
    files = Inventory(directory).list_input_files()
    tables = _read_tables(directory, [*files, *_list_parent_tables(directory)], paths, tolerated=MissingColumnError)
    _add_cases(metadata, paths, tables, directory)
    if any(path.suffix.lower() in DOCUMENT_SUFFIXES and path not in tables.used for path in files):
        with suppress(InputError):  # predicting needs no valid annotations
            for case in load_dataset(directory, strict=False).cases:
                if case.image in metadata.cases:
                    metadata.cases[case.image] = replace(metadata.cases[case.image], label=case.label)


def _describe_files(metadata: ScanMetadata, paths: Sequence[Path]) -> None:
    root = Path(os.path.commonpath([path.parent for path in paths]))
    _add_enclosing_dataset(metadata, root, paths)
    if not (paths := [path for path in paths if path not in metadata.cases]):
        return
    directories = dict.fromkeys([root, *(path.parent for path in paths)])
    files = [path for directory in directories for path in (*_list_entries(directory), *_list_parent_tables(directory))]
    files = list(dict.fromkeys(files))
    # A table lists the neighbours too, which is how its header and image column are recognised.
    images = [path for path in files if path.is_relative_to(root) and _may_be_scan(path)]
    scans = {*images, *paths} - (select_mask_names(root, images) - set(paths))
    _add_cases(metadata, paths, _read_tables(root, files, list(scans), tolerated=InputError), root)


def _add_enclosing_dataset(metadata: ScanMetadata, directory: Path, paths: Sequence[Path]) -> None:
    """Add the cases of a public dataset with patient ids, if `directory` is one of its subdirectories."""
    names = [path.name for path in _list_entries(directory.parent)]
    for name, layout in PUBLISHED.items():
        with suppress(InputError, OSError):  # the parent directory may only resemble the layout
            if name != "busi" and layout.recognise(directory.parent, names):
                _add_public_dataset(metadata, name, directory.parent, paths)


def _add_public_dataset(metadata: ScanMetadata, name: str, root: Path, paths: Sequence[Path]) -> None:
    dataset = load_dataset(root, name, strict=False)
    cases = {case.image: case for case in (*dataset.cases, *dataset.unannotated_cases)}
    metadata.cases |= {path: cases[path] for path in paths if path in cases}
    metadata.tables += dataset.tables


def _read_tables(root: Path, files: Sequence[Path], scans: Sequence[Path], tolerated: type[InputError]) -> Tables:
    """Return the tables among `files`, or none after an error of the type `tolerated`, which is logged."""
    files = [
        path
        for path in files
        if path.suffix.lower() in TABLE_SUFFIXES
        or (path.suffix.lower() == ".txt" and not get_stem(path)[-1:].isdigit())  # numbered ones are YOLO labels
    ]
    if not files:
        return Tables()
    try:
        return Tables.from_files(files, FileIndex(root, scans), FileIndex(root, []))
    except tolerated as error:
        warn_once(f"The tables beside the scans are not used. {error}")
        return Tables()


def _add_cases(metadata: ScanMetadata, paths: Sequence[Path], tables: Tables, root: Path) -> None:
    cases, label_root = [], root.parent if normalize_name(root.name) in DIRECTORY_LABELS else root
    for path in paths:
        if not metadata.with_spacing and (row := tables.rows.get(path)):
            cells = {column: cell for column, cell in row.cells.items() if not column.startswith("spacing")}
            tables.rows[path] = replace(row, cells=cells)
        case = Case(get_stem(path), path, is_annotated=False)
        try:
            case = tables.describe_case(case, label_root)
        except SpacingError:
            raise
        except InputError as error:
            warn_once(f"A table row is not used. {error}")
        cases.append(replace(case, is_annotated=True))
    metadata.cases |= {case.image: case for case in identify_cases(cases, root)}
    metadata.tables += tables.used


def _list_parent_tables(directory: Path) -> list[Path]:
    """Return the tables beside a directory such as `images`, which belong to its dataset."""
    if not IMAGE_DIRECTORY.fullmatch(normalize_name(directory.name)):
        return []
    return [path for path in _list_entries(directory.parent) if path.suffix.lower() in TABLE_SUFFIXES]


def _list_entries(directory: Path) -> list[Path]:
    with suppress(OSError):  # a named file may lie in a directory that is missing or cannot be listed
        return sorted(path for path in directory.iterdir() if not is_system_file(path.name))
    return []


def _may_be_scan(path: Path) -> bool:
    return bool(path.suffix) and (is_video(path) or is_image(path))
