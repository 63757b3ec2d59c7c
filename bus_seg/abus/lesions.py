"""A volume's ground-truth lesions, from boxes and masks that are validated against each other and the volume."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from scipy import ndimage

from bus_seg.abus.alignment import find_mask_transform
from bus_seg.abus.volumes import Annotation, MaskAlignment, Volume
from bus_seg.core.boxes import Box3D
from bus_seg.core.case import NORMAL, PATHOLOGIES
from bus_seg.core.components import MIN_LESION_PIXELS
from bus_seg.core.errors import InputError
from bus_seg.core.volume import VolumeHeader
from bus_seg.io.volumes import read_header, read_voxels

MIN_BOX_MASK_IOU = 0.5
ROUNDING_VOXELS = 1  # by which a box may exceed the volume
MAX_MASK_FRACTION = 0.5  # of the volume
MAX_LABEL_COUNT = 8  # with more distinct values, up to 128 or more, a mask is interpolated


@dataclass(frozen=True)
class GroundTruthLesion:
    """A lesion's box in the voxels of the volume's file, and its columns of lesions.csv."""

    box: Box3D
    attributes: dict[str, Any]

    def add_size(self, header: VolumeHeader) -> GroundTruthLesion:
        """Return a copy with the attribute `size_mm`, the longest side of the box."""
        size_mm = round(self.box.get_longest_side(header.effective_spacing), 2)
        return GroundTruthLesion(self.box, {**self.attributes, "size_mm": size_mm})


def read_lesions(volume: Volume, header: VolumeHeader) -> Iterator[tuple[GroundTruthLesion, np.ndarray | None]]:
    """Yield each lesion, with the whole mask that contains it (positive inside lesions), if there is one."""
    read_mask = lru_cache(maxsize=1)(_read_mask)
    for annotation in volume.annotations:
        mask, pathology = None, annotation.attributes.get("pathology")
        if annotation.mask:
            mask = read_mask(annotation.mask, header.path, annotation.mask_alignment, annotation.mask_value)
        if annotation.box is not None:
            boxes = [_validate_box(annotation, annotation.box, mask, header)]
        else:
            boxes = [] if mask is None else _find_component_boxes(annotation, mask)
        if boxes and pathology == NORMAL:
            raise InputError(f"{annotation.location}: has pathology={NORMAL!r} and a lesion. Correct the wrong one.")
        if not boxes and (pathology in PATHOLOGIES or annotation.mask_value):
            column, value = ("mask_value", annotation.mask_value) if annotation.mask_value else ("pathology", pathology)
            raise InputError(
                f"{annotation.location}: has {column}={value!r}, but {annotation.mask} contains no such lesion, so it "
                f"is lesion-free or unannotated. Annotate the lesion, or clear `{column}`."
            )
        for box in boxes:
            yield GroundTruthLesion(box, annotation.attributes), mask


def _read_mask(path: Path, volume_path: Path, alignment: MaskAlignment, lesion_value: float | None) -> np.ndarray:
    """Return a label map in the volume's voxels, or a boolean one if the file is interpolated."""
    mask_header, volume_header = read_header(path), read_header(volume_path)
    transform = find_mask_transform(mask_header, volume_header, alignment)
    mask = read_voxels(mask_header)
    if lesion_value is not None:
        return transform.apply(mask == lesion_value, volume_header.shape)
    is_positive = mask > 0
    if np.count_nonzero(is_positive) > MAX_MASK_FRACTION * np.prod(volume_header.shape) and not _is_fractional(mask):
        raise InputError(
            f"{path}: over {MAX_MASK_FRACTION:.0%} of its voxels are positive, so it is an image or labels more than "
            "lesions. Give the lesion's mask, or its voxel value as the manifest's `mask_value`."
        )
    values = np.unique(mask[is_positive])
    if (values % 1).any() or (len(values) > MAX_LABEL_COUNT and values[-1] >= 128):
        mask = mask > values[-1] / 2
    return transform.apply(mask, volume_header.shape)


def _is_fractional(mask: np.ndarray) -> bool:
    return mask.dtype.kind == "f" and mask.max() <= 1


def _validate_box(annotation: Annotation, box: Box3D, mask: np.ndarray | None, header: VolumeHeader) -> Box3D:
    clipped = box.clip(header.shape)
    if np.abs(clipped.edges - box.edges).max() > ROUNDING_VOXELS or (clipped.sides <= 0).any():
        raise InputError(
            f"{annotation.location}: the box is empty or lies outside {header.path.name}, which is {header.size_text} "
            "(i x j x k). Give voxels, and check the order of the axes."
        )
    if mask is not None:
        slices = np.s_[0:, 0:, 0:] if annotation.covers_whole_mask else clipped.slices
        mask_box, corner = Box3D.from_mask(mask[slices] > 0), [axis.start for axis in slices]
        if mask_box is None or clipped.compute_iou(Box3D.concatenate([mask_box.translate(corner)])) < MIN_BOX_MASK_IOU:
            raise InputError(
                f"{annotation.location}: the box does not fit {annotation.mask}. Check the order of the axes."
            )
    return clipped


def _find_component_boxes(annotation: Annotation, mask: np.ndarray) -> list[Box3D]:
    """Return the boxes of the connected components, except small ones. Several values must number the components."""
    if (extent := Box3D.from_mask(mask > 0)) is None:
        return []
    crop = mask[extent.slices]
    component_ids, _ = ndimage.label(crop > 0, np.ones((3, 3, 3)))
    sizes = np.bincount(component_ids[component_ids > 0])[1:]
    boxes, values = [], []
    for component_id, (slices, size) in enumerate(zip(ndimage.find_objects(component_ids), sizes, strict=True), 1):
        if size >= min(MIN_LESION_PIXELS, sizes.max()):
            boxes.append(Box3D(*np.transpose([(axis.start, axis.stop) for axis in slices])).translate(extent.low))
            values += np.unique(crop[slices][component_ids[slices] == component_id]).tolist()
    if len(set(values)) > 1 and not len(set(values)) == len(values) == len(boxes):
        raise InputError(
            f"{annotation.location}: {annotation.mask} has the values {sorted(set(values))}, which could be separate "
            "lesions or other tissue. Give the mask a row for each value that is a lesion, with it as `mask_value`."
        )
    return boxes
