"""3D boxes. Coordinates follow an array's axes, which are a file's k, j and i."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np


@dataclass(frozen=True, eq=False)
class Box3D:
    """One box, or N boxes that can be indexed and iterated like an array.

    Attributes:
        low: The lower corner in voxels, 3 or N x 3 values. Voxel n spans n to n + 1.
        high: The upper corner, likewise.
        score: One number, or one for each box.
    """

    low: np.ndarray
    high: np.ndarray
    score: np.ndarray = field(default_factory=lambda: np.ones(()))

    def __post_init__(self) -> None:
        object.__setattr__(self, "low", np.asarray(self.low, float))
        object.__setattr__(self, "high", np.asarray(self.high, float))
        object.__setattr__(self, "score", np.broadcast_to(np.asarray(self.score, float), self.low.shape[:-1]))

    @classmethod
    def concatenate(cls, items: Iterable[Box3D]) -> Box3D:
        """Concatenate single boxes or arrays of boxes into one array."""
        items, empty = list(items), np.zeros((0, 3))
        return cls(
            np.vstack([empty, *(item.low for item in items)]),
            np.vstack([empty, *(item.high for item in items)]),
            np.hstack([np.zeros(0), *(item.score for item in items)]),
        )

    @classmethod
    def from_mask(cls, mask: np.ndarray) -> Box3D | None:
        """Return the bounding box of a boolean volume, or None if it is empty."""
        plane = np.asarray(mask.any(axis=0))
        if not plane.any():
            return None
        occupied = [np.flatnonzero(line) for line in (mask.any(axis=(1, 2)), plane.any(axis=1), plane.any(axis=0))]
        return cls(np.array([line[0] for line in occupied]), np.array([line[-1] + 1 for line in occupied]))

    def __len__(self) -> int:
        return len(self.low)

    def __getitem__(self, index: Any) -> Box3D:
        return Box3D(self.low[index], self.high[index], self.score[index])

    def __iter__(self) -> Iterator[Box3D]:
        return (self[index] for index in range(len(self)))

    @property
    def sides(self) -> np.ndarray:
        """The length along each axis, in voxels."""
        return self.high - self.low

    @property
    def centre(self) -> np.ndarray:
        """The centre, in voxels."""
        return (self.low + self.high) / 2

    @property
    def edges(self) -> np.ndarray:
        """The corners as k0, j0, i0, k1, j1, i1."""
        return np.concatenate([self.low, self.high], axis=-1)

    @property
    def slices(self) -> tuple[slice, ...]:
        """The index of the voxels that a single box intersects."""
        return tuple(map(slice, np.floor(self.low).clip(0).astype(int), np.ceil(self.high).astype(int), strict=True))

    def get_longest_side(self, spacing: Sequence[float]) -> float:
        """Return the longest side in mm, for a voxel `spacing` in mm."""
        return float((self.sides * spacing).max())

    def translate(self, offset: Any) -> Box3D:
        """Return the boxes shifted by `offset` voxels."""
        return replace(self, low=self.low + offset, high=self.high + offset)

    def clip(self, shape: Sequence[int]) -> Box3D:
        """Return the boxes clipped to a volume of this `shape`."""
        return replace(self, low=self.low.clip(0, shape), high=self.high.clip(0, shape))

    def sort_by_score(self) -> Box3D:
        """Return the boxes in descending order of score."""
        return self[np.argsort(-self.score, kind="stable")]

    def compute_iou(self, others: Box3D, over_smaller_volume: bool = False) -> np.ndarray:
        """Return the IoU of this box, or of each, with each of N `others`.

        Args:
            others: An array of boxes.
            over_smaller_volume: Whether to divide the intersection by the smaller box's volume, in place of the union.
        """
        low, high = self.low[..., None, :], self.high[..., None, :]
        intersection = (np.minimum(high, others.high) - np.maximum(low, others.low)).clip(0).prod(axis=-1)
        volume, other_volumes = (high - low).prod(axis=-1), others.sides.prod(axis=-1)
        return intersection / np.maximum(
            np.minimum(volume, other_volumes) if over_smaller_volume else volume + other_volumes - intersection, 1e-12
        )
