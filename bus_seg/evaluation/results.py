"""Accumulation of scored cases into the results of a run, `evaluate` or `score`."""

import math
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from itertools import chain, count
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple
from zipfile import ZipFile

import numpy as np

from bus_seg.core.case import Case, Dataset
from bus_seg.core.prediction import Prediction
from bus_seg.datasets.audit import get_display_label
from bus_seg.datasets.case_table import CLINICAL_COLUMNS
from bus_seg.datasets.group_keys import normalize_identifier
from bus_seg.datasets.samples import Sample, compute_fingerprint
from bus_seg.datasets.subsets import TEST
from bus_seg.evaluation.predictions import StreamPredictor, map_predictions
from bus_seg.evaluation.result_files import Rows, encode_result_files
from bus_seg.io.masks import encode_mask
from bus_seg.io.tables import normalize_column_name, read_result_rows
from bus_seg.metrics.evaluator import CaseScore, score_case, summarize_scores
from bus_seg.storage.run_directory import FORMAT_VERSION, RunDirectory, read_versioned_json

if TYPE_CHECKING:
    from bus_seg.data.cache import ImageCache

RESULT_FILES = ("cases.csv", "matches.csv", "masks.zip", "summary.json")
MATCH_COLUMNS = ("dataset", "id", "class", "score", "hit")


class CaseResult(NamedTuple):
    """Holds the scores of one case and its predicted mask as a PNG file."""

    score: CaseScore
    mask_name: str
    mask_png: bytes


class EvaluationResults:
    """Collects scored cases and encodes the result files.

    Args:
        classes: Class names, in the order of their numbers from 1.
        keep_columns: Manifest columns to copy into cases.csv besides `CLINICAL_COLUMNS`. All other columns are
            dropped, since they may identify the patient.
    """

    def __init__(self, classes: Sequence[str], keep_columns: Sequence[str] = ()) -> None:
        self.classes, self.columns = classes, {*CLINICAL_COLUMNS, *map(normalize_column_name, keep_columns)}
        self.cases: list[CaseResult] = []
        self.datasets: dict[str, dict[str, Any]] = {}

    def score_prediction(self, sample: Sample, prediction: Prediction, columns: Mapping[str, Any]) -> CaseResult:
        """Score one prediction without adding it to `cases`, which is thread-safe.

        Args:
            sample: Sample with the ground truth.
            prediction: Prediction at the size of the sample's image.
            columns: Further cells of the case's row, at least `split` and `group`.
        """
        extra = {name: cell for name, cell in sample.case.extra.items() if name in self.columns}
        case, ground_truth = replace(sample.case, extra=extra), sample.decode_ground_truth()
        score = score_case(case, ground_truth, prediction, self.classes, **columns)
        return CaseResult(score, f"{case.key}_mask.png", encode_mask(prediction.mask, len(self.classes)))

    def score_samples(
        self,
        predictor: StreamPredictor,
        samples: Sequence[Sample],
        columns: Sequence[Mapping[str, Any]],
        cache: ImageCache | None = None,
    ) -> None:
        """Predict and score `samples`, and add them to `cases`.

        Args:
            predictor: Model to apply.
            samples: Annotated samples.
            columns: For each sample, further cells of its row, at least `split` and `group`.
            cache: Cache of preprocessed images, which saves reading those files again.
        """
        columns_by_sample = dict(zip(samples, columns, strict=True))

        def score(sample: Sample, prediction: Prediction) -> CaseResult:
            return self.score_prediction(sample, prediction, columns_by_sample[sample])

        self.cases += map_predictions(predictor, samples, score, cache, include_rejected=True)

    def summarize_dataset(self, dataset: Dataset, samples: Sequence[Sample], **fields: Any) -> None:
        """Add the summary of a dataset whose cases have been scored to `datasets`.

        Args:
            dataset: Dataset to summarize.
            samples: All of its samples, whether they were scored or not.
            fields: Further fields of the summary, at least `split`.
        """
        scores = [case.score for case in self.cases if case.score.row["dataset"] == dataset.name]
        annotated = [sample for sample in samples if sample.case.is_annotated]
        patients = {normalize_identifier(sample.case.patient) for sample in annotated if sample.case.patient}
        optional = {"published": dict(dataset.published_counts), "age": _summarize_ages([s.case for s in annotated])}
        self.datasets[dataset.name] = {
            **summarize_scores(scores, self.classes),
            "n_groups": len({score.row["group"] for score in scores if score.row["true_lesions"]}),
            **fields,
            "fingerprint": compute_fingerprint(samples),
            "n_images": len(annotated),
            "n_not_outlined": len(dataset.cases) + len(dataset.unannotated_cases) - len(annotated),
            "labels": dict(Counter(map(get_display_label, annotated))),
            "n_patients": len(patients) or None,
            **{name: value for name, value in optional.items() if value},
            "simulated": dataset.is_simulated,
            "root": str(dataset.root),
        }

    def build_summary(self, metadata: Mapping[str, Any]) -> dict[str, Any]:
        """Return the content of summary.json, including `metadata`.

        The top-level scores are those of the test split if there is one, and otherwise those of all cases.
        """
        scores = [case.score for case in self.cases]
        return {
            "format_version": FORMAT_VERSION,
            **summarize_scores([score for score in scores if score.row["split"] == TEST] or scores, self.classes),
            "classes": list(self.classes),
            **metadata,
            "datasets": self.datasets,
        }

    def encode_files(self, summary: Mapping[str, Any]) -> dict[str, bytes]:
        """Return the content of the `RESULT_FILES`, given the result of `build_summary`."""
        return self._encode_after([], [], {}, summary)

    def merge_with_saved(self, directory: RunDirectory) -> dict[str, bytes]:
        """Return the content of the `RESULT_FILES` of `directory` with these datasets added.

        A saved dataset with the name of a new one is replaced if their fingerprints are equal, and is otherwise
        kept under a longer name.
        """
        summary = read_versioned_json(directory.summary)
        new_names = self._rename_saved_datasets(summary["datasets"])
        cases, matches = (
            [_rename_row(row, new_names) for row in read_result_rows(path) if row["dataset"] in new_names]
            for path in (directory.cases, directory.matches)
        )
        with ZipFile(directory.masks) as archive:
            masks = {
                _rename_key(name, new_names): archive.read(name)
                for name in archive.namelist()
                if name.rpartition("/")[0] in new_names
            }
        datasets = {new_name: summary["datasets"][name] for name, new_name in new_names.items()} | self.datasets
        return self._encode_after(cases, matches, masks, summary | {"datasets": datasets})

    def _rename_saved_datasets(self, saved: Mapping[str, Mapping[str, Any]]) -> dict[str, str]:
        """Return the new name of each saved dataset that is kept."""
        new_names: dict[str, str] = {}
        for name, dataset in saved.items():
            if name not in self.datasets:
                new_names[name] = name
            elif dataset["fingerprint"] != self.datasets[name]["fingerprint"]:
                parent, new_parent = (Path(summary["root"]).parent.name for summary in (dataset, self.datasets[name]))
                longer_name = f"{parent}-{name}" if parent != new_parent else f"{name}-{dataset['fingerprint'][:6]}"
                new_names[name] = _make_unique(longer_name, {*saved, *self.datasets, *new_names.values()})
        return new_names

    def _encode_after(
        self, saved_cases: Rows, saved_matches: Rows, saved_masks: dict[str, bytes], summary: Mapping[str, Any]
    ) -> dict[str, bytes]:
        cases = [*saved_cases, *(case.score.row for case in self.cases)]
        matches = [*saved_matches, *(row for case in self.cases for row in _build_match_rows(case.score))]
        masks = saved_masks | {case.mask_name: case.mask_png for case in self.cases}
        return encode_result_files({"cases.csv": cases, "matches.csv": (matches, MATCH_COLUMNS)}, summary, masks)


