"""What the user's function or script is given, and what it reports back."""

import json
import os
import sys
import time
from dataclasses import dataclass, field, fields
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
from torch import nn

from early_late.dropout.scheduler import DropoutScheduler, NamedSchedule, as_patterns
from early_late.dropout.sites import select_sites
from early_late.gradients.statistics import GradientStats
from early_late.integrations.own_loop import ENVIRONMENT_VARIABLE, REPORT_FILE

SHORTEST_CUTOFF = 2  # steps: with fewer, early dropout would drop nothing
CLOCK_MARGIN = 1  # seconds, by which a file's time may lag
SYSTEM = ("/proc/", "/sys/")  # whose files always look new


@dataclass
class Record:
    """What the user's code has done with its trial."""

    read: set[str] = field(default_factory=set)  # the trial's attributes
    total_steps: int = 0
    # By their total_steps. A callback may make several, as in Lightning's learning-rate finder.
    schedulers: dict[int, DropoutScheduler] = field(default_factory=dict)
    gradients: dict[int, GradientStats] = field(default_factory=dict)  # by step
    report: dict[str, Any] = field(default_factory=dict)
    folder: Path | None = None  # of its run
    runs_alone: bool = False  # a script that no study has started
    # For a script: the files that it has opened to read, since this time.
    files_read: set[str] = field(default_factory=set)
    started: float = field(default_factory=time.time)

    def note_open(self, event: str, arguments: tuple) -> None:
        """An audit hook. Trials that run at once must not save and load under one name."""
        if event == "open" and not arguments[2] & (os.O_WRONLY | os.O_RDWR):
            self.files_read.add(str(arguments[0]))

    def files_read_back(self) -> list[str]:
        paths = (Path(name).absolute() for name in list(self.files_read))
        files = [path for path in paths if not str(path).startswith(SYSTEM) and path.is_file()]
        fresh = [path for path in files if path.stat().st_mtime > self.started - CLOCK_MARGIN]
        return sorted(str(path) for path in fresh if path.suffix != ".pyc")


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
    def record(self) -> Record:
        """No field, so that asdict(trial) holds plain values."""
        return object.__getattribute__(self, "__dict__").setdefault("record", Record())

    def __getattribute__(self, name: str) -> Any:
        """Note what is read, since a study of a setting that is ignored would show nothing."""
        if name != "record":
            self.record.read.add(name)
        return object.__getattribute__(self, name)

    def __repr__(self) -> str:
        """Printing a trial does not count as reading it."""
        values = (f"{f.name}={object.__getattribute__(self, f.name)!r}" for f in fields(self))
        return f"Trial({', '.join(values)})"

    @property
    def output_dir(self) -> Path:
        """A folder for this trial's own files, such as checkpoints. Outside a study, `.`."""
        folder = self.record.folder / "files" if self.record.folder else Path()
        folder.mkdir(exist_ok=True)
        return folder

    def scheduler(self, model: nn.Module, total_steps: int, **options: Any) -> DropoutScheduler:
        """Call its `step()` after every update. Options: `shape`, `include` and `exclude`."""
        return DropoutScheduler(model, **self.scheduler_arguments(model, total_steps, **options))

    def scheduler_arguments(
        self, model: nn.Module, total_steps: int, **options: Any
    ) -> dict[str, Any]:
        """The same as keyword arguments, for a Lightning or Transformers `DropoutCallback`."""
        if self.record.runs_alone:
            return {"schedule": "none", "exclude": "*", "on_created": DropoutScheduler.close}
        if total_steps <= SHORTEST_CUTOFF:
            raise ValueError(f"total_steps={total_steps} is too few for a schedule. Train longer.")
        if self.kind in ("dropout", "stochastic_depth"):  # so that the very first trial fails
            include, exclude = (as_patterns(options.get(key, ())) for key in ("include", "exclude"))
            select_sites(model, self.kind, include, exclude)
        self.record.total_steps = int(total_steps)
        return options | {
            "schedule": self.schedule,
            "rate": self.rate,
            "cutoff_step": self._cutoff_step(total_steps) if self.cutoff_share else None,
            "kind": self.kind,
            "total_steps": total_steps,
            "on_created": partial(self.record.schedulers.__setitem__, int(total_steps)),
        }

    def rate_at(self, step: int, total_steps: int) -> float:
        """The drop rate of the update numbered `step`, from 0, for a model outside PyTorch."""
        cutoff, self.record.total_steps = self._cutoff_step(total_steps), int(total_steps)
        return NamedSchedule(self.schedule, self.rate, cutoff, total_steps)(step)

    def log_gradients(self, step: int, stats: GradientStats) -> None:
        """Keep what `measure_gradients` gave after `step` updates, for the report's figures."""
        self.record.gradients[int(step)] = stats

    def report(self, scores: Any, *, higher_is_better: bool) -> None:
        """End a script's trial: a score for each example, (scores, groups), or one number."""
        record, groups = self.record, None
        if isinstance(scores, tuple) and len(scores) == 2:
            scores, groups = scores
        watches = [scheduler.watch for scheduler in record.schedulers.values()]
        measured = sorted(record.gradients.items())
        record.report = {
            "scores": _as_scores(scores).tolist(),
            "groups": None if groups is None else _as_array(groups).tolist(),
            "higher_is_better": bool(higher_is_better),
            "read": sorted(record.read),
            "total_steps": record.total_steps,
            "steps_done": [(total, s.steps_done) for total, s in record.schedulers.items()],
            "stays_on": [name for watch in watches for name in watch.stays_on],
            "drops_only_in_head": any(watch.reaches_only_the_head for watch in watches),
            "read_back": record.files_read_back(),
            "gradients": [{"step": step, **stats.row()} for step, stats in measured],
            "layers": [row for step, stats in measured for row in stats.layer_rows(step)],
        }
        is_first_rank = os.environ.get("RANK", "0") == os.environ.get("LOCAL_RANK", "0") == "0"
        if record.folder and is_first_rank:
            (record.folder / REPORT_FILE).write_text(json.dumps(record.report))

    def _cutoff_step(self, total_steps: int) -> int:
        return min(max(round(self.cutoff_share * total_steps), SHORTEST_CUTOFF), total_steps - 1)


@cache
def current_trial() -> Trial:
    """The trial of a script that `early-late sweep -- ...` or `diagnose -- ...` has started."""
    if ENVIRONMENT_VARIABLE in os.environ:
        given = json.loads(os.environ[ENVIRONMENT_VARIABLE])
        trial = Trial(**given["trial"])
        trial.record.folder = Path(given["folder"])
        sys.addaudithook(trial.record.note_open)
        return trial
    print("early-late: no study, so seed 0, validation data and your own rates.", file=sys.stderr)
    trial = Trial(0, "validation", lr_factor=1.0, schedule="none", rate=0.0, cutoff_share=0.0)
    trial.record.runs_alone = True
    return trial


def _as_array(values: Any) -> np.ndarray:
    if hasattr(values, "detach"):  # a tensor, on any device and in any precision
        values = values.detach().cpu().tolist()
    return np.asarray(values)


def _as_scores(result: Any) -> np.ndarray:
    wanted = "A trial needs a number, or one for each held-out example."
    scores = np.atleast_1d(np.squeeze(_as_array(result)))
    if scores.dtype.kind not in "biuf":
        raise ValueError(f"Training returned a {type(result).__name__}. {wanted}")
    if scores.ndim > 1 or not scores.size:
        raise ValueError(f"Training returned scores of shape {scores.shape}. {wanted}")
    return scores.astype(float)
