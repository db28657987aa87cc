"""Train many runs: start the launcher, show progress, and deal with signals and dead workers."""

import os
import pickle
import shutil
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any

import yaml
from rich.progress import Progress

from early_late.base.console import console, progress_bar, say, say_progress, short
from early_late.base.errors import Stopped
from early_late.base.files import make_folder, write_text
from early_late.data.images.folder import opened_folders
from early_late.launch import pool
from early_late.launch.callbacks import report_failed_callbacks
from early_late.launch.gpu_sharing import with_shared_gpus
from early_late.launch.launcher import Launcher
from early_late.launch.placing import claim
from early_late.launch.runner import train_job
from early_late.launch.stopping import StopRequest
from early_late.launch.worker import FULL_PROGRESS, LOG, Job
from early_late.training.spec import RunSpec

SAVE_SECONDS = 60  # how long workers get to save after a signal
SLURM_POLL_SECONDS = 10


def train_all(runs: list[RunSpec], launcher: Launcher, title: str = "Training") -> None:
    """Runs share a parent folder. Each ends as finished, diverged or failed."""
    pending = [run for run in runs if not run.folder.is_final()]
    say_progress(title, len(pending), len(runs))
    if not pending:
        return
    launcher.check_available()
    for run in pending:
        claim(run)
    launcher = with_shared_gpus(launcher, pending)
    groups = launcher.group(pending)
    launch(groups, train_job, launcher, title, launcher.threads(len(runs)), opened_folders)
    if launcher.callbacks:
        report_failed_callbacks(pending)


def launch(
    groups: list[list],
    work: Callable,
    launcher: Launcher,
    title: str,
    threads: int | None = None,
    shared: Any = None,
) -> None:
    """Have a worker call `work` for each group of runs, with the arguments of runner.train_job."""
    folder = Path(tempfile.mkdtemp(prefix=".launch-", dir=groups[0][0].folder.path.parent))
    (folder / "shared").write_bytes(pickle.dumps(shared))
    jobs = [
        Job(number, group, threads, launcher.callbacks, folder / "shared")
        for number, group in enumerate(groups)
    ]
    for job in jobs:
        (folder / f"{job.number}.job").write_bytes(pickle.dumps(job))
    name = f"{work.__module__}:{work.__name__}"
    with StopRequest() as stop, progress_bar() as bar:
        supervisor = _Supervisor(jobs, name, launcher, folder, stop, bar, title)
        supervisor.run()
    failed = [job for job in jobs if supervisor.error_of(job)]
    for job in failed:
        for run in job.runs:
            if not (run.folder.is_final() or run.folder.is_busy()):
                run.folder.mark_failed(supervisor.error_of(job))
    if not failed:
        shutil.rmtree(folder, ignore_errors=True)  # otherwise its log says what went wrong


