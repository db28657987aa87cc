"""Watch the user's own training: one update at a rate of zero, and the first that drops."""

import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor, nn

from early_late.base.errors import listed
from early_late.dropout.check import DropoutCheck, Recording
from early_late.dropout.sites import Site

MAX_IDLE_UPDATES = 100  # that drop nothing, before an error: a layer may run only in some
STAYS_ON = "These still drop while the schedule says zero"
MAX_NAMES = 6  # in that warning
UNCOMPILED = (
    "torch.compile would compile the model again for each new drop rate, so updates run uncompiled "
    "unless the rate is {:g} or 0. To compile them all, use one rate, as with shape='constant'."
)

_eager_users = 0
_eager_stance = ExitStack()


class Watch:
    def __init__(self, check: DropoutCheck) -> None:
        self.check = check
        self.recording: Recording | None = None  # of the current update
        self.rate = 0.0  # of that update
        self.trained: set[Tensor] = set()  # the parameters that it gave a gradient
        self.in_eval_mode: list[Site] = []  # as it did so
        self.idle_updates = 0
        self.saw_off = self.saw_on = self.is_closed = False
        self.stays_on: list[str] = []
        self.reaches_only_the_head = False
        self.compiled_rate: float | None = None  # in a compiled model, the first above zero
        self.has_warned = False
        self.uncompiled = ExitStack()

    def next_update(self, rate: float | None) -> None:
        """Judge the update that has ended, and record the next one if it can show anything new.

        `rate` is the next update's, or None after the last one.
        """
        self.uncompiled.close()
        recording, self.recording = self.recording, None
        if recording:
            recording.close()
            self._judge(recording, last_chance=not rate)
        if rate is None:
            return
        self.rate = rate
        if self.compiled_rate and rate not in (0, self.compiled_rate):
            if not self.has_warned:
                warnings.warn(UNCOMPILED.format(self.compiled_rate), stacklevel=1)
            self.has_warned = True
            self.uncompiled.enter_context(_eagerly())
        if rate == 0:
            is_needed = not self.saw_off
        else:  # a validation pass may leave the model in eval mode at any time
            is_needed = not (self.saw_on and any(s.module.training for s in self.check.sites))
        if is_needed and not self.is_closed:
            self._record()

    def close(self) -> None:
        self.uncompiled.close()
        if self.recording:
            self.recording.close()
        self.recording, self.is_closed = None, True

    def __getstate__(self) -> dict:
        """Hooks cannot be copied, so a copy begins to watch at its next update."""
        return vars(self) | {"recording": None, "trained": set(), "uncompiled": ExitStack()}

    def _record(self) -> None:
        self.trained = set()
        self.recording = Recording(self.check.model)
        warnings.filterwarnings("ignore", "Using `torch.compile.* when there are global hooks")
        self.recording.cleanup.enter_context(_eagerly())  # compiled code hides its calls
        for parameter in self.check.model.parameters():
            if parameter.requires_grad and not nn.parameter.is_lazy(parameter):
                hook = parameter.register_post_accumulate_grad_hook(self._on_gradient)
                self.recording.cleanup.enter_context(hook)

    def _on_gradient(self, parameter: Tensor) -> None:
        if not self.trained:
            self.in_eval_mode = [site for site in self.check.sites if not site.module.training]
        self.trained.add(parameter)

    def _judge(self, recording: Recording, last_chance: bool) -> None:
        if self.trained and self.rate:
            self._check_modes()
        if not recording.called:
            if self.trained and self.check.model.training:  # DataParallel runs copies, unseen
                self.close()
        elif self.rate == 0:
            self.saw_off = True
            self.stays_on = self.check.stays_on(recording)
            if self.stays_on:
                warnings.warn(f"{STAYS_ON}: {listed(self.stays_on, MAX_NAMES)}.", stacklevel=1)
        elif self.check.has_dropped(recording):
            self.saw_on = True
            self.reaches_only_the_head = self.check.reaches_only_the_head(recording)
            if self.check.recompiles(recording):
                self.compiled_rate = self.compiled_rate or self.rate
        elif not self.saw_on:
            self.idle_updates += 1
            if last_chance or self.idle_updates >= MAX_IDLE_UPDATES:
                raise ValueError(
                    f"The model dropped nothing up to update {self.idle_updates}: it never used "
                    f"{self.check.sites[0].name}. Build it with a rate above 0, and call the layers"
                    " in forward(). If they only run later, scheduler.close() ends this check."
                )

    def _check_modes(self) -> None:
        """Eval mode is right for a frozen part, as long as another part drops."""
        is_all = len(self.in_eval_mode) == len(self.check.sites)
        for site in self.in_eval_mode:
            if is_all or not self.trained.isdisjoint(self._parameters_around(site.module)):
                raise ValueError(
                    f"{site.name} is in eval mode during training, so it drops nothing. Call "
                    "model.train() first (from_pretrained gives eval mode), or exclude it."
                )

    def _parameters_around(self, layer: nn.Module) -> list[nn.Parameter]:
        """Those of the innermost module that has any, and holds this layer."""
        holders = [module for module in self.check.model.modules() if layer in module.modules()]
        return next(filter(None, (list(module.parameters()) for module in reversed(holders))))


@contextmanager
def _eagerly() -> Iterator[None]:
    """Turn torch.compile off. Several schedulers may enter and leave this in any order."""
    global _eager_users
    if not _eager_users:
        _eager_stance.enter_context(torch.compiler.set_stance("force_eager"))
    _eager_users += 1
    try:
        yield
    finally:
        _eager_users -= 1
        if not _eager_users:
            _eager_stance.close()
