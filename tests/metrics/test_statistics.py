import math

import numpy as np
import pytest
from scipy import stats

from bus_seg.metrics.statistics import adjust_holm, estimate_mean

TRIAL_COUNT = 300


def simulate_scores(generator, group_count, seed_count, tested_fraction, seed_sd):
    """Return scores with mean 0 that vary by group, by image, by seed, and by image and seed together."""
    groups = np.repeat(np.arange(group_count), generator.integers(1, 9, group_count))
    difficulty = generator.normal(0, 0.15, group_count)[groups] + generator.normal(0, 0.1, len(groups))
    rows = []
    for seed in range(seed_count):
        is_tested = np.isin(groups, generator.permutation(group_count)[: round(tested_fraction * group_count)])
        values = difficulty + generator.normal(0, seed_sd) + generator.normal(0, 0.05, len(groups))
        rows.append(np.stack([values, groups, np.full(len(values), seed)])[:, is_tested])
    return np.concatenate(rows, axis=1)


@pytest.mark.parametrize(
    ("group_count", "seed_count", "tested_fraction", "seed_sd"),
    [(36, 8, 1, 0.0), (36, 3, 1, 0.05), (36, 8, 0.15, 0.02), (36, 1, 0.15, 0.0), (100, 5, 0.15, 0.02)],
)
def test_coverage_and_type_one_error_rate_are_nominal(group_count, seed_count, tested_fraction, seed_sd):
    generator = np.random.default_rng(0)
    results = [
        estimate_mean(*simulate_scores(generator, group_count, seed_count, tested_fraction, seed_sd))
        for _ in range(TRIAL_COUNT)
    ]
    # Two standard errors of 300 trials are 0.025.
    assert np.mean([result.low <= 0 <= result.high for result in results]) >= 0.925
    assert np.mean([result.p < 0.05 for result in results]) <= 0.075
    # A very wide interval also covers, so the width must be near what the estimates' standard deviation implies.
    assert np.median([r.high - r.low for r in results]) < 1.7 * 2 * 1.96 * np.std([r.mean for r in results])


def test_independent_cases_give_students_interval():
    values = np.random.default_rng(0).normal(0.2, 1, 40)
    result, oracle = estimate_mean(values, range(40), [0] * 40), stats.ttest_1samp(values, 0).confidence_interval()
    assert (result.low, result.high) == pytest.approx(tuple(oracle), abs=0.02)


def test_identical_seeds_do_not_narrow_the_interval():
    values = np.random.default_rng(0).random(30)
    once = estimate_mean(values, range(30), [0] * 30)
    repeated = estimate_mean(np.tile(values, 8), [*range(30)] * 8, np.repeat(range(8), 30))
    assert (repeated.low, repeated.high) == pytest.approx((once.low, once.high))


def test_one_group_gives_no_interval():
    assert math.isnan(estimate_mean([0.1, 0.9], ["a", "a"], [0, 0]).low)


def test_holm_adjustment_ignores_nan():
    assert adjust_holm([0.04, 0.01, math.nan, 0.03, 0.6]) == pytest.approx(
        [0.09, 0.04, math.nan, 0.09, 0.6], nan_ok=True
    )
