"""Selection of the ground truth among the annotations of each image.

A file is ground truth only on positive evidence. Where it has two plausible meanings, the result is an error that
names the setting of `AnnotationOptions` that decides.
"""

import os
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from bus_seg.core.errors import InputError
from bus_seg.io.annotations.agreement import are_equivalent, has_repeated_lesion
from bus_seg.io.annotations.class_names import is_lesion_name
from bus_seg.io.annotations.label_studio import BRUSH_FILE
from bus_seg.io.annotations.lesion_classes import describe_ambiguous_classes, list_class_names, select_classes
from bus_seg.io.annotations.options import AnnotationOptions
from bus_seg.io.annotations.pairing import get_image_name
from bus_seg.io.annotations.sources import Annotation
from bus_seg.io.files import get_stem
from bus_seg.io.naming import get_mask_variant, has_mask_name, has_prediction_name

UNEDITED = "unedited predictions, which are ground truth only with accept_predictions"
NAMED_AS_PREDICTIONS = "files named as predictions, which are ground truth only if `masks` selects them"
NOT_SELECTED = "annotations that `masks` does not select"
REDUNDANT = "second copies of an annotation"
EMPTY = "annotations without a shape"
BLANK = (
    "an entry without a shape, which means unannotated unless a label says `normal`. "
    "If all such images are normal, set dataset.empty_is_normal=true (--empty-is-normal)"
)
INCOMPLETE = "a box, line or point without a contour, which means unannotated"
COMPARE_READERS = "To compare readers, put each one's masks in a directory and run `bus-seg score FIRST SECOND`"
REPEATED = f"two masks that mostly overlap, as a second reader's would; both count. {COMPARE_READERS}"
MAX_REPEATED_FRACTION = 1 / 3  # of the annotated images; above it the overlap is systematic


@dataclass
class Selection:
    """The ground truth of a directory.

    Attributes:
        annotations: The selected annotations of each image. An image without any is unannotated, and an image whose
            annotations have no sources is normal.
        excluded: The reason for each annotation file that is not used.
        problems: Error messages.
        notes: Messages that do not stop a command.
    """

    annotations: dict[Path, list[Annotation]] = field(default_factory=dict)
    excluded: dict[Path, str] = field(default_factory=dict)
    problems: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def select_ground_truth(
    paired: Mapping[Path, Sequence[Annotation]],
    orphans: Sequence[Annotation],
    root: Path,
    options: AnnotationOptions,
    is_listed: bool = False,
) -> Selection:
    """Select the annotations that are ground truth.

    Args:
        paired: The annotations of each image. An image path need not exist.
        orphans: The annotations without an image.
        root: The directory that contains the annotations.
        options: The user's settings.
        is_listed: Whether a manifest lists the files as masks, so that their names are irrelevant.
    """
    return _Selector(root, options, is_listed).select(paired, orphans)


def select_predictions(annotations: Sequence[Annotation], options: AnnotationOptions) -> list[Annotation]:
    """Return the annotations that form one image's prediction. One without sources is an empty prediction.

    Args:
        annotations: All annotations of the image.
        options: The settings of the ground truth, of which `lesions` applies.

    Raises:
        InputError: If the annotations are alternatives that differ.
    """
    annotations = [annotation for annotation in annotations if annotation.sources or not annotation.is_incomplete]
    if not annotations:
        return []
    if lesions := _normalize_lesions(options):
        annotations = [
            select_classes(annotation, lambda name: name in lesions or is_lesion_name(name) or str(name).isdigit())
            for annotation in annotations
        ]
    if len(annotations) > 1:  # the directory may hold the ground truth too
        root = Path(os.path.commonpath([annotation.path.parent for annotation in annotations]))
        annotations = [a for a in annotations if has_prediction_name(root, a.path, None)] or annotations
    image = Path(get_image_name(annotations[0]))
    first, *others = _group_alternatives(annotations, "")
    if other := next((other for other in others if not are_equivalent(first, other, image)), None):
        raise InputError(
            f"{first[0].path} and {other[0].path} are different masks of one image. Pass a directory with one of them."
        )
    return first


def describe_orphan(annotation: Annotation) -> str:
    """Return the error message for an `annotation` that matches no image, or several."""
    path = annotation.path
    if BRUSH_FILE.fullmatch(path.stem):
        return f'{path}: is a brush mask of Label Studio. Put its "JSON" export beside it, which names the image.'
    if annotation.image_uid:
        return f"{path}: refers to the single-frame image {annotation.image_uid}, which is missing. Restore the image."
    if annotation.is_mask_file:
        return (
            f"{path}: is a mask without an image. Restore the image, name the mask after it, "
            "or select the ground-truth files with dataset.masks=PATTERN (--masks)."
        )
    return f"{path}: annotates {annotation.image!r}, which matches no image or several. Restore the image."


