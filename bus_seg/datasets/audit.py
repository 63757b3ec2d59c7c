"""Finds the problems, duplicates and leaks of datasets in one pass."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import cv2
import numpy as np

from bus_seg.core.case import LESION, NORMAL, Dataset
from bus_seg.core.components import measure_longer_side
from bus_seg.core.errors import InputError
from bus_seg.datasets.group_keys import normalize_identifier
from bus_seg.datasets.groups import Groups, collect_signatures, find_groups
from bus_seg.datasets.layouts import find_dataset_directories, load_dataset
from bus_seg.datasets.samples import Sample, group_by_mask_warning, read_samples
from bus_seg.datasets.splits import Split
from bus_seg.datasets.subsets import TEST, TRAIN
from bus_seg.duplicates.alignment import estimate_alignment
from bus_seg.duplicates.search import find_component_roots
from bus_seg.io.files import list_files, require_directory

PAPER_SPLIT = Split(grouped=False, val=0.1, test=0.1, train_on_normals=False, own=False)
LEAK_SEEDS = 8
MAX_PAIRS_PER_IMAGE = 2
UNANNOTATED = "unannotated"


class Finding(NamedTuple):
    """One instance of an error, note or warning: its dataset, its kind, and the message or case that it concerns."""

    dataset: str
    kind: str
    detail: str


@dataclass
class Audit:
    """Datasets that were read without stopping at a problem.

    Attributes:
        datasets: The datasets that could be loaded.
        samples: Their readable cases, including unannotated ones.
        errors: The findings that stop training.
    """

    datasets: list[Dataset]
    samples: list[Sample]
    errors: list[Finding]

    @classmethod
    def from_directories(cls, roots: Sequence[str | Path], accept_predictions: bool = False, **options: Any) -> Audit:
        """Audit `roots`, each of which is a dataset or holds several public ones. See `load_dataset` for the rest."""
        audit = cls([], [], [])
        for root in map(require_directory, roots):
            directories = find_dataset_directories(root)
            for directory in directories:
                audit._add_dataset(directory, accept_predictions=accept_predictions, **options)
            if len(directories) > 1 and audit.datasets:
                outside = [path for path in list_files(root) if set(directories).isdisjoint(path.parents)]
                if outside:
                    note = f"{len(outside)} files in {root}, such as {outside[0].name}, are in no dataset."
                    audit.datasets[-1].notes.append(note)
        if not audit.samples and len(audit.errors) == 1:
            raise InputError(audit.errors[0].detail)
        return audit

    @cached_property
    def groups(self) -> Groups:
        """The groups of `samples`."""
        return find_groups(self.samples)

    @cached_property
    def duplicate_sets(self) -> list[list[Sample]]:
        """The sets of two or more samples that are joined by their pixels alone."""
        sets: dict[int, list[Sample]] = {}
        roots = find_component_roots(len(self.samples), collect_signatures(self.samples).find_duplicates().tolist())
        for root, sample in zip(roots, self.samples, strict=True):
            sets.setdefault(root, []).append(sample)
        return [members for members in sets.values() if len(members) > 1]

    def list_findings(self) -> list[Finding]:
        """Return the errors, followed by notes, duplicate conflicts, mask warnings and unused files."""
        findings = [Finding(dataset.name, "note", note) for dataset in self.datasets for note in dataset.notes]
        for members in self.duplicate_sets:
            names = ", ".join(f"{sample.case.id} [{get_display_label(sample)}]" for sample in members)
            findings += [Finding(members[0].case.dataset, kind, names) for kind in find_duplicate_conflicts(members)]
        for dataset in self.datasets:
            name = dataset.name
            warnings = group_by_mask_warning([sample for sample in self.samples if sample.case.dataset == name])
            findings += [Finding(name, warning, case_id) for warning, ids in warnings.items() for case_id in ids]
            findings += [Finding(name, UNANNOTATED, case.id) for case in dataset.unannotated_cases]
            findings += [
                Finding(name, f"not used: {reason}", path.name) for path, reason in dataset.excluded_files.items()
            ]
        return self.errors + findings

    def estimate_image_split_leak(self, dataset: Dataset) -> float:
        """Return the mean fraction of test lesion images whose group also trains, under the papers' split by image."""
        indices = [index for index, sample in enumerate(self.samples) if sample.case.dataset == dataset.name]
        samples, groups = [self.samples[index] for index in indices], np.array(self.groups.names)[indices]
        has_lesion = np.array([sample.has_lesion for sample in samples], bool)
        if has_lesion.sum() < 3:
            return float("nan")
        fractions = []
        for seed in range(LEAK_SEEDS):
            subsets = np.array(PAPER_SPLIT.assign_subsets(samples, groups.tolist(), seed))
            fractions.append(np.isin(groups[has_lesion & (subsets == TEST)], groups[subsets == TRAIN]).mean())
        return float(np.mean(fractions))

    def _add_dataset(self, directory: Path, **options: Any) -> None:
        try:
            dataset = load_dataset(directory, strict=False, beside=self.datasets, **options)
        except InputError as error:
            self.errors.append(Finding(directory.name, "error", str(error)))
            return
        self.datasets.append(dataset)
        self.samples += read_samples(dataset, strict=False, annotated_only=False)
        self.errors += [Finding(dataset.name, "error", problem) for problem in dataset.problems]


