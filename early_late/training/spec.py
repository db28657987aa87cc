"""A checked config, with its durations as steps and its schedules as functions of the step."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, cast

import numpy as np

from early_late.config.schema import Config
from early_late.data.run_data import Data, EarlierSplit, data_of
from early_late.store.folder import RunFolder
from early_late.store.identity import Identity, identity_of
from early_late.tasks.metric import Metric
from early_late.tasks.task import Task


@dataclass
class RunSpec:
    config: Config  # with every default filled in
    epochs: int
    batch_size: int
    steps_per_epoch: int
    rate_at: Callable[[int], float]  # the schedule
    task: Task
    metrics: list[Metric]  # those that are logged
    earlier_split: EarlierSplit | None  # of a run that has begun in its folder

    # For its identity.
    unused_keys: list[str]  # settings that have no effect on this run
    source_files: dict[str, list[Path]]  # the user's code, by the part that it belongs to
    hashes: Identity  # of that code, ours, the data and the starting weights; and the start
    ignores_code_changes: bool
    precision_was_auto: bool

    # What preparing it has shown.
    label: str  # the model's
    parameter_count: int
    trivial: dict[str, Any]  # the name and the scores of the trivial predictor
    notes: list[str]  # what the user is told before training

    # Set by the command.
    folder: RunFolder = field(default_factory=lambda: RunFolder(Path()))
    overrides: list[str] = field(default_factory=list)  # that made the config, for callbacks
    # Once it has ended, a study's run needs no optimizer state, and one in a search no weights.
    keeps: Literal["all", "weights", "scores"] = "all"

    @cached_property
    def identity(self) -> Identity:
        return identity_of(self.config, self.unused_keys) | self.hashes

    @property
    def data(self) -> Data:
        return data_of(self.config, self.earlier_split)

    @property
    def metric(self) -> Metric:
        """The one that arms are compared on."""
        return next(metric for metric in self.metrics if metric.name == self.config.task.metric)

    @property
    def total_steps(self) -> int:
        return self.epochs * self.steps_per_epoch

    @property
    def peak_lr(self) -> float:
        return cast(float, self.config.optimizer.lr)

    @property
    def cutoff_step(self) -> int:
        """0 for a schedule without a cutoff."""
        return self.steps(self.identity.get("schedule.cutoff_epoch"))

    @property
    def micro_batch_size(self) -> int:
        """The examples that all processes together hold in memory at once."""
        return self.batch_size // self.config.accumulation_steps

    @cached_property
    def steps_between_evaluations(self) -> int:
        """Rounded up, so that no evaluation falls just before the last one."""
        steps = round((self.config.eval_every or 1) * self.steps_per_epoch, 6)
        return max(1, math.ceil(steps))

    @cached_property
    def probe_steps(self) -> frozenset[int]:
        if not self.config.gde.enabled:
            return frozenset()
        if self.config.gde.every:
            return frozenset(range(0, self.total_steps, self.config.gde.every))
        last, points = self.total_steps - 1, cast(int, self.config.gde.points)
        later = np.geomspace(max(1, last), max(1, last / 256), points - 1)
        return frozenset([0, *later.round().clip(max=last).astype(int).tolist()])

    def steps(self, epochs: float | None) -> int:
        return round((epochs or 0) * self.steps_per_epoch)

    def lr_at(self, step: int) -> float:
        """A linear warm-up, then a decay."""
        peak, warmup = self.peak_lr, self.steps(self.config.warmup_epochs)
        if step < warmup and self.config.warmup_from_zero:
            return peak * step / max(1, warmup - 1)
        if step < warmup:
            return peak * (step + 1) / warmup
        floor = min(self.config.optimizer.min_lr, peak)
        progress = (step - warmup) / (self.total_steps - warmup)
        if self.config.optimizer.decay == "constant":
            return peak
        if self.config.optimizer.decay == "linear":
            return floor + (peak - floor) * (1 - progress)
        return floor + (peak - floor) * (1 + math.cos(math.pi * progress)) / 2

    def evaluates_at(self, step: int) -> bool:
        return step > 0 and (step % self.steps_between_evaluations == 0 or step == self.total_steps)

    def with_seed(self, seed: int, probe: bool) -> "RunSpec":
        config = replace(self.config, seed=seed, gde=replace(self.config.gde, enabled=probe))
        others = [override for override in self.overrides if not override.startswith("seed=")]
        return replace(self, config=config, overrides=[*others, f"seed={seed}"])
