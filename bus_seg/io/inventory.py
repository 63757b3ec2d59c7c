"""Classification of the files under a directory, so that each is either used or excluded for a stated reason."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path

from PIL import Image

from bus_seg.core.errors import InputError
from bus_seg.io.content_type import ContentType, classify_content
from bus_seg.io.files import get_stem, is_dicom, is_image, is_itk, is_video, walk_directory
from bus_seg.io.masks import open_mask, to_intensities
from bus_seg.io.naming import AMBIGUOUS_AFFIX, select_mask_names
from bus_seg.storage.names import normalize_name
from bus_seg.storage.outputs import RUNS_MARKER_FILE, OutputManifest
from bus_seg.utils.progress import map_in_threads

RESULTS = "results of bus_seg"
CLIPS = "clips"
PREVIEWS = "previews and copies that an annotation tool derived"
ARCHIVE_SUFFIXES = {".zip", ".tar", ".gz", ".tgz", ".7z", ".rar"}
MAX_SCAN_PIXELS_PER_BYTE = 25  # a PNG that compresses better is a mask
LABELME_LEGEND = "label_names.txt"  # beside img.png and label.png
PREVIEW_DIRECTORY = re.compile(
    r"(segmentation(class|object)|annotations)?visualization|segmentationobject(png)?|masks_(human|machine|instances)"
)
PREDICTION_TABLES = ("images.csv", "lesions.csv")


@dataclass
class Inventory:
    """The files under `root`, by type.

    Attributes:
        scans: Single-frame images.
        clips: Videos and multi-frame DICOM files.
        masks: Masks and probability maps.
        dicom_segs: DICOM Segmentation objects.
        other_files: Files that are no images, such as tables and annotation documents.
        excluded: The reason for each file that is in none of these lists.
        misnamed: The `scans` that are named as masks.
        edited_outputs: Files that bus_seg wrote and that were changed afterwards.
    """

    root: Path
    scans: list[Path] = field(default_factory=list)
    clips: list[Path] = field(default_factory=list)
    masks: list[Path] = field(default_factory=list)
    dicom_segs: list[Path] = field(default_factory=list)
    other_files: list[Path] = field(default_factory=list)
    excluded: dict[Path, str] = field(default_factory=dict)
    misnamed: list[Path] = field(default_factory=list)
    edited_outputs: set[Path] = field(default_factory=set)

    @classmethod
    def from_directory(cls, root: Path) -> Inventory:
        """Classify the files under `root`. An image is decoded only if its name suggests a mask."""
        inventory = cls(root)
        images = [path for path in inventory.list_input_files() if inventory._sort_file(path)]
        named_masks = select_mask_names(root, images)
        stems = {path: normalize_name(get_stem(path)) for path in images if path not in named_masks}
        counts = Counter(stems.values())
        decoded = [*named_masks, *(p for p, stem in stems.items() if AMBIGUOUS_AFFIX.search(stem) or counts[stem] > 1)]
        contents = map_in_threads(lambda path: classify_file(path, path in named_masks), decoded)
        masks = {
            path
            for path, content in zip(decoded, contents, strict=True)
            if (content is not ContentType.SCAN if content else path in named_masks)
        }
        for path in images:
            (inventory.masks if path in masks else inventory.scans).append(path)
        inventory.misnamed = [path for path in inventory.scans if path in named_masks]
        return inventory

    def reclassify_files(self, scans: Iterable[Path], include_blank: bool = False) -> None:
        """Decode `scans`, and move masks and probability maps to `masks`; with `include_blank`, blank images too."""
        scans = list(scans)
        mask_types = {ContentType.MASK, ContentType.PROBABILITIES, *([ContentType.BLANK] if include_blank else [])}
        contents = map_in_threads(classify_file, scans)
        masks = {path for path, content in zip(scans, contents, strict=True) if content in mask_types}
        self.scans, self.masks = [path for path in self.scans if path not in masks], sorted({*self.masks, *masks})

    def list_input_files(self) -> list[Path]:
        """Return the files under `root` that are not results of bus_seg, and record the results in `excluded`."""
        run_directories: set[Path] = set()
        manifests: dict[Path, OutputManifest] = {}
        files: list[Path] = []
        for directory, names in walk_directory(self.root):
            is_marked = directory != self.root and (directory / RUNS_MARKER_FILE).exists()
            if "job.json" in names or directory.parent in run_directories or is_marked:
                run_directories.add(directory)
                self.excluded |= {directory / name: RESULTS for name in names}
            elif names:
                manifests[directory] = OutputManifest.read(directory)
                files += [directory / name for name in names]
        results = self._find_results(manifests, files)
        self.excluded |= {path: RESULTS for path in files if path in results}
        return [path for path in files if path not in results]

    def _find_results(self, manifests: Mapping[Path, OutputManifest], files: list[Path]) -> set[Path]:
        """Return the unedited outputs of bus_seg, except the annotations and images of a `predict` output dataset."""
        outputs = {directory / name for directory, manifest in manifests.items() for name in manifest.files}
        has_other_images = bool(outputs) and any(is_image(path) for path in files if path not in outputs)
        results = {path for path in files if path.parent.name == "overlays" and path.name.endswith("_overlay.jpg")}
        for directory, manifest in manifests.items():
            unedited = {name for name in manifest.files if manifest.get_kind(directory, name)}
            data = {name for name, entry in manifest.files.items() if entry.kind == "prediction"} - {*PREDICTION_TABLES}
            edited = {directory / name for name in data - unedited if (directory / name).exists()}
            self.edited_outputs |= edited
            # In a subdirectory, the images would otherwise duplicate the originals from which they were copied.
            is_dataset = directory == self.root or (
                (edited or not has_other_images) and not any(map(self._contains, manifest.sources.values()))
            )
            results |= {directory / name for name in (unedited - data if is_dataset else unedited)}
        return results

    def _contains(self, resolved_path: str) -> bool:
        return Path(resolved_path).is_relative_to(self.root.resolve()) and Path(resolved_path).exists()

    def _sort_file(self, path: Path) -> bool:
        """Return whether `path` is a single-frame image, and otherwise add it to the list of its type."""
        try:
            if is_video(path):
                self.clips.append(path)
            elif not is_image(path):
                self.other_files.append(path)
            elif self._is_preview(path):
                self.excluded[path] = PREVIEWS
            elif is_dicom(path):
                return self._sort_dicom_file(path)
            elif is_itk(path) and _is_volume(path):
                self.excluded[path] = "3D volumes"
            else:
                return True
        except InputError:
            return True  # reading it will name the cause
        return False

    def _is_preview(self, path: Path) -> bool:
        directory = path.parent
        if path.name in ("img.png", "label.png", "label_viz.png") and (directory / LABELME_LEGEND).exists():
            # LabelMe converts x.json to the directory x_json or x, often beside x.json and its image.
            original = directory.parent / directory.name.removesuffix("_json")
            suffixes = (".png", ".jpg", ".jpeg", ".bmp", ".tif", ".tiff")
            has_original = Path(f"{original}.json").exists() and any(Path(f"{original}{s}").exists() for s in suffixes)
            return path.name == "label_viz.png" or (has_original and directory != self.root)
        names = directory.parts[len(self.root.parts) :][-2:]
        return any(PREVIEW_DIRECTORY.fullmatch(normalize_name(name)) for name in names)

    def _sort_dicom_file(self, path: Path) -> bool:
        from bus_seg.io.dicom import count_frames, read_tags, translate_dicom_errors  # pydicom is slow to import

        header = read_tags(path)
        with translate_dicom_errors(path):
            if "SegmentSequence" in header:
                self.dicom_segs.append(path)
            elif "Rows" not in header and header.get("Modality", "US") != "US":
                self.excluded[path] = "DICOM files without an image"
            elif count_frames(header) > 1:
                self.clips.append(path)
            else:
                return True
        return False


def classify_file(path: Path, is_named_mask: bool = False) -> ContentType | None:
    """Return the content type of the image at `path`, or None if it is unreadable.

    With `is_named_mask`, a highly compressed PNG counts as a mask without being decoded.
    """
    try:
        status = path.stat()
        return _classify_file_cached(path, is_named_mask, status.st_size, status.st_mtime_ns)
    except InputError, OSError, Image.DecompressionBombError:
        return None


def describe_unused_file(path: Path) -> str:
    """Return the category under which an unused file is counted."""
    if is_image(path) or is_video(path):
        return "images and clips outside the dataset"
    return "archives, which need unpacking" if path.suffix.lower() in ARCHIVE_SUFFIXES else "other files"


@lru_cache(maxsize=2**17)
def _classify_file_cached(path: Path, is_named_mask: bool, size: int, modification_time: int) -> ContentType:
    if is_dicom(path):
        return ContentType.SCAN
    if is_named_mask and not is_itk(path):
        with Image.open(path) as image:
            if size * MAX_SCAN_PIXELS_PER_BYTE < image.width * image.height and image.format == "PNG":
                return ContentType.MASK
    return classify_content(to_intensities(open_mask(path)[0]))


def _is_volume(path: Path) -> bool:
    from bus_seg.io.planes import is_volume  # SimpleITK is slow to import

    return is_volume(path)
