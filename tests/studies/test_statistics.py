"""Intervals against scipy and closed forms, and their coverage."""

import math

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from early_late.report.gradient_tables import crossover, early_area
from early_late.studies.statistics import difference_over_examples, holm, over_seeds


@given(st.integers(2, 30), st.integers(0, 100))
def test_the_paired_interval_is_scipys(n, seed):
    ours, theirs = np.random.default_rng(seed).normal(size=(2, n))
    expected, actual = stats.ttest_rel(ours, theirs), over_seeds(list(ours - theirs))
    assert (actual.low, actual.high, actual.p) == pytest.approx(
        (*expected.confidence_interval(), expected.pvalue)
    )


def test_one_seed_gives_no_interval():
    assert f"{over_seeds([0.3])}" == "+0.30"
    assert not over_seeds([0.3]).is_gain


def test_holm():
    adjusted = holm([0.01, math.nan, 0.04, 0.03, 0.005])
    assert adjusted == pytest.approx([0.03, math.nan, 0.06, 0.06, 0.02], nan_ok=True)


def test_area_and_crossover():
    assert early_area(pd.Series({0: 0, 10: 10, 30: 30}), until=20) == 200
    assert crossover(pd.Series([-1, 1, -1, 1, 1, 1, -1, 1])) == 3
    assert crossover(pd.Series([1, 1, -1, 1])) is None


@pytest.mark.parametrize("seeds", [2, 6])
@pytest.mark.parametrize(("of_seeds", "of_examples"), [(1, 0), (1, 1), (0.2, 1), (0, 1)])
def test_the_interval_over_seeds_and_examples_holds_zero_95_times_in_100(
    seeds, of_seeds, of_examples
):
    rng, misses = np.random.default_rng(0), []
    for _ in range(2000):
        table = rng.normal(0, of_seeds, (seeds, 1)) + rng.normal(0, of_examples, 40)
        misses.append(difference_over_examples(table + rng.normal(0, 0.5, table.shape)).p < 0.05)
    assert np.mean(misses) < 0.06  # 5%, and two standard errors of this count


def test_with_one_score_a_seed_the_interval_is_that_over_seeds():
    assert difference_over_examples(np.array([[1.0], [2], [4]])) == over_seeds([1, 2, 4])
