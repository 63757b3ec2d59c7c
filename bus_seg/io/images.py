"""Decoding of raster images and arrays to 8-bit greyscale."""

from pathlib import Path

import cv2
import numpy as np
from PIL import Image, ImageOps

from bus_seg.core.errors import InputError, get_first_line

MAX_PIXELS = 50_000_000
MAX_FRAMES = 100_000
MAX_OUTLIER_PIXELS = 16
TIFF_BITS_PER_SAMPLE, TIFF_MAX_SAMPLE_VALUE = 258, 281


def check_size(width: int, height: int, source: object) -> None:
    """Raise `InputError`, naming `source`, unless an image has 1 to `MAX_PIXELS` pixels."""
    if min(width, height) < 1 or width * height > MAX_PIXELS:
        raise InputError(
            f"{source}: is {width} x {height}, outside the limit of 1 to {MAX_PIXELS:,} pixels. Resize the image."
        )


def check_frame_count(frame_count: int, path: Path) -> None:
    """Raise `InputError` if the clip at `path` has more than `MAX_FRAMES` frames."""
    if frame_count > MAX_FRAMES:
        raise InputError(f"{path}: has {frame_count:,} frames, over the limit of {MAX_FRAMES:,}. Split the clip.")


def has_same_aspect_ratio(shape: tuple[int, ...], other: tuple[int, ...]) -> bool:
    """Return whether a 2D `shape` can be a resized `other`, as rounding changes each side by up to a pixel."""
    return abs(shape[0] * other[1] - shape[1] * other[0]) <= min(max(shape), max(other)) + max(other) / 2


def open_image(path: Path) -> Image.Image:
    """Return the decoded image at `path`, rotated by its EXIF orientation."""
    try:
        with Image.open(path) as image:
            check_size(image.width, image.height, path)
            # A phone's JPEG (MPO) can carry a preview as a second frame.
            if image.format != "MPO" and getattr(image, "is_animated", False):
                raise InputError(f"{path}: holds several pages. Save each as a separate file.")
            image.load()
            image.info["bits"] = _read_declared_depth(image)
            ImageOps.exif_transpose(image, in_place=True)
            return image
    except InputError:
        raise
    except FileNotFoundError:
        raise InputError(f"{path}: does not exist. Check the path, or restore the file.") from None
    except Image.DecompressionBombError:
        raise InputError(f"{path}: is over the limit of {MAX_PIXELS:,} pixels. Resize the image.") from None
    except (OSError, SyntaxError, ValueError, EOFError) as error:
        raise InputError(f"{path}: is not a readable image ({get_first_line(error)}). Copy it again.") from error


def pil_to_grayscale(image: Image.Image, source: object = "The image") -> np.ndarray:
    """Convert a Pillow `image` of any mode to H x W uint8. Error messages name it as `source`."""
    is_array_mode = image.mode in {"L", "RGB", "RGBA", "F"} or image.mode.startswith("I")
    return to_grayscale(np.asarray(image if is_array_mode else image.convert("RGB")), source, image.info.get("bits"))


def to_grayscale(array: np.ndarray, source: object = "The array", bits: int | None = None) -> np.ndarray:
    """Convert an array to H x W uint8.

    Args:
        array: H x W, or H x W x 1 to 4 channels (grey, grey and alpha, RGB, RGBA), of any numeric type.
        source: The name of the array in error messages.
        bits: Bit depth of the values. By default it is inferred from them.
    """
    if array.dtype.kind not in "buif" or not (array.ndim == 2 or (array.ndim == 3 and 1 <= array.shape[2] <= 4)):
        raise InputError(
            f"{source}: must be numeric and H x W or H x W x RGB(A), got shape {array.shape} and type {array.dtype}."
        )
    check_size(array.shape[1], array.shape[0], source)
    if array.ndim == 3:
        array = array[..., :3] if array.shape[2] > 2 else array[..., 0]
    array = np.ascontiguousarray(to_8_bits(array, source, bits))
    return cv2.cvtColor(array, cv2.COLOR_RGB2GRAY) if array.ndim == 3 else array


def to_8_bits(array: np.ndarray, source: object, bits: int | None = None) -> np.ndarray:
    """Scale an `array` of any shape to uint8. `source` and `bits` are as in `to_grayscale`."""
    if array.dtype == np.uint8:
        return array
    minimum, maximum = array.min().item(), array.max().item()
    if not 0 <= minimum <= maximum <= 65535:
        raise InputError(f"{source}: has values from {minimum} to {maximum}. Scale them to 0..1, 0..255 or 0..65535.")
    if array.dtype.kind in "bf":
        is_unit_range = maximum <= 1 or _has_only_outliers_above(array, 1)
        array = np.rint(array.clip(0, 1) * 255.0 if is_unit_range else array)
    levels = array.astype(np.uint16)
    return np.minimum(levels >> ((bits or infer_bit_depth(levels)) - 8), 255).astype(np.uint8)


def infer_bit_depth(levels: np.ndarray) -> int:
    """Return the smallest even bit depth from 8 to 16 that holds the tissue in `levels`, ignoring text and outliers."""
    if levels.max() > 255 and not ((levels % 257).any() and (levels % 256).any()):  # widened from 8 bits
        return 16
    return next(bits for bits in (8, 10, 12, 14, 16) if _has_only_outliers_above(levels, 2**bits - 1))


def _read_declared_depth(image: Image.Image) -> int | None:
    tags = getattr(image, "tag_v2", {})
    value_bits = int(np.max(tags.get(TIFF_MAX_SAMPLE_VALUE, 65535))).bit_length()
    bits = min(value_bits, int(np.max(tags.get(TIFF_BITS_PER_SAMPLE, 16))))
    return bits if 8 < bits < 16 else None


def _has_only_outliers_above(values: np.ndarray, limit: int) -> bool:
    """Return whether the values above `limit` are only a few pixels, or text in one or two intensities."""
    outliers, nonzero_count = values[values > limit], int(np.count_nonzero(values))
    is_few = len(outliers) <= max(MAX_OUTLIER_PIXELS, nonzero_count // 10_000) < nonzero_count
    return is_few or (len(outliers) <= nonzero_count // 20 and len(np.unique(outliers)) <= 2)
