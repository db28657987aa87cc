"""The Hydra program that the supervisor starts. Its launcher calls `run_job` for each job number.

It leads its own process group. So a terminal's Ctrl-C reaches only the supervisor, one signal
reaches every worker, and a pool that breaks cannot take the command down.
"""

import gc
import itertools
import os
import signal
import threading
import traceback
from functools import cache, partial
from pathlib import Path
from typing import Any

import hydra
from filelock import FileLock, Timeout
from omegaconf import DictConfig

from early_late.base.errors import Stopped, first_line
from early_late.base.files import import_from_working_folder
from early_late.launch.jobs import JobFiles, Status

LOCK_WAIT_SECONDS = 30  # the previous attempt may still be saving
PROGRESS_REPORTS = 50  # in a job


def main() -> None:
    threading.Thread(target=_stop_with_supervisor, daemon=True).start()
    hydra.main(version_base="1.3")(run_job)()


def run_job(config: DictConfig) -> None:
    """A failure goes into the job's status. If it were raised, the launcher would give up."""
    files = JobFiles(Path(config.folder), config.job)
    files.write_status(Status())
    if os.environ.get("SUBMITIT_EXECUTOR") == "local":
        _show_gpus(config.visible_gpus)
    gc.set_threshold(100_000)  # as in cli.main
    # Imported here, because the process that runs the launcher needs no torch.
    from early_late.base.randomness import seeded
    from early_late.launch.callbacks import run_as_job
    from early_late.launch.runner import StopRequest, train_runs
    from early_late.training.devices import Ranks, pick_device

    import_from_working_folder()  # the job may hold the user's schedule or callbacks
    with seeded(0):  # as parts.find_target imports the user's files
        job, error = files.read(), ""
    total_steps = job.runs[0].total_steps
    steps_done: dict[Path, int] = {}
    reported = 0.0

    def show_progress(trainer: Any) -> None:
        nonlocal reported
        steps_done[trainer.run.folder.path] = trainer.step
        progress = sum(steps_done.values()) / total_steps / len(job.runs)
        if progress >= reported + 1 / PROGRESS_REPORTS:
            reported = progress
            files.write_status(Status(progress=progress))

    with StopRequest() as stop:
        try:
            ranks = Ranks(pick_device(job.runs[0].config.device, claim_slot(files.folder)[0]))
            train = partial(
                train_runs, job.runs, ranks, stop, show_progress, job.threads, LOCK_WAIT_SECONDS
            )
            run_as_job(job.callbacks, job.runs[0], train, files.number)
        except Stopped:
            pass
        except Exception as failure:
            traceback.print_exc()
            error = first_line(failure)
    if stop.signal_number == signal.SIGUSR2:
        signal.raise_signal(signal.SIGUSR2)  # now that we have saved, submitit may requeue the job
    if stop:
        os._exit(128 + stop.signal_number)  # returning would make the pool send the next job
    files.write_status(Status(progress=1, ended=True, error=error))


@cache
def claim_slot(folder: Path) -> tuple[int, FileLock]:
    """The lowest number that no other live worker holds, and the lock that keeps it ours."""
    for slot in itertools.count():
        lock = FileLock(folder / f"slot{slot}.lock", timeout=0)
        try:
            lock.acquire()
        except Timeout:
            continue
        break
    return slot, lock


def _show_gpus(visible: str | None) -> None:
    """submitit's local executor replaces the user's choice of GPUs with the first ones, or none."""
    os.environ.pop("CUDA_VISIBLE_DEVICES", None)
    if visible is not None:
        os.environ["CUDA_VISIBLE_DEVICES"] = visible


def _stop_with_supervisor() -> None:
    os.read(0, 1)  # the supervisor holds this pipe open for as long as it lives
    os.killpg(0, signal.SIGTERM)
