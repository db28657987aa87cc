"""An exponential moving average of the weights, on which a run with `ema_decay` is evaluated."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn


class WeightEMA:
    """It copies the tensors and not the model, which may hold things that cannot be copied."""

    def __init__(self, model: nn.Module, decay: float) -> None:
        self.model, self.decay = model, decay
        self.average = [weight.clone() for weight in self._weights()]

    def update(self) -> None:
        torch._foreach_lerp_(self.average, self._weights(), 1 - self.decay)

    @contextmanager
    def swapped_in(self) -> Iterator[None]:
        """Meanwhile the model holds the average, to be evaluated, saved or loaded."""
        self._swap()
        try:
            yield
        finally:
            self._swap()

    def _swap(self) -> None:
        for live, averaged in zip(self._weights(), self.average, strict=True):
            held = live.clone()
            live.copy_(averaged)
            averaged.copy_(held)

    def _weights(self) -> list[Tensor]:
        """Views of the parameters and BatchNorm's statistics. Masks and indices have no mean."""
        buffers = self.model.named_buffers()
        statistics = [b for name, b in buffers if name.endswith(("running_mean", "running_var"))]
        tensors = [*self.model.parameters(), *statistics]
        return [t.detach() for t in tensors if t.is_floating_point() or t.is_complex()]
