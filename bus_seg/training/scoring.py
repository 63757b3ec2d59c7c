"""Scoring of a trained 2D run on its test subset, and logging of its scores."""

import logging
from typing import Any

from bus_seg.data.datamodule import LesionDataModule
from bus_seg.datasets.splits import find_leaked_cases
from bus_seg.datasets.subsets import TEST
from bus_seg.evaluation.results import EvaluationResults
from bus_seg.inference.predictor import Predictor

log = logging.getLogger(__name__)


def score_test_subset(predictor: Predictor, data: LesionDataModule, results: EvaluationResults, **fields: Any) -> None:
    """Add the test cases of each training dataset to `results`.

    Args:
        predictor: The model with its thresholds.
        data: The DataModule whose split defines the test subset.
        results: Receives the scores.
        **fields: Additional fields for each dataset's summary.
    """
    cohort = data.cohort
    is_leaked, indices = find_leaked_cases(cohort.groups.names, cohort.subsets), cohort.get_indices(TEST)
    columns = [{"split": TEST, "group": cohort.groups.names[index], "leaked": is_leaked[index]} for index in indices]
    results.score_samples(predictor, [cohort.samples[index] for index in indices], columns, data.cache)
    for dataset in data.datasets:
        samples = [sample for sample in cohort.samples if sample.case.dataset == dataset.name]
        leak_count = sum(is_leaked[index] for index in indices if cohort.samples[index].case.dataset == dataset.name)
        grouping = cohort.groups.summarize_dataset(dataset.name)
        results.summarize_dataset(dataset, samples, split=TEST, n_leaked=leak_count, **grouping, **fields)


def log_dice(summary: dict[str, Any]) -> None:
    """Log a run's Dice on the validation subset and on each scored dataset."""
    scores = {name: facts["dice"] for name, facts in summary["datasets"].items() if facts["n_lesion"]}
    pairs = [("validation", summary["val_dice"]), *scores.items()]
    log.info("  Dice: %s", ", ".join(f"{name} {dice:.3f}" for name, dice in pairs))
