"""The scheduler for other people's training loops."""

import inspect
import math
import weakref
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from torch import nn

from early_late.dropout import schedules
from early_late.dropout.check import DropoutCheck
from early_late.dropout.schedules import SHAPES, shortest_cutoff
from early_late.dropout.sites import NothingToSchedule, select_sites, unwrap
from early_late.dropout.watch import Watch

SCHEDULES = ("none", "standard", "early", "late", "increasing", "decreasing")
WITH_CUTOFF = ("early", "late")


class DropoutScheduler:
    """Sets a model's drop rates at every step. Call `step()` after `optimizer.step()`.

    Args:
        model: any module, also inside DDP or torch.compile. Its structure stays as it is.
        schedule: none, standard, early, late, increasing or decreasing. Or a function that is
            given the step and returns its rate, in place of `rate`, `cutoff_step` and `shape`.
        rate: the peak probability of dropping.
        cutoff_step: the number of updates after which early ends and late begins.
        shape: how early falls to zero: linear, constant or cosine.
        kind: dropout, stochastic_depth, drop_connect or input. Other kinds keep their rates.
        total_steps: the length of training, which increasing and decreasing need.
        include, exclude: names of layers or of their parents, with shell-style wildcards.
            `include` may also name a number or a layer that is not recognised as a rate.
        on_created: gets the new scheduler. By this a Trial learns of one that a callback makes.
    """

    def __init__(
        self,
        model: nn.Module,
        schedule: str | Callable[[int], float] = "early",
        rate: float = 0.1,
        cutoff_step: int | None = None,
        *,
        shape: str = "linear",
        kind: str = "dropout",
        total_steps: int | None = None,
        include: str | Sequence[str] = (),
        exclude: str | Sequence[str] = (),
        on_created: Callable[["DropoutScheduler"], None] | None = None,
    ) -> None:
        if not callable(schedule):
            schedule = NamedSchedule(schedule, rate, cutoff_step, total_steps, shape)
        self._schedule, self._total_steps = schedule, total_steps
        include, exclude = as_patterns(include), as_patterns(exclude)
        try:
            self._sites = select_sites(model, kind, include, exclude)
        except NothingToSchedule:
            if getattr(schedule, "name", None) != "none":
                raise
            self._sites = []  # a baseline arm may well have no layers of this kind
        self._numbers = [site for site in self._sites if not site.is_layer]
        self.watch = Watch(DropoutCheck(unwrap(model), self._sites, kind, include, exclude))
        weakref.finalize(self, self.watch.close)
        self.steps_done = -1
        self.set_step(0)
        if on_created:
            on_created(self)

    @property
    def layers(self) -> list[str]:
        """The names of the scheduled layers."""
        return [site.name for site in self._sites]

    def step(self) -> None:
        self.set_step(self.steps_done + 1)

    def set_step(self, step: int) -> None:
        """Go to the point where `step` updates are done."""
        rate = self._schedule(step)
        if rate is None or not 0 <= rate < 1:
            raise ValueError(f"The schedule gave {rate} at step {step}. Give a rate in [0, 1).")
        self.rate = float(rate)  # of the next update
        is_new, self.steps_done = step != self.steps_done, step
        for site in self._sites:
            site.set_rate(self.rate)
        is_last = step == self._total_steps
        if is_new or self.rate != self.watch.rate:
            self.watch.next_update(None if is_last else self.rate)
        if is_last:
            self.pause()

    def pause(self) -> None:
        """Before an evaluation, zero the rates that are plain numbers, until the next `set_step`.

        A layer obeys eval mode, but `F.dropout(x, self.dropout)` does not.
        """
        for site in self._numbers:
            site.set_rate(0.0)

    def close(self) -> None:
        """Stop checking that the model drops, and remove the hooks for it. Rates stay scheduled."""
        self.watch.close()

    def state_dict(self) -> dict[str, Any]:
        if not isinstance(self._schedule, NamedSchedule):
            return {"step": self.steps_done}  # a function cannot always be pickled
        return {"step": self.steps_done, "schedule": asdict(self._schedule)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state.keys() != self.state_dict().keys():
            raise ValueError("This state is of another schedule. Give that one, or call set_step.")
        if "schedule" in state:
            self._schedule = NamedSchedule(**state["schedule"])
            self._total_steps = self._schedule.total_steps
        self.set_step(state["step"])


def as_patterns(patterns: str | Sequence[str]) -> Sequence[str]:
    return [patterns] if isinstance(patterns, str) else patterns


@dataclass
class NamedSchedule:
    """One of the paper's schedules with its settings, checked."""

    name: str
    rate: float
    cutoff_step: int | None = None
    total_steps: int | None = None
    shape: str = "linear"

    def __post_init__(self) -> None:
        if self.name not in SCHEDULES:
            raise ValueError(f"Unknown schedule {self.name!r}. Use one of {', '.join(SCHEDULES)}.")
        if self.shape not in SHAPES:
            raise ValueError(f"Unknown shape {self.shape!r}. Use one of {', '.join(SHAPES)}.")
        if not 0 <= self.rate < 1:
            raise ValueError(
                f"rate is the probability of dropping: at least 0 and below 1, not {self.rate}."
            )
        if self.name in ("increasing", "decreasing") and (self.total_steps or 0) < 2:
            raise ValueError(f"The {self.name} schedule needs total_steps of 2 or more.")
        if self.name in WITH_CUTOFF:
            self.cutoff_step = self._checked_cutoff()

    def __call__(self, step: int) -> float:
        function, settings = getattr(schedules, self.name), vars(self) | {"step": step}
        return function(**{key: settings[key] for key in inspect.signature(function).parameters})

    def _checked_cutoff(self) -> int:
        cutoff, shortest = self.cutoff_step, shortest_cutoff(self.name, self.shape)
        if cutoff is not None and (0 < cutoff < 1 or not math.isfinite(cutoff)):
            raise ValueError(f"cutoff_step is a number of updates, not {cutoff}.")
        if cutoff is None or round(cutoff) < shortest:
            raise ValueError(f"The {self.name} schedule needs a cutoff_step of {shortest} or more.")
        cutoff = round(cutoff)  # with total_steps / 6, say, the linear ramp would overshoot zero
        if self.total_steps is not None and cutoff >= self.total_steps:
            raise ValueError(
                f"The cutoff, step {cutoff}, must come before the end of training, "
                f"step {self.total_steps}."
            )
        return cutoff
