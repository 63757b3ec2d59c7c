"""Datasets that have been checked, grouped and split."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from bus_seg.core.case import CheckedCase, Dataset
from bus_seg.datasets.groups import Groups, collect_signatures, find_groups
from bus_seg.datasets.samples import Sample, read_samples
from bus_seg.datasets.splits import Split, write_split
from bus_seg.datasets.subsets import EXTERNAL, TEST, TRAIN, VAL
from bus_seg.datasets.training_index import TrainingIndex


@dataclass(frozen=True)
class SplitCohort[Item: CheckedCase]:
    """Images or volumes, each with its group and its subset.

    Attributes:
        samples: The checked cases.
        groups: Their groups.
        subsets: The subset of each sample. Unannotated ones are `unused`.
    """

    samples: list[Item]
    groups: Groups
    subsets: list[str]

    def get_indices(self, *subsets: str) -> list[int]:
        """Return the indices of the samples in any of `subsets`."""
        return [index for index, subset in enumerate(self.subsets) if subset in subsets]

    def select(self, *subsets: str) -> list[Item]:
        """Return the samples in any of `subsets`."""
        return [self.samples[index] for index in self.get_indices(*subsets)]

    def write_split(self, path: Path) -> None:
        """Write split.csv to `path`."""
        write_split(path, self.samples, self.groups.names, self.subsets)


@dataclass(frozen=True)
class Cohort(SplitCohort[Sample]):
    """The 2D samples of a run.

    Attributes:
        overlap_checked: See `Overlap.checked`. It refers to the base model, and is all True without one.
    """

    overlap_checked: dict[str, bool] = field(default_factory=lambda: {"images": True, "patients": True})

    @classmethod
    def from_datasets(
        cls,
        datasets: Sequence[Dataset],
        split: Split,
        seed: int = 0,
        fold: int = 0,
        same_patients: bool | None = None,
        base_index: TrainingIndex | None = None,
    ) -> Cohort:
        """Read, group and split `datasets` together.

        Args:
            datasets: The training datasets.
            split: How to split them.
            seed: Seed of the split, unless `split.seed` is set.
            fold: The test fold, if `split.folds` is set.
            same_patients: See `TrainingIndex.find_overlap`. Unless False, shared ids also join across `datasets`.
            base_index: The training data of a base model. Groups that overlap it are never held out.
        """
        samples = [sample for dataset in datasets for sample in read_samples(dataset, annotated_only=False)]
        # A 2D run has one test subset, whatever the dataset calls its held-out cases.
        samples = [
            replace(sample, case=replace(sample.case, subset=TEST)) if sample.case.subset == EXTERNAL else sample
            for sample in samples
        ]
        groups = find_groups(samples, same_patients is not False)
        overlap = base_index.find_overlap(samples, groups.names, same_patients) if base_index else None
        subsets = split.assign_subsets(samples, groups.names, seed, fold, overlap.groups if overlap else ())
        cohort = cls(samples, groups, [TEST if subset == EXTERNAL else subset for subset in subsets])
        return replace(cohort, overlap_checked=overlap.checked) if overlap else cohort

    def build_training_index(self) -> TrainingIndex:
        """Return the index of all groups that have a training or validation sample."""
        used_groups = {self.groups.names[index] for index in self.get_indices(TRAIN, VAL)}
        members = zip(self.samples, self.groups.names, self.subsets, strict=True)
        index = TrainingIndex.from_samples(
            [sample for sample, group, subset in members if group in used_groups and subset != TEST]
        )
        superset = collect_signatures(self.samples)
        held_out = frozenset(superset.pixel_digests.tolist()).difference(index.signatures.pixel_digests.tolist())
        return replace(index, held_out_digests=held_out, superset=superset)
