"""Paired 95% intervals, and Holm's correction."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy import special  # scipy.stats wraps these, and takes a second to import

# A true gain of this many margins is found four times in five: (1.96 + 0.84) / 1.96.
DETECTABLE_MARGINS = 1.43


@dataclass(frozen=True)
class Difference:
    """A mean over n seeds. From one seed, the interval and p are NaN."""

    mean: float
    low: float
    high: float
    p: float
    n: int

    @property
    def margin(self) -> float:
        return (self.high - self.low) / 2

    @property
    def is_gain(self) -> bool:
        return self.low > 0

    @property
    def is_significant(self) -> bool:
        return self.p < 0.05

    @property
    def detectable(self) -> float:
        return DETECTABLE_MARGINS * self.margin

    def __neg__(self) -> "Difference":
        return replace(self, mean=-self.mean, low=-self.high, high=-self.low)

    def __format__(self, spec: str) -> str:
        spec = spec or "+.2f"
        interval = f" [{self.low:{spec}}, {self.high:{spec}}]" if self.n > 1 else ""
        return f"{self.mean:{spec}}{interval}"


def over_seeds(values: Sequence[float]) -> Difference:
    """Student's t interval. For a paired comparison, pass the differences."""
    n = len(values)
    if n < 2:
        return Difference(values[0] if values else math.nan, math.nan, math.nan, math.nan, n)
    return _from_error(float(np.mean(values)), _squared_error(np.array(values)), n, n - 1)


def mean_and_margin(curve: Any) -> tuple[Any, Any]:
    """Student's t interval for each row of a DataFrame. The margin of a single value is NaN."""
    freedom = curve.count(axis="columns") - 1
    return curve.mean(axis="columns"), curve.sem(axis="columns") * special.stdtrit(freedom, 0.975)


def difference_over_examples(gains: np.ndarray) -> Difference:
    """The mean of a (seed, example) table of differences, allowing for both samplings.

    All seeds meet the same held-out examples, so the luck of those examples never averages out
    over seeds. This is the variance of a mean in a crossed random-effects model, and it is never
    taken to be less than either spread alone.

    A table with one column holds a single score for each seed, and gives the interval over seeds.
    """
    seeds, examples = gains.shape
    by_seed, by_example = gains.mean(axis=1), gains.mean(axis=0)
    if examples == 1:
        return over_seeds(by_seed.tolist())
    residuals = gains - by_seed[:, None] - by_example + gains.mean()
    counted_twice = np.square(residuals).sum() / ((seeds - 1) * (examples - 1)) / gains.size
    of_seeds, of_examples = _squared_error(by_seed), _squared_error(by_example)
    variance = max(of_seeds + of_examples - counted_twice, of_seeds, of_examples)
    if variance == 0:
        return over_seeds(by_seed.tolist())
    # As in Cochran and Cox's test, each part counts by its share of the variance. Satterthwaite's
    # squared shares would trust a few seeds too much, since those may agree by luck.
    seed_share = of_seeds / variance
    freedom = 1 / (seed_share / (seeds - 1) + (1 - seed_share) / (examples - 1))
    freedom = min(freedom, (seeds - 1) ** 2)
    return _from_error(float(gains.mean()), variance, seeds, freedom)


def mean_by_group(scores: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """One score for each group, since the examples of one are not independent."""
    _, group_of, sizes = np.unique(groups, return_inverse=True, return_counts=True)
    return np.bincount(group_of, scores) / sizes


def holm(p_values: Sequence[float]) -> list[float]:
    """Adjusted p-values that bound the chance of any false claim. NaNs are not counted."""
    p = np.array(p_values, dtype=float)
    order = np.argsort(p)[: np.count_nonzero(np.isfinite(p))]  # argsort puts NaN last
    p[order] = np.maximum.accumulate(p[order] * np.arange(len(order), 0, -1)).clip(max=1)
    return p.tolist()


def _squared_error(values: np.ndarray) -> float:
    """Exactly 0 for equal values, whatever rounding does to their mean."""
    return float((values - values[0]).var(ddof=1) / len(values))


def _from_error(mean: float, squared_error: float, n: int, freedom: float) -> Difference:
    error = math.sqrt(squared_error)
    margin = float(special.stdtrit(freedom, 0.975)) * error
    if error == 0:
        return Difference(mean, mean, mean, 1.0 if mean == 0 else 0.0, n)
    p = float(2 * special.stdtr(freedom, -abs(mean) / error))
    return Difference(mean, mean - margin, mean + margin, p, n)
