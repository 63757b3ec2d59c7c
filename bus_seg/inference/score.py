"""`bus-seg score`: scoring of any tool's masks with the evaluator that scores runs."""

import logging
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from bus_seg.core.errors import InputError
from bus_seg.core.prediction import Prediction
from bus_seg.datasets.groups import find_groups, join_groups
from bus_seg.datasets.splits import read_subsets
from bus_seg.datasets.subsets import TEST
from bus_seg.evaluation.ground_truth import load_ground_truth
from bus_seg.evaluation.results import RESULT_FILES, CaseResult, EvaluationResults
from bus_seg.evaluation.saved_predictions import find_prediction_sources
from bus_seg.io.annotations.options import AnnotationOptions
from bus_seg.io.annotations.rasterize import read_ground_truth
from bus_seg.io.files import require_directory
from bus_seg.storage.digests import drop_none_values
from bus_seg.storage.outputs import OutputDirectory
from bus_seg.utils.progress import map_in_threads

log = logging.getLogger(__name__)


def score(
    truth: str | Path,
    predictions: str | Path,
    out: str | Path,
    split: str | Path | None = None,
    model: str | None = None,
    trained_on: str | None = None,
    seed: int = 0,
    keep_columns: Sequence[str] = (),
    accept_predictions: bool = False,
    **annotation_options: Any,
) -> dict[str, Any]:
    """Score saved predictions, write the result files, and return the summary.

    Args:
        truth: Ground truth: a dataset, or a directory of annotations without their images.
        predictions: Directory of annotations in any supported format, or of probability maps.
        out: Output directory.
        split: Split table, of which only the test cases are scored.
        model: Model name in reports; by default the name of `predictions`.
        trained_on: Training dataset name in reports.
        seed: Seed in reports.
        keep_columns: Manifest columns to copy into cases.csv, besides the clinical ones.
        accept_predictions: See `load_dataset`.
        annotation_options: `empty_is_normal`, `lesions` and `masks`, for `truth`; see `load_dataset`.
    """
    output, directory = OutputDirectory(out, "scores", RESULT_FILES), require_directory(predictions)
    annotation_options = drop_none_values(annotation_options)
    options = AnnotationOptions(accept_predictions=accept_predictions, **annotation_options)
    dataset, samples = load_ground_truth(require_directory(truth), options)
    cases, has_images = [sample.case for sample in samples], any(sample.signature.size for sample in samples)
    subsets = read_subsets(Path(split), cases) if split else [TEST] * len(cases)
    test_indices = [index for index, subset in enumerate(subsets) if subset == TEST and cases[index].is_annotated]
    if not test_indices:
        raise InputError(f"{split or truth}: has no annotated test case. Give one that has.")
    groups = find_groups(samples) if has_images else join_groups(cases)
    sources = find_prediction_sources(directory, dataset, [cases[index] for index in test_indices], has_images, options)
    results, ids_by_warning = EvaluationResults(dataset.classes, keep_columns), defaultdict(list)

    def score_index(index: int) -> tuple[CaseResult, list[str]]:
        annotation, warnings = read_ground_truth(sources[cases[index].id], cases[index].image, samples[index].shape)
        labels = annotation.to_label_map(dataset.classes)
        prediction = Prediction.from_labels(labels * (labels <= len(dataset.classes)))
        columns = {"split": TEST, "group": groups.names[index]}
        return results.score_prediction(samples[index], prediction, columns), warnings

    for result, warnings in map_in_threads(score_index, test_indices, "Scoring"):
        results.cases.append(result)
        for warning in warnings:
            ids_by_warning[warning].append(result.score.row["id"])
    for warning, ids in ids_by_warning.items():
        log.warning("%d predictions, such as that of %r, have %s.", len(ids), ids[0], warning)
    results.summarize_dataset(dataset, samples, split=TEST, **groups.summarize_dataset(dataset.name))
    summary = results.build_summary(
        {
            "kind": "score",
            "model": model or directory.resolve().name,
            "trained_on": trained_on or "unknown",
            "seed": seed,
            "accept_predictions": accept_predictions,
            "annotation_options": annotation_options,
        }
    )
    output.replace(results.encode_files(summary))
    return summary
