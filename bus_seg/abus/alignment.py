"""Maps a mask's voxels to its volume's, by the geometry in their headers."""

from typing import NamedTuple

import numpy as np

from bus_seg.abus.volumes import MaskAlignment
from bus_seg.core.errors import InputError
from bus_seg.core.volume import VolumeHeader

DIRECTION_TOLERANCE = 0.01  # of a direction cosine


class MaskTransform(NamedTuple):
    """A transposition, a flip and a translation, applied in that order. The default is the identity."""

    order: tuple[int, ...] = (0, 1, 2)
    flipped_axes: tuple[int, ...] = ()
    offset: tuple[int, ...] = (0, 0, 0)

    def apply(self, mask: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
        """Return `mask` in the voxels of a volume of this `shape`."""
        mask = np.flip(mask.transpose(self.order), self.flipped_axes)
        padding = [
            (start, side - start - length) for start, side, length in zip(self.offset, shape, mask.shape, strict=True)
        ]
        return mask if mask.shape == shape else np.pad(mask, padding)


def find_mask_transform(mask: VolumeHeader, volume: VolumeHeader, alignment: MaskAlignment) -> MaskTransform:
    """Return the transform from a mask's voxels to its volume's.

    The headers decide if they place the mask on the volume's grid, in any orientation. Otherwise the indices are
    taken to be equal, provided that the shapes agree and the headers do not contradict it.

    Args:
        mask: The mask's header.
        volume: The volume's header as its file gives it, without a spacing from the manifest.
        alignment: Overrides the decision.
    """
    reorientation = _match_axes(mask, volume)
    if reorientation and alignment is not MaskAlignment.INDEX:
        shape = tuple(mask.shape[axis] for axis in reorientation.order)
        offset = _find_offset(mask, volume, reorientation)
        if shape == volume.shape and (
            alignment is MaskAlignment.DIRECTION or _is_on_grid(mask, volume, reorientation, offset)
        ):
            return reorientation
        # A cropped mask needs a recorded position, and a writer without one leaves the origin at 0.
        if any(mask.origin) and _is_on_grid(mask, volume, reorientation, offset):
            return reorientation._replace(offset=tuple(offset.round().astype(int).tolist()))
    if mask.shape != volume.shape or (alignment is MaskAlignment.DIRECTION and not reorientation):
        raise InputError(
            f"{mask.path}: is {mask.size_text}, and its volume {volume.size_text}, and its header does not place it "
            "on the volume's grid. Resample it to that grid."
        )
    if alignment is MaskAlignment.INDEX or _is_consistent_by_index(mask, volume, reorientation):
        return MaskTransform()
    raise InputError(
        f"{mask.path}: its header (origin {np.round(mask.origin, 2).tolist()}) places it elsewhere than "
        f"{volume.path.name} (origin {np.round(volume.origin, 2).tolist()}), so its orientation is ambiguous. If it is "
        "that volume's mask, set the manifest's `mask_alignment` to `index` (its array has the volume's voxel order) "
        "or to `direction` (the axis directions in its header are right)."
    )


def _match_axes(mask: VolumeHeader, volume: VolumeHeader) -> MaskTransform | None:
    """Return the transposition and flip that make the axes parallel, or None if they are oblique."""
    cosines = np.linalg.solve(*(np.reshape(header.direction, (3, 3)) for header in (volume, mask)))[::-1, ::-1]
    if not np.allclose(cosines, cosines.round(), atol=DIRECTION_TOLERANCE):
        return None
    order = np.abs(cosines).argmax(axis=1)
    return MaskTransform(tuple(order.tolist()), tuple(np.flatnonzero(cosines[range(3), order] < 0).tolist()))


def _find_offset(mask: VolumeHeader, volume: VolumeHeader, transform: MaskTransform) -> np.ndarray:
    """Return the volume's continuous index at the mask's voxel that `transform` makes its first."""
    first_index = np.zeros(3)
    for axis in transform.flipped_axes:
        first_index[transform.order[axis]] = mask.shape[transform.order[axis]] - 1
    return volume.to_array_point(mask.to_physical(first_index + 0.5)) - 0.5


def _is_on_grid(mask: VolumeHeader, volume: VolumeHeader, transform: MaskTransform, offset: np.ndarray) -> bool:
    """Check that the mask lies inside the volume, with voxels of the same size to within half a voxel overall."""
    shape, spacing = (np.take(values, transform.order) for values in (mask.shape, mask.effective_spacing))
    drift = shape * np.abs(spacing / volume.effective_spacing - 1)
    return bool((drift <= 0.5).all() and (offset.round() >= 0).all() and (offset.round() + shape <= volume.shape).all())


def _is_consistent_by_index(mask: VolumeHeader, volume: VolumeHeader, reorientation: MaskTransform | None) -> bool:
    if not any(mask.origin) and (not mask.spacing or mask.direction == VolumeHeader.direction):
        return True  # saved from a bare array, without geometry
    if reorientation != MaskTransform():
        return False
    has_positions = any(mask.origin) and any(volume.origin)
    return not has_positions or bool((np.abs(_find_offset(mask, volume, MaskTransform())) <= 1).all())
