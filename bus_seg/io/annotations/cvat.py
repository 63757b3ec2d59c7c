"""Reader of the XML export "CVAT for images"."""

import re
from collections.abc import Iterator
from dataclasses import replace
from itertools import groupby
from pathlib import Path
from xml.etree.ElementTree import Element

import numpy as np

from bus_seg.core.case import NORMAL
from bus_seg.core.errors import InputError
from bus_seg.io.annotations.class_names import BACKGROUND_NAMES
from bus_seg.io.annotations.polygons import sample_ellipse
from bus_seg.io.annotations.shapes import ShapeCollector, parse_shape, translate_parsing_errors
from bus_seg.io.annotations.sources import Annotation, Polygons, RunLengths


def read_cvat(path: Path, root: Element) -> Iterator[Annotation]:
    """Yield an annotation for each image under the `root` element of the file at `path`."""
    if root.find("track") is not None:
        raise InputError(f'{path}: is a "CVAT for video" export. Choose "CVAT for images", with the images.')
    for image in root.findall("image"):
        with translate_parsing_errors(path, image.attrib["name"]):
            shape = parse_shape(image.attrib["height"], image.attrib["width"], path)
            shapes = ShapeCollector(path, image.attrib["name"], shape)
            for _, layer in groupby(sorted(image, key=_get_z_order), key=_get_z_order):
                lower_count = len(shapes.sources)
                for element in layer:
                    _add_element(shapes, element)
                _occlude_lower_layers(shapes, lower_count)
            # CVAT changes the `source` of an automatic shape to "semi-auto" when it is edited.
            annotation = shapes.to_annotation(is_prediction={element.get("source") for element in image} == {"auto"})
        yield annotation


def _get_z_order(element: Element) -> int:
    return int(element.get("z_order", 0))


def _add_element(shapes: ShapeCollector, element: Element) -> None:
    attributes, label = element.attrib, element.get("label", "")
    match element.tag:
        case "polygon":
            shapes.add_polygons(label, [re.split("[,;]", attributes["points"])])
        case "ellipse":
            x, y, radius_x, radius_y = (float(attributes[key]) for key in ("cx", "cy", "rx", "ry"))
            shapes.add_polygons(label, [sample_ellipse(x, y, radius_x, radius_y, float(attributes.get("rotation", 0)))])
        case "mask":  # run lengths within its box, in row-major order and starting with background
            counts = np.array(attributes["rle"].split(","), int)
            box_shape = parse_shape(attributes["height"], attributes["width"], shapes.path)
            if counts.sum() != np.prod(box_shape):
                raise ValueError("the run lengths of a mask do not fill its box")
            patch = np.repeat(np.arange(len(counts), dtype=np.uint8) % 2, counts).reshape(box_shape)
            shapes.add_raster(label, patch, int(attributes["left"]), int(attributes["top"]))
        case "tag":
            shapes.add_tag(label)
        case "box":
            shapes.add_marker(label, [attributes[key] for key in ("xtl", "ytl", "xbr", "ybr")])
        case _:
            shapes.add_marker(label)


def _occlude_lower_layers(shapes: ShapeCollector, lower_count: int) -> None:
    """Insert a background copy below each shape of the top layer, if a lower layer has another class."""
    lower_names = {getattr(source, "name", None) for source in shapes.sources[:lower_count]} - {*BACKGROUND_NAMES}
    shapes.sources[lower_count:lower_count] = [
        replace(source, name=BACKGROUND_NAMES[0])
        for source in shapes.sources[lower_count:]
        if isinstance(source, Polygons | RunLengths)
        and source.name not in (NORMAL, *BACKGROUND_NAMES)
        and lower_names - {source.name}
    ]
