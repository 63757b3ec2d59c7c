"""Format detection for annotation documents: JSON, XML and CSV files that name their images."""

import re
from collections.abc import Sequence
from pathlib import Path
from xml.etree import ElementTree

from bus_seg.core.errors import InputError, get_first_line
from bus_seg.io.annotations.coco import read_coco
from bus_seg.io.annotations.cvat import read_cvat
from bus_seg.io.annotations.label_studio import read_label_studio
from bus_seg.io.annotations.labelme import read_labelme
from bus_seg.io.annotations.shapes import translate_parsing_errors
from bus_seg.io.annotations.sources import Annotation
from bus_seg.storage.files import read_json

MAX_DOCUMENT_BYTES = 500_000_000
SIGNATURE_BYTES = 8192
DOCUMENT_SUFFIXES = (".json", ".xml", ".csv", ".ndjson", ".jsonl")
# A pattern that occurs near the start of a file, the format's name, and how to get a supported format.
UNSUPPORTED_FORMATS = (
    (
        rb'region_shape_attributes|"shape_attributes"|"_via_|VGG Image Annotator',
        "the VGG Image Annotator (VIA)",
        'Load it in VIA and choose "Export Annotations (COCO format)".',
    ),
    (
        rb'"geometryType"|"classTitle"|"geometry_config"|"projectType"',
        "Supervisely",
        'Export the project with its app "Export to COCO".',
    ),
    (rb'"data_row"|"Labeled Data"', "Labelbox", "Convert the export to COCO or to PNG masks."),
    (rb"darwin-json|darwin\.v7labs", "V7 Darwin", "Export the dataset as COCO or as PNG masks."),
    (rb'"dm_format_version"', "Datumaro", 'Export the task as COCO or as "CVAT for images".'),
    (rb"<bndbox>", "Pascal VOC's boxes", "Boxes are not contours: supply masks or polygons."),
    (rb'"annotation_id"\s*:', "Label Studio's JSON-MIN", 'Choose its "JSON" export.'),
    (
        rb'^\s*\[\s*\{[^\]]*"image_id"',
        "COCO's result list",
        "Put its entries under `annotations` in a file with `images`.",
    ),
)


class UnsupportedFormatError(InputError):
    """A file is in a recognised annotation format that has no reader."""


def read_document(path: Path, masks: Sequence[Path]) -> list[Annotation]:
    """Return the annotations in a COCO, LabelMe, CVAT or Label Studio file, and none for any other file.

    Args:
        path: A file whose suffix is one of `DOCUMENT_SUFFIXES`.
        masks: Mask files, among which Label Studio's brush masks are found by name.

    Raises:
        UnsupportedFormatError: If the file is in one of `UNSUPPORTED_FORMATS`.
    """
    with translate_parsing_errors(path):
        if path.suffix.lower() in (".json", ".xml"):
            if (size := path.stat().st_size) > MAX_DOCUMENT_BYTES:
                raise InputError(f"{path}: has {size:,} bytes, over the limit of {MAX_DOCUMENT_BYTES:,}. Split it.")
            if annotations := _read_xml(path) if path.suffix.lower() == ".xml" else _read_json(path, masks):
                return annotations
        with path.open("rb") as file:
            start = file.read(SIGNATURE_BYTES)
    for pattern, name, remedy in UNSUPPORTED_FORMATS:
        if re.search(pattern, start):
            raise UnsupportedFormatError(f"{path}: is in the format of {name}, which is not supported. {remedy}")
    return []


def _read_xml(path: Path) -> list[Annotation]:
    try:
        root = ElementTree.parse(path).getroot()
    except ElementTree.ParseError as error:
        raise InputError(f"{path}: is not valid XML ({get_first_line(error)}). Restore or correct it.") from error
    return list(read_cvat(path, root)) if root.tag == "annotations" else []


def _read_json(path: Path, masks: Sequence[Path]) -> list[Annotation]:
    match content := read_json(path):
        case {"images": _, "annotations": _}:
            return list(read_coco(path, content))
        case {"shapes": _, "imagePath": _}:
            return [read_labelme(path, content)]
        case [{"data": _, "annotations": _}, *_]:
            return list(read_label_studio(path, content, masks))
    return []
