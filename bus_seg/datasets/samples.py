"""Reads and checks the files of each case once, and caches what later steps need by content."""

import json
import zlib
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from bus_seg.core.case import LESION, NORMAL, PATHOLOGIES, Case, Dataset, Shape
from bus_seg.core.errors import InputError, raise_first
from bus_seg.core.ground_truth import GroundTruth, build_class_table
from bus_seg.datasets.layouts import AUDIT_HINT
from bus_seg.datasets.mask_checks import SMALL_COMPONENTS, STRAY_PIXELS, check_mask_shape, has_only_stray_pixels
from bus_seg.duplicates.signatures import SIGNATURE_VERSION, compute_signature
from bus_seg.io.annotations.rasterize import RESIZED, read_ground_truth
from bus_seg.io.annotations.sources import BinaryMask
from bus_seg.io.images import open_image
from bus_seg.io.scans import read_single_frame
from bus_seg.storage.cache import get_cache_directory
from bus_seg.storage.digests import compute_digest, compute_file_digest
from bus_seg.storage.files import write_atomically
from bus_seg.utils.progress import map_in_threads, warn_once

# Increment when a reader changes what a file decodes to.
CACHE_VERSION = 4


@dataclass(frozen=True, eq=False)
class Sample:
    """A case whose files have been read and checked. It holds the ground truth, but no pixels of the image.

    Attributes:
        case: The case, with the spacing from its file if no table gave one.
        digest: Digest of the image and annotation files.
        pixel_digest: Digest of the decoded image.
        shape: Height and width of the image.
        signature: See `compute_signature`. It is empty without an image.
        names: See `GroundTruth`.
        n_lesions: See `GroundTruth`.
        regions: `GroundTruth.regions`, compressed.
        mask_warnings: Irregularities of its masks, as phrases that follow "have".
    """

    case: Case
    digest: str
    pixel_digest: str
    shape: Shape
    signature: np.ndarray
    names: tuple[str | None, ...]
    n_lesions: int
    regions: bytes
    mask_warnings: tuple[str, ...] = ()

    @property
    def pathology(self) -> str | None:
        """The label if it is benign or malignant, and otherwise None."""
        return self.case.label if self.case.label in PATHOLOGIES else None

    @property
    def has_lesion(self) -> bool:
        """Whether the ground truth contains a lesion."""
        return self.n_lesions > 0

    def image(self) -> np.ndarray:
        """Decode the image as H x W uint8."""
        return read_single_frame(self.case.image)[0]

    def mask(self, classes: Sequence[str] = (LESION,)) -> np.ndarray:
        """Return the H x W uint8 label map: 0 is background, `classes` count from 1, and 255 is ignored."""
        return self.decode_ground_truth().to_label_map(classes)

    def decode_ground_truth(self) -> GroundTruth:
        """Return the decompressed ground truth."""
        if not self.case.is_annotated:
            raise InputError(f"{self.case.image}: is not annotated, so it has no mask.")
        regions = np.frombuffer(zlib.decompress(self.regions), np.uint16).reshape(self.shape)
        return GroundTruth(regions, self.names, self.n_lesions, self.pathology)


def read_samples(dataset: Dataset, strict: bool = True, annotated_only: bool = True) -> list[Sample]:
    """Return a sample for each readable case of `dataset`.

    Args:
        dataset: The dataset.
        strict: Raise if an annotated case cannot be read. Otherwise the error is added to `dataset.problems`.
        annotated_only: Omit unannotated images. Grouping needs them, since a duplicate can join two patients.
    """

    def try_read(case: Case) -> Sample | str:
        try:
            return _read_sample(case)
        except InputError as error:
            return str(error)

    cases = [*dataset.cases, *([] if annotated_only else dataset.unannotated_cases)]
    results = list(zip(cases, map_in_threads(try_read, cases, f"Checking {dataset.name}"), strict=True))
    problems = [result for case, result in results if isinstance(result, str) and (case.is_annotated or not strict)]
    samples = [result for _, result in results if isinstance(result, Sample)]
    if strict:
        raise_first(problems, AUDIT_HINT)
        unreadable = [result for _, result in results if isinstance(result, str)]
        if unreadable:
            warn_once(f"{dataset.name}: {len(unreadable)} unannotated images cannot be read. {unreadable[0]}")
        for warning, names in group_by_mask_warning(samples).items():
            warn_once(f"{dataset.name}: {len(names)} images, such as {names[0]!r}, have {warning}.")
    dataset.problems += problems
    return [sample for sample in samples if sample.case.is_annotated or not annotated_only]


def group_by_mask_warning(samples: Sequence[Sample]) -> dict[str, list[str]]:
    """Return the ids of the samples that have each mask warning."""
    ids = defaultdict(list)
    for sample in samples:
        for warning in sample.mask_warnings:
            ids[warning].append(sample.case.id)
    return ids


