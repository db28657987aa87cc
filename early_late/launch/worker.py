"""The Hydra program that the supervisor starts. Its launcher calls `run_job` for each job number.

It leads its own process group. So a terminal's Ctrl-C reaches only the supervisor, one signal
reaches every worker, and a pool that breaks cannot take the command down.
"""

import gc
import itertools
import json
import os
import pkgutil
import signal
import threading
import traceback
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from functools import cache
from pathlib import Path
from typing import Any, Literal

import hydra
from filelock import FileLock, Timeout
from omegaconf import DictConfig

from early_late.base.errors import Stopped, first_line
from early_late.launch.stopping import StopRequest

PROGRESS_REPORTS = 50  # in a job


@dataclass
class Status:
    state: Literal["waiting", "started", "ended"] = "waiting"
    progress: float = 0.0  # the share of the job's steps that is done
    error: str = ""


@dataclass
class Job:
    """It may run on another machine. So it comes as NUMBER.job, and answers in NUMBER.jsonl."""

    number: int
    runs: list
    threads: int | None
    callbacks: Any  # the user's, for Hydra
    status: Status = field(default_factory=Status)

    def read_status(self, folder: Path) -> None:
        path = folder / f"{self.number}.jsonl"
        if path.exists() and (whole_lines := path.read_text().split("\n")[:-1]):
            self.status = Status(**json.loads(whole_lines[-1]))


def main() -> None:
    threading.Thread(target=_stop_with_supervisor, daemon=True).start()
    hydra.main(version_base="1.3")(run_job)()


def run_job(config: DictConfig) -> None:
    """A failure goes into the job's status. If it were raised, the launcher would give up."""
    folder = Path(config.folder)

    def report(status: Status) -> None:
        # Adds a line, because replacing a file makes the job wait for the disk.
        with (folder / f"{config.job}.jsonl").open("a") as file:
            print(json.dumps(asdict(status)), file=file)

    report(Status("started"))
    if os.environ.get("SUBMITIT_EXECUTOR") == "local":  # it overwrites the user's choice of GPUs
        os.environ.pop("CUDA_VISIBLE_DEVICES", None)
        if config.visible_gpus is not None:
            os.environ["CUDA_VISIBLE_DEVICES"] = config.visible_gpus
    gc.set_threshold(100_000)  # as in cli.main
    work, reported, error = pkgutil.resolve_name(config.work), 0.0, ""

    def show_share(share: float) -> None:
        nonlocal reported
        if share >= reported + 1 / PROGRESS_REPORTS:
            reported = share
            report(Status("started", share))

    with StopRequest() as stop:
        try:
            job = (folder / f"{config.job}.job").read_bytes()
            work(job, claim_slot(folder)[0], stop, show_share)
        except Stopped:
            pass
        except Exception as failure:
            traceback.print_exc()
            error = first_line(failure)
    if stop.signal_number == signal.SIGUSR2:
        signal.raise_signal(signal.SIGUSR2)  # now that we have saved, submitit may requeue the job
    if stop:
        os._exit(128 + stop.signal_number)  # returning would make the pool send the next job
    report(Status("ended", 1, error))


@cache
def claim_slot(folder: Path) -> tuple[int, FileLock]:
    """The lowest number that no other live worker holds, and the lock that keeps it ours."""
    for slot in itertools.count():
        lock = FileLock(folder / f"slot{slot}.lock", timeout=0)
        with suppress(Timeout):
            lock.acquire()
            break
    return slot, lock


def _stop_with_supervisor() -> None:
    os.read(0, 1)  # the supervisor holds this pipe open for as long as it lives
    os.killpg(0, signal.SIGTERM)