def _build_match_rows(case: CaseScore) -> list[dict[str, Any]]:
    return [
        {
            "dataset": case.row["dataset"],
            "id": case.row["id"],
            "class": int(class_id),
            "score": round(score, 5),
            "hit": int(is_hit),
            "pixels": pixel_count,
            "shared": true_pixel_count,
        }
        for (class_id, score, is_hit), (pixel_count, true_pixel_count) in zip(
            case.matches.tolist(), case.added_pixels.tolist(), strict=True
        )
    ]


def _summarize_ages(cases: Sequence[Case]) -> dict[str, float]:
    """Return statistics of the numeric `age` cells, with one value for each patient, or else for each image."""
    ages = {}
    for case in cases:
        cell = case.extra.get("age", "").replace(",", ".")
        if cell.replace(".", "", 1).isdecimal() and math.isfinite(age := float(cell)):
            ages[("patient", normalize_identifier(case.patient)) if case.patient else ("image", case.id)] = age
    if not ages:
        return {}
    quantiles = np.quantile(list(ages.values()), [0, 0.25, 0.5, 0.75, 1]).tolist()
    return {"count": len(ages), **dict(zip(("min", "q1", "median", "q3", "max"), quantiles, strict=True))}


def _make_unique(name: str, taken: Collection[str]) -> str:
    return next(option for option in chain([name], (f"{name}-{n}" for n in count(2))) if option not in taken)


def _rename_key(key: str, new_names: Mapping[str, str]) -> str:
    """Rename the dataset in a key of the form dataset/id."""
    dataset, separator, case_id = key.rpartition("/")
    return f"{new_names.get(dataset, dataset)}{separator}{case_id}"


def _rename_row(row: Mapping[str, str], new_names: Mapping[str, str]) -> dict[str, str]:
    group = {"group": _rename_key(row["group"], new_names)} if "group" in row else {}
    return {**row, "dataset": new_names[row["dataset"]], **group}
