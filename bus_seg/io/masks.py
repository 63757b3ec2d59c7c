"""Decoding and encoding of raster mask files."""

import io
import struct
import zlib
from collections.abc import Collection
from pathlib import Path
from zipfile import ZipFile

import cv2
import numpy as np
import xxhash
from PIL import Image, PngImagePlugin

from bus_seg.core.errors import InputError
from bus_seg.io.content_type import ContentType, classify_content
from bus_seg.io.files import is_itk
from bus_seg.io.images import open_image

MAX_DISCRETE_LEVELS = 8  # soft or JPEG edges give more values; label maps seldom do
MAX_LABEL_VALUE = 32
PNG_SIGNATURE, PNG_GREY, PNG_PALETTE = b"\x89PNG\r\n\x1a\n", 0, 3
SOFTWARE = "bus_seg"
STAMP_PREFIX = "bus_seg prediction"
# Each has a channel at 255, so that a reader of binary masks finds every class.
CLASS_COLOURS = (
    (255, 200, 0),
    (255, 60, 60),
    (0, 200, 255),
    (255, 80, 255),
    (140, 120, 255),
    (255, 140, 40),
    (150, 255, 220),
    (255, 180, 200),
)


def open_mask(path: Path) -> tuple[Image.Image, np.ndarray | None]:
    """Return the decoded mask at `path`, and its `Plane.placement` if the format stores physical coordinates."""
    if not is_itk(path):
        return open_image(path), None
    from bus_seg.io.planes import read_plane  # SimpleITK is slow to import

    plane = read_plane(path)
    pixels = plane.pixels.max(axis=2) if plane.pixels.ndim == 3 else plane.pixels
    is_label_map = not (pixels % 1).any() and 0 <= pixels.min() <= pixels.max() <= 255
    return Image.fromarray(pixels.astype(np.uint8 if is_label_map else np.float32)), plane.placement


def extract_foreground(image: Image.Image, path: Path, threshold: float | None = None) -> np.ndarray:
    """Return the foreground of a binary mask or a probability map, as an H x W boolean array.

    Args:
        image: The decoded file.
        path: The file, for error messages and to recognise lossy formats.
        threshold: Intensity above which a pixel is foreground. The default is half the maximum, which splits soft
            edges in the middle; a mask with a second flat level is then an error.
    """
    values = to_intensities(image)
    levels = list_levels(values)
    maximum = int(levels[-1])
    if len(levels) > MAX_DISCRETE_LEVELS and classify_content(values) is ContentType.SCAN:
        raise InputError(f"{path}: is no mask: it shows tissue, as a scan or an overlay does. Supply the mask itself.")
    if threshold is None and (len(levels) > 2 or levels[0] not in (0, maximum)):
        is_lossy = path.suffix.lower() in {".jpg", ".jpeg"}
        if flat_levels := _find_flat_levels(values, levels, is_lossy):
            raise InputError(
                f"{path}: holds the values {sorted({*flat_levels, maximum})[:12]} where one lesion value was expected. "
                "Name the classes in a classes.csv (value,name), or save a binary mask."
            )
    return values > (maximum / 2 if threshold is None else threshold)


def extract_class_values(image: Image.Image, path: Path, known_values: Collection[int]) -> np.ndarray:
    """Return the H x W grey values or palette indices of the `image` from `path`, each 0 or in `known_values`."""
    labels = np.asarray(image)
    if labels.ndim == 3:
        is_colour = labels.shape[2] > 2 and (labels[..., :3] != labels[..., :1]).any()
        labels = _invert_palette(labels[..., :3], path) if is_colour else labels[..., 0]
    labels = labels.astype(np.uint8) if labels.dtype == bool else labels
    if unknown := sorted(set(np.unique(labels).tolist()) - {0, *known_values}):
        raise InputError(
            f"{path}: holds the unknown class values {unknown[:12]}; the known ones are {sorted(known_values)}. "
            "Add them to classes.csv, or correct the mask."
        )
    return labels


def get_class_colour(class_id: int) -> tuple[int, int, int]:
    """Return the RGB colour of a class, whose `class_id` counts from 1."""
    return CLASS_COLOURS[(class_id - 1) % len(CLASS_COLOURS)]


