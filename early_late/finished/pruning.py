"""Three ways to keep k units of the hidden layer before the output.

Each gives a multiplier for every unit, so the pruned output is (hidden * multipliers) @ W.T + b.
"""

from collections.abc import Callable

import numpy as np


def importance(output_weights: np.ndarray) -> np.ndarray:
    """The L1 norm of each unit's outgoing weights, from a matrix of (output, unit)."""
    return np.abs(output_weights).sum(axis=0, dtype=np.float64)


def at_random(output_weights: np.ndarray, k: int, rng: np.random.Generator) -> np.ndarray:
    """k different units, scaled up so that the output is unbiased."""
    units = output_weights.shape[1]
    return np.bincount(rng.choice(units, k, replace=False), minlength=units) * (units / k)


def by_magnitude(output_weights: np.ndarray, k: int, rng: np.random.Generator) -> np.ndarray:
    """The k units with the largest outgoing weights, unchanged."""
    largest = np.argsort(-importance(output_weights), kind="stable")[:k]
    return np.bincount(largest, minlength=output_weights.shape[1]).astype(float)


def by_sampling(output_weights: np.ndarray, k: int, rng: np.random.Generator) -> np.ndarray:
    """The mean of k rescaled features, drawn with replacement in proportion to their importance.

    Dividing a unit by its probability turns w[i]·h[i] into ±‖w‖₁·h[i], the rescaled feature.
    """
    probabilities = importance(output_weights) / importance(output_weights).sum()
    draws = rng.multinomial(k, probabilities)
    return np.divide(draws, k * probabilities, out=np.zeros(len(draws)), where=draws > 0)


METHODS: dict[str, Callable[[np.ndarray, int, np.random.Generator], np.ndarray]] = {
    "random": at_random,
    "magnitude": by_magnitude,
    "sampling": by_sampling,
}
