"""Loading of the ground truth for `score`, which may be a dataset or annotations without their images."""

import re
from collections import defaultdict
from dataclasses import asdict
from pathlib import Path

from bus_seg.core.case import Case, Dataset
from bus_seg.core.errors import InputError, raise_first
from bus_seg.datasets.layouts import load_dataset
from bus_seg.datasets.samples import Sample, create_mask_only_sample, read_samples
from bus_seg.io.annotations.options import AnnotationOptions
from bus_seg.io.annotations.pairing import get_image_name
from bus_seg.io.annotations.reader import AnnotationReader
from bus_seg.io.annotations.selection import UNEDITED, select_ground_truth
from bus_seg.io.annotations.sources import Annotation
from bus_seg.io.files import is_image, summarize_reasons
from bus_seg.io.inventory import Inventory
from bus_seg.io.masks import open_mask
from bus_seg.io.naming import MASK_AFFIX, PREDICTION_AFFIX
from bus_seg.utils.progress import warn_once


def load_ground_truth(root: Path, options: AnnotationOptions) -> tuple[Dataset, list[Sample]]:
    """Return the dataset under `root` and its samples. Without images, the samples have empty signatures."""
    inventory = Inventory.from_directory(root)
    # Classifying files by content is slow, and is not needed if there clearly are images.
    if not inventory.masks or len(inventory.scans) < len(inventory.masks) / 2:
        inventory.reclassify_files(inventory.scans, include_blank=True)
    reader = AnnotationReader(inventory, options)
    has_annotations = inventory.masks or inventory.dicom_segs or reader.documents
    if len(inventory.scans) > len(inventory.misnamed) or not has_annotations:
        dataset = load_dataset(root, **asdict(options))
        return dataset, read_samples(dataset, annotated_only=False)
    raise_first(reader.problems)
    return _load_without_images(root, reader, options)


def get_placeholder_path(root: Path, case_id: str) -> Path:
    """Return the path that stands for the missing image of a case."""
    return root / f"{case_id}.png"


def _load_without_images(
    root: Path, reader: AnnotationReader, options: AnnotationOptions
) -> tuple[Dataset, list[Sample]]:
    by_id = defaultdict(list)
    for annotation in [*reader.list_annotations(), *map(reader.read_mask_file, reader.inventory.misnamed)]:
        by_id[_get_case_id(annotation)].append(annotation)
    images = {case_id: get_placeholder_path(root, case_id) for case_id in sorted(by_id)}
    selection = select_ground_truth({images[case_id]: by_id[case_id] for case_id in images}, [], root, options)
    raise_first(selection.problems)
    dataset, samples = Dataset(root.resolve().name, root, [], reader.classes), []
    for case_id, image in images.items():
        if not (annotations := selection.annotations[image]):
            dataset.unannotated_cases.append(Case(case_id, image, dataset=dataset.name, is_annotated=False))
            continue
        first = annotations[0]
        if not first.shape and not is_image(first.path):
            raise InputError(f"{first.path}: does not store its image's size. Give a directory that has the images.")
        sources = tuple(source for annotation in annotations for source in annotation.sources)
        dataset.cases.append(Case(case_id, first.path, sources, dataset=dataset.name))
        samples.append(create_mask_only_sample(dataset.cases[-1], first.shape or open_mask(first.path)[0].size[::-1]))
    excluded = f"{len(selection.excluded)} files are not ground truth ({summarize_reasons(selection.excluded)})."
    if not samples:
        is_swapped = UNEDITED in selection.excluded.values()
        remedy = "Pass --accept-predictions, or swap the two directories." if is_swapped else " ".join(selection.notes)
        raise InputError(f"{root}: has no annotated case. {excluded} {remedy}".rstrip())
    for note in [*selection.notes, *([excluded] if selection.excluded else [])]:
        warn_once(f"{dataset.name}: {note}")
    return dataset, samples


def _get_case_id(annotation: Annotation) -> str:
    name = get_image_name(annotation)
    # A document stores the name of the image itself, from which only a mask affix can be left over.
    for affix in (MASK_AFFIX, PREDICTION_AFFIX) if annotation.is_mask_file else (MASK_AFFIX,):
        name = re.sub(affix.pattern, "", name, flags=re.IGNORECASE)
    return name or annotation.path.parent.name
