"""Sharing runs out into jobs, and the files through which jobs and their parent talk."""

import json
import math
import pickle
from collections import defaultdict
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from early_late.files import replacing
from early_late.runs.identity import TREATMENT, digest, without

if TYPE_CHECKING:  # the launcher's process needs no torch
    from early_late.launch.callbacks import Callbacks
    from early_late.runs.spec import RunSpec

MAX_STACK = 12  # beyond this, a stack's activations fall out of the CPU's cache


@dataclass
class Job:
    runs: list["RunSpec"]
    threads: int | None
    callbacks: "Callbacks | None"


def group_runs(runs: list["RunSpec"], workers: int, stacking: bool = True) -> list[list["RunSpec"]]:
    """Put together the runs that may stack, but leave no worker idle."""
    groups = defaultdict(list)
    for run in runs:
        common = without(run.identity, *TREATMENT, "gde.") if run.may_stack else run.identity
        groups[digest([common, run.may_stack, run.config.device])].append(run)
    limit = min(MAX_STACK, math.ceil(len(runs) / workers)) if stacking else 1
    jobs = []
    for group in groups.values():
        group.sort(key=_steps_dropping)  # so that the members that drop stay side by side
        count = math.ceil(len(group) / limit)
        jobs += [group[start::count] for start in range(count)]
    return sorted(jobs, key=len, reverse=True)  # a long job at the end would run alone


def _steps_dropping(run: "RunSpec") -> int:
    """Roughly, from a few hundred of them."""
    steps = range(0, run.total_steps, max(1, run.total_steps // 300))
    return len([step for step in steps if run.rate_at(step) > 0])


@dataclass
class Status:
    """Of a job that has started."""

    progress: float = 0.0  # the share of its steps that is done
    ended: bool = False
    error: str = ""


@dataclass(frozen=True)
class JobFiles:
    """Files, because a job may run on another machine."""

    folder: Path
    number: int

    def write(self, job: Job) -> None:
        with replacing(self.folder / f"{self.number}.job") as file:
            pickle.dump(job, file)

    def read(self) -> Job:
        return pickle.loads((self.folder / f"{self.number}.job").read_bytes())

    def write_status(self, status: Status) -> None:
        """Adds a line, because replacing a file makes the job wait for the disk."""
        with (self.folder / f"{self.number}.jsonl").open("a") as file:
            file.write(json.dumps(asdict(status)) + "\n")

    def read_status(self) -> Status | None:
        """None for a job that has not started."""
        path = self.folder / f"{self.number}.jsonl"
        whole_lines = path.read_text().split("\n")[:-1] if path.exists() else []
        return Status(**json.loads(whole_lines[-1])) if whole_lines else None
