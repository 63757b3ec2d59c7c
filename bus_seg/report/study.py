"""Results, grouped into what may be averaged (entries) and what may be compared (blocks)."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import pandas as pd

from bus_seg.metrics.overlap import compute_pooled_scores
from bus_seg.metrics.statistics import Estimate
from bus_seg.report.aggregation import average_over_seeds, compute_mean_sd, estimate_score, group_by
from bus_seg.report.labels import DatasetName, Labels
from bus_seg.report.saved_results import DatasetResult, SavedResult
from bus_seg.report.table import MeanSd
from bus_seg.report.variants import NamedVariant
from bus_seg.storage.sweeps import JobRecord

BLOCK_COLUMNS = ("Trained on", "Tested on", "Protocol")
INDEX_COLUMNS = ("seed", "seed_index", "result_index", "id_index", "group_index")


@dataclass(eq=False)
class Entry:
    """One `variant` on one test dataset. Its `datasets`, one for each seed and fold, are averaged."""

    variant: NamedVariant
    datasets: list[DatasetResult]

    @cached_property
    def name(self) -> str:
        """The variant's name."""
        return self.variant.name

    @property
    def results(self) -> list[SavedResult]:
        """The result of each seed and fold."""
        return [dataset.result for dataset in self.datasets]

    @cached_property
    def folds_by_seed(self) -> list[list[DatasetResult]]:
        """The folds of each seed, in the order of the column `seed_index`."""
        return [folds for _, folds in sorted(group_by(self.datasets, lambda dataset: dataset.result.seed).items())]

    @cached_property
    def cases(self) -> pd.DataFrame:
        """The rows of all seeds and folds, with the integer `INDEX_COLUMNS`."""
        tables = [dataset.select_rows(dataset.result.cases) for dataset in self.datasets]
        cases = pd.concat(tables, ignore_index=True)
        result_indices = np.repeat(np.arange(len(tables)), [len(table) for table in tables])
        seeds = np.array([result.seed for result in self.results])
        return cases.assign(
            seed=seeds[result_indices],
            seed_index=np.unique(seeds, return_inverse=True)[1][result_indices],
            result_index=result_indices,
            id_index=cases["id"].factorize()[0],
            group_index=cases["group"].factorize(sort=True)[0],
        )

    @cached_property
    def lesions(self) -> pd.DataFrame:
        """The `cases` that have a lesion."""
        return self.cases[self.cases["true_lesions"].to_numpy() > 0]

    @cached_property
    def dice(self) -> Estimate:
        """The mean Dice with its confidence interval."""
        return estimate_score(self.lesions, self.lesions["dice"])

    @cached_property
    def val_dice(self) -> float:
        """The mean validation Dice of the runs, or NaN if none is recorded."""
        return compute_mean_sd(result.summary.get("val_dice") for result in self.results).mean

    @cached_property
    def confusion_matrices(self) -> list[np.ndarray]:
        """The pixel confusion matrix of each seed, summed over its folds."""
        return [np.sum([fold.facts["confusion"] for fold in folds], axis=0) for folds in self.folds_by_seed]

    @cached_property
    def pooled_scores(self) -> dict[str, MeanSd]:
        """The scores of the `confusion_matrices`, such as `mean_iou` and `weighted_iou`."""
        by_seed = [compute_pooled_scores(matrix) for matrix in self.confusion_matrices]
        return {name: compute_mean_sd(scores[name] for scores in by_seed) for name in by_seed[0]}

    def average_column(self, column: str) -> MeanSd:
        """Return the mean of a `column` of cases.csv over lesion images, and its SD over seeds."""
        return average_over_seeds(self.lesions["seed_index"], self.lesions[column])


@dataclass(eq=False)
class Block:
    """The `entries` that share their training data, their split `protocol` and their test data."""

    trained_on: DatasetName
    tested_on: DatasetName
    protocol: str
    is_external: bool
    entries: list[Entry] = field(default_factory=list)

    @property
    def columns(self) -> dict[str, str]:
        """The cells of the `BLOCK_COLUMNS`."""
        return dict(zip(BLOCK_COLUMNS, (str(self.trained_on), str(self.tested_on), self.protocol), strict=True))

    @property
    def ranked_entries(self) -> list[Entry]:
        """The entries by descending Dice."""
        return sorted(self.entries, key=lambda entry: 0 if math.isnan(entry.dice.mean) else -entry.dice.mean)


@dataclass
class Training:
    """The results of each variant, by name, that share a training dataset and a split `protocol`."""

    trained_on: DatasetName
    protocol: str
    blocks: list[Block]
    results: dict[str, list[SavedResult]]


@dataclass
class Study:
    """Everything that a report shows.

    Args:
        results: All finished results.
        labels: Their names.
        blocks: The 2D test scores.
        repeats: Results that are in no block, since another result has their variant, data, seed and fold.
        unfinished_jobs: Requested jobs that lack a result.
    """

    results: list[SavedResult]
    labels: Labels
    blocks: list[Block]
    repeats: list[DatasetResult]
    unfinished_jobs: list[JobRecord]

    @cached_property
    def trainings(self) -> list[Training]:
        """The blocks by training dataset and protocol, with one result for each variant, seed and fold."""
        trainings = []
        for key, blocks in group_by(self.blocks, lambda block: (block.trained_on, block.protocol)).items():
            distinct: dict[str, dict[tuple[int, int], SavedResult]] = {}
            for entry in (entry for block in blocks for entry in block.entries):
                for result in entry.results:
                    by_repeat = distinct.setdefault(entry.name, {})
                    if "split_sizes" in result.summary or (result.seed, result.fold) not in by_repeat:
                        by_repeat[result.seed, result.fold] = result
            results = {name: list(by_repeat.values()) for name, by_repeat in distinct.items()}
            trainings.append(Training(*key, blocks, results))
        return trainings

    def iterate_entries(self, ranked: bool = False) -> Iterator[tuple[Block, Entry]]:
        """Yield each entry with its block. Within a block the order is by name, or by Dice if `ranked`."""
        for block in self.blocks:
            for entry in block.ranked_entries if ranked else block.entries:
                yield block, entry
