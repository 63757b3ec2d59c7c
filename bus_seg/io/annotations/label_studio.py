"""Reader of Label Studio's "JSON" export, with the masks of its "Brush labels to PNG" export."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import numpy as np

from bus_seg.core.case import LESION
from bus_seg.core.errors import InputError
from bus_seg.io.annotations.polygons import sample_ellipse
from bus_seg.io.annotations.shapes import ShapeCollector, parse_shape, translate_parsing_errors
from bus_seg.io.annotations.sources import Annotation, BinaryMask

BRUSH_FILE = re.compile(r"task-(?P<task>\d+)-annotation-(?P<annotation>\d+)-by-.*?-(?:tag|label)-(?P<name>.*)-\d+")


def read_label_studio(path: Path, tasks: Sequence[Mapping[str, Any]], masks: Sequence[Path]) -> Iterator[Annotation]:
    """Yield an annotation for each task that was not skipped.

    Args:
        path: The JSON file.
        tasks: Its parsed content.
        masks: Mask files, among which brush masks are found by name.
    """
    brush_masks = defaultdict(list)
    for mask in masks:
        if match := BRUSH_FILE.fullmatch(mask.stem):
            brush_masks[int(match["task"]), int(match["annotation"])].append(BinaryMask(mask, match["name"].lower()))
    for task in tasks:
        submitted = [entry for entry in task["annotations"] if not entry.get("was_cancelled")]
        submitted = [entry for entry in submitted if entry.get("ground_truth")] or submitted
        if len(submitted) > 1:
            raise InputError(f"{path}: task {task['id']} has {len(submitted)} annotations. Mark one as ground truth.")
        if not submitted and (task["annotations"] or task.get("predictions")):
            continue
        url = task["data"].get("image") or next(iter(task["data"].values()))
        shapes = ShapeCollector(path, unquote(url).rpartition("?d=")[-1].partition("?")[0])
        with translate_parsing_errors(path, shapes.image):
            for entry in submitted:
                shapes.sources += brush_masks[task["id"], entry["id"]]
                _add_results(shapes, [result for result in entry.get("result") or [] if "value" in result])
            annotation = shapes.to_annotation()
        yield annotation


def _add_results(shapes: ShapeCollector, results: Sequence[Mapping[str, Any]]) -> None:
    if not shapes.sources and any("rle" in result["value"] for result in results):
        raise InputError(
            f'{shapes.path}: has brush strokes. Put Label Studio\'s "Brush labels to PNG" export beside it.'
        )
    # With a separate <Labels> tag, the class is in a second result of the same id.
    labels = {result.get("id"): result["value"]["labels"] for result in results if result["type"] == "labels"}
    for result in results:
        result_type, value = result["type"], result["value"]
        if result_type == "choices":
            for choice in value["choices"]:
                shapes.add_tag(choice)
        elif "original_width" in result:
            shapes.shape = parse_shape(result["original_height"], result["original_width"], shapes.path)
            label = next(iter(value.get(result_type) or labels.get(result.get("id")) or []), LESION)
            _add_region(shapes, result_type.removesuffix("labels"), label, value)


def _add_region(shapes: ShapeCollector, region_type: str, label: str, value: Mapping[str, Any]) -> None:
    scale = np.array(shapes.shape[::-1]) / 100  # coordinates are percentages of the image's sides
    if region_type == "polygon":
        shapes.add_polygons(label, [np.reshape(value["points"], (-1, 2)) * scale])
    elif region_type == "ellipse":
        (x, y), (radius_x, radius_y) = (value["x"], value["y"]) * scale, (value["radiusX"], value["radiusY"]) * scale
        shapes.add_polygons(label, [sample_ellipse(x, y, radius_x, radius_y, value.get("rotation", 0))])
    elif region_type == "rectangle":
        corner = np.array([value["x"], value["y"]])
        shapes.add_marker(label, [corner * scale, (corner + np.array([value["width"], value["height"]])) * scale])
    else:
        shapes.add_marker(label)
