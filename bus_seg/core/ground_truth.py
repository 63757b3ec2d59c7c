"""The ground truth of one image, and its conversion to label maps."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from bus_seg.core.case import LESION, UNCLASSIFIED, Region, Shape
from bus_seg.core.components import Component, box_to_slices, compute_bounding_box, find_lesion_components
from bus_seg.core.errors import InputError

IGNORE = 255
MAX_LESIONS = 5000  # in one image


@dataclass(frozen=True)
class GroundTruth:
    """The annotation of one image as an id map, which serves both instance and semantic models.

    Attributes:
        regions: H x W uint16. Id 0 is background and ids 1 to `n_lesions` are lesions. Higher ids are pixels of no
            lesion: small components, which keep their class, and ignored pixels.
        names: The class of id i at index i - 1, or None for ignored pixels.
        n_lesions: Number of lesions.
        pathology: The image's label. It replaces a lesion's name that is not among the requested classes.
    """

    regions: np.ndarray
    names: tuple[str | None, ...]
    n_lesions: int
    pathology: str | None = None

    @classmethod
    def from_regions(cls, shape: Shape, annotations: Iterable[Region]) -> GroundTruth:
        """Return the ground truth of an image of height and width `shape`, from regions of that size."""
        annotated = [region for region in annotations if region.mask.any()]
        lesions = [(component, region.name) for region in annotated for component in _split_region(region)]
        if len(lesions) > MAX_LESIONS:
            raise InputError(
                f"has {len(lesions):,} components, over the limit of {MAX_LESIONS:,}. Check that it is a mask."
            )
        # Where lesions overlap the smaller is drawn last, so that none is hidden.
        lesions.sort(key=lambda lesion: -np.count_nonzero(lesion[0].mask))
        regions = np.zeros(shape, np.uint16)
        names: list[str | None] = []
        for component, name in lesions:
            names.append(name)
            regions[box_to_slices(component.box)][component.mask] = len(names)
        for region in annotated:
            remainder = region.mask & (regions == 0)
            if remainder.any():
                names.append(region.name)
                regions[remainder] = len(names)
        return cls(regions, tuple(names), len(lesions)).drop_hidden_lesions()

    @classmethod
    def from_labels(cls, labels: np.ndarray, classes: Sequence[str]) -> GroundTruth:
        """Return the ground truth of an H x W label map: 0 is background, `classes` count from 1, 255 is ignored."""
        names: dict[int, str | None] = {**dict(enumerate(classes, 1)), IGNORE: None}
        return cls.from_regions(labels.shape, (Region(name, labels == value) for value, name in names.items()))

    def drop_hidden_lesions(self) -> GroundTruth:
        """Remove lesions that others cover completely, so that a mask that is supplied twice is one lesion."""
        if self.n_lesions < 2:
            return self
        visible = np.bincount(self.regions.ravel(), minlength=len(self.names) + 1)[1:] > 0
        ids = np.concatenate([[0], np.cumsum(visible)]).astype(np.uint16)
        names = tuple(name for name, is_visible in zip(self.names, visible, strict=True) if is_visible)
        return GroundTruth(ids[self.regions], names, int(visible[: self.n_lesions].sum()))

    def to_label_map(self, classes: Sequence[str]) -> np.ndarray:
        """Return the H x W uint8 label map: 0 is background, `classes` count from 1, and 255 is ignored."""
        return self.build_label_table(classes).take(self.regions)

    def build_label_table(self, classes: Sequence[str]) -> np.ndarray:
        """Return the label of each region id; see `build_class_table`."""
        return build_class_table(self.names, classes, self.pathology)


def build_class_table(names: Sequence[str | None], classes: Sequence[str], pathology: str | None = None) -> np.ndarray:
    """Return a uint8 array with the label of each region id, starting with the background.

    Args:
        names: See `GroundTruth`.
        classes: The foreground classes. The single class `lesion` includes lesions of any name.
        pathology: See `GroundTruth`.
    """
    if tuple(classes) == (LESION,):
        return np.array([0, *(IGNORE if name is None else 1 for name in names)], np.uint8)
    labels: dict[str | None, int] = {None: IGNORE, UNCLASSIFIED: IGNORE}
    labels |= {name: label for label, name in enumerate(classes, 1)}
    names = [pathology if name not in labels and pathology in classes else name for name in names]
    if unknown := sorted({str(name) for name in names if name not in labels}):
        raise InputError(
            f"has lesions of class {unknown}, but classes={list(classes)}. Label it, or add them to classes."
        )
    return np.array([0, *(labels[name] for name in names)], np.uint8)


def to_checked_label_map(mask: np.ndarray, n_classes: int, ignore_index: int | None = None) -> np.ndarray:
    """Return a user's mask as a uint8 label map, or raise `InputError` if it could be misread.

    Args:
        mask: Integer labels of any dtype and shape.
        n_classes: Number of foreground classes.
        ignore_index: The value of ignored pixels, which becomes `IGNORE`.
    """
    is_ignored = mask == (IGNORE if ignore_index is None else ignore_index)
    labels = np.where(is_ignored, 0, mask) if is_ignored.any() else mask
    if not 0 <= labels.min() <= labels.max() <= n_classes or (mask.dtype.kind == "f" and (labels % 1).any()):
        raise InputError(
            f"A mask holds the values {np.unique(mask)[-8:].tolist()}. Give a label map of whole numbers: 0 for "
            f"background, and the classes from 1 to {n_classes}. Resize masks by their nearest pixel."
        )
    if ignore_index is None and is_ignored.any() and not labels.any():
        raise InputError(
            "A mask holds only 0 and 255. If 255 is the lesion, divide by it; if not, set ignore_index=255."
        )
    return labels.astype(np.uint8) | is_ignored * np.uint8(IGNORE)


def _split_region(region: Region) -> list[Component]:
    if region.name is None:
        return []
    if region.is_single_lesion:
        box = compute_bounding_box(region.mask)
        return [Component(box, region.mask[box_to_slices(box)])]
    return find_lesion_components(region.mask)
