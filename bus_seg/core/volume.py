"""The geometry of a volume, from its file's header."""

import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from bus_seg.core.errors import InputError

MAX_VOXELS = 1_000_000_000


@dataclass(frozen=True)
class VolumeHeader:
    """The size and position of a volume.

    Attributes:
        path: Its file, or its directory of DICOM slices.
        shape: The voxel counts in the array's order: k, j, i.
        spacing: The mm per voxel in that order, or None if the file gives none.
        origin: The centre of the first voxel, as x, y and z in mm in ITK's LPS coordinates.
        direction: ITK's row-major 3 x 3 matrix, whose columns are the directions of i, j and k.
    """

    path: Path
    shape: tuple[int, ...]
    spacing: tuple[float, ...] | None
    origin: tuple[float, ...] = (0.0, 0.0, 0.0)
    direction: tuple[float, ...] = (1.0, 0.0, 0.0, 0.0, 1.0, 0.0, 0.0, 0.0, 1.0)

    def __post_init__(self) -> None:
        if min(self.shape) < 2 or math.prod(self.shape) > MAX_VOXELS:
            raise InputError(
                f"{self.path}: is {self.size_text}, outside the limit of 2 voxels a side to {MAX_VOXELS:,} in all. "
                "Give a 3D volume, cropped if necessary."
            )

    @property
    def size_text(self) -> str:
        """The voxel counts as "i x j x k"."""
        return " x ".join(map(str, self.shape[::-1]))

    @property
    def effective_spacing(self) -> tuple[float, ...]:
        """The spacing, or ITK's default of 1 mm if there is none."""
        return self.spacing or (1.0, 1.0, 1.0)

    def to_array_point(self, position: np.ndarray) -> np.ndarray:
        """Invert `to_physical`."""
        distances = np.linalg.solve(np.reshape(self.direction, (3, 3)), position - self.origin)
        return distances[::-1] / self.effective_spacing + 0.5

    def to_physical(self, point: np.ndarray) -> np.ndarray:
        """Convert a point in the array, where voxel n spans n to n + 1, to x, y and z in mm."""
        return self.origin + np.reshape(self.direction, (3, 3)) @ ((point - 0.5) * self.effective_spacing)[::-1]
