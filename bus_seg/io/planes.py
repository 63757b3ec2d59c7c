"""2D images and masks that are stored as one slice of a NRRD, NIfTI or MetaImage file."""

import math
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import SimpleITK as sitk

from bus_seg.core.case import MAX_SPACING_MM, Shape, Spacing
from bus_seg.core.errors import InputError
from bus_seg.io.files import is_itk
from bus_seg.io.images import MAX_PIXELS, check_size
from bus_seg.io.itk import open_itk_reader, read_itk_array

MAX_VALUES = 4 * MAX_PIXELS  # over all channels or layers


@dataclass(frozen=True)
class Plane:
    """One slice with its position in physical space.

    Args:
        pixels: H x W, or H x W x channels.
        placement: 3 x 3 in mm (LPS). Its rows are the step to the next column, the step to the next row, and the
            position of the first pixel.
        metadata: The other fields of the file's header.
    """

    pixels: np.ndarray
    placement: np.ndarray
    metadata: Mapping[str, str]

    @property
    def spacing(self) -> Spacing | None:
        """Millimetres between rows and between columns, or None if the file has no plausible spacing."""
        x, y = np.linalg.norm(self.placement[:2], axis=1).round(7).tolist()
        # ITK reports 1 mm where a file has no spacing, and converters write it as a placeholder.
        return None if x == y == 1 or max(x, y) > MAX_SPACING_MM else (y, x)


def is_volume(path: Path) -> bool:
    """Return whether the file at `path` has more than two axes that are longer than 1."""
    with open_itk_reader(path) as reader:
        return sum(side > 1 for side in reader.GetSize()) > 2


def read_plane(path: Path) -> Plane:
    """Read the slice at `path`. If it covers an axis-aligned grid from the origin, it is reoriented to that grid."""
    with open_itk_reader(path) as reader:
        size, channel_count = reader.GetSize(), reader.GetNumberOfComponents()
        if sum(side > 1 for side in size) > 2:
            raise InputError(f"{path}: is a volume of size {size}, not one slice. `bus-seg detect` takes volumes.")
        axes = _find_plane_axes(size)
        width, height = (size[axis] for axis in axes)
        check_size(width, height, path)
        if width * height * channel_count > MAX_VALUES:
            raise InputError(
                f"{path}: has {channel_count} layers, over the limit of {MAX_VALUES:,} values. Save fewer."
            )
        pixels = read_itk_array(reader, path).reshape(height, width, channel_count)
        metadata = {key: reader.GetMetaData(key) for key in reader.GetMetaDataKeys()}
        placement = _compute_placement(reader, axes)
    pixels = pixels[..., 0] if channel_count == 1 else pixels
    target = to_axis_aligned_placement(placement)
    for shape in (pixels.shape[:2], pixels.shape[1::-1]):
        if (aligned := align_to_grid(pixels, placement, target, shape)) is not None:
            return Plane(aligned, target, metadata)
    return Plane(pixels, placement, metadata)


def read_placement(image: Path, shape: Shape) -> np.ndarray | None:
    """Return the placement of an `image` of `shape` in ITK, and so in Slicer and ITK-SNAP; None if ITK fails."""
    if is_itk(image):
        return read_plane(image).placement
    reader = sitk.ImageFileReader()
    reader.SetFileName(str(image))
    try:
        reader.ReadImageInformation()
    except RuntimeError:
        return None
    return _compute_placement(reader, (0, 1)) if reader.GetSize()[:2] == shape[::-1] else None


def to_axis_aligned_placement(placement: np.ndarray) -> np.ndarray:
    """Return a placement with the pixel sizes of `placement`, columns along x and rows along y, from the origin."""
    x, y, _ = np.abs(placement[:2]).max(axis=0)
    return np.array([[x, 0, 0], [0, y, 0], [0, 0, placement[2, 2]]])


def align_to_grid(pixels: np.ndarray, source: np.ndarray, target: np.ndarray, shape: Shape) -> np.ndarray | None:
    """Return `pixels` on another grid, or None unless they are a whole, cropped, mirrored or transposed part of it.

    Args:
        pixels: H x W, or H x W x channels.
        source: Their placement.
        target: The placement of the grid.
        shape: Height and width of the grid.
    """
    steps = np.vstack([source[:2], source[2] - target[2]]) @ np.linalg.pinv(target[:2])
    if not np.allclose(steps, steps.round(), atol=0.01) or not np.array_equal(np.abs(steps[:2].round()).sum(0), [1, 1]):
        return None
    (column_step, row_step, start), (height, width) = steps.round().astype(int), pixels.shape[:2]
    end = start + column_step * (width - 1) + row_step * (height - 1)
    (x0, y0), (x1, y1) = np.minimum(start, end), np.maximum(start, end) + 1
    if min(x0, y0) < 0 or y1 > shape[0] or x1 > shape[1] or np.abs(column_step).sum() != 1:
        return None
    flipped = pixels[:: row_step.sum(), :: column_step.sum()]
    aligned = np.zeros((*shape, *pixels.shape[2:]), pixels.dtype)
    aligned[y0:y1, x0:x1] = flipped if column_step[0] else flipped.swapaxes(0, 1)
    return aligned


def encode_plane(pixels: np.ndarray, placement: np.ndarray, suffix: str, metadata: Mapping[str, str]) -> bytes:
    """Encode a `Plane`'s fields as a volume of one slice, which Slicer and ITK-SNAP open, in the format of `suffix`."""
    column_step, row_step, origin = placement
    normal = np.cross(column_step, row_step) / math.prod(np.linalg.norm([column_step, row_step], axis=1))
    steps = np.array([column_step, row_step, normal])
    image, spacing = sitk.GetImageFromArray(pixels[None]), np.linalg.norm(steps, axis=1)
    image.SetOrigin(origin.tolist())
    image.SetSpacing(spacing.tolist())
    image.SetDirection((steps.T / spacing).ravel().tolist())
    for key, value in metadata.items():
        image.SetMetaData(key, value)
    with tempfile.TemporaryDirectory() as directory:  # ITK writes only to files
        sitk.WriteImage(image, path := Path(directory, f"plane{suffix}"), useCompression=True)
        return path.read_bytes()


def _find_plane_axes(size: tuple[int, ...]) -> tuple[int, int]:
    first, second, *_ = sorted(range(len(size)), key=lambda axis: size[axis] == 1)
    return min(first, second), max(first, second)


def _compute_placement(reader: sitk.ImageFileReader, axes: tuple[int, int]) -> np.ndarray:
    dimension = reader.GetDimension()
    steps = (np.reshape(reader.GetDirection(), (dimension, dimension)) * reader.GetSpacing()).T
    return np.pad([*steps[list(axes)], reader.GetOrigin()], [(0, 0), (0, 1)])[:, :3]
