"""Callbacks that drive a DropoutScheduler from other libraries' trainers."""

import math
from typing import Any

from torch import nn

from early_late.dropout.scheduler import DropoutScheduler


class SchedulerCallback:
    """Takes DropoutScheduler's arguments, and `cutoff_epoch` as an alternative to `cutoff_step`."""

    def __init__(
        self,
        schedule: str = "early",
        rate: float = 0.1,
        *,
        cutoff_step: int | None = None,
        cutoff_epoch: float | None = None,
        **options: Any,
    ) -> None:
        if cutoff_step is not None and cutoff_epoch is not None:
            raise ValueError("Give cutoff_step or cutoff_epoch, not both.")
        self._cutoff_epoch = cutoff_epoch
        self._options = dict(options, schedule=schedule, rate=rate, cutoff_step=cutoff_step)
        self.scheduler: DropoutScheduler  # from the start of training on

    def _attach(
        self, model: nn.Module, step: int, steps_per_epoch: float, total_steps: float
    ) -> None:
        """Either length may be infinite, where the trainer cannot know it."""
        known = 0 < total_steps < math.inf
        options: dict[str, Any] = {"total_steps": int(total_steps) if known else None}
        options.update(self._options)
        if self._cutoff_epoch is not None:
            if math.isinf(steps_per_epoch):
                raise ValueError("The data has no length, so no epochs. Give cutoff_step instead.")
            options["cutoff_step"] = round(self._cutoff_epoch * steps_per_epoch)
        self.scheduler = DropoutScheduler(model, **options)
        self.scheduler.set_step(step)
