"""The one way into fast/, and what is done instead if that folder is deleted."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from torch import nn

from early_late.training.batches import Loader
from early_late.training.spec import RunSpec
from early_late.training.trainer import Trainer


class Plain:
    """fast/stacking.py has functions of these names."""

    def may_stack(self, run: RunSpec) -> bool:
        return False

    def stack_size(self, loader: Loader, count: int) -> int:
        """How many of `count` runs train together."""
        return 1

    @contextmanager
    def accelerated(self, trainers: list[Trainer]) -> Iterator[tuple[Any, list[str]]]:
        """What the loop should train, and lines for train.log."""
        yield trainers[0], []

    @contextmanager
    def tuned(self, model: nn.Module, loader: Loader) -> Iterator[None]:
        yield


speed_ups: Any = (
    import_module("early_late.fast.stacking") if find_spec("early_late.fast") else Plain()
)
