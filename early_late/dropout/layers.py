"""A dropout layer whose rate can change at every step, cheaply, also under torch.compile."""

import math

import torch
from torch import Tensor, nn
from torch.overrides import wrap_torch_function

LEVELS = 1 << 16  # a rate is rounded up to a multiple of 1 / LEVELS, and the scale follows it


def random_levels(shape: tuple[int, ...], device: torch.device) -> Tensor:
    """Uniform int16 values. Cutting four from each 64-bit draw beats the CPU's Bernoulli kernel."""
    if device.type not in ("cpu", "cuda"):  # MPS refuses to draw over the whole int64 range
        return torch.randint(-LEVELS // 2, LEVELS // 2, shape, dtype=torch.int16, device=device)
    count = math.prod(shape)
    words = torch.empty((count + 3) // 4, dtype=torch.int64, device=device)
    return words.random_(-(1 << 63), None).view(torch.int16)[:count].view(shape)


def threshold_and_scale(rate: float) -> tuple[float, float]:
    """Levels from the threshold up are kept; the scale makes the mean exactly that of the input."""
    dropped = math.ceil(rate * LEVELS)
    return dropped - LEVELS / 2, LEVELS / (LEVELS - dropped) if dropped < LEVELS else 0.0


@wrap_torch_function(lambda x, *_, **__: (x,))  # so that a recording sees it by name
def drop(x: Tensor, rate: float, per_sample: bool = False) -> Tensor:
    threshold, scale = threshold_and_scale(rate)
    if per_sample:
        levels = random_levels((len(x),) + (1,) * (x.ndim - 1), x.device)
    elif x.is_contiguous():
        levels = random_levels(x.shape, x.device)
    else:  # multiplying tensors of two layouts is slow
        levels = random_levels(x.shape, x.device).as_strided(x.shape, torch.empty_like(x).stride())
    # Comparing floats in place is several times faster than going through a bool tensor.
    return (x * levels.float().ge_(threshold).mul_(scale)).to(x.dtype)


class Dropout(nn.Module):
    """Zeroes each value with probability `p`, or each whole sample if `per_sample`."""

    def __init__(self, p: float = 0.0, per_sample: bool = False) -> None:
        super().__init__()
        self.per_sample = per_sample
        # torch.compile recompiles for each new float, but reads a tensor afresh.
        self._p, self._traced_p = 0.0, torch.zeros(())
        self.p = p

    @property
    def p(self) -> float:
        return self._p

    @p.setter
    def p(self, p: float) -> None:
        if p != self._p:
            self._p = p
            self._traced_p.fill_(p)

    def forward(self, x: Tensor) -> Tensor:
        return self.drop(x) if self.training else x

    def drop(self, x: Tensor) -> Tensor:
        if torch.compiler.is_compiling():
            shape = (len(x),) + (1,) * (x.ndim - 1) if self.per_sample else x.shape
            kept = torch.rand(shape, device=x.device) >= self._traced_p
            return x * (kept / (1 - self._traced_p).clamp(min=1 / LEVELS)).to(x.dtype)
        return drop(x, self._p, self.per_sample) if self._p else x

    def extra_repr(self) -> str:
        return f"p={self.p}"
