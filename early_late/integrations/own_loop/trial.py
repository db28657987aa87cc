"""What the user's training function is given, and what it was seen to do with that."""

from dataclasses import dataclass, field, fields
from functools import partial
from typing import Any

from torch import nn

from early_late.base.errors import UserError
from early_late.dropout.scheduler import DropoutScheduler, NamedSchedule, as_patterns
from early_late.dropout.sites import select_sites
from early_late.studies import no_verdict

SHORTEST_CUTOFF = 2  # steps: with fewer, early dropout would drop nothing
STEPS_MARGIN = 0.2  # how far from total_steps training may end, as a share of them


@dataclass
class Use:
    """How the function has used its trial."""

    read_split: bool = False
    # By their total_steps. A callback may make several, as in Lightning's learning-rate finder.
    schedulers: dict[int, DropoutScheduler] = field(default_factory=dict)

    def check(self) -> None:
        if not self.read_split:
            raise UserError(
                "train never read trial.split, so settings would be chosen and confirmed on the "
                "same data.\nScore validation or test examples, as trial.split says."
            )
        for total, scheduler in self.schedulers.items():
            if abs(scheduler.steps_done - total) > max(1, STEPS_MARGIN * total):
                raise UserError(
                    f"The scheduler ended at step {scheduler.steps_done:,} of total_steps={total:,}"
                    ", so its cutoff was misplaced.\nCall step() after every update, and give the "
                    "number of updates as total_steps."
                )
            if scheduler.watch.reaches_only_the_head:
                no_verdict.head_only()

    def stays_on(self) -> list[str]:
        return [name for scheduler in self.schedulers.values() for name in scheduler.watch.stays_on]

    def close(self) -> None:
        for scheduler in self.schedulers.values():
            scheduler.close()


@dataclass(frozen=True, repr=False)
class Trial:
    """One run to train. Trials with the same seed should share their weights and batches."""

    seed: int
    split: str  # to score the trained model on: validation or test
    lr_factor: float  # times your own learning rate
    schedule: str  # none, standard, early or late
    rate: float  # 0 for none
    cutoff_share: float  # of the steps; 0 for none and standard
    kind: str = "dropout"

    @property
    def use(self) -> Use:
        """No field, so that asdict(trial) holds plain values."""
        return object.__getattribute__(self, "__dict__").setdefault("use", Use())

    def __getattribute__(self, name: str) -> Any:
        if name in ("split", "__dict__", "__reduce_ex__"):  # the last two hand all fields on
            self.use.read_split = True
        return object.__getattribute__(self, name)

    def __repr__(self) -> str:
        """Printing a trial does not count as reading its split."""
        values = (f"{f.name}={object.__getattribute__(self, f.name)!r}" for f in fields(self))
        return f"Trial({', '.join(values)})"

    def scheduler(self, model: nn.Module, total_steps: int, **options: Any) -> DropoutScheduler:
        """Call its `step()` after every update. Options: `shape`, `include` and `exclude`."""
        return DropoutScheduler(model, **self.scheduler_arguments(model, total_steps, **options))

    def scheduler_arguments(
        self, model: nn.Module, total_steps: int, **options: Any
    ) -> dict[str, Any]:
        """The same as keyword arguments, for a Lightning or Transformers `DropoutCallback`."""
        if total_steps <= SHORTEST_CUTOFF:
            raise ValueError(f"total_steps={total_steps} is too few for a schedule. Train longer.")
        if self.kind in ("dropout", "stochastic_depth"):  # so that the very first trial fails
            include, exclude = (as_patterns(options.get(key, ())) for key in ("include", "exclude"))
            select_sites(model, self.kind, include, exclude)
        return options | {
            "schedule": self.schedule,
            "rate": self.rate,
            "cutoff_step": self._cutoff_step(total_steps) if self.cutoff_share else None,
            "kind": self.kind,
            "total_steps": total_steps,
            "on_created": partial(self.use.schedulers.__setitem__, total_steps),
        }

    def rate_at(self, step: int, total_steps: int) -> float:
        """The drop rate of the update numbered `step`, from 0, for a model outside PyTorch."""
        cutoff = self._cutoff_step(total_steps)
        return NamedSchedule(self.schedule, self.rate, cutoff, total_steps).at(step)

    def _cutoff_step(self, total_steps: int) -> int:
        return min(max(round(self.cutoff_share * total_steps), SHORTEST_CUTOFF), total_steps - 1)
