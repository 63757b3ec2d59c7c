"""Reader of LabelMe's JSON files."""

import base64
import io
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from bus_seg.io.annotations.polygons import sample_ellipse
from bus_seg.io.annotations.shapes import STAMP_KEY, ShapeCollector, compute_shapes_stamp, parse_shape
from bus_seg.io.annotations.sources import Annotation
from bus_seg.io.images import check_size

BOX_TYPES = ("rectangle", "rotation", "oriented_rectangle")


def read_labelme(path: Path, content: Mapping[str, Any]) -> Annotation:
    """Return the annotation in the parsed `content` of the file at `path`."""
    shapes = ShapeCollector(
        path, content["imagePath"], parse_shape(content["imageHeight"], content["imageWidth"], path)
    )
    instances = defaultdict(list)
    for index, item in enumerate(content["shapes"]):
        instances[item["label"], f"shape {index}" if item.get("group_id") is None else item["group_id"]].append(item)
    for (label, _), items in instances.items():
        _add_instance(shapes, label, items)
    for flag, is_set in (content.get("flags") or {}).items():
        if is_set:
            shapes.add_tag(flag)
    stamp = compute_shapes_stamp([(item["label"], item["points"]) for item in content["shapes"]])
    return shapes.to_annotation(STAMP_KEY in content, content.get(STAMP_KEY) == stamp)


def _add_instance(shapes: ShapeCollector, label: str, items: Sequence[Mapping[str, Any]]) -> None:
    rings = []
    for item in items:
        shape_type, points = item.get("shape_type") or "polygon", np.array(item["points"], float)
        if shape_type == "polygon":
            rings.append(points)
        elif shape_type == "circle":
            centre, rim_point = points
            rings.append(sample_ellipse(*centre, *[np.linalg.norm(rim_point - centre)] * 2))
        elif shape_type == "mask":
            with Image.open(io.BytesIO(base64.b64decode(item["mask"]))) as patch:
                check_size(*patch.size, shapes.path)
                left, top = points.min(axis=0).astype(int)
                shapes.add_raster(label, np.asarray(patch.convert("L")), left, top)
        else:
            shapes.add_marker(label, points if shape_type in BOX_TYPES else None)
    shapes.add_polygons(label, rings)
