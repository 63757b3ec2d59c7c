"""The `Annotation` record, and a `MaskSource` for each way in which lesions are stored.

The class name and the fields of a source enter the data fingerprint of a run, so renaming one retrains finished runs.
"""

import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

import cv2
import numpy as np
from pycocotools import mask as coco

from bus_seg.core.case import BENIGN, LESION, MALIGNANT, NORMAL, MaskSource, Region, Shape
from bus_seg.core.errors import InputError
from bus_seg.io.annotations.class_names import BACKGROUND_NAMES, normalize_class_name
from bus_seg.io.annotations.polygons import fill_rings
from bus_seg.io.images import check_size, has_same_aspect_ratio, open_image
from bus_seg.io.masks import extract_class_values, extract_foreground, open_mask

MAX_OVERSAMPLING = 4  # of a polygon's canvas, relative to the image

type ClassValues = tuple[tuple[int, str | None], ...]  # the class name of each pixel value; None is ignored
type ClassFilter = Callable[[str | None], bool]


@dataclass(frozen=True)
class Annotation:
    """The content of one file about one image.

    Args:
        path: The annotation file.
        image: Path, name or stem of the image as the file stores it, or the file's own name for a mask file.
        sources: The masks and shapes, from the lowest layer to the highest.
        is_prediction: Whether the file marks it as an unedited model output.
        image_uid: SOP Instance UID of a DICOM image.
        shape: Height and width of the image, if the file stores them.
        label: `benign`, `malignant` or `normal`, from an image-level tag.
        is_exhaustive: Whether the absence of a shape is evidence that the image is normal.
        is_incomplete: Whether a lesion is marked by a box, line or point and has no contour.
        is_corrected: Whether the file is an output of bus_seg that was edited afterwards.
        has_declared_classes: Whether the user's classes.csv lists all its class names.
        has_unknown_affix: Whether the file's name is that of its image plus a suffix of unknown meaning.
        warnings: Defects that were tolerated, each a phrase that follows "have".
    """

    path: Path
    image: str
    sources: tuple[MaskSource, ...]
    is_prediction: bool = False
    image_uid: str = ""
    shape: Shape | None = None
    label: str | None = None
    is_exhaustive: bool = True
    is_incomplete: bool = False
    is_corrected: bool = False
    has_declared_classes: bool = False
    has_unknown_affix: bool = False
    warnings: tuple[str, ...] = ()

    @property
    def is_mask_file(self) -> bool:
        """Whether the file is a raster mask, as opposed to a document that names its image."""
        return self.image == self.path.name

    @property
    def is_blank(self) -> bool:
        """Whether the image is listed with neither a shape nor evidence that it is normal."""
        return not (self.sources or self.is_exhaustive or self.is_incomplete or self.label == NORMAL)


@runtime_checkable
class MultiClassSource(Protocol):
    """A mask source that stores several named classes."""

    def list_class_names(self) -> list[str | None]:
        """Return the names of its classes."""

    def select_classes(self, is_selected: ClassFilter) -> MaskSource:
        """Return a source that draws only the classes whose name `is_selected` accepts."""


@dataclass(frozen=True)
class BinaryMask:
    """A two-level mask file of the class `name`."""

    path: Path
    name: str = LESION

    def draw(self, shape: Shape) -> Iterable[Region]:
        """Return the foreground at the file's own size."""
        image, placement = open_mask(self.path)
        return [Region(self.name, extract_foreground(image, self.path), placement=placement)]


@dataclass(frozen=True)
class ProbabilityMap:
    """A probability map of the class `name`, whose foreground is the pixel values above `cut`."""

    path: Path
    name: str
    cut: float

    def draw(self, shape: Shape) -> Iterable[Region]:
        """Return the foreground at the file's own size."""
        image, placement = open_mask(self.path)
        return [Region(self.name, extract_foreground(image, self.path, self.cut), placement=placement)]


@dataclass(frozen=True)
class LabelMap:
    """A file of class indices. `names` maps each grey value or palette index to its class."""

    path: Path
    names: ClassValues

    def draw(self, shape: Shape) -> Iterator[Region]:
        """Yield a region for each class, at the file's own size."""
        image, placement = open_mask(self.path)
        labels = extract_class_values(image, self.path, [value for value, _ in self.names])
        for value, name in self.names:
            yield Region(name, labels == value, placement=placement)

    def list_class_names(self) -> list[str | None]:
        """Return the class names of the legend."""
        return [name for _, name in self.names]

    def select_classes(self, is_selected: ClassFilter) -> LabelMap:
        """Return a copy in which the other classes are background."""
        return replace(self, names=_select_values(self.names, is_selected))


@dataclass(frozen=True)
class ColourMap:
    """A file of class colours. `colours` maps each colour (0xRRGGBB) but that of the `background` to its class."""

    path: Path
    colours: ClassValues
    background: int = 0

    def draw(self, shape: Shape) -> Iterator[Region]:
        """Yield a region for each class, at the file's own size."""
        packed = np.asarray(open_image(self.path).convert("RGB")) @ np.array([1 << 16, 1 << 8, 1], np.int32)
        if (unknown := packed[~np.isin(packed, [self.background, *dict(self.colours)])]).size:
            rgb = tuple(int(unknown[0]).to_bytes(3))
            raise InputError(f"{self.path}: holds the colour {rgb}, which labelmap.txt does not name. Add it there.")
        for colour, name in self.colours:
            yield Region(name, packed == colour)

    def list_class_names(self) -> list[str | None]:
        """Return the class names of the legend."""
        return [name for _, name in self.colours]

    def select_classes(self, is_selected: ClassFilter) -> ColourMap:
        """Return a copy in which the other classes are background."""
        return replace(self, colours=_select_values(self.colours, is_selected))


