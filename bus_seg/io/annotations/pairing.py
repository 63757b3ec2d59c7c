"""Pairing of annotations with their images."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from bus_seg.io.annotations.sources import Annotation
from bus_seg.io.files import get_stem, is_dicom, is_image
from bus_seg.io.naming import IMAGE_AFFIX, get_directory_key, has_ground_truth_suffix, strip_mask_affix
from bus_seg.storage.names import normalize_name

UPLOAD_PREFIX = re.compile(r"^[0-9a-f]{8}-")  # added by Label Studio
SUFFIX_START = re.compile(r"[ _.-]+(?=[^\W\d_])")


def pair_annotations(
    annotations: Sequence[Annotation], root: Path, images: Mapping[Path, Sequence[str]], images_root: Path
) -> tuple[dict[Path, list[Annotation]], list[Annotation]]:
    """Return the annotations of each image, and the orphans, which match no image or several.

    Args:
        annotations: The annotations to pair.
        root: The directory that contains them. If it is `images_root`, a mask that is named after an image plus any
            suffix is paired too, and marked with `has_unknown_affix` unless the suffix denotes ground truth.
        images: The names of each image in addition to its stem.
        images_root: The directory that contains the images.
    """
    has_uids = any(annotation.image_uid for annotation in annotations)
    index = _ImageIndex(images, images_root, root, has_uids)
    matches = [index.find_image(annotation) for annotation in annotations]
    if not any(matches):
        matches = _match_by_number(annotations, list(images))
    paired: dict[Path, list[Annotation]] = {image: [] for image in images}
    orphans: list[Annotation] = []
    for annotation, image in zip(annotations, matches, strict=True):
        if image:
            paired[image].append(annotation)
        elif root == images_root and (image := index.find_by_prefix(annotation)):
            paired[image].append(
                replace(annotation, has_unknown_affix=not has_ground_truth_suffix(annotation.path, image))
            )
        else:
            orphans.append(annotation)
    return paired, orphans


def find_name_conflicts(paired: Mapping[Path, Sequence[Annotation]], root: Path) -> list[str]:
    """Return an error message for each single-image document that is named after one image and refers to another."""
    images_by_path = defaultdict(list)
    for image, annotations in paired.items():
        for annotation in annotations:
            if not annotation.is_mask_file:
                images_by_path[annotation.path].append(image)
    index = _ImageIndex(dict.fromkeys(paired if images_by_path else (), ()), root, root, has_uids=False)
    problems = []
    for path, (image, *others) in images_by_path.items():
        namesake = None if others else index.find_image(Annotation(path, path.name, ()))
        if namesake and namesake.with_suffix("") != image.with_suffix(""):
            problems.append(
                f"{path}: is named after {namesake}, but its `imagePath` or `file_name` refers to {image}. "
                "If the files were renamed, set that field to the new name; otherwise rename the annotation file."
            )
    return problems


def get_image_name(annotation: Annotation) -> str:
    """Return the name of the annotation's image, without directories and without an image file extension."""
    path = _get_stored_path(annotation)
    return get_stem(path) if is_image(path) else path.name


