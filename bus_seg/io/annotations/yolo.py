"""Reader of YOLO segmentation labels: a text file of polygons for each image, and a list of class names."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import yaml

from bus_seg.core.case import LESION
from bus_seg.core.errors import InputError, get_first_line
from bus_seg.io.annotations.class_names import normalize_class_name
from bus_seg.io.annotations.sources import Annotation, Polygons
from bus_seg.io.files import get_stem, read_lines
from bus_seg.io.inventory import Inventory
from bus_seg.storage.names import normalize_name

CLASS_LISTS = ("classes.txt", "_darknet.labels", "darknet.labels")
# Label Studio and CVAT write these files, and an empty label file for each image that is not annotated yet.
TOOL_FILES = ("notes.json", "obj.data")

type ClassNames = Mapping[int, str]


class _BoxLabelError(InputError):
    pass


def read_yolo(inventory: Inventory) -> tuple[list[Annotation], set[Path], list[str]]:
    """Return the annotations in the label files of `inventory`, the files that were used, and the error messages."""
    files, root = inventory.other_files, inventory.root
    text_files = [path for path in files if path.suffix.lower() == ".txt" and not _is_class_list(path)]
    label_files = {path for path in text_files if "labels" in map(normalize_name, path.relative_to(root.parent).parts)}
    if any(_is_class_list(path) or path.name == "data.yaml" for path in files):  # labels may then lie beside images
        stems = {(scan.parent, get_stem(scan)) for scan in inventory.scans}
        label_files |= {path for path in text_files if (path.parent, get_stem(path)) in stems}
    if not label_files:
        return [], set(), []
    try:
        class_lists = {path: names for path in files if (names := _read_class_names(path))}
        directories = {path.parent for path in label_files}
        names_by_directory = {directory: _find_class_names(directory, class_lists) for directory in directories}
    except InputError as error:
        return [], label_files, [str(error)]
    tool_directories = {path.parent for path in files if path.name in TOOL_FILES}
    annotations, problems = [], []
    for path in sorted(label_files):
        try:
            is_exhaustive = not tool_directories or tool_directories.isdisjoint(path.parents)
            annotations.append(_read_label_file(path, names_by_directory[path.parent], is_exhaustive))
        except InputError as error:
            # Beside masks, box labels are normally derived from them.
            problems += [] if isinstance(error, _BoxLabelError) and inventory.masks else [str(error)]
    return annotations if class_lists else _rename_single_class(annotations), {*label_files, *class_lists}, problems


def _is_class_list(path: Path) -> bool:
    return normalize_name(path.name) in CLASS_LISTS or path.suffix.lower() == ".names"


def _read_class_names(path: Path) -> ClassNames:
    if _is_class_list(path):
        return dict(enumerate(read_lines(path)))
    if path.suffix.lower() not in (".yaml", ".yml"):
        return {}
    try:
        content = yaml.safe_load(path.read_bytes())
        names = (content.get("names") if isinstance(content, dict) else None) or {}
        names = [names] if isinstance(names, str) else names
        return {int(key): str(name) for key, name in (names.items() if isinstance(names, dict) else enumerate(names))}
    except (yaml.YAMLError, TypeError, ValueError, RecursionError) as error:
        raise InputError(f"{path}: is not a valid dataset file ({get_first_line(error)}). Correct it.") from error


def _find_class_names(directory: Path, class_lists: Mapping[Path, ClassNames]) -> ClassNames:
    """Return the names in the class list that is nearest to a `directory` of label files."""
    if not class_lists:
        return {}
    depths = {path: len(Path(os.path.commonpath([directory, path])).parts) for path in class_lists}
    first, *others = (path for path, depth in depths.items() if depth == max(depths.values()))
    if other := next((path for path in others if class_lists[path] != class_lists[first]), None):
        raise InputError(
            f"{first} names the classes {list(class_lists[first].values())}, and {other} "
            f"{list(class_lists[other].values())}. Give both the same names."
        )
    return class_lists[first]


def _read_label_file(path: Path, names: ClassNames, is_exhaustive: bool) -> Annotation:
    polygons, has_scores = [], False
    for line in read_lines(path):
        location = f"{path}, line {line[:24]!r}"
        try:
            index, *ring = map(float, line.split())
        except ValueError:
            raise InputError(f"{location}: is not a class index followed by coordinates. Correct it.") from None
        if len(ring) % 2:  # Ultralytics appends the score to a predicted polygon
            ring, has_scores = ring[:-1], True
        if len(ring) < 6:
            raise _BoxLabelError(f"{location}: has fewer than 3 points. Supply segmentation labels, not boxes.")
        if not all(-0.01 <= value <= 1.01 for value in ring):
            raise InputError(f"{location}: coordinates must be in [0, 1], got {min(ring):g} to {max(ring):g}.")
        if names and index not in names:
            raise InputError(f"{location}: has class {index:g}, but the names are {names}. Add it to the class list.")
        polygons.append(
            Polygons(path, normalize_class_name(names[int(index)] if names else f"{index:g}"), (tuple(ring),))
        )
    return Annotation(path, path.stem, tuple(polygons), has_scores, is_exhaustive=is_exhaustive)


def _rename_single_class(annotations: Sequence[Annotation]) -> list[Annotation]:
    """Without a class list, a single class index denotes lesions. Several indices keep their numbers as names."""
    polygons = [[source for source in entry.sources if isinstance(source, Polygons)] for entry in annotations]
    if len({source.name for sources in polygons for source in sources}) > 1:
        return list(annotations)
    return [
        replace(annotation, sources=tuple(replace(source, name=LESION) for source in sources))
        for annotation, sources in zip(annotations, polygons, strict=True)
    ]
