"""What the Lightning and Transformers callbacks share: their arguments and their scheduler."""

import math
import warnings
from collections.abc import Callable
from functools import partial
from numbers import Integral
from typing import Any

from torch import nn

from early_late.dropout.scheduler import WITH_CUTOFF, DropoutScheduler
from early_late.dropout.schedules import shortest_cutoff
from early_late.integrations.measuring import Measurement


class SchedulerCallback:
    """Takes DropoutScheduler's arguments, and `cutoff_epoch` as an alternative to `cutoff_step`.

    Logs `dropout_rate` at the trainer's logging steps.

    Args:
        gde_every: also log `gde` and the other GradientStats, at step 0 and every so many steps.
        gde_batches: the number of mini-batches to measure.
        gde_reference_size: estimate the whole-set gradient from about so many examples.
        gde_loss: `gde_loss(model, batch)` gives the loss to measure, or its (sum, count).
    """

    def __init__(
        self,
        schedule: str | Callable[[int], float] = "early",
        rate: float = 0.1,
        *,
        cutoff_step: int | None = None,
        cutoff_epoch: float | None = None,
        gde_every: int | None = None,
        gde_batches: int = 16,
        gde_reference_size: int | None = None,
        gde_loss: Callable[[Any, Any], Any] | None = None,
        **options: Any,
    ) -> None:
        if cutoff_step is not None and cutoff_epoch is not None:
            raise ValueError("Give cutoff_step or cutoff_epoch, not both.")
        counts = {"every": gde_every, "batches": gde_batches, "reference_size": gde_reference_size}
        for name, count in counts.items():
            if count is not None and (not isinstance(count, Integral) or count < 1):
                raise ValueError(f"gde_{name} is {count!r}. Give a whole number of at least 1.")
        options.update(schedule=schedule, rate=rate, cutoff_step=cutoff_step)
        self._options = options
        self._cutoff_epoch, self._gde_every, self._gde_loss = cutoff_epoch, gde_every, gde_loss
        self._new_measurement = partial(
            Measurement, gde_batches, gde_reference_size, trusts_loss=gde_loss is not None
        )
        self.scheduler: DropoutScheduler  # from the start of training on

    def _attach(self, model: nn.Module, step: int, per_epoch: float, total_steps: float) -> None:
        """Make the scheduler. A number of steps that the trainer cannot know is infinite."""
        options = dict(self._options)
        schedule = options["schedule"]
        if self._cutoff_epoch is not None:
            options["cutoff_step"] = self._steps_in(self._cutoff_epoch, per_epoch)
        # A fast_dev_run may last one step, or end before the cutoff, and must work all the same.
        known = 0 < total_steps < math.inf
        if known and schedule not in WITH_CUTOFF:
            options.setdefault("total_steps", max(int(total_steps), 2))
        self.scheduler = DropoutScheduler(model, **options)
        self.scheduler.set_step(step)
        if known and schedule in WITH_CUTOFF and options["cutoff_step"] >= total_steps:
            warnings.warn(
                f"Training ends at step {total_steps}, and never passes the {schedule} schedule's "
                f"cutoff, step {options['cutoff_step']}. Unless this is a trial, lower the cutoff.",
                stacklevel=1,
            )

    def _is_due(self, step: int) -> bool:
        return self._gde_every is not None and step % self._gde_every == 0

    def _steps_in(self, epochs: float, steps_per_epoch: float) -> int:
        if math.isinf(steps_per_epoch):
            raise ValueError("The data has no length, so no epochs. Give cutoff_step instead.")
        steps = round(epochs * steps_per_epoch)
        # A fast_dev_run's epoch is a single batch.
        shortest = shortest_cutoff(self._options["schedule"], self._options.get("shape", "linear"))
        return max(steps, shortest) if epochs > 0 else steps

    def on_train_end(self, *_: Any, **__: Any) -> None:
        self.scheduler.close()