@dataclass
class _Supervisor:
    jobs: list[Job]
    work: str  # the function, by its name
    launcher: Launcher
    folder: Path
    stop: StopRequest
    bar: Progress
    title: str

    def __post_init__(self) -> None:
        self.on_slurm = self.launcher.kind == "Slurm"
        self.log = self.folder / LOG
        self.done, self.total = 0, sum(len(job.runs) for job in self.jobs)
        self.task = self.bar.add_task(self.title, total=self.total)

    def run(self) -> None:
        queue = [self.jobs]
        while queue:
            batch = queue.pop(0)
            self._launch(batch)
            waiting, suspects, _ = self._by_state(batch)
            if not self.on_slurm and len(batch) not in (1, len(waiting)):
                # One dead worker stops a whole pool. Alone, only the job at fault dies again.
                queue += [jobs for jobs in (waiting, *([job] for job in suspects)) if jobs]

    def error_of(self, job: Job) -> str:
        answer = self.folder / f"{job.number}.ended"
        killed = f"Its job was killed or never ran: see {short(self.log)}"
        return answer.read_text() if answer.exists() else killed

    def _launch(self, batch: list[Job]) -> None:
        self._write_config(batch)
        process = pool.submit(self.folder, self.work, self.launcher.forks)
        try:
            import_module("early_late.report.write")  # every command ends in a report
            self._wait(batch, process)
        finally:
            if not self.launcher.forks or len(self._by_state(batch)[2]) < len(batch):
                self._end_processes(process)
        if self.stop:
            if not self.on_slurm:
                shutil.rmtree(self.folder, ignore_errors=True)
            elif ids := self._slurm_ids():
                subprocess.run(["scancel", *ids], capture_output=True)
            raise Stopped(self.stop.signal_number)

    def _write_config(self, batch: list[Job]) -> None:
        """An ordinary Hydra multirun of worker.py, over the jobs' numbers."""
        # submitit's local executor starts all that it is given at once.
        at_once = self.launcher.workers if self.launcher.kind == "Local" else None
        numbers = ",".join(str(job.number) for job in batch)
        config = {
            "defaults": [{"override hydra/job_logging": "none"}, "_self_"],
            "job": 0,
            "folder": str(self.folder),
            "work": self.work,
            "visible_gpus": os.environ.get("CUDA_VISIBLE_DEVICES"),
            "hydra": {
                "job": {"name": "early-late"},
                "sweep": {"dir": str(self.folder), "subdir": "."},
                "sweeper": {"max_batch_size": at_once, "params": {"job": numbers}},
                "output_subdir": None,
            },
        }
        make_folder(self.folder / "hydra/launcher")
        write_text(self.folder / "hydra/launcher/chosen.yaml", yaml.safe_dump(self.launcher.node))
        write_text(self.folder / "launch.yaml", yaml.safe_dump(config))

    def _wait(self, batch: list[Job], process: subprocess.Popen) -> None:
        """Until the jobs have ended, or nothing is left that could end them."""
        ask_at = 0.0
        while not self.stop and len(self._by_state(batch)[2]) < len(batch):
            if not self.on_slurm:
                # Workers may outlive the launcher.
                if process.poll() is not None and not self._any_training():
                    break
            elif time.monotonic() >= ask_at:
                # Ask Slurm itself: submitit gives up at the first job that fails, and on a
                # cluster without accounting it never notices one that was killed.
                has_exited, ids = process.poll() is not None, self._slurm_ids()
                if ids:
                    if not _any_queued(ids):
                        break
                    ask_at = time.monotonic() + SLURM_POLL_SECONDS
                elif has_exited:
                    break
            time.sleep(0.05 + len(self.jobs) / 2000)
            self._show_progress()

    def _by_state(self, jobs: list[Job]) -> tuple[list[Job], list[Job], list[Job]]:
        """Those that wait, those that have started, and those that have ended."""
        files = {path.name for path in self.folder.iterdir()}
        waiting = [job for job in jobs if f"{job.number}.started" not in files]
        ended = [job for job in jobs if f"{job.number}.ended" in files]
        others = {job.number for job in (*waiting, *ended)}
        return waiting, [job for job in jobs if job.number not in others], ended

    def _show_progress(self) -> None:
        _, started, ended = self._by_state(self.jobs)
        done = sum(len(job.runs) for job in ended)
        passed_a_fifth = 5 * done // self.total > 5 * self.done // self.total
        if passed_a_fifth and done < self.total and not console.is_terminal:
            say(f"{done}/{self.total} runs done")
        self.done, work = done, float(done)
        for job in started:
            progress = (self.folder / f"{job.number}.started").stat().st_size
            work += len(job.runs) * progress / FULL_PROGRESS
        self.bar.update(self.task, completed=work, description=f"{self.title} {done}/{self.total}")

    def _any_training(self) -> bool:
        return any(job.runs[0].folder.is_busy() for job in self._by_state(self.jobs)[1])

    def _end_processes(self, process: subprocess.Popen) -> None:
        with suppress(ProcessLookupError, PermissionError):  # the group may be gone already
            os.killpg(process.pid, signal.SIGTERM)
            deadline = time.monotonic() + (0 if self.on_slurm else SAVE_SECONDS)
            while time.monotonic() < deadline and self._any_training():
                time.sleep(0.1)
            time.sleep(0.2)  # joblib's tracker removes its semaphores once the workers are gone
            os.killpg(process.pid, signal.SIGKILL)
        pool.close()

    def _slurm_ids(self) -> list[str]:
        submitted = self.folder.glob(".submitit/*/*_submitted.pkl")
        return sorted({path.name.split("_")[0] for path in submitted})


def _any_queued(ids: list[str]) -> bool:
    command = ["squeue", "--noheader", f"--jobs={','.join(ids)}"]
    answer = subprocess.run(command, capture_output=True, text=True)
    if answer.returncode:  # a busy controller is no reason to give up on the jobs
        return "Invalid job id" not in answer.stderr
    return bool(answer.stdout.strip())
