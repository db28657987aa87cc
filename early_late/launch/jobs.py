"""The files through which jobs and their parent talk."""

import json
import pickle
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from early_late.base.files import replacing

if TYPE_CHECKING:  # the launcher's process needs no torch
    from early_late.launch.callbacks import Callbacks
    from early_late.training.spec import RunSpec


@dataclass
class Job:
    runs: list["RunSpec"]
    threads: int | None
    callbacks: "Callbacks | None"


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
