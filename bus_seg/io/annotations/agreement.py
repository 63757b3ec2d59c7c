"""Comparison of several annotations of one image."""

from collections.abc import Sequence
from itertools import combinations
from pathlib import Path

import cv2
import numpy as np

from bus_seg.core.case import NORMAL, Shape
from bus_seg.core.errors import InputError
from bus_seg.io.annotations.class_names import BACKGROUND_NAMES, is_lesion_name
from bus_seg.io.annotations.rasterize import fit_region, read_ground_truth
from bus_seg.io.annotations.sources import Annotation
from bus_seg.io.files import is_image
from bus_seg.io.scans import read_single_frame

BOUNDARY_TOLERANCE = 2  # in pixels; tools rasterise the same polygon differently
MIN_SAME_LESION_IOU = 0.3
MAX_SIDE = 2048  # a larger declared size is scaled down
DEFAULT_SHAPE = (512, 512)  # for polygons whose image size is unknown


def are_equivalent(first: Sequence[Annotation], second: Sequence[Annotation], image: Path) -> bool:
    """Return whether two sets of annotations of an `image` cover the same pixels, within `BOUNDARY_TOLERANCE`."""
    sources = [[source for annotation in side for source in annotation.sources] for side in (first, second)]
    fields = [[{**vars(source), "path": None} for source in side] for side in sources]
    if not any(annotation.is_mask_file for annotation in (*first, *second)) and fields[0] == fields[1]:
        return True
    shape = _find_shape([*first, *second], image)
    ground_truths = [read_ground_truth(side, image, shape)[0] for side in sources]
    masks = [(ground_truth.regions > 0).astype(np.uint8) for ground_truth in ground_truths]
    kernel = np.ones((2 * BOUNDARY_TOLERANCE + 1,) * 2, np.uint8)
    return not any((mask > cv2.dilate(other, kernel)).any() for mask, other in (masks, masks[::-1]))


def has_repeated_lesion(annotations: Sequence[Annotation], image: Path) -> bool:
    """Return whether two different masks or shapes of an `image` overlap so much that they show one lesion."""
    sources = [source for annotation in annotations for source in annotation.sources]
    if len(sources) < 2:
        return False
    try:
        shape = _find_shape(annotations, image)
        regions = [
            (region.name, np.packbits(fit_region(region, source.path, image, shape)[0]))
            for source in sources
            for region in source.draw(shape)
            if region.name not in (None, NORMAL, *BACKGROUND_NAMES)
        ]
    except InputError:  # reported when the case is read
        return False
    for (name, bits), (other_name, other_bits) in combinations(regions, 2):
        if name == other_name or (is_lesion_name(name) and is_lesion_name(other_name)):
            intersection = np.bitwise_count(bits & other_bits).sum()
            if intersection and MIN_SAME_LESION_IOU <= intersection / np.bitwise_count(bits | other_bits).sum() < 1:
                return True
    return False


def _find_shape(annotations: Sequence[Annotation], image: Path) -> Shape:
    if shape := next((annotation.shape for annotation in annotations if annotation.shape), None):
        scale = min(1, MAX_SIDE / max(shape))
        return max(1, round(shape[0] * scale)), max(1, round(shape[1] * scale))
    path = next((path for path in (image, *(a.path for a in annotations)) if path.is_file() and is_image(path)), None)
    return read_single_frame(path)[0].shape if path else DEFAULT_SHAPE
