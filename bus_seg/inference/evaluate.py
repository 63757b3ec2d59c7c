"""`bus-seg evaluate`: scoring of a model on datasets, excluding the cases that overlap with its training data."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from bus_seg.core.case import LESION, PATHOLOGIES, Dataset
from bus_seg.core.errors import InputError
from bus_seg.datasets.layouts import load_dataset
from bus_seg.datasets.samples import compute_fingerprint
from bus_seg.evaluation.external import ExternalTestSet
from bus_seg.evaluation.results import RESULT_FILES, EvaluationResults
from bus_seg.inference.predictor import Predictor
from bus_seg.inference.runs import PRETRAINED, is_pretrained, load_training_index, resolve_run
from bus_seg.storage.digests import compute_digest, drop_none_values
from bus_seg.storage.outputs import OutputDirectory

log = logging.getLogger(__name__)


def evaluate(
    run: str | Path,
    folders: Sequence[str | Path],
    out: str | Path | None = None,
    trust: bool = False,
    confidence: float | None = None,
    same_patients: bool | None = None,
    keep_columns: Sequence[str] = (),
    accept_predictions: bool = False,
    **annotation_options: Any,
) -> dict[str, Any]:
    """Score a model on datasets, write the result files, and return the summary.

    Args:
        run: See `Predictor.load`.
        folders: Dataset directories.
        out: Output directory. By default it is named by the scored data, and lies under `evaluations/` in the run,
            or for `pretrained` in the working directory.
        trust: See `Predictor.load`.
        confidence: See `Predictor.load`.
        same_patients: Whether a patient id of the model's training data is the same person in these datasets.
        keep_columns: Manifest columns to copy into cases.csv, besides the clinical ones.
        accept_predictions: See `load_dataset`.
        annotation_options: `empty_is_normal`, `lesions` and `masks`; see `load_dataset`.
    """
    predictor = Predictor.load(run, trust, confidence=confidence)
    card, datasets = predictor.card, list[Dataset]()
    if out:  # An output directory that cannot be used is reported before the datasets are read.
        OutputDirectory(out, "scores", RESULT_FILES)
    # The model's `lesions` names classes, which apply to any dataset. Its other options describe its own files.
    custom_classes = None if set(card.classes) <= {LESION, *PATHOLOGIES} else list(card.classes)
    model_options = {"lesions": card.origin.get("annotation_options", {}).get("lesions") or custom_classes}
    annotation_options = drop_none_values(model_options | drop_none_values(annotation_options))
    options = {"values": card.mask_values, "accept_predictions": accept_predictions, **annotation_options}
    for directory in folders:
        datasets.append(load_dataset(directory, beside=datasets, **options))
    index = load_training_index(run)
    test_sets = [ExternalTestSet.from_dataset(dataset, card.classes, index, same_patients) for dataset in datasets]
    if not any(test_set.included_indices for test_set in test_sets):
        raise InputError(f"{folders[0]}: every image or its patient is in the model's training data. Give other data.")
    metadata = {**card.origin, "kind": "evaluation", **card.thresholds}
    metadata |= {"accept_predictions": accept_predictions, "annotation_options": annotation_options}
    if confidence is not None:
        metadata |= {"model": f"{card.origin['model']} at {confidence:g}", "threshold_rule": "given"}
    root, name = resolve_run(run), _format_result_name(test_sets, metadata["model"], confidence)
    parent = Path("evaluations", PRETRAINED) if is_pretrained(root) else root / "evaluations"
    output = OutputDirectory(out or parent / name, "scores", RESULT_FILES)
    results = EvaluationResults(card.classes, keep_columns)
    for test_set in test_sets:
        test_set.score(predictor, results)
    summary = results.build_summary(metadata)
    output.replace(results.encode_files(summary))
    if not out:
        log.info("Wrote %s", output.path)
    return summary


def _format_result_name(test_sets: Sequence[ExternalTestSet], model_name: str, confidence: float | None) -> str:
    """Return a directory name that differs whenever the model, the data or the scored cases differ."""
    scored_data = [(compute_fingerprint(test_set.samples), test_set.included_indices) for test_set in test_sets]
    name = "+".join(test_set.dataset.name for test_set in test_sets)
    threshold = "" if confidence is None else f"-at-{confidence:g}"
    return f"{name}{threshold}-{compute_digest([model_name, confidence, scored_data])[:8]}"
