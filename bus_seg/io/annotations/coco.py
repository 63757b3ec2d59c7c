"""Reader of COCO instance segmentation files."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from bus_seg.core.case import LESION
from bus_seg.io.annotations.class_names import normalize_class_name
from bus_seg.io.annotations.shapes import (
    STAMP_KEY,
    ShapeCollector,
    compute_shapes_stamp,
    parse_shape,
    translate_parsing_errors,
)
from bus_seg.io.annotations.sources import Annotation, RunLengths


def read_coco(path: Path, content: Mapping[str, Any]) -> Iterator[Annotation]:
    """Yield an annotation for each image that the parsed `content` of the file at `path` lists."""
    # Some tools store an id as a number in one list and as a string in another.
    items: dict[str, list[Any]] = {str(image["id"]): [] for image in content["images"]}
    if len(items) < len(content["images"]):
        raise ValueError("two images have the same `id`")
    for item in content["annotations"]:
        if str(item["image_id"]) not in items:
            raise ValueError(f"image_id={item['image_id']!r} is not among its images")
        items[str(item["image_id"])].append(item)
    category_ids = {str(item.get("category_id")) for item in content["annotations"]}
    names = {key: key if len(category_ids) > 1 else LESION for key in category_ids}
    names |= {str(category["id"]): category["name"] for category in content.get("categories", [])}
    for image in content["images"]:
        with translate_parsing_errors(path, image["file_name"]):
            shapes = ShapeCollector(path, image["file_name"], parse_shape(image["height"], image["width"], path))
            named_items = [(names[str(item.get("category_id"))], item) for item in items[str(image["id"])]]
            for name, item in named_items:
                _add_item(shapes, name, item)
            is_prediction = STAMP_KEY in image and image[STAMP_KEY] == compute_shapes_stamp(
                [(name, item.get("segmentation")) for name, item in named_items]
            )
            annotation = shapes.to_annotation(STAMP_KEY in image, is_prediction)
        yield annotation


def _add_item(shapes: ShapeCollector, name: str, item: Mapping[str, Any]) -> None:
    segmentation = item.get("segmentation")
    if isinstance(segmentation, dict):
        counts = segmentation["counts"]
        height, width = segmentation.get("size") or shapes.shape
        counts = counts if isinstance(counts, str) else tuple(map(int, counts))
        shape = parse_shape(height, width, shapes.path)
        shapes.sources.append(RunLengths(shapes.path, normalize_class_name(name), counts, shape))
    elif segmentation and segmentation != [[]]:
        # The VGG Image Annotator writes one flat list instead of a list of polygons.
        shapes.add_polygons(name, segmentation if isinstance(segmentation[0], list) else [segmentation])
    else:
        x, y, width, height = item.get("bbox") or (0, 0, *shapes.shape[::-1])
        shapes.add_marker(name, [x, y, x + width, y + height])