class _ImageIndex:
    def __init__(self, images: Mapping[Path, Sequence[str]], images_root: Path, root: Path, has_uids: bool) -> None:
        self.root = root
        self.by_path = {path.resolve(): path for path in images}
        self.directory_keys = {path: get_directory_key(images_root, path) for path in images}
        tables = (defaultdict[object, list[Path]](list) for _ in range(4))
        self.by_name, self.by_stripped_name, self.by_directory, self.by_key = tables
        for path, aliases in images.items():
            stem = normalize_name(get_stem(path))
            for name in {stem, *map(normalize_name, aliases)}:
                self.by_name[name].append(path)
            self.by_stripped_name[IMAGE_AFFIX.sub("", stem)].append(path)
            self.by_directory[path.parent].append(path)
            self.by_key[*self.directory_keys[path], stem].append(path)
        self.uids = {path: _read_uid(path) for path in images if has_uids and is_dicom(path)}
        self.by_uid = {uid: path for path, uid in self.uids.items()}
        # Where names repeat between directories, a name alone does not identify an image.
        has_repeated_names = root == images_root and any(len(paths) > 1 for paths in self.by_name.values())
        self.reserved_keys = {tuple(key) for key in self.directory_keys.values() if key and has_repeated_names}

    def find_image(self, annotation: Annotation) -> Path | None:
        if annotation.image_uid and annotation.image_uid in self.by_uid:
            return self.by_uid[annotation.image_uid]
        image = self._find_by_name(annotation)
        return None if annotation.image_uid and image in self.uids else image

    def find_by_prefix(self, annotation: Annotation) -> Path | None:
        if not annotation.is_mask_file or annotation.image_uid:
            return None
        name = normalize_name(get_image_name(annotation))
        prefixes = [name[: separator.start()] for separator in SUFFIX_START.finditer(name)]
        return self._look_up(annotation, prefixes[::-1])

    def _find_by_name(self, annotation: Annotation) -> Path | None:
        directory = annotation.path.parent
        for base in () if annotation.is_mask_file else (directory, directory.parent, self.root):
            if image := self.by_path.get((base / _get_stored_path(annotation)).resolve()):
                return image
        name = normalize_name(get_image_name(annotation))
        stripped = strip_mask_affix(name)
        names = [name, stripped, IMAGE_AFFIX.sub("", stripped), UPLOAD_PREFIX.sub("", name)]
        if image := self._look_up(annotation, [*names, normalize_name(get_stem(annotation.path))]):
            return image
        # A file that is called just "mask" belongs to the only image in its directory.
        neighbours = self.by_directory.get(directory, [])
        return neighbours[0] if len(neighbours) == 1 and not stripped else None

    def _look_up(self, annotation: Annotation, names: Sequence[str]) -> Path | None:
        """Return the image with the first of `names` that any has. Of several, the directories must single one out."""
        lookups = (table.get(name) for name in names if name for table in (self.by_name, self.by_stripped_name))
        if not (images := next(filter(None, lookups), None)):
            return None
        stored_directories = map(normalize_name, _get_stored_path(annotation).parent.parts)
        key = [*get_directory_key(self.root, annotation.path), *stored_directories]
        if len(images) > 1 or tuple(key) in self.reserved_keys:
            images = self.by_key.get((*key, normalize_name(get_stem(images[0])))) or [
                image for image in images if self.directory_keys[image] and set(self.directory_keys[image]) <= set(key)
            ]
        return images[0] if len(images) == 1 else None


def _match_by_number(annotations: Sequence[Annotation], images: Sequence[Path]) -> list[Path | None]:
    """Match by the numbers in the names. This is weak evidence, so each side must follow a single name pattern."""
    mask_names, image_names = list(map(get_image_name, annotations)), list(map(get_stem, images))
    by_numbers = {_extract_numbers(name): path for name, path in zip(image_names, images, strict=True)}
    patterns = [{re.sub(r"\d+", "0", normalize_name(name)) for name in side} for side in (mask_names, image_names)]
    is_unambiguous = (
        all(len(side) == 1 for side in patterns) and len(by_numbers) == len(images) and () not in by_numbers
    )
    return [
        by_numbers.get(_extract_numbers(name)) if is_unambiguous and not annotation.image_uid else None
        for name, annotation in zip(mask_names, annotations, strict=True)
    ]


def _get_stored_path(annotation: Annotation) -> Path:
    return Path(annotation.image.replace("\\", "/"))


def _extract_numbers(name: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", name)))


def _read_uid(path: Path) -> str:
    from bus_seg.io.dicom import read_tags  # pydicom is slow to import

    return str(read_tags(path).get("SOPInstanceUID", ""))
