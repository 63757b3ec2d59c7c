"""Scoring of a dataset that a model was not split from, excluding the cases that overlap with its training data."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from bus_seg.core.case import Dataset
from bus_seg.datasets.groups import Groups, find_groups
from bus_seg.datasets.samples import Sample, check_classes, read_samples
from bus_seg.datasets.subsets import EXTERNAL
from bus_seg.datasets.training_index import TrainingIndex
from bus_seg.evaluation.predictions import StreamPredictor
from bus_seg.evaluation.results import EvaluationResults

if TYPE_CHECKING:
    from bus_seg.data.cache import ImageCache

HELD_OUT = "held_out"

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ExternalTestSet:
    """Holds a dataset to score, and the result of its overlap check.

    Args:
        dataset: Dataset to score.
        samples: All of its samples, including the unannotated ones.
        groups: Patient and duplicate groups of `samples`.
        included_indices: Indices of the annotated samples whose group does not overlap with the training data.
        overlap_checked: Whether `images` and `patients` could be checked against all of the training data.
        split: `HELD_OUT` if the dataset is the training dataset, a part of it or a superset, and otherwise `EXTERNAL`.
    """

    dataset: Dataset
    samples: list[Sample]
    groups: Groups
    included_indices: list[int]
    overlap_checked: dict[str, bool]
    split: str

    @classmethod
    def from_dataset(
        cls, dataset: Dataset, classes: Sequence[str], index: TrainingIndex, same_patients: bool | None
    ) -> ExternalTestSet:
        """Read and group a dataset, and check it against a model's training data.

        Args:
            dataset: Dataset to score.
            classes: Class names of the model.
            index: Index of the model's training and validation data.
            same_patients: Whether a patient id in `index` is the same person in `dataset`. With None, such an id
                is an error.
        """
        samples = read_samples(dataset, annotated_only=False)
        check_classes(samples, classes)
        groups = find_groups(samples)
        overlap = index.find_overlap(samples, groups.names, same_patients)
        included_indices = [
            position
            for position, (sample, group) in enumerate(zip(samples, groups.names, strict=True))
            if sample.case.is_annotated and group not in overlap.groups
        ]
        # A few copied images do not make a dataset the model's own.
        is_source = overlap.source_count > min(len(samples), len(index.signatures.pixel_digests)) / 2
        return cls(dataset, samples, groups, included_indices, overlap.checked, HELD_OUT if is_source else EXTERNAL)

    def score(
        self, predictor: StreamPredictor, results: EvaluationResults, cache_type: type[ImageCache] | None = None
    ) -> None:
        """Score the included samples and add them and the dataset's summary to `results`.

        Args:
            predictor: Model to apply.
            results: Results to add to.
            cache_type: Class with which to cache the preprocessed images, so that later jobs need not read them.
        """
        name, annotated = self.dataset.name, [sample for sample in self.samples if sample.case.is_annotated]
        excluded_count = len(annotated) - len(self.included_indices)
        if excluded_count:
            log.info(
                "%s: %d images excluded, whose patient or duplicate is in the training data.", name, excluded_count
            )
        cache = cache_type(annotated, predictor.card.preprocess) if cache_type and self.included_indices else None
        results.score_samples(
            predictor,
            [self.samples[index] for index in self.included_indices],
            [{"split": self.split, "group": self.groups.names[index]} for index in self.included_indices],
            cache,
        )
        results.summarize_dataset(
            self.dataset,
            self.samples,
            split=self.split,
            n_left_out=excluded_count,
            overlap_checked=self.overlap_checked,
            **self.groups.summarize_dataset(name),
        )