@dataclass(frozen=True)
class SlicerSegments:
    """A single-slice .seg.nrrd file of 3D Slicer. Segments with Slicer's default names have the class `name`."""

    path: Path
    name: str = LESION

    def draw(self, shape: Shape) -> Iterator[Region]:
        """Yield a region for each segment, at the file's own size."""
        from bus_seg.io.planes import read_plane  # SimpleITK is slow to import

        plane = read_plane(self.path)
        layers, metadata = np.atleast_3d(plane.pixels), plane.metadata
        if layers.size == 1:  # Slicer saves empty segments as one voxel
            return
        for prefix in sorted({key.partition("_")[0] for key in metadata if re.match(r"Segment\d+_", key)}):
            # Slicer before 4.11 stores each segment in its own layer, with the value 1.
            layer = int(metadata.get(f"{prefix}_Layer", prefix.removeprefix("Segment")))
            value = int(metadata.get(f"{prefix}_LabelValue", 1))
            stored_name = metadata.get(f"{prefix}_Name", "")
            name = self.name if re.fullmatch(r"(Segment_?\d*)?", stored_name) else normalize_class_name(stored_name)
            if normalize_class_name(stored_name) != NORMAL:  # such a segment only labels its image
                yield Region(name, layers[..., layer] == value, placement=plane.placement)

    def list_class_names(self) -> list[str | None]:
        """Return the names of the segments that are not empty."""
        return [region.name for region in self.draw((1, 1)) if region.mask.any()]

    def select_classes(self, is_selected: ClassFilter) -> SlicerSegments:
        """Return a source without the other segments."""
        excluded = tuple(name for name in self.list_class_names() if not is_selected(name))
        return SelectedSlicerSegments(self.path, self.name, excluded) if excluded else self


@dataclass(frozen=True)
class SelectedSlicerSegments(SlicerSegments):
    """A .seg.nrrd file without the segments whose names are in `excluded`."""

    excluded: tuple[str | None, ...] = ()

    def draw(self, shape: Shape) -> Iterator[Region]:
        """Yield a region for each remaining segment."""
        return (region for region in super().draw(shape) if region.name not in self.excluded)


@dataclass(frozen=True)
class PathologyColours:
    """A mask file in which green is benign and red is malignant. With `stretch` it is resized to the image's shape."""

    path: Path
    stretch: bool = False

    def draw(self, shape: Shape) -> Iterable[Region]:
        """Return the benign and the malignant region of an image of `shape`."""
        colours = np.asarray(open_image(self.path).convert("RGB"))
        if self.stretch:
            colours = cv2.resize(colours, shape[::-1], interpolation=cv2.INTER_NEAREST_EXACT)
        red, green, blue = (channel > 127 for channel in cv2.split(colours))
        if (is_invalid := blue | (red & green)).any():
            colour = tuple(colours[is_invalid][0].tolist())
            raise InputError(f"{self.path}: holds the colour {colour}, not green or red. Use the published masks.")
        return [Region(BENIGN, green), Region(MALIGNANT, red)]


@dataclass(frozen=True)
class Polygons:
    """One lesion as polygons.

    Args:
        path: The annotation file.
        name: Class name, or None for pixels to ignore.
        rings: Each is x, y, x, y, ... as fractions of the image's width and height.
        drawn_on: Height and width of the image that was annotated, if the file stores them.
    """

    path: Path
    name: str | None
    rings: tuple[tuple[float, ...], ...]
    drawn_on: Shape | None = None

    def draw(self, shape: Shape) -> Iterable[Region]:
        """Return the filled polygons at the size `drawn_on`, or else at `shape`."""
        canvas, largest = self.drawn_on or shape, (MAX_OVERSAMPLING * shape[0], MAX_OVERSAMPLING * shape[1])
        if canvas > largest and has_same_aspect_ratio(canvas, shape):
            canvas = largest
        rings = [np.reshape(ring, (-1, 2)) * canvas[::-1] for ring in self.rings]
        return [Region(self.name, fill_rings(rings, canvas), is_single_lesion=True)]


@dataclass(frozen=True)
class RunLengths:
    """One lesion in COCO's run-length encoding.

    Args:
        path: The annotation file.
        name: Class name, or None for pixels to ignore.
        counts: Run lengths in column-major order, starting with background, or their compressed string.
        drawn_on: Height and width of the encoded mask.
    """

    path: Path
    name: str | None
    counts: tuple[int, ...] | str
    drawn_on: Shape

    def draw(self, shape: Shape) -> Iterable[Region]:
        """Return the decoded mask, at the size `drawn_on`."""
        height, width = self.drawn_on
        check_size(width, height, self.path)
        if isinstance(self.counts, str):
            # pycocotools rejects runs that are too long, but leaves its array uninitialised after short ones.
            is_valid = _can_decode(self.counts, height * width) and not _can_decode(self.counts, height * width - 1)
        else:
            is_valid = sum(self.counts) == height * width and min(self.counts) >= 0
        if not is_valid:
            raise InputError(
                f"{self.path}: has run lengths that do not sum to {width} x {height}. Correct `counts` or `size`."
            )
        encoded: Any = {"size": [height, width], "counts": self.counts}
        mask = coco.decode(encoded if isinstance(self.counts, str) else coco.frPyObjects(encoded, height, width))
        return [Region(self.name, np.ascontiguousarray(mask, bool), is_single_lesion=True)]


def _select_values(values: ClassValues, is_selected: ClassFilter) -> ClassValues:
    return tuple((value, name if is_selected(name) else BACKGROUND_NAMES[0]) for value, name in values)


def _can_decode(counts: str, pixel_count: int) -> bool:
    try:
        coco.decode({"size": [pixel_count, 1], "counts": counts})
    except ValueError:
        return False
    return True
