"""Writers of annotation formats. Each format but PNG comes with an image on which its tool can open it."""

import json
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from PIL import ExifTags, Image
from pycocotools import mask as coco

from bus_seg.core.case import LESION, PATHOLOGIES, Spacing
from bus_seg.core.components import box_to_slices
from bus_seg.core.prediction import Prediction
from bus_seg.io.annotations.class_names import IGNORED_NAMES
from bus_seg.io.annotations.polygons import trace_rings
from bus_seg.io.annotations.shapes import STAMP_KEY, compute_shapes_stamp
from bus_seg.io.files import ITK_SUFFIX, is_dicom, is_itk
from bus_seg.io.masks import compute_stamp, encode_mask, get_class_colour
from bus_seg.io.tables import format_table

COCO_FILE = "annotations.json"
SUFFIXES = {
    "png": "_mask.png",
    "coco": None,
    "labelme": ".json",
    "nifti": "_mask.nii.gz",
    "nrrd": ".seg.nrrd",
    "dicom-seg": "_seg.dcm",
}
PORTABLE_SUFFIXES = (".png", ".jpg", ".jpeg", ".bmp")  # every annotation tool opens these


@dataclass(frozen=True)
class AnnotatedImage:
    """One image with the lesions to write.

    Args:
        name: Stem of the output files.
        image: H x W uint8.
        prediction: The label map and the lesions.
        classes: Class names, in the order of their ids.
        source: The file from which `image` was read.
        output_directory: The directory to which the files will be written.
        spacing: Millimetres between rows and between columns.
        is_frame: Whether `image` is one frame of a clip.
        is_prediction: Whether a model made the lesions. A prediction is stamped, and its polygons are simplified;
            those of ground truth are lossless.
    """

    name: str
    image: np.ndarray
    prediction: Prediction
    classes: Sequence[str]
    source: Path
    output_directory: Path
    spacing: Spacing | None = None
    is_frame: bool = False
    is_prediction: bool = True


@dataclass(frozen=True)
class EncodedAnnotation:
    """The files of one annotated image.

    Attributes:
        files: The content of each path, relative to the output directory.
        image: Relative path of the image on which to open the annotation.
        coco: The image's entry for `build_coco_file`, in the format `coco`.
    """

    files: dict[str, bytes]
    image: str = ""
    coco: dict[str, Any] | None = None


def encode_annotation(item: AnnotatedImage, format: str) -> EncodedAnnotation:
    """Encode an annotated image in a `format`, which is a key of `SUFFIXES`."""
    encoders: dict[str, Callable[[AnnotatedImage, str], EncodedAnnotation]] = {
        "png": _encode_png,
        "coco": _encode_coco,
        "labelme": _encode_labelme,
        "nifti": _encode_itk,
        "nrrd": _encode_itk,
        "dicom-seg": _encode_dicom_seg,
    }
    encoded = encoders[format](item, f"{item.name}{SUFFIXES[format]}")
    return replace(encoded, files=encoded.files | _encode_legend(item.classes, format))


def build_coco_file(
    entries: Sequence[Mapping[str, Any]], earlier: Path | None = None, removed_images: Collection[str] = ()
) -> bytes:
    """Return the content of a COCO file.

    Args:
        entries: The `EncodedAnnotation.coco` of each image.
        earlier: A COCO file whose images are kept, unless they are among `entries` or `removed_images`.
        removed_images: Values of `file_name`.
    """
    content = json.loads(earlier.read_bytes()) if earlier and earlier.exists() else {}
    replaced = {*removed_images, *(entry["file_name"] for entry in entries)}
    category_ids = {category["name"]: category["id"] for category in content.get("categories", [])}
    images = {image["id"]: image for image in content.get("images", []) if image["file_name"] not in replaced}
    shapes = [shape for shape in content.get("annotations", []) if shape["image_id"] in images]
    for image_id, entry in enumerate(entries, max(images, default=0) + 1):
        images[image_id] = {"id": image_id, **{key: value for key, value in entry.items() if key != "shapes"}}
        for name, shape in entry["shapes"]:
            category_id = category_ids.setdefault(name, len(category_ids) + 1)
            shapes.append({"image_id": image_id, "category_id": category_id, **shape})
    return json.dumps(
        {
            "info": {"description": "Written by bus_seg, which is research software"},
            "licenses": [],
            "images": list(images.values()),
            "annotations": [{**shape, "id": shape_id} for shape_id, shape in enumerate(shapes, 1)],
            "categories": [{"id": number, "name": name, "supercategory": ""} for name, number in category_ids.items()],
        }
    ).encode()


