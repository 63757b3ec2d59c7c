"""Saved results of 3D detection."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from bus_seg.io.tables import read_result_table
from bus_seg.metrics.froc import ALL_STAGES, FALSE_POSITIVE, OPERATING_RATE, Froc
from bus_seg.report.aggregation import group_by
from bus_seg.report.saved_results import SavedResult
from bus_seg.report.study import Study
from bus_seg.storage.run_directory import DETECTION_KIND

SUBSET_TITLES = {"test": "test volumes", "external": "external volumes"}
SMALL_LESION_MM, SIZE_BIN_MM = 10, 5


@dataclass(eq=False)
class ScoredVolumes:
    """One `subset` of a `result`, which tables and figures call `name`."""

    result: SavedResult
    subset: str
    name: str

    @property
    def columns(self) -> dict[str, str]:
        """The cells that identify these volumes in a table."""
        summary = self.result.summary
        tested_on = SUBSET_TITLES[self.subset] if self.result.settings else "scored volumes"
        return {
            "Model": self.name,
            "Tested on": f"{tested_on} (simulated)" if summary["simulated"] else tested_on,
            "Rule": summary["rule"],
        }

    @property
    def label(self) -> str:
        """The `columns` as one line."""
        return "{Model}: {Tested on}, {Rule}".format(**self.columns)

    @cached_property
    def volumes(self) -> pd.DataFrame:
        """The subset's rows of cases.csv."""
        cases = read_result_table(self.result.directory.cases, ["true_lesions", "slices"])
        return cases[cases["split"] == self.subset]

    @cached_property
    def matches(self) -> pd.DataFrame:
        """The subset's rows of matches.csv."""
        matches = read_result_table(self.result.directory.matches, ["probability", "lesion"])
        return matches[matches["id"].isin(self.volumes["id"])]

    @cached_property
    def lesions(self) -> pd.DataFrame:
        """The subset's lesions with their volumes' columns, in the order of `Froc.hit_scores`."""
        lesions = read_result_table(self.result.directory.lesions, ["lesion", "size_mm"])
        return lesions.reindex(columns=["id", "lesion", "size_mm", "pathology", "birads"]).merge(self.volumes, on="id")

    @cached_property
    def categories(self) -> dict[str, pd.Series]:
        """Each lesion's category under each attribute. It is missing where the attribute is unknown."""
        sizes = self.lesions["size_mm"].dropna()
        text = self.lesions.reindex(columns=["birads", "pathology", "site"]).astype("string").fillna("")
        size_classes = {True: f"under {SMALL_LESION_MM} mm", False: f"{SMALL_LESION_MM} mm or more"}
        lower_edges = (sizes // SIZE_BIN_MM * SIZE_BIN_MM).astype(int)
        return {
            "BI-RADS": text["birads"].str.extract(r"([0-6])")[0].replace({"4": "4/5", "5": "4/5"}),
            "pathology": text["pathology"].mask(text["pathology"] == ""),
            "site": text["site"].mask(text["site"] == ""),
            "size": (sizes < SMALL_LESION_MM).map(size_classes),
            "size bin": lower_edges.map(lambda edge: f"{edge:3d} to {edge + SIZE_BIN_MM} mm"),  # padded to sort
        }

    @cached_property
    def froc(self) -> Froc:
        """The FROC of all stages together."""
        return self.build_froc(ALL_STAGES)

    @cached_property
    def threshold(self) -> float:
        """A run's threshold is from validation. The output of `froc` has none, so its own curve gives one."""
        summary = self.result.summary
        return summary["threshold"] if "threshold" in summary else self.froc.find_threshold(OPERATING_RATE)

    @cached_property
    def detections(self) -> pd.DataFrame:
        """The matches of all stages that reach the threshold."""
        return self.matches[(self.matches["variant"] == ALL_STAGES) & (self.matches["probability"] >= self.threshold)]

    @property
    def false_positive_count(self) -> int:
        """The number of `detections` that hit no lesion."""
        return int((self.detections["lesion"] == FALSE_POSITIVE).sum())

    @cached_property
    def is_detected(self) -> np.ndarray:
        """Whether each lesion has a hit that reaches the threshold."""
        return self.froc.hit_scores >= self.threshold

    def build_froc(self, variant: str) -> Froc:
        """Return the FROC of one `variant` of matches.csv."""
        tables: list[Any] = [self.lesions, self.matches[self.matches["variant"] == variant]]
        rows = (table.to_dict("records") for table in tables)
        return Froc.from_rows(self.result.summary["rule"], self.volumes["id"].tolist(), *rows)

    def split_froc(self, attribute: str) -> dict[str, Froc]:
        """Return the FROC of each category of `attribute`. Every one counts all false positives."""
        groups = self.lesions.groupby(self.categories[attribute]).indices
        indices = np.arange(len(self.lesions))
        return {str(name): self.froc.select_lesions(np.isin(indices, rows)) for name, rows in groups.items()}


def list_scored_volumes(study: Study) -> list[ScoredVolumes]:
    """Return each subset of each 3D result. Seeds are not pooled, since their joint FROC belongs to no model."""
    results = [result for result in study.results if result.kind == DETECTION_KIND and result.is_tested]
    names = {result: study.labels.variants[result].name for result in results}
    qualifiers = (
        lambda result: f"from {study.labels.get_training_dataset(result).name}",
        lambda result: study.labels.protocols[result],
        lambda result: f"seed {result.seed}",
        lambda result: f"fold {result.fold}",
        lambda result: result.directory.path.name,
        lambda result: "/".join(result.directory.path.parts[-5:-1]),
    )
    for qualify in qualifiers:
        for namesakes in group_by(results, names.__getitem__).values():
            if len(set(map(qualify, namesakes))) > 1:
                names |= {result: f"{names[result]}, {qualify(result)}" for result in namesakes}
    return [ScoredVolumes(result, subset, names[result]) for result in results for subset in result.summary["splits"]]