def get_display_label(sample: Sample) -> str:
    """Return the sample's label or, without one, `lesion`, `normal` or `unannotated`."""
    if not sample.case.is_annotated:
        return UNANNOTATED
    return sample.case.label or (LESION if sample.has_lesion else NORMAL)


def find_duplicate_conflicts(members: Sequence[Sample]) -> list[str]:
    """Return a description of each way in which the duplicates `members` disagree."""
    cases = [sample.case for sample in members]
    lesion_flags = {sample.has_lesion for sample in members if sample.case.is_annotated}
    labels = {case.label for case in cases if case.label}
    patients = {(case.dataset, normalize_identifier(case.patient)) for case in cases if case.patient}
    counts = {
        "duplicates with conflicting labels": max(len(lesion_flags), len(labels)),
        "duplicates under different patients": len(patients),
        "duplicates across datasets": len({case.dataset for case in cases}),
    }
    return [description for description, count in counts.items() if count > 1]


def compute_mask_agreement(members: Sequence[Sample]) -> list[float]:
    """Return the Dice between the masks of pairs of duplicates with lesions, over their aligned overlap."""
    samples = [sample for sample in members if sample.has_lesion]
    pairs = (pair for offset in range(1, len(samples)) for pair in zip(samples, samples[offset:], strict=False))
    scores = (_compute_aligned_dice(*pair) for pair in islice(pairs, MAX_PAIRS_PER_IMAGE * len(samples)))
    return [score for score in scores if score is not None]


def measure_lesion_sizes(sample: Sample) -> list[float]:
    """Return the longer side of each lesion's box, in mm if the case has a spacing and otherwise in pixels."""
    regions, lesion_ids = sample.decode_ground_truth().regions, range(1, sample.n_lesions + 1)
    return [measure_longer_side(regions == lesion_id, sample.case.spacing) for lesion_id in lesion_ids]


def _compute_aligned_dice(source: Sample, target: Sample) -> float | None:
    warp: np.ndarray | None = np.eye(2, 3)
    if source.pixel_digest != target.pixel_digest:
        warp = estimate_alignment(source.signature, source.shape, target.signature, target.shape)
    if warp is None:
        return None
    # After the warp, 0 is outside the source image, 1 is background and 2 is lesion.
    codes = (source.decode_ground_truth().regions > 0).astype(np.uint8) + 1
    warped = cv2.warpAffine(codes, warp, target.shape[::-1], flags=cv2.INTER_NEAREST)
    first, second = warped == 2, (target.decode_ground_truth().regions > 0) & (warped > 0)
    total = first.sum() + second.sum()
    return float(2 * (first & second).sum() / total) if total else None
