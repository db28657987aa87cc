"""From flat gradients to GDE and GDV, in memory that does not grow with their number."""

import math
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from functools import cached_property
from typing import Any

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

    @cached_property  # no field, so that asdict(stats) holds only numbers
    def layers(self) -> dict[str, "LayerStats"]:
        """With by_layer=True, the measures of each module that holds trained parameters."""
        return {}

    def row(self) -> dict[str, float]:
        return asdict(self)

    def layer_rows(self, step: int) -> list[dict[str, Any]]:
        """The rows of layers.csv."""
        return [
            {"step": step, "layer": name, "gde": own.gde, "gdv": own.gdv, "share": own.share}
            for name, own in self.layers.items()
        ]


@dataclass(frozen=True)
class LayerStats(GradientStats):
    share: float = math.nan  # of the whole-set gradient's squared norm


@dataclass(frozen=True)
class Reference:
    """The whole-set gradient, or an estimate of it from a sample."""

    gradient: Tensor
    variance: float = 0.0  # the estimate's expected squared distance from the truth
    layers: dict[str, "Reference"] = field(default_factory=dict)  # of its consecutive slices

    @cached_property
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


class Comparison:
    """Running sums over mini-batch gradients.

    A gradient of zero has no direction, so it counts for the norm and the noise alone.
    """

    def __init__(self, reference: Reference) -> None:
        self.reference = reference
        self.total = torch.zeros_like(reference.gradient)
        self.directions = torch.zeros_like(reference.gradient)  # the sum of the unit vectors
        self.batches = self.directed = 0
        self.norms = self.squared_norms = self.distances = self.squared_distances = 0.0

    def add(self, gradient: Tensor) -> None:
        norm = math.sqrt(dot(gradient, gradient))
        self.batches += 1
        self.norms += norm
        self.squared_norms += norm**2
        self.total.add_(gradient)
        if norm < torch.finfo(gradient.dtype).tiny:  # zero, or 1 / norm would overflow
            return
        along_reference = dot(gradient, self.reference.gradient) / (self.reference.norm or math.nan)
        distance = (1 - along_reference / norm) / 2
        self.directed += 1
        self.distances += distance
        self.squared_distances += distance**2
        self.directions.add_(gradient, alpha=1 / norm)

    def stats(self) -> GradientStats:
        count = self.directed
        gde = self.distances / (count or math.nan)
        gdv = standard_error = noise = math.nan
        if count > 1:
            # For n unit vectors with sum s, the cosines of all ordered pairs add up to |s|² - n.
            gdv = (1 - (dot(self.directions, self.directions) - count) / (count * (count - 1))) / 2
            scatter = self.squared_distances - count * gde**2
            standard_error = math.sqrt(max(scatter, 0.0) / (count - 1) / count)
        if self.batches > 1:
            scatter = self.squared_norms - dot(self.total, self.total) / self.batches
            noise = math.sqrt(max(scatter, 0.0) / (self.batches - 1))
        return GradientStats(
            gde=float(np.clip(gde, 0, 1)),
            gdv=float(np.clip(gdv, 0, 1)),
            gradient_norm=self.norms / self.batches,
            gde_standard_error=standard_error,
            gradient_noise=noise,
            whole_set_norm=self.reference.norm,
        )


def compare(gradients: Iterable[Tensor], reference: Reference) -> GradientStats:
    whole = Comparison(reference)
    layers = {name: Comparison(layer) for name, layer in reference.layers.items()}
    for gradient in gradients:
        whole.add(gradient)
        start = 0
        for layer in layers.values():
            layer.add(gradient[start : start + len(layer.total)])
            start += len(layer.total)
        del gradient  # before the next one is made
    if not whole.batches:
        raise ValueError("There are no mini-batches. Is it an iterator that was already used?")
    stats = whole.stats()
    squared_norm = sum(layer.norm**2 for layer in reference.layers.values())
    for name, layer in layers.items():
        share = layer.reference.norm**2 / (squared_norm or math.nan)
        stats.layers[name] = LayerStats(**layer.stats().row(), share=share)
    return stats


def cosine(a: Tensor, b: Tensor) -> float:
    return dot(a, b) / (math.sqrt(dot(a, a) * dot(b, b)) or math.nan)


def dot(a: Tensor, b: Tensor) -> float:
    pairs = zip(a.split(CHUNK), b.split(CHUNK), strict=True)
    return sum(float(x.double() @ y.double()) for x, y in pairs)