def _encode_png(item: AnnotatedImage, name: str) -> EncodedAnnotation:
    return EncodedAnnotation({name: encode_mask(item.prediction.mask, len(item.classes))})


def _encode_coco(item: AnnotatedImage, name: str) -> EncodedAnnotation:
    image, files = _encode_portable_image(item, "images/")
    shapes = []
    for lesion in item.prediction.lesions:
        (rings, has_holes), (x0, y0, x1, y1) = trace_rings(lesion, exact=not item.is_prediction), lesion.box
        segmentation: Any = [ring.ravel().tolist() for ring in rings]
        if has_holes:  # tools can edit polygons, but only run lengths represent a hole
            mask = np.zeros(item.image.shape, np.uint8, order="F")
            mask[box_to_slices(lesion.box)] = lesion.mask
            segmentation = {"size": list(mask.shape), "counts": coco.encode(mask)["counts"].decode()}
        shape = {"segmentation": segmentation, "area": int(lesion.mask.sum()), "bbox": [x0, y0, x1 - x0, y1 - y0]}
        shape |= {"iscrowd": 0} | ({} if math.isnan(lesion.score) else {"score": round(lesion.score, 4)})
        shapes.append((item.classes[lesion.class_id - 1], shape))
    height, width = item.image.shape
    stamp = _get_stamp(item, [(label, shape["segmentation"]) for label, shape in shapes])
    entry = {"file_name": image, "height": height, "width": width, "shapes": shapes, STAMP_KEY: stamp}
    return EncodedAnnotation(files, image, entry)


def _encode_labelme(item: AnnotatedImage, name: str) -> EncodedAnnotation:
    image, files = _encode_portable_image(item, "")  # LabelMe looks for the JSON file beside the image
    shapes: list[dict[str, Any]] = [
        {
            "label": item.classes[lesion.class_id - 1],
            "points": ring.tolist(),
            "group_id": group_id,
            "shape_type": "polygon",
            "flags": {},
        }
        for group_id, lesion in enumerate(item.prediction.lesions, 1)
        for ring in trace_rings(lesion, exact=not item.is_prediction)[0]
    ]
    content = {
        "version": "5.0.0",
        "flags": {},
        "shapes": shapes,
        "imagePath": image,
        "imageData": None,
        "imageHeight": item.image.shape[0],
        "imageWidth": item.image.shape[1],
        STAMP_KEY: _get_stamp(item, [(shape["label"], shape["points"]) for shape in shapes]),
    }
    return EncodedAnnotation({**files, name: json.dumps(content, ensure_ascii=False).encode()}, image)


