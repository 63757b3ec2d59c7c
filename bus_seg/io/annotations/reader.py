"""Reading of all annotations in a directory, for datasets and for both inputs of `score`."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from bus_seg.core.errors import InputError
from bus_seg.io.annotations.documents import DOCUMENT_SUFFIXES, UnsupportedFormatError, read_document
from bus_seg.io.annotations.label_studio import BRUSH_FILE
from bus_seg.io.annotations.legends import Legend, get_default_classes, read_legend
from bus_seg.io.annotations.lesion_classes import list_class_names
from bus_seg.io.annotations.options import AnnotationOptions
from bus_seg.io.annotations.pairing import find_name_conflicts, get_image_name, pair_annotations
from bus_seg.io.annotations.sources import Annotation, BinaryMask, SlicerSegments
from bus_seg.io.annotations.yolo import read_yolo
from bus_seg.io.files import is_dicom
from bus_seg.io.images import open_image
from bus_seg.io.inventory import Inventory
from bus_seg.io.masks import is_prediction


class AnnotationReader:
    """Reads the legends and annotation documents of an inventory.

    Args:
        inventory: The files of a directory.
        options: The user's settings, of which `values` and `lesions` apply here.

    Attributes:
        legends: The legend of each directory that has one.
        documents: The annotations that are not mask files.
        used_files: The files of `inventory.other_files` and `inventory.dicom_segs` that were recognised.
        problems: An error message for each file that cannot be read.
    """

    def __init__(self, inventory: Inventory, options: AnnotationOptions) -> None:
        self.inventory, self.options = inventory, options
        self.legends: dict[Path, Legend] = {}
        self.documents, self.used_files, self.problems = read_yolo(inventory)
        unsupported: dict[Path, str] = {}
        for path in (*inventory.other_files, *inventory.dicom_segs):
            try:
                if legend := read_legend(path):
                    self._add_legend(path, legend)
                elif annotations := self._read_file(path):
                    self.documents += annotations
                else:
                    continue
            except UnsupportedFormatError as error:
                unsupported[path] = str(error)
            except InputError as error:
                self.problems.append(str(error))
            self.used_files.add(path)
        self.documents = list(map(self._add_context, self.documents))
        if not inventory.scans:  # without images, the names must agree among themselves
            by_image = defaultdict(list)
            for annotation in self.documents:
                by_image[annotation.path.with_name(f"{get_image_name(annotation)}.png")].append(annotation)
            self.problems += find_name_conflicts(by_image, inventory.root)
        # Beside readable annotations, a file in another format is normally what they were converted from.
        if not self.documents and not inventory.masks:
            self.problems += list(unsupported.values())[:1]

    @property
    def classes(self) -> tuple[str, ...]:
        """The classes to train on by default."""
        legends = [legend for legend in self.legends.values() if self.inventory.masks or not legend.is_exported]
        classes = get_default_classes(legends or [Legend.from_user(self.options.values)], self.options.lesions)
        has_label_maps = any(not path.name.lower().endswith(".seg.nrrd") for path in self.inventory.masks)
        return classes if has_label_maps else tuple(map(str.lower, classes))  # as the names of shapes are

    def list_annotations(self) -> list[Annotation]:
        """Return the annotations of the mask files, followed by those of the documents."""
        referenced = {source.path for annotation in self.documents for source in annotation.sources}
        # The other brush masks of a Label Studio task belong to annotations that are not its ground truth.
        tasks = {match["task"] for path in referenced if (match := BRUSH_FILE.fullmatch(path.stem))}
        masks = [
            path
            for path in self.inventory.masks
            if path not in referenced and not ((match := BRUSH_FILE.fullmatch(path.stem)) and match["task"] in tasks)
        ]
        return [*map(self.read_mask_file, masks), *self.documents]

    def read_mask_file(self, path: Path) -> Annotation:
        """Return the annotation of the mask file at `path`. An unreadable file raises only when it is drawn."""
        legend = self._find_legend(path)
        try:
            if legend.background is not None and _has_single_colour(path, legend.background):
                # CVAT exports an empty mask for each image that is not annotated yet.
                return Annotation(path, path.name, (), shape=open_image(path).size[::-1], is_exhaustive=False)
            source = SlicerSegments(path) if _has_slicer_segments(path) else legend.create_source(path)
            return self._add_context(Annotation(path, path.name, (source,), is_prediction(path)))
        except InputError, OSError:
            return Annotation(path, path.name, (BinaryMask(path),))

    def pair_with_scans(self) -> tuple[dict[Path, list[Annotation]], list[Annotation]]:
        """Return the annotations of each scan of the inventory, and the annotations that match none.

        Scans without an annotation are classified by content, and moved to `inventory.masks` if they are masks.
        """
        inventory, root = self.inventory, self.inventory.root

        def pair(
            annotations: Sequence[Annotation], images: Sequence[Path]
        ) -> tuple[dict[Path, list[Annotation]], list[Annotation]]:
            return pair_annotations(annotations, root, dict.fromkeys(images, ()), root)

        paired, orphans = pair(self.list_annotations(), inventory.scans)
        mask_count = len(inventory.masks)
        inventory.reclassify_files(scan for scan in inventory.scans if all(a.has_unknown_affix for a in paired[scan]))
        if len(inventory.masks) > mask_count:
            paired, orphans = pair(self.list_annotations(), inventory.scans)
        self.problems += find_name_conflicts(paired, root)
        # A scan that is named as another scan's mask is paired as one, so that it is rejected by name when drawn.
        if misnamed := {path for path in inventory.misnamed if not paired.get(path)}:
            images = [image for image in paired if image not in misnamed]
            for image, annotations in pair([self.read_mask_file(path) for path in sorted(misnamed)], images)[0].items():
                for annotation in annotations:
                    if not annotation.has_unknown_affix:
                        paired[image].append(annotation)
                        del paired[annotation.path]
        return paired, orphans

    def _add_legend(self, path: Path, legend: Legend) -> None:
        other = self.legends.setdefault(path.parent, legend)
        if other.is_exported and not legend.is_exported:  # the user's classes.csv overrides a tool's legend
            self.legends[path.parent] = legend

    def _find_legend(self, path: Path) -> Legend:
        """Return the nearest legend above `path`, or else the one on which all legend files agree."""
        if self.legends and (legend := next(filter(None, map(self.legends.get, path.parents)), None)):
            return legend
        legends = set(self.legends.values())
        return legends.pop() if len(legends) == 1 else Legend.from_user(self.options.values)

    def _read_file(self, path: Path) -> list[Annotation]:
        if path.suffix.lower() in DOCUMENT_SUFFIXES:
            return read_document(path, self.inventory.masks)
        if not is_dicom(path):
            return []
        from bus_seg.io.annotations.dicom_seg import read_seg  # pydicom is slow to import

        return read_seg(path)

    def _add_context(self, annotation: Annotation) -> Annotation:
        legend = self._find_legend(annotation.path)
        declared = set() if legend.is_exported else {name.lower() for _, name in legend.values if name}
        return replace(
            annotation,
            is_corrected=annotation.path in self.inventory.edited_outputs,
            has_declared_classes=bool(declared)
            and declared >= {*list_class_names([annotation], include_legends=False)},
        )


def _has_slicer_segments(path: Path) -> bool:
    if path.suffix.lower() != ".nrrd":
        return False
    from bus_seg.io.planes import read_plane  # SimpleITK is slow to import

    return any(key.startswith("Segment0_") for key in read_plane(path).metadata)


def _has_single_colour(path: Path, colour: int) -> bool:
    return open_image(path).convert("RGB").getextrema() == tuple((value, value) for value in colour.to_bytes(3))
