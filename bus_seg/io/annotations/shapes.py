"""Collection of one image's shapes, with the rules that all JSON and XML formats have in common."""

import json
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from pycocotools import mask as coco

from bus_seg.core.case import BENIGN, MALIGNANT, NORMAL, MaskSource, Shape
from bus_seg.core.errors import InputError, get_first_line
from bus_seg.io.annotations.class_names import is_lesion_name, normalize_class_name
from bus_seg.io.annotations.sources import Annotation, Polygons, RunLengths
from bus_seg.io.images import check_size
from bus_seg.io.masks import compute_stamp

STAMP_KEY = "bus_seg"  # in each image entry that bus_seg writes, so that an entry without shapes reads back as normal
DEGENERATE_POLYGON = "a polygon of fewer than 3 points, which is ignored"
NORMAL_TAGS = (NORMAL, "no lesion", "no_lesion", "no finding", "no_finding", "healthy")
PARSING_ERRORS = (LookupError, TypeError, ValueError, AttributeError, ArithmeticError, OSError)


@dataclass
class ShapeCollector:
    """Builds the `Annotation` of one image.

    Args:
        path: The annotation file.
        image: Path or name of the image, as the file stores it.
        shape: Height and width of the image, to which pixel coordinates refer. It must be set before adding a shape.
    """

    path: Path
    image: str
    shape: Shape = (0, 0)
    sources: list[MaskSource] = field(default_factory=list)
    _tags: set[str | None] = field(default_factory=set)
    _boxes: list[tuple[str | None, np.ndarray]] = field(default_factory=list)
    _has_markers: bool = False
    _warnings: tuple[str, ...] = ()

    def add_polygons(self, label: Any, rings: Iterable[Any]) -> None:
        """Add one lesion of the class `label` from `rings` of x, y coordinates in pixels."""
        fractions = [np.reshape(np.array(ring, float), (-1, 2)) / self.shape[::-1] for ring in rings]
        if not all(np.isfinite(ring).all() for ring in fractions):
            raise ValueError("a polygon has a coordinate that is not finite")
        valid = tuple(tuple(ring.ravel().tolist()) for ring in fractions if len(ring) >= 3)
        if len(valid) < len(fractions):
            self._warnings = (DEGENERATE_POLYGON,)
        if valid:
            self.sources.append(Polygons(self.path, normalize_class_name(label), valid, self.shape))

    def add_raster(self, label: Any, patch: np.ndarray, left: int, top: int) -> None:
        """Add one lesion from the nonzero pixels of a `patch`, whose first pixel is at `left`, `top` in the image."""
        mask = np.zeros(self.shape, np.uint8, order="F")
        window = mask[max(top, 0) :, max(left, 0) :]
        patch = patch[max(-top, 0) :, max(-left, 0) :][: window.shape[0], : window.shape[1]]
        window[: patch.shape[0], : patch.shape[1]] = patch > 0
        counts = coco.encode(mask)["counts"].decode()
        self.sources.append(RunLengths(self.path, normalize_class_name(label), counts, self.shape))

    def add_marker(self, label: Any, box_corners: Any = None) -> None:
        """Add a shape that is no contour: a line, a point, or a box with `box_corners` (N x 2, in pixels)."""
        if (name := normalize_class_name(label)) in NORMAL_TAGS:
            self._tags.add(name)
            return
        self._has_markers = True
        if box_corners is not None:
            self._boxes.append((name, np.reshape(np.array(box_corners, float), (-1, 2))))

    def add_tag(self, label: Any) -> None:
        """Add an image-level tag. Only those that name a pathology or a normal image have an effect."""
        self._tags.add(normalize_class_name(label))

    def to_annotation(self, is_exhaustive: bool = False, is_prediction: bool = False) -> Annotation:
        """Return the annotation. The arguments are those of `Annotation`."""
        tags = {NORMAL if tag in NORMAL_TAGS else tag for tag in self._tags}
        return Annotation(
            self.path,
            self.image,
            tuple(self.sources),
            is_prediction,
            shape=self.shape if all(self.shape) else None,
            label=next((label for label in (MALIGNANT, BENIGN, NORMAL) if label in tags), None),
            is_exhaustive=is_exhaustive,
            is_incomplete=self._has_box_without_contour() if self.sources else self._has_markers,
            warnings=self._warnings,
        )

    def _has_box_without_contour(self) -> bool:
        names = {getattr(source, "name", None) for source in self.sources}
        boxes = [corners.clip(0).astype(int) for name, corners in self._boxes if name in names or is_lesion_name(name)]
        windows = [np.s_[box[:, 1].min() : box[:, 1].max() + 1, box[:, 0].min() : box[:, 0].max() + 1] for box in boxes]
        for source in self.sources if windows else ():
            for region in source.draw(self.shape):
                windows = [window for window in windows if not region.mask[window].any()]
        return bool(windows)


def parse_shape(height: Any, width: Any, path: Path) -> Shape:
    """Return the `height` and `width` that the file at `path` declares, as integers within the size limit."""
    check_size(int(width), int(height), path)
    return int(height), int(width)


def compute_shapes_stamp(shapes: Sequence[Sequence[Any]]) -> str:
    """Return the prediction stamp of an image's `shapes`, each a class name and its geometry as stored."""
    return compute_stamp(json.dumps(shapes).encode())


@contextmanager
def translate_parsing_errors(path: Path, image: object = None) -> Iterator[None]:
    """Raise errors of the block as an `InputError` that names the file at `path` and, if known, the `image`."""
    try:
        yield
    except InputError:
        raise
    except PARSING_ERRORS as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else get_first_line(error)
        subject = "is not a valid annotation file" if image is None else f"the entry of {image!r} is not valid"
        raise InputError(f"{path}: {subject} ({cause}). Correct it.") from error
