"""Writes a dataset in another tool's format: for Ultralytics or nnU-Net with a split, or for an annotation tool."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import yaml
from PIL import Image

from bus_seg.core.case import PATHOLOGIES, Case, Dataset
from bus_seg.core.components import box_to_slices, compute_bounding_box
from bus_seg.core.errors import InputError
from bus_seg.core.ground_truth import IGNORE, GroundTruth
from bus_seg.core.prediction import Lesion, Prediction
from bus_seg.datasets.case_table import build_case_row
from bus_seg.datasets.cohort import Cohort
from bus_seg.datasets.groups import find_groups
from bus_seg.datasets.layouts import load_dataset
from bus_seg.datasets.pseudonyms import compute_pseudonym
from bus_seg.datasets.samples import Sample, compute_fingerprint, read_samples
from bus_seg.datasets.splits import Split
from bus_seg.datasets.subsets import SUBSETS, TEST, TRAIN, VAL
from bus_seg.io.annotations.polygons import join_rings, trace_rings
from bus_seg.io.annotations.writers import (
    COCO_FILE,
    SUFFIXES,
    AnnotatedImage,
    EncodedAnnotation,
    build_coco_file,
    encode_annotation,
)
from bus_seg.io.tables import write_table
from bus_seg.storage.files import write_atomically, write_json, write_text
from bus_seg.storage.outputs import stage_new_directory
from bus_seg.utils.progress import map_in_threads

ANNOTATION_FORMATS = [name for name in SUFFIXES if name != "png"]


def convert(
    root: str | Path,
    tool: str,
    out: str | Path,
    split: str | Path | None = None,
    seed: int = 0,
    accept_predictions: bool = False,
    **options: Any,
) -> None:
    """Write the annotated images of a dataset to a new directory, with their groups, spacing and labels.

    Args:
        root: The dataset's directory.
        tool: ultralytics, nnunet, or an annotation format.
        out: The output directory, which must be new or empty.
        split: For a trainer, a run's split.csv, which is applied unchanged. None draws the default split.
        seed: Seed of the default split.
        accept_predictions: See `load_dataset`.
        options: Further arguments of `load_dataset`.
    """
    trainers = {"ultralytics": _write_ultralytics, "nnunet": _write_nnunet}
    if tool not in (*trainers, *ANNOTATION_FORMATS):
        raise InputError(f"The format must be one of {[*trainers, *ANNOTATION_FORMATS]}, got {tool!r}.")
    dataset = load_dataset(root, accept_predictions=accept_predictions, **options)
    with stage_new_directory(out) as directory:
        if tool in trainers:
            cohort = Cohort.from_datasets([dataset], Split(file=split, allow_leaks=bool(split)), seed)
            samples, groups, subsets = cohort.samples, cohort.groups.names, cohort.subsets
            images = trainers[tool](cohort, dataset.classes, directory)
            cohort.write_split(directory / "split.csv")
            cases = [replace(sample.case, subset=subset) for sample, subset in zip(samples, subsets, strict=True)]
        else:
            samples = read_samples(dataset, annotated_only=False)
            cases, groups = [sample.case for sample in samples], find_groups(samples).names
            images = _write_annotations(dataset, samples, tool, directory)
        if tool == "ultralytics" and len(dataset.classes) > 1:  # data.yaml does not say that they are distinct
            legend = [{"value": value, "name": name} for value, name in enumerate(dataset.classes, 1)]
            write_table(directory / "classes.csv", legend)
        fingerprint = compute_fingerprint(samples)
        rows = [_build_manifest_row(cases[i], image, f"{fingerprint}/{groups[i]}") for i, image in images.items()]
        write_table(directory / "manifest.csv", rows)


def _build_manifest_row(case: Case, image: str, group: str) -> dict[str, Any]:
    """Return a row whose patient is the whole group, which may depend on an image that is not written."""
    row = build_case_row(case, case.id, image, case.spacing) | {"patient": compute_pseudonym(group)}
    return {column: value for column, value in row.items() if column != "id"}


def _write_annotations(dataset: Dataset, samples: Sequence[Sample], format: str, out: Path) -> dict[int, str]:
    """Return the relative path of each written image, by sample index."""
    indices = [index for index, sample in enumerate(samples) if sample.case.is_annotated]
    names = {name for index in indices for name in samples[index].names}
    classes = PATHOLOGIES if names and names <= set(PATHOLOGIES) else dataset.classes
    written_classes = [*classes, "ignore"] if None in names else classes

    def write_sample(index: int) -> EncodedAnnotation:
        sample = samples[index]
        case, ground_truth = sample.case, sample.decode_ground_truth()
        labels = ground_truth.to_label_map(classes)
        labels[labels == IGNORE] = len(written_classes)
        lesions = [
            replace(lesion, class_id=min(lesion.class_id, len(written_classes)))
            for lesion in _extract_lesions(ground_truth, classes)
        ]
        annotation = Prediction(labels, tuple(lesions))
        image = AnnotatedImage(
            case.id, sample.image(), annotation, written_classes, case.image, out, case.spacing, is_prediction=False
        )
        encoded = encode_annotation(image, format)
        for name, content in encoded.files.items():
            with write_atomically(out / name, durable=False) as partial:
                partial.write_bytes(content)
        return replace(encoded, files={})

    written = list(map_in_threads(write_sample, indices, "Writing"))
    if format == "coco":
        (out / COCO_FILE).write_bytes(build_coco_file([encoded.coco for encoded in written if encoded.coco]))
    return {index: encoded.image for index, encoded in zip(indices, written, strict=True)}


def _extract_lesions(ground_truth: GroundTruth, classes: Sequence[str]) -> list[Lesion]:
    """Return the lesions and the ignored regions, without small components."""
    lesions = []
    for region, label in enumerate(ground_truth.build_label_table(classes)[1:].tolist(), 1):
        if label == IGNORE or region <= ground_truth.n_lesions:
            box = compute_bounding_box(ground_truth.regions == region)
            lesions.append(Lesion(box, ground_truth.regions[box_to_slices(box)] == region, label, float("nan")))
    return lesions


def _write_ultralytics(cohort: Cohort, classes: Sequence[str], out: Path) -> dict[int, str]:
    def write_sample(index: int) -> tuple[int, str]:
        sample, subset, lines = cohort.samples[index], cohort.subsets[index], []
        for lesion in _extract_lesions(sample.decode_ground_truth(), classes):
            if lesion.class_id != IGNORE:
                points = join_rings(trace_rings(lesion, exact=True)[0]) / sample.shape[::-1]
                lines.append(" ".join([str(lesion.class_id - 1), *(f"{value:.6f}" for value in points.ravel())]) + "\n")
        image = f"images/{subset}/{sample.case.id}.png"
        _save_png(sample.image(), out / image)
        write_text(out / "labels" / subset / f"{sample.case.id}.txt", "".join(lines))
        return index, image

    images = dict(map_in_threads(write_sample, cohort.get_indices(*SUBSETS), "Writing"))
    # Without `path`, Ultralytics resolves directories relative to this file, so the output can be moved.
    description = {**{subset: f"images/{subset}" for subset in SUBSETS}, "names": dict(enumerate(classes))}
    write_text(out / "data.yaml", yaml.safe_dump(description, allow_unicode=True))
    return images


def _write_nnunet(cohort: Cohort, classes: Sequence[str], out: Path) -> dict[int, str]:
    ignore_value = len(classes) + 1  # nnU-Net requires it to be the highest label

    def write_sample(index: int) -> tuple[int, str]:
        sample, suffix = cohort.samples[index], "Ts" if cohort.subsets[index] == TEST else "Tr"
        labels, image = sample.mask(classes), f"images{suffix}/{sample.case.id}_0000.png"
        labels[labels == IGNORE] = ignore_value
        _save_png(sample.image(), out / image)
        _save_png(labels, out / f"labels{suffix}" / f"{sample.case.id}.png")
        return index, image

    images = dict(map_in_threads(write_sample, cohort.get_indices(*SUBSETS), "Writing"))
    labels = {name: value for value, name in enumerate(["background", *classes])}
    if any(IGNORE in sample.decode_ground_truth().build_label_table(classes) for sample in cohort.select(*SUBSETS)):
        labels["ignore"] = ignore_value
    description = {"channel_names": {"0": "ultrasound"}, "labels": labels, "file_ending": ".png"}
    write_json(out / "dataset.json", {**description, "numTraining": len(cohort.get_indices(TRAIN, VAL))})
    fold = {subset: [sample.case.id for sample in cohort.select(subset)] for subset in (TRAIN, VAL)}
    write_json(out / "splits_final.json", [fold])
    return images


def _save_png(array: np.ndarray, path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(array).save(path, compress_level=1)