def _encode_itk(item: AnnotatedImage, name: str) -> EncodedAnnotation:
    from bus_seg.io.planes import encode_plane, read_placement  # SimpleITK is slow to import

    labels, suffix = item.prediction.mask, ".nrrd" if name.endswith(".nrrd") else ".nii.gz"
    spacing_y, spacing_x = item.spacing or (1, 1)
    placement = np.array([[spacing_x, 0, 0], [0, spacing_y, 0], [0, 0, 0]], float)
    source_placement = None if item.is_frame else read_placement(item.source, labels.shape)
    is_single_itk_file = is_itk(item.source) and item.source.suffix.lower() not in (".nhdr", ".mhd")
    if source_placement is not None and (is_single_itk_file or _is_portable(item)):
        placement, (image, files) = source_placement, _copy_source(item, "images/")
    else:
        # A converted image has no DICOM header. It coincides with its source if ITK reads the same spacing there.
        if source_placement is not None and np.allclose(
            np.linalg.norm(source_placement[:2], axis=1), placement.sum(1)[:2]
        ):
            placement = source_placement
        image = f"images/{item.name}{suffix}"
        files = {image: encode_plane(item.image, placement, suffix, {})}
    metadata = {"ITK_FileNotes": compute_stamp(labels.tobytes())} if item.is_prediction else {}
    for value, label in enumerate(item.classes, 1) if suffix == ".nrrd" else ():
        colour = " ".join(f"{channel / 255:.3f}" for channel in get_class_colour(value))
        segment = {"ID": f"Segment_{value}", "Name": label, "LabelValue": str(value), "Layer": "0", "Color": colour}
        metadata |= {f"Segment{value - 1}_{key}": text for key, text in segment.items()}
    return EncodedAnnotation({**files, name: encode_plane(labels, placement, suffix, metadata)}, image)


def _encode_dicom_seg(item: AnnotatedImage, name: str) -> EncodedAnnotation:
    from bus_seg.io.annotations import dicom_seg  # pydicom is slow to import
    from bus_seg.io.dicom import read_tags, translate_dicom_errors

    source = read_tags(item.source) if is_dicom(item.source) else None
    with translate_dicom_errors(item.source):
        if source and not item.is_frame and source.get("SOPInstanceUID") and source.get("SOPClassUID"):
            image, files = _copy_source(item, "images/")
        else:
            source, image = (
                dicom_seg.build_derived_image(item.image, item.name, item.spacing, source),
                f"images/{item.name}.dcm",
            )
            files = {image: dicom_seg.encode_dicom(source)}
        seg = dicom_seg.encode_seg(item.prediction.mask, item.classes, source, item.is_prediction)
    return EncodedAnnotation({**files, name: seg}, image)


def _encode_legend(classes: Sequence[str], format: str) -> dict[str, bytes]:
    """Return the legend that several `classes` need to read back as they are."""
    table = format_table([{"value": value, "name": name} for value, name in enumerate(classes, 1)]).encode()
    if len(classes) < 2:
        return {}
    if not set(classes) <= {LESION, *PATHOLOGIES, *IGNORED_NAMES}:
        return {"classes.csv": table}
    # A tool's legend only names the values: benign and malignant lesions stay one class by default.
    return {"_classes.csv": table} if format in ("png", "nifti") else {}


def _get_stamp(item: AnnotatedImage, shapes: Sequence[Sequence[Any]]) -> str:
    return compute_shapes_stamp(shapes) if item.is_prediction else "ground truth"


def _is_portable(item: AnnotatedImage) -> bool:
    """Return whether all tools show the source alike. They differ on EXIF orientation and on 16-bit values."""
    if item.source.suffix.lower() not in PORTABLE_SUFFIXES:
        return False
    with Image.open(item.source) as image:
        return image.getexif().get(ExifTags.Base.Orientation, 1) == 1 and not image.mode.startswith("I")


def _encode_portable_image(item: AnnotatedImage, prefix: str) -> tuple[str, dict[str, bytes]]:
    if _is_portable(item):
        return _copy_source(item, prefix)
    name = f"{prefix}{item.name}.png"
    return name, {name: cv2.imencode(".png", item.image)[1].tobytes()}


def _copy_source(item: AnnotatedImage, prefix: str) -> tuple[str, dict[str, bytes]]:
    """Return the source's path relative to the output directory, and a copy of it unless it is already there."""
    source, output_directory = item.source.absolute(), item.output_directory.absolute()
    if source.is_relative_to(output_directory):
        return source.relative_to(output_directory).as_posix(), {}
    itk_suffix = ITK_SUFFIX.search(source.name)
    name = prefix + item.name + (".dcm" if is_dicom(source) else itk_suffix[0] if itk_suffix else source.suffix)
    return name, {name: source.read_bytes()}
