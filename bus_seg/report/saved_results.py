"""Result directories, and lazy access to their files."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import pandas as pd

from bus_seg.datasets.subsets import TEST
from bus_seg.io.files import require_directory, walk_directory
from bus_seg.io.tables import read_result_table
from bus_seg.storage.files import recover_transaction
from bus_seg.storage.run_directory import BASE_MODEL_KIND, DETECTION_KIND, RunDirectory, read_versioned_json

RUN_KIND, SCORE_KIND = "run", "score"
UNKNOWN_DATASET = "unknown"
NUMERIC_CASE_COLUMNS = (
    *("dice", "iou", "precision", "recall", "hd95", "nsd", "size", "doubt", "malignancy"),
    *("true_lesions", "found_lesions", "false_lesions", "true_pixels", "predicted_pixels"),
)


@dataclass(eq=False)
class SavedResult:
    """A finished run, or the output of `evaluate`, `score` or `froc`.

    Args:
        directory: Where its files are.
        summary: The content of summary.json, migrated to the current format.
    """

    directory: RunDirectory
    summary: dict[str, Any]

    @property
    def kind(self) -> str:
        """One of "run", "evaluation", "score", `BASE_MODEL_KIND` and `DETECTION_KIND`."""
        return self.summary["kind"]

    @property
    def seed(self) -> int:
        """The training seed."""
        return self.summary.get("seed") or 0

    @property
    def fold(self) -> int:
        """The fold index, which is 0 without k-fold."""
        return self.summary.get("fold") or 0

    @property
    def settings(self) -> dict[str, Any]:
        """The resolved training settings. They are empty for a model that `bus-seg train` did not train."""
        return self.summary.get("settings", {})

    @property
    def is_tested(self) -> bool:
        """False for a run that stopped after validation, such as a trial of a hyperparameter search."""
        return bool(self.summary.get("splits" if self.kind == DETECTION_KIND else "datasets"))

    @cached_property
    def datasets(self) -> list[DatasetResult]:
        """The 2D datasets of which at least one image was scored."""
        datasets = self.summary.get("datasets") or {}
        return [DatasetResult(self, key) for key, facts in datasets.items() if facts["n_lesion"] + facts["n_normal"]]

    @cached_property
    def cases(self) -> pd.DataFrame:
        """The rows of a 2D result's cases.csv."""
        # The copy stores all columns of one type in one array, which makes selecting rows several times faster.
        return read_result_table(self.directory.cases, NUMERIC_CASE_COLUMNS).copy()

    @cached_property
    def matches(self) -> pd.DataFrame:
        """The rows of a 2D result's matches.csv."""
        return read_result_table(self.directory.matches, ["class", "score", "hit", "pixels", "shared"])

    @cached_property
    def history(self) -> pd.DataFrame | None:
        """The rows of history.csv, or None if the result has no such file."""
        return pd.read_csv(self.directory.history) if self.directory.history.is_file() else None


@dataclass(eq=False)
class DatasetResult:
    """The part of a `result` that concerns the dataset `key` of its summary."""

    result: SavedResult
    key: str

    @property
    def facts(self) -> dict[str, Any]:
        """The dataset's scores and counts in the summary."""
        return self.result.summary["datasets"][self.key]

    @property
    def is_test_subset(self) -> bool:
        """Whether the cases are the test subset of a run's own split."""
        return self.result.kind in (RUN_KIND, BASE_MODEL_KIND) and self.facts["split"] == TEST

    @property
    def is_external(self) -> bool:
        """Whether the data is recorded to be other than the model's training dataset. Names are no evidence."""
        summary = self.result.summary
        training_fingerprints = {summary.get("fingerprint"), *(summary.get("fingerprints") or {}).values()}
        if self.facts["split"] != "external" or self.facts["fingerprint"] in training_fingerprints:
            return False
        # Formats 1 and 2 record only the joint fingerprint of combined training datasets.
        is_combined = "fingerprints" not in summary and self.key in summary["trained_on"].split("+")
        return not (is_combined and "+" in summary["trained_on"] and self.facts.get("n_left_out"))

    @property
    def unchecked_overlap(self) -> str | None:
        """What could not be compared with the training data: "images and patients", one of them, or None."""
        summary = self.result.summary
        checked = self.facts.get("overlap_checked", summary.get("overlap_checked"))
        if checked is None:
            checked = self.result.kind != SCORE_KIND and summary["trained_on"] != UNKNOWN_DATASET
        if not isinstance(checked, dict):
            checked = {"images": checked, "patients": checked}
        return " and ".join(name for name in ("images", "patients") if not checked[name]) or None

    def select_rows(self, table: pd.DataFrame) -> pd.DataFrame:
        """Return this dataset's rows of the result's `cases` or `matches`."""
        return table[table["dataset"].to_numpy() == self.key]


def find_results(roots: Sequence[str | Path]) -> list[SavedResult]:
    """Return the finished results in or under the directories `roots`: runs first, then in path order."""
    paths = {
        path.resolve()
        for root in roots
        for path, names in walk_directory(require_directory(root))
        if "job.json" in names or {"summary.json", "cases.csv"} <= set(names)
    }
    results = []
    for directory in map(RunDirectory, sorted(paths)):
        recover_transaction(directory.path)
        if directory.is_finished:
            results.append(SavedResult(directory, read_versioned_json(directory.summary)))
    return sorted(results, key=lambda result: result.kind != RUN_KIND)