def create_mask_only_sample(case: Case, shape: Shape) -> Sample:
    """Return a sample of height and width `shape` for a case whose image is not available."""
    attributes, regions = _read_annotation(case, shape)
    key = _compute_cache_key(case)
    return _reconcile_label(Sample(case, key, key, shape, np.zeros(0, np.uint8), regions=regions, **attributes))


def check_classes(samples: Sequence[Sample], classes: Sequence[str]) -> None:
    """Raise `InputError` if a sample has a lesion that is in none of `classes`."""
    for sample in samples:
        try:
            build_class_table(sample.names, classes, sample.pathology)
        except InputError as error:
            raise InputError(f"{sample.case.image}: {error}") from None


def compute_fingerprint(samples: Sequence[Sample]) -> str:
    """Return a digest that depends on every image, mask and table value, but not on where the files are."""
    cases = [(sample.case, sample.digest) for sample in samples if sample.case.is_annotated]
    return compute_digest(
        [(case.id, files, case.label, case.patient, case.spacing, case.extra) for case, files in cases]
    )[:16]


def _compute_cache_key(case: Case) -> str:
    masks = [(type(mask).__name__, {**vars(mask), "path": compute_file_digest(mask.path)}) for mask in case.masks]
    return compute_digest([compute_file_digest(case.image), masks])


def _read_sample(case: Case) -> Sample:
    key = _compute_cache_key(case)
    path = get_cache_directory(f"cases-{CACHE_VERSION}.{SIGNATURE_VERSION}") / f"{key}.npz"
    if not path.is_file():
        _write_cache_entry(case, key, path)
    fields = dict(_load_cache_entry(path))
    file_spacing = fields.pop("spacing")
    return _reconcile_label(Sample(replace(case, spacing=case.spacing or file_spacing), **fields))


def _reconcile_label(sample: Sample) -> Sample:
    """Resolve or report a conflict between the masks and the label."""
    case, mask_warnings = sample.case, sample.mask_warnings
    if STRAY_PIXELS in mask_warnings and case.label == NORMAL:
        empty = zlib.compress(bytes(2 * sample.shape[0] * sample.shape[1]), 1)
        return replace(
            sample,
            names=(),
            n_lesions=0,
            regions=empty,
            mask_warnings=(f"{STRAY_PIXELS} of a normal image, which are dropped",),
        )
    if STRAY_PIXELS in mask_warnings and not case.label:
        raise InputError(f"{case.masks[0].path}: holds only a few stray pixels. Clear them, or annotate the lesion.")
    if case.is_annotated and case.label in PATHOLOGIES and not sample.names:
        return replace(
            sample,
            case=replace(case, is_annotated=False),
            mask_warnings=("a pathology but an empty mask, and count as unannotated",),
        )
    if case.label == NORMAL and sample.has_lesion:
        return replace(sample, mask_warnings=(*mask_warnings, "the label normal, but an annotated lesion"))
    return sample


def _read_annotation(case: Case, shape: Shape) -> tuple[dict[str, Any], bytes]:
    ground_truth, mask_warnings = read_ground_truth(case.masks, case.image, shape)
    if case.masks and all(isinstance(mask, BinaryMask) for mask in case.masks):
        check_mask_shape(ground_truth.regions > 0, case.masks[0].path)
        mask_warnings += [STRAY_PIXELS] if has_only_stray_pixels(ground_truth.regions > 0) else []
    if any(ground_truth.names[ground_truth.n_lesions :]):
        mask_warnings.append(SMALL_COMPONENTS)
    if any(getattr(mask, "stretch", False) and open_image(mask.path).size != shape[::-1] for mask in case.masks):
        mask_warnings.append(RESIZED)
    attributes = {
        "names": ground_truth.names,
        "n_lesions": ground_truth.n_lesions,
        "mask_warnings": tuple(mask_warnings),
    }
    return attributes, zlib.compress(ground_truth.regions.tobytes(), 1)


def _write_cache_entry(case: Case, key: str, path: Path) -> None:
    image, spacing = read_single_frame(case.image)
    attributes, regions = _read_annotation(case, image.shape)
    pixels = compute_digest([image.shape, xxhash.xxh3_128_hexdigest(image.tobytes())])
    attributes |= {"digest": key, "pixel_digest": pixels, "shape": image.shape, "spacing": spacing}
    with write_atomically(path) as partial:
        np.savez(
            partial,
            facts=json.dumps(attributes),
            regions=np.frombuffer(regions, np.uint8),
            signature=compute_signature(image),
        )


@lru_cache(maxsize=16384)  # the jobs of a sweep read the same cases
def _load_cache_entry(path: Path) -> dict[str, Any]:
    with np.load(path) as saved:
        attributes = {k: tuple(v) if isinstance(v, list) else v for k, v in json.loads(str(saved["facts"])).items()}
        return {**attributes, "regions": saved["regions"].tobytes(), "signature": saved["signature"]}