@dataclass
class _Selector:
    root: Path
    options: AnnotationOptions
    is_listed: bool
    result: Selection = field(default_factory=Selection)
    images_by_warning: dict[str, list[Path]] = field(default_factory=lambda: defaultdict(list))
    trusts_names: bool = True  # whether a prediction's name or an unknown suffix counts against a file

    def select(self, paired: Mapping[Path, Sequence[Annotation]], orphans: Sequence[Annotation]) -> Selection:
        result, pattern = self.result, self.options.masks
        if pattern and not self.is_listed:
            matching = [(a, image) for image, group in paired.items() for a in group if self._matches_pattern(a)]
            if not matching:
                result.problems.append(f"{self.root}: no annotation of an image matches masks={pattern!r}. Correct it.")
            # '*_mask.png' also matches x_unet_mask.png, which it selects only if it matches no regular name.
            self.trusts_names = any(not (a.has_unknown_affix or self._is_named_prediction(a, i)) for a, i in matching)
        candidates = {image: self._filter_files(group, image) for image, group in paired.items()}
        for orphan in self._filter_files(orphans, None):
            if orphan.is_prediction or orphan.is_blank:
                result.excluded[orphan.path] = UNEDITED if orphan.is_prediction else EMPTY
            else:
                result.problems.append(describe_orphan(orphan))
        for image, annotations in self._filter_classes(candidates).items():
            try:
                result.annotations[image] = self._select_for_image(annotations, image)
            except InputError as error:
                result.annotations[image] = []
                result.problems.append(str(error))
        self._check_repeated_lesions()
        for warning, images in self.images_by_warning.items():
            name = get_stem(images[0])
            subject = f"{len(images)} images, such as {name!r}, have" if len(images) > 1 else f"{name!r} has"
            result.notes.append(f"{subject} {warning}.")
        return result

    def _matches_pattern(self, annotation: Annotation) -> bool:
        path, pattern = annotation.path.relative_to(self.root), str(self.options.masks).replace("\\", "/")
        return any(part.match(pattern, case_sensitive=False) for part in (path, *path.parents[:-1]))

    def _is_named_prediction(self, annotation: Annotation, image: Path | None) -> bool:
        # A stamped prediction is governed by accept_predictions, and a corrected one is a person's work.
        is_known = annotation.is_prediction or annotation.is_corrected
        return not is_known and has_prediction_name(self.root, annotation.path, image)

    def _filter_files(self, annotations: Sequence[Annotation], image: Path | None) -> list[Annotation]:
        """Exclude files by `options.masks` and by their names, and predictions beside a person's annotation."""
        reasons: dict[Annotation, str] = {}
        for annotation in () if self.is_listed else annotations:
            is_irregular = self.trusts_names and annotation.has_unknown_affix
            if self.trusts_names and self._is_named_prediction(annotation, image):
                reasons[annotation] = NAMED_AS_PREDICTIONS
            elif self.options.masks and (is_irregular or not self._matches_pattern(annotation)):
                reasons[annotation] = NOT_SELECTED
        remaining = [annotation for annotation in annotations if annotation not in reasons]
        has_manual = any(not (annotation.is_prediction or annotation.is_blank) for annotation in remaining)
        if has_manual or not self.options.accept_predictions:
            reasons |= {annotation: UNEDITED for annotation in remaining if annotation.is_prediction}
        self.result.excluded |= {annotation.path: reason for annotation, reason in reasons.items()}
        return [annotation for annotation in remaining if annotation not in reasons]

    def _filter_classes(self, paired: dict[Path, list[Annotation]]) -> dict[Path, list[Annotation]]:
        lesions = _normalize_lesions(self.options)
        # The classes of a legend are trained separately, so they are not ambiguous.
        annotations = (a for group in paired.values() for a in group if lesions or not a.has_declared_classes)
        names = list_class_names(annotations, include_legends=bool(lesions))
        if not lesions:
            if problem := describe_ambiguous_classes(names):
                self.result.problems.append(f"{self.root}: {problem}")
            return paired
        if not (ignored := [name for name in names if name not in lesions]):
            return paired
        if ignored == names:
            self.result.problems.append(f"{self.root}: lesions={sorted(lesions)} names none of the classes {names}.")
        self.result.notes.append(f"the classes {ignored} are ignored, since lesions={sorted(lesions)}.")
        return {image: [select_classes(a, lesions.__contains__) for a in group] for image, group in paired.items()}

    def _select_for_image(self, annotations: Sequence[Annotation], image: Path) -> list[Annotation]:
        self.result.excluded |= {annotation.path: EMPTY for annotation in annotations if not annotation.sources}
        for warning in {warning for annotation in annotations for warning in annotation.warnings}:
            self.images_by_warning[warning].append(image)
        usable = [annotation for annotation in annotations if not (annotation.is_blank or annotation.is_incomplete)]
        if not usable:
            if any(annotation.is_incomplete for annotation in annotations):
                self.images_by_warning[INCOMPLETE].append(image)
            elif annotations and self.options.empty_is_normal:
                return [annotations[0]]
            elif annotations:
                self.images_by_warning[BLANK].append(image)
            return []
        if not (self.is_listed or self.options.masks):
            for annotation in usable:
                self._check_name(annotation, image)
        merges_masks = self.is_listed or bool(self.options.masks)
        first, *others = _group_alternatives(usable, None if merges_masks else get_stem(image))
        for other in others:
            if not are_equivalent(first, other, image):
                raise InputError(
                    f"{first[0].path} and {other[0].path} annotate {image.name} differently: they may be two lesions, "
                    f"or one may be a prediction or a second reading. {self._suggest_pattern(first[0], image)}"
                )
            self.result.excluded |= {annotation.path: REDUNDANT for annotation in other}
        return first

    def _check_name(self, annotation: Annotation, image: Path) -> None:
        """Raise if nothing in a mask file's name or directory says that it is ground truth."""
        path, is_known = annotation.path, annotation.is_prediction or annotation.is_corrected or annotation.image_uid
        if is_known or not annotation.is_mask_file or not image.is_file():
            return
        if has_mask_name(self.root, path, image) and not annotation.has_unknown_affix:
            return
        if suffix := get_stem(path).removeprefix(get_stem(image)):
            cause = f"its suffix {suffix!r}" if suffix != get_stem(path) else "its name"
        elif path.parent != image.parent:
            cause = f"its directory {path.parent.name!r}"
        else:  # x.png beside x.jpg
            return
        raise InputError(
            f"{path}: is a mask of {image.name}, but {cause} does not tell ground truth from a prediction or a second "
            f"reading. {self._suggest_pattern(annotation, image)}"
        )

    def _suggest_pattern(self, annotation: Annotation, image: Path) -> str:
        path = annotation.path
        has_stem = get_stem(image) in path.name
        pattern = path.name.replace(get_stem(image), "*", 1) if has_stem else re.sub(r"\d+", "*", path.name)
        if path.parent not in image.parents:
            pattern = f"{path.parent.name}/{pattern}"
        return (
            "Select the ground-truth files with dataset.masks=PATTERN (--masks), "
            f"where '{pattern}' would select {path.name}."
        )

    def _check_repeated_lesions(self) -> None:
        annotated = {image: group for image, group in self.result.annotations.items() if group}
        repeated = [image for image, group in annotated.items() if has_repeated_lesion(group, image)]
        is_systematic = len(repeated) > max(1, MAX_REPEATED_FRACTION * len(annotated))
        if is_systematic and not (self.is_listed or self.options.masks):
            annotations = annotated[repeated[0]]
            files = " and ".join(dict.fromkeys(annotation.path.name for annotation in annotations))
            self.result.problems.append(
                f"{self.root}: {len(repeated)} of {len(annotated)} images have two masks that mostly overlap, such as "
                f"{repeated[0].name} in {files}: they may be two lesions, or a second reader's. "
                f"{self._suggest_pattern(annotations[0], repeated[0])} {COMPARE_READERS}."
            )
        elif repeated:
            self.images_by_warning[REPEATED] = repeated


def _normalize_lesions(options: AnnotationOptions) -> set[str]:
    return {str(name).strip().lower() for name in options.lesions or ()}


def _group_alternatives(annotations: Sequence[Annotation], image_stem: str | None) -> list[list[Annotation]]:
    """Group the annotations of one image so that each group is a complete annotation. Mask files come first.

    Args:
        annotations: The annotations of the image.
        image_stem: Stem of the image's name, or None to put all mask files into one group.
    """
    masks = defaultdict(list)
    for annotation in annotations:
        if annotation.is_mask_file:
            is_merged = image_stem is None or annotation.image_uid
            masks[None if is_merged else get_mask_variant(annotation.path, str(image_stem))].append(annotation)
    return [*masks.values(), *([annotation] for annotation in annotations if not annotation.is_mask_file)]