def encode_mask(labels: np.ndarray, n_classes: int) -> bytes:
    """Encode predicted H x W uint8 `labels` as a stamped PNG: 0 and 255 if `n_classes` is 1, else a palette image."""
    pixels = labels * np.uint8(255 if n_classes == 1 else 1)
    palette = bytes([0, 0, 0, *(value for k in range(1, n_classes + 1) for value in get_class_colour(k))])
    # Pillow's encoder tries every filter on each row, which takes several times as long as this unfiltered stream.
    compressor = zlib.compressobj(1, strategy=zlib.Z_RLE)
    chunks = [
        (b"IHDR", struct.pack(">IIBB3x", *pixels.shape[::-1], 8, PNG_GREY if n_classes == 1 else PNG_PALETTE)),
        *([(b"PLTE", palette)] if n_classes > 1 else []),
        (b"tEXt", f"Software\0{SOFTWARE}".encode()),
        (b"tEXt", f"Comment\0{compute_stamp(pixels.tobytes())}".encode()),
        (b"IDAT", compressor.compress(np.pad(pixels, ((0, 0), (1, 0))).tobytes()) + compressor.flush()),
        (b"IEND", b""),
    ]
    (file := io.BytesIO()).write(PNG_SIGNATURE)
    for chunk_type, data in chunks:
        PngImagePlugin.putchunk(file, chunk_type, data)
    return file.getvalue()


def read_saved_mask(archive: Path, key: str, n_classes: int) -> np.ndarray:
    """Return the H x W label map of the case `key` in the masks.zip `archive` of a result with `n_classes`."""
    with ZipFile(archive) as masks:
        return np.asarray(Image.open(io.BytesIO(masks.read(f"{key}_mask.png")))) // (255 if n_classes == 1 else 1)


def compute_stamp(content: bytes) -> str:
    """Return the text that marks a file as a prediction for as long as its `content` is unedited."""
    return f"{STAMP_PREFIX} {xxhash.xxh3_64_hexdigest(content)}"


def is_prediction(path: Path) -> bool:
    """Return whether the mask file at `path` is an unedited output of `predict`."""
    if is_itk(path):
        from bus_seg.io.planes import read_plane  # SimpleITK is slow to import

        plane = read_plane(path)
        return compute_stamp(plane.pixels.tobytes()) in plane.metadata.values()
    with path.open("rb") as file:
        if f"Software\0{SOFTWARE}".encode() not in file.read(2048):
            return False
    image = open_image(path)
    # Without a stamp nothing shows that a person has edited it.
    return image.info.get("Comment") in (None, compute_stamp(image.tobytes()))


def to_intensities(image: Image.Image) -> np.ndarray:
    """Return a mask's H x W unsigned intensities. Of colours it takes the largest channel, as pure red is dark grey."""
    if image.mode == "F":
        values = np.nan_to_num(np.asarray(image)).clip(0)
        return np.rint(values * 255 if values.max() <= 1 else values).astype(np.uint16)
    if image.mode in {"1", "L"} or image.mode.startswith("I"):
        values = np.asarray(image)
        return values if values.dtype == np.uint8 else values.clip(0, 65535).astype(np.uint16)
    red, green, blue, alpha = cv2.split(np.asarray(image.convert("RGBA")))
    values = np.maximum(np.maximum(red, green), blue)
    if alpha.min() == 0 < alpha.max():  # on a transparent background, the colour of transparent pixels is arbitrary
        if values.min() == values.max():
            return alpha
        values = cv2.multiply(values, alpha, scale=1 / int(alpha.max()))
    return np.asarray(image) if image.mode == "P" and not values.any() else values


def list_levels(values: np.ndarray) -> np.ndarray:
    """Return the sorted distinct values of an unsigned array, faster than `np.unique`."""
    is_8_bit = values.dtype == np.uint8
    return np.flatnonzero(
        cv2.calcHist([values], [0], None, [256], [0, 256]) if is_8_bit else np.bincount(values.ravel())
    )


def _invert_palette(colours: np.ndarray, path: Path) -> np.ndarray:
    """Return the class indices of a mask from `encode_mask` that an image editor saved as RGB."""
    matches = np.array([(colours == colour).all(axis=2) for colour in ((0, 0, 0), *CLASS_COLOURS)])
    if not matches.any(axis=0).all():
        raise InputError(f"{path}: is in colour where class indices were expected. Save a grey or palette PNG.")
    return matches.argmax(axis=0).astype(np.uint8)


def _find_flat_levels(values: np.ndarray, levels: np.ndarray, is_lossy: bool) -> list[int]:
    """Return the `levels` between background and foreground that fill an area, as opposed to an edge."""
    maximum = int(levels[-1])
    if maximum <= MAX_LABEL_VALUE and not is_lossy:
        return [int(level) for level in levels if 0 < level < maximum]
    is_discrete = len(levels) <= MAX_DISCRETE_LEVELS and not is_lossy
    kernel = np.ones((3, 3) if is_discrete else (5, 5), np.uint8)
    flat_levels = np.unique(values[cv2.erode(values, kernel) == cv2.dilate(values, kernel)])
    margin = 0 if is_discrete else maximum / 8
    return [int(level) for level in flat_levels if margin < level < maximum - margin]
