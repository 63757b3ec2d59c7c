"""Confidence intervals and tests for scores whose images share groups, and whose seeds share images.

A score is the mean over seeds of each seed's mean over its cases. It has two sources of variance: the sample of groups,
and the training seed. Groups are resampled whole, with the same draws for every seed, and the variance between the
per-seed means is added.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from numpy.typing import ArrayLike
from scipy import special

RESAMPLES = 1000
MAX_DRAWS_PER_BATCH = 2_000_000


@dataclass(frozen=True)
class Estimate:
    """A mean with its uncertainty. Undefined values are NaN.

    Args:
        mean: Mean over seeds of the per-seed means.
        sd: Standard deviation of the per-seed means.
        low, high: Limits of the 95% t interval. They are not clipped to the range of the score.
        p: Two-sided p-value against a mean of 0.
        n_groups, n_seeds: Numbers of distinct groups and seeds.
    """

    mean: float = math.nan
    sd: float = math.nan
    low: float = math.nan
    high: float = math.nan
    p: float = math.nan
    n_groups: int = 0
    n_seeds: int = 0


@dataclass(frozen=True)
class ResampledMean:
    """A mean and its bootstrap replicates. Two that cover the same cases subtract to their paired difference.

    Args:
        seed_means: The mean of each seed.
        replicates: The mean over seeds in each bootstrap resample.
        group_sizes: The number of values in each group.
    """

    seed_means: np.ndarray
    replicates: np.ndarray
    group_sizes: np.ndarray

    @classmethod
    def from_values(cls, values: ArrayLike, groups: ArrayLike, seeds: ArrayLike) -> ResampledMean:
        """Resample at least one value. Each argument has one element for each case and seed."""
        (group_names, rows), (seed_names, columns) = (np.unique(keys, return_inverse=True) for keys in (groups, seeds))
        shape = (len(group_names), len(seed_names))
        cells = rows * shape[1] + columns
        sums = np.bincount(cells, np.asarray(values, float), math.prod(shape)).reshape(shape)
        counts = np.bincount(cells, minlength=math.prod(shape)).reshape(shape)
        totals = np.concatenate([weights @ np.hstack([sums, counts]) for weights in draw_group_weights(shape[0])])
        with np.errstate(invalid="ignore"):  # a resample may contain none of one seed's groups
            replicates = np.nanmean(totals[:, : shape[1]] / totals[:, shape[1] :], axis=1)
        return cls(sums.sum(axis=0) / counts.sum(axis=0), replicates, counts.sum(axis=1))

    def __sub__(self, other: ResampledMean) -> ResampledMean:
        return ResampledMean(self.seed_means - other.seed_means, self.replicates - other.replicates, self.group_sizes)

    def to_estimate(self) -> Estimate:
        """Combine the variance between groups with the variance between seeds."""
        group_count, seed_count = len(self.group_sizes), len(self.seed_means)
        mean, sd = float(self.seed_means.mean()), float(self.seed_means.std(ddof=1)) if seed_count > 1 else math.nan
        if group_count < 2:
            return Estimate(mean, sd, n_groups=group_count, n_seeds=seed_count)
        # Unequal groups count as fewer (Kish), and a bootstrap of n groups underestimates the variance by (n - 1) / n.
        effective_count = max(self.group_sizes.sum() ** 2 / (self.group_sizes**2).sum(), 2)
        components = [(self.replicates.var(ddof=1) * effective_count / (effective_count - 1), effective_count - 1)]
        if seed_count > 1:
            components.append((sd**2 / seed_count, seed_count - 1))
        variance = sum(component for component, _ in components)
        if variance < 1e-24:
            return Estimate(mean, sd, mean, mean, float(abs(mean) < 1e-12), group_count, seed_count)
        # The Welch-Satterthwaite equation.
        degrees_of_freedom = variance**2 / sum(component**2 / degrees for component, degrees in components)
        margin = float(special.stdtrit(degrees_of_freedom, 0.975)) * math.sqrt(variance)
        p = float(2 * special.stdtr(degrees_of_freedom, -abs(mean) / math.sqrt(variance)))
        return Estimate(mean, sd, mean - margin, mean + margin, p, group_count, seed_count)


def estimate_mean(values: ArrayLike, groups: ArrayLike, seeds: ArrayLike) -> Estimate:
    """Return the mean of `values` with its confidence interval.

    Args:
        values: One score for each case and seed. For a paired test, pass the differences.
        groups: The group of each value.
        seeds: The seed of each value.
    """
    return ResampledMean.from_values(values, groups, seeds).to_estimate() if np.size(values) else Estimate()


def compute_bootstrap_interval(measure: Callable[[np.ndarray], Sequence[float]], groups: ArrayLike) -> np.ndarray:
    """Return the 95% percentile limits of N statistics, with shape 2 x N.

    Args:
        measure: Computes the N statistics from a weight for each case.
        groups: The group of each case. Groups are resampled whole.
    """
    names, group_indices = np.unique(groups, return_inverse=True)
    replicates = [measure(weights[group_indices]) for batch in draw_group_weights(len(names)) for weights in batch]
    return compute_percentile_interval(np.array(replicates, float), len(names))


def compute_percentile_interval(replicates: np.ndarray, group_count: int) -> np.ndarray:
    """Return the 95% limits (2 x N) of `replicates` (resamples x N), or NaN if `group_count` is under 2."""
    defined = replicates[~np.isnan(replicates).any(axis=1)]
    if group_count < 2 or not len(defined):
        return np.full((2, replicates.shape[1]), math.nan)
    return np.percentile(defined, (2.5, 97.5), axis=0)


def draw_group_weights(group_count: int) -> Iterable[np.ndarray]:
    """Return how often each bootstrap resample draws each group, in batches of shape resamples x `group_count`.

    The draws depend on `group_count` alone, so statistics of the same groups are paired.
    """
    if group_count * RESAMPLES <= MAX_DRAWS_PER_BATCH:
        return _get_cached_weights(group_count)
    return _generate_weights(group_count)


def adjust_holm(p_values: Sequence[float]) -> list[float]:
    """Apply Holm's correction, which controls the family-wise error rate. NaN values stay NaN and do not count."""
    adjusted = np.array(p_values, float)
    order = np.argsort(adjusted)[: np.count_nonzero(~np.isnan(adjusted))]
    adjusted[order] = np.minimum(np.maximum.accumulate(adjusted[order] * np.arange(len(order), 0, -1)), 1)
    return adjusted.tolist()


@lru_cache(maxsize=8)
def _get_cached_weights(group_count: int) -> tuple[np.ndarray, ...]:
    return tuple(_generate_weights(group_count))


def _generate_weights(group_count: int) -> Iterator[np.ndarray]:
    generator = np.random.default_rng(0)
    batch_size = min(RESAMPLES, max(MAX_DRAWS_PER_BATCH // group_count, 1))
    offsets = group_count * np.arange(batch_size)[:, None]
    for _ in range(0, RESAMPLES, batch_size):
        draws = generator.integers(group_count, size=(batch_size, group_count)) + offsets
        yield np.bincount(draws.ravel(), minlength=draws.size).reshape(draws.shape).astype(float)
