"""From flat gradients to GDE and GDV, in memory that does not grow with their number."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

CHUNK = 1 << 20  # values that are turned into float64 at a time
# The correction leaves at least this much. Dividing by a norm near 0 would give wild cosines.
MIN_SHARE_OF_NORM = 1 / 3


@dataclass(frozen=True)
class GradientStats:
    """Distances are (1 - cosine) / 2: 0 for parallel gradients, 0.5 for orthogonal ones."""

    gde: float  # mean distance from a mini-batch gradient to the whole-set gradient
    gdv: float  # mean distance between two mini-batch gradients; NaN from a single one
    gradient_norm: float  # mean L2 norm of the mini-batch gradients
    gde_standard_error: float = math.nan  # over the mini-batches
    gradient_noise: float = math.nan  # their root-mean-square distance from their mean
    whole_set_norm: float = math.nan  # L2 norm of the whole-set gradient


@dataclass(frozen=True)
class Reference:
    """The whole-set gradient, or an estimate of it from a sample."""

    gradient: Tensor
    variance: float = 0.0  # the estimate's expected squared distance from the truth

    @property
    def norm(self) -> float:
        """Of the truth. A sample's noise lengthens the estimate, which would inflate GDE."""
        squared = dot(self.gradient, self.gradient)
        return math.sqrt(max(squared - self.variance, MIN_SHARE_OF_NORM**2 * squared))

    @property
    def is_weak(self) -> bool:
        """Whether there is more noise in it than gradient."""
        return self.variance > self.norm**2


class Sample:
    """Gradients of disjoint random parts of the training set, each weighted by its loss's count."""

    def __init__(self) -> None:
        self.parts = 0
        self.weights = self.squared_weights = self.squared_norms = 0.0
        self.total = self.total_by_squares = torch.zeros(())

    def add(self, gradient: Tensor, weight: float) -> None:
        self.parts += 1
        self.weights += weight
        self.squared_weights += weight**2
        self.squared_norms += weight**2 * dot(gradient, gradient)
        self.total = torch.add(self.total, gradient, alpha=weight)
        self.total_by_squares = torch.add(self.total_by_squares, gradient, alpha=weight**2)

    def reference(self, share: float) -> Reference:
        """`share` of the training set is in the parts."""
        mean = self.total / (self.weights or 1)
        if self.parts < 2 or self.weights == 0:
            return Reference(mean)
        # The sum of weight² × |gradient - mean|² over the parts, multiplied out.
        scatter = (
            self.squared_norms
            - 2 * dot(self.total_by_squares, mean)
            + self.squared_weights * dot(mean, mean)
        )
        variance = scatter / self.weights**2 * self.parts / (self.parts - 1)
        return Reference(mean, max(variance, 0.0) * (1 - share))


def compare(gradients: Iterable[Tensor], reference: Reference) -> GradientStats:
    """A gradient of zero has no direction, so it counts for the norm and the noise alone."""
    total, directions = torch.zeros_like(reference.gradient), torch.zeros_like(reference.gradient)
    reference_norm = reference.norm
    norms, distances = [], []
    for gradient in gradients:
        norm = math.sqrt(dot(gradient, gradient))
        norms.append(norm)
        total.add_(gradient)
        if norm != 0:
            directions.add_(gradient, alpha=1 / norm)
            along_reference = dot(gradient, reference.gradient) / (reference_norm or math.nan)
            distances.append((1 - along_reference / norm) / 2)
        del gradient  # before the next one is made
    if not norms:
        raise ValueError("There are no mini-batches. Is it an iterator that was already used?")

    count = len(distances)
    gde = float(np.mean(distances)) if distances else math.nan
    gdv = standard_error = noise = math.nan
    if count > 1:
        # For n unit vectors with sum s, the cosines of all ordered pairs add up to |s|² - n.
        gdv = (1 - (dot(directions, directions) - count) / (count * (count - 1))) / 2
        standard_error = float(np.std(distances, ddof=1)) / math.sqrt(count)
    if len(norms) > 1:
        scatter = sum(norm**2 for norm in norms) - dot(total, total) / len(norms)
        noise = math.sqrt(max(scatter, 0.0) / (len(norms) - 1))
    return GradientStats(
        gde=float(np.clip(gde, 0, 1)),
        gdv=float(np.clip(gdv, 0, 1)),
        gradient_norm=sum(norms) / len(norms),
        gde_standard_error=standard_error,
        gradient_noise=noise,
        whole_set_norm=reference_norm,
    )


def cosine(a: Tensor, b: Tensor) -> float:
    return dot(a, b) / (math.sqrt(dot(a, a) * dot(b, b)) or math.nan)


def dot(a: Tensor, b: Tensor) -> float:
    pairs = zip(a.split(CHUNK), b.split(CHUNK), strict=True)
    return sum(float(x.double() @ y.double()) for x, y in pairs)
