"""Rasterisation of a case's mask sources to ground truth at the size of its image."""

from collections.abc import Sequence
from pathlib import Path

import cv2
import numpy as np

from bus_seg.core.case import NORMAL, MaskSource, Region, Shape
from bus_seg.core.errors import InputError
from bus_seg.core.ground_truth import GroundTruth
from bus_seg.io.annotations.class_names import BACKGROUND_NAMES
from bus_seg.io.images import has_same_aspect_ratio

RESIZED = "a mask of another size, resized to fit"
TRANSPOSED = "a mask saved with its axes swapped, transposed to fit"
ERASED = "a lesion that a later `background` shape covers completely"
UNORIENTED = "a square mask whose header does not place it on the image, read with its first axis as x"


def read_ground_truth(sources: Sequence[MaskSource], image: Path, shape: Shape) -> tuple[GroundTruth, list[str]]:
    """Return the ground truth of an image, and warnings about its masks.

    Args:
        sources: The image's masks and shapes, from the lowest layer to the highest.
        image: The image file, whose header places masks that have physical coordinates.
        shape: Height and width of the image.
    """
    regions: list[Region] = []
    warnings: dict[str | None, None] = {}
    for source in sources:
        for region in source.draw(shape):
            mask, warning = fit_region(region, source.path, image, shape)
            warnings[warning] = None
            if region.name in BACKGROUND_NAMES:  # users of LabelMe and CVAT cut holes with it
                regions = [lower._replace(mask=lower.mask & ~mask) for lower in regions]
            # A shape called "normal" only labels its image.
            elif mask.any() and (region.name != NORMAL or not region.is_single_lesion):
                regions.append(region._replace(mask=mask))
    if not all(region.mask.any() for region in regions):
        warnings[ERASED] = None
    try:
        return GroundTruth.from_regions(shape, regions), list(filter(None, warnings))
    except InputError as error:
        raise InputError(f"{sources[0].path}: {error}") from None


def fit_region(region: Region, path: Path, image: Path, shape: Shape) -> tuple[np.ndarray, str | None]:
    """Return the mask of a `region` from the file `path` on the grid of an `image` of `shape`, and any warning."""
    mask = region.mask
    if region.placement is not None:
        if (aligned := _align_by_placement(mask, region.placement, path, image, shape)) is not None:
            return aligned, None
        if mask.shape == shape[::-1]:  # nibabel stores the first axis of an H x W array as x
            return (mask, UNORIENTED) if mask.shape == shape else (np.ascontiguousarray(mask.T), TRANSPOSED)
    if mask.shape == shape:
        return mask, None
    if not has_same_aspect_ratio(mask.shape, shape):
        raise InputError(
            f"{path}: the mask is {mask.shape[1]} x {mask.shape[0]} but its image is {shape[1]} x {shape[0]}, which is "
            f"another aspect ratio. Check that it belongs to {image.name}, and save it at the image's size."
        )
    interpolation = cv2.INTER_AREA if mask.shape[1] > shape[1] else cv2.INTER_LINEAR
    coverage = cv2.resize(mask.astype(np.float32), shape[::-1], interpolation=interpolation)
    return (coverage > 0) & (coverage >= min(0.5, coverage.max())), RESIZED


def _align_by_placement(
    mask: np.ndarray, placement: np.ndarray, path: Path, image: Path, shape: Shape
) -> np.ndarray | None:
    from bus_seg.io import planes  # SimpleITK is slow to import

    for target in (planes.read_placement(image, shape), planes.to_axis_aligned_placement(placement)):
        if target is None:
            continue
        # Another size at the same origin is more likely a resized mask than a cropped one, unless Slicer wrote it.
        may_be_cropped = ".seg." in path.name.lower() or not np.allclose(placement[-1], target[-1])
        is_comparable = may_be_cropped or sorted(mask.shape) == sorted(shape)
        if is_comparable and (aligned := planes.align_to_grid(mask, placement, target, shape)) is not None:
            return aligned
    return None
