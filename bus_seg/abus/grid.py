"""The working grid: a volume reoriented to slice x depth x lateral, at a common spacing and intensity range."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import cv2
import numpy as np

from bus_seg.core.boxes import Box3D
from bus_seg.core.case import MAX_SPACING_MM
from bus_seg.core.errors import InputError
from bus_seg.core.volume import VolumeHeader

AXES = "lateral,depth,slice"
MAX_FIELD_MM = 600
MEDIAN_INTENSITY, INTENSITY_SPREAD = 120, 110  # the spread lies between the 10th and the 90th percentile


@dataclass(frozen=True)
class Grid:
    """The mapping between a volume's file and the working grid.

    Attributes:
        header: The volume's header, with a spacing.
        spacing: The grid's mm per voxel: slice, depth, lateral.
        axes: The names of the file's i, j and k. A minus sign reverses one, so `-depth` runs towards the skin.
    """

    header: VolumeHeader
    spacing: Sequence[float]
    axes: str = AXES

    def __post_init__(self) -> None:
        if sorted(name.removeprefix("-") for name in self._names) != sorted(AXES.split(",")):
            raise InputError(f"{self.header.path}: axes must be a permutation of {AXES}, got {self.axes!r}.")
        steps = np.array(self.header.spacing)
        if not (0 < steps.min() <= steps.max() <= MAX_SPACING_MM and max(steps * self.header.shape) <= MAX_FIELD_MM):
            raise InputError(
                f"{self.header.path}: is {self.header.size_text} voxels of {steps[::-1].tolist()} mm, outside the "
                f"limits of {MAX_SPACING_MM} mm a voxel and {MAX_FIELD_MM} mm a side. Give its spacing in mm."
            )

    @cached_property
    def _names(self) -> list[str]:
        return self.axes.lower().replace(",", " ").replace(";", " ").split()[::-1]

    @cached_property
    def order(self) -> list[int]:
        """The axes of the file's array that become slice, depth and lateral."""
        names = [name.removeprefix("-") for name in self._names]
        return [names.index(name) for name in ("slice", "depth", "lateral")]

    @cached_property
    def _flipped(self) -> np.ndarray:
        return np.array([self._names[axis].startswith("-") for axis in self.order])

    @cached_property
    def shape(self) -> tuple[int, ...]:
        """The grid's voxel counts."""
        field = np.multiply(self.header.shape, self.header.spacing)[self.order]  # type: ignore[arg-type]
        return tuple(max(round(side), 1) for side in field / self.spacing)

    @property
    def slice_count(self) -> int:
        """The number of transverse slices in the file."""
        return self.header.shape[self.order[0]]

    @cached_property
    def _scale(self) -> np.ndarray:
        return np.divide(self.shape, np.array(self.header.shape)[self.order])

    def orient(self, array: np.ndarray) -> np.ndarray:
        """Transpose and flip an array from the file's axes to the grid's."""
        return np.flip(array.transpose(self.order), tuple(np.flatnonzero(self._flipped)))

    def resample_voxels(self, array: np.ndarray) -> np.ndarray:
        """Resample the file's intensities to the grid, and normalise them to uint8."""
        return normalize_intensities(resize_volume(self.orient(array), self.shape))

    def resample_labels(self, array: np.ndarray) -> np.ndarray:
        """Resample a label map from the file's voxels to the grid, by nearest neighbour."""
        oriented = self.orient(array)
        centres = ((np.arange(new) + 0.5) * old / new for new, old in zip(self.shape, oriented.shape, strict=True))
        return oriented[np.ix_(*(centre.astype(int) for centre in centres))]

    def to_grid(self, box: Box3D) -> Box3D:
        """Convert boxes from the file's voxels to the grid's."""
        low, high = (edge[..., self.order] * self._scale for edge in (box.low, box.high))
        return self._mirror(Box3D(low, high, box.score))

    def to_file(self, box: Box3D) -> Box3D:
        """Convert boxes from the grid to whole voxels inside the file's volume, at least one along each axis."""
        box = self._mirror(box)
        low, high = ((edge / self._scale)[..., np.argsort(self.order)].round() for edge in (box.low, box.high))
        low = low.clip(0, np.array(self.header.shape) - 1)
        return Box3D(low, high.clip(low + 1, self.header.shape), box.score)

    def _mirror(self, box: Box3D) -> Box3D:
        low = np.where(self._flipped, self.shape - box.high, box.low)
        return Box3D(low, np.where(self._flipped, self.shape - box.low, box.high), box.score)


def resize_volume(volume: np.ndarray, shape: Sequence[int]) -> np.ndarray:
    """Resize to `shape` as float32, one slice at a time, so that a large volume is never copied."""
    planes = np.empty((len(volume), *shape[1:]), np.float32)
    for plane, source in zip(planes, volume, strict=True):
        plane[:] = _resize_plane(source if source.dtype == np.uint8 else np.nan_to_num(source.astype("f4")), shape[1:])
    return _resize_plane(planes.reshape(len(planes), -1), (shape[0], planes[0].size)).reshape(shape)


def normalize_intensities(volume: np.ndarray) -> np.ndarray:
    """Map to uint8 by percentiles, to cancel gain, dynamic range and bit depth. Voxels outside the scan stay 0."""
    sample = volume[::2, ::2, ::2]
    minimum = volume.min()
    tissue = sample[sample > minimum]
    if not tissue.size:
        return np.zeros(volume.shape, np.uint8)
    low, median, high = np.percentile(tissue, (10, 50, 90)).astype(np.float32)
    intensities = (volume - median) * (INTENSITY_SPREAD / max(high - low, np.float32(1e-12))) + MEDIAN_INTENSITY
    return intensities.clip(1, 255).astype(np.uint8) * (volume > minimum)


def _resize_plane(plane: np.ndarray, shape: Sequence[int]) -> np.ndarray:
    shrinks = shape[0] <= plane.shape[0] and shape[1] <= plane.shape[1]
    if not shrinks and (shape[0] < plane.shape[0] or shape[1] < plane.shape[1]):  # averaging needs both axes to shrink
        return _resize_plane(_resize_plane(plane, np.minimum(shape, plane.shape).tolist()), shape)
    return cv2.resize(plane, (shape[1], shape[0]), interpolation=cv2.INTER_AREA if shrinks else cv2.INTER_LINEAR)
