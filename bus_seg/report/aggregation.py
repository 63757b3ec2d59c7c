"""Means, standard deviations and confidence intervals of per-case scores.

A `cases` argument is `Entry.cases` or a subset of its rows.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from bus_seg.metrics.statistics import Estimate, estimate_mean
from bus_seg.report.table import Interval, MeanSd

SIGNIFICANCE_LEVEL = 0.05


def group_by[Item, Key](items: Iterable[Item], key: Callable[[Item], Key]) -> dict[Key, list[Item]]:
    """Return the `items` by their `key`, in order of first appearance."""
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return dict(groups)


def compute_mean_sd(values: Iterable[float | None]) -> MeanSd:
    """Return the mean and the sample standard deviation of the values that are neither None nor NaN."""
    defined = [float(value) for value in values if value is not None and not math.isnan(value)]
    mean = math.fsum(defined) / len(defined) if defined else math.nan
    squared_deviations = math.fsum((value - mean) ** 2 for value in defined)
    return MeanSd(mean, math.sqrt(squared_deviations / (len(defined) - 1)) if len(defined) > 1 else math.nan)


def average_over_seeds(seed_indices: ArrayLike, numerators: ArrayLike, denominators: ArrayLike = 1.0) -> MeanSd:
    """Return the mean and SD over seeds of a ratio of sums. The folds of one seed are pooled.

    Args:
        seed_indices: The column `seed_index` of the cases.
        numerators: One value for each case. Cases with NaN are ignored.
        denominators: One value for each case. The default makes the ratio the mean of `numerators`.
    """
    values = np.asarray(numerators, float)
    is_defined = ~np.isnan(values)
    indices = np.asarray(seed_indices)[is_defined]
    totals = np.bincount(indices, np.broadcast_to(np.asarray(denominators, float), values.shape)[is_defined])
    return compute_mean_sd((np.bincount(indices, values[is_defined])[totals > 0] / totals[totals > 0]).tolist())


def estimate_score(cases: pd.DataFrame, values: ArrayLike) -> Estimate:
    """Return the mean of `values`, one for each of the `cases`, with its confidence interval. NaN is ignored."""
    scores = np.asarray(values, float)
    is_defined = ~np.isnan(scores)
    groups, seeds = (cases[column].to_numpy()[is_defined] for column in ("group_index", "seed_index"))
    return estimate_mean(scores[is_defined], groups, seeds)


def clip_interval(estimate: Estimate, minimum: float, maximum: float) -> Interval:
    """Return the confidence interval of `estimate`, clipped to the range of its score."""
    return Interval(*np.clip([estimate.low, estimate.high], minimum, maximum).tolist())


def compute_fraction_interval(estimate: Estimate) -> Interval:
    """Return the confidence interval of a score in [0, 1].

    Values that are all 0 or all 1 vary in no resample, so they get the exact binomial bound over groups.
    """
    if estimate.low == estimate.high and estimate.mean in (0, 1):
        bound = (SIGNIFICANCE_LEVEL / 2) ** (1 / estimate.n_groups)
        return Interval(bound, 1.0) if estimate.mean else Interval(0.0, 1 - bound)
    return clip_interval(estimate, 0, 1)
