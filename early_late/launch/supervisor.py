"""Train many runs: start the launcher, show progress, and deal with signals and dead workers."""

import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from importlib import import_module
from pathlib import Path

import yaml

from early_late.base.console import console, progress_bar, say, short
from early_late.base.errors import Stopped, UserError
from early_late.base.files import make_folder, write_text
from early_late.launch.callbacks import report_failed_callbacks
from early_late.launch.jobs import Job, JobFiles, Status
from early_late.launch.launcher import Launcher
from early_late.launch.placing import claim
from early_late.launch.runner import StopRequest
from early_late.launch.speed import group_runs
from early_late.training.spec import RunSpec

SAVE_SECONDS = 60  # how long workers get to save after a signal
SLURM_POLL_SECONDS = 10


def train_all(runs: list[RunSpec], launcher: Launcher, title: str = "Training") -> None:
    """Runs share a parent folder. Each ends as finished, diverged or failed."""
    pending = [run for run in runs if not run.folder.is_final()]
    say(f"{title}: {len(pending)} runs to train, {len(runs) - len(pending)} already done.")
    if not pending:
        return
    if launcher.kind == "Slurm" and not shutil.which("sbatch"):
        raise UserError(
            "There is no sbatch here. Run this on the cluster, or use another launcher."
        )
    for run in runs:
        run.folder.check_free_for(run.identity, run.ignores_code_changes)
    parent = runs[0].folder.path.parent
    make_folder(parent)
    for run in pending:
        claim(run)

    folder = Path(tempfile.mkdtemp(prefix=".launch-", dir=parent))
    groups = group_runs(pending, launcher.workers, launcher.stacking)
    threads = launcher.threads(len(runs))
    jobs = [Job(group, threads, launcher.callbacks) for group in groups]
    with StopRequest() as stop, progress_bar() as bar:
        task, shown = bar.add_task(title, total=len(pending)), 0

        def show(done: int, progress: float) -> None:
            nonlocal shown
            bar.update(task, completed=progress, description=f"{title} {done}/{len(pending)}")
            if done > shown and not console.is_terminal:
                say(f"{done}/{len(pending)} runs done")
            shown = done

        _Supervisor(jobs, launcher, folder, stop, show).run()
    if launcher.callbacks:
        report_failed_callbacks(pending)
    if all(run.folder.is_final() for run in pending):
        shutil.rmtree(folder, ignore_errors=True)  # otherwise its log says what went wrong


@dataclass
class _Supervisor:
    """Jobs go by their numbers in `jobs`."""

    jobs: list[Job]
    launcher: Launcher
    folder: Path
    stop: StopRequest
    show: Callable[[int, float], None]  # takes the runs that are done, and the same with fractions
    statuses: dict[int, Status] = field(default_factory=dict)  # of the jobs that have started

    def run(self) -> None:
        for number, job in enumerate(self.jobs):
            JobFiles(self.folder, number).write(job)
        queue = [list(range(len(self.jobs)))]
        while queue:
            batch = queue.pop(0)
            self._launch(batch)
            left = [number for number in batch if not self._has_ended(number)]
            suspects = [number for number in left if number in self.statuses]
            unstarted = [number for number in left if number not in self.statuses]
            anything_ran = len(unstarted) < len(batch)
            if self.launcher.kind != "Slurm" and len(batch) > 1 and anything_ran:
                # One dead worker stops a whole pool. Alone, only the job at fault dies again.
                if unstarted:
                    queue.append(unstarted)
                queue += [[number] for number in suspects]
            else:
                log = short(self.folder / "launcher.log")
                for number in left:
                    self._fail(number, f"Its job was killed or never ran: see {log}")
        for number, status in self.statuses.items():
            if status.error:
                self._fail(number, status.error, keep_reason=True)

    def _launch(self, batch: list[int]) -> None:
        with (
            (self.folder / "launcher.log").open("ab") as log,
            subprocess.Popen(
                self._command(batch),
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                start_new_session=True,
            ) as process,
        ):
            try:
                # Every command ends in a report, and a core is idle while the launcher starts.
                import_module("early_late.report.write")
                if self.launcher.kind == "Slurm":
                    # Ask Slurm itself: submitit gives up at the first job that fails, and on a
                    # cluster without accounting it never notices one that was killed.
                    self._wait(batch, lambda: process.poll() is None and not self._slurm_ids(), 0.5)
                    self._wait(batch, lambda: _any_queued(self._slurm_ids()), SLURM_POLL_SECONDS)
                else:
                    self._wait(batch, lambda: process.poll() is None, 0.1)
                    self._wait(batch, self._any_training, 0.5)  # workers may outlive the launcher
            finally:
                self._end_processes(process)
        if self.stop:
            if self.launcher.kind == "Slurm":
                _cancel(self._slurm_ids())
            else:
                shutil.rmtree(self.folder, ignore_errors=True)
            raise Stopped(self.stop.signal_number)

    def _command(self, batch: list[int]) -> list[str]:
        """An ordinary Hydra multirun of worker.py, over the jobs' numbers."""
        # submitit's local executor starts all that it is given at once.
        at_once = self.launcher.workers if self.launcher.kind == "Local" else None
        config = {
            "defaults": [{"override hydra/job_logging": "none"}, "_self_"],
            "job": 0,
            "folder": str(self.folder),
            "visible_gpus": os.environ.get("CUDA_VISIBLE_DEVICES"),
            "hydra": {
                "job": {"name": "early-late"},
                "sweep": {"dir": str(self.folder), "subdir": "."},
                "sweeper": {
                    "max_batch_size": at_once,
                    "params": {"job": ",".join(map(str, batch))},
                },
                "output_subdir": None,
            },
        }
        make_folder(self.folder / "hydra/launcher")
        write_text(self.folder / "hydra/launcher/chosen.yaml", yaml.safe_dump(self.launcher.node))
        write_text(self.folder / "launch.yaml", yaml.safe_dump(config))
        program = [sys.executable, "-P", "-c", "from early_late.launch.worker import main; main()"]
        flags = ["--multirun", "--config-path", str(self.folder), "--config-name", "launch"]
        return [*program, *flags, "hydra/launcher=chosen"]

    def _wait(self, batch: list[int], is_going: Callable[[], bool], pause: float) -> None:
        """Until the jobs have ended, or `is_going` says no. That is asked every `pause` seconds."""
        ask_at = 0.0
        while not self.stop and not all(map(self._has_ended, batch)):
            if time.monotonic() >= ask_at:
                if not is_going():
                    break
                ask_at = time.monotonic() + pause
            time.sleep(0.1 + len(self.jobs) / 2000)
            self._read_statuses()
        self._read_statuses()

    def _read_statuses(self) -> None:
        for number in range(len(self.jobs)):
            status = (
                None if self._has_ended(number) else JobFiles(self.folder, number).read_status()
            )
            if status:
                self.statuses[number] = status
        sizes = {number: len(self.jobs[number].runs) for number in self.statuses}
        done = sum(size for number, size in sizes.items() if self._has_ended(number))
        self.show(done, sum(size * self.statuses[n].progress for n, size in sizes.items()))

    def _has_ended(self, number: int) -> bool:
        return number in self.statuses and self.statuses[number].ended

    def _any_training(self) -> bool:
        self._read_statuses()
        unended = [self.jobs[number] for number in self.statuses if not self._has_ended(number)]
        return any(job.runs[0].folder.is_busy() for job in unended)

    def _end_processes(self, process: subprocess.Popen) -> None:
        with suppress(ProcessLookupError, PermissionError):  # the group may be gone already
            os.killpg(process.pid, signal.SIGTERM)
            deadline = time.monotonic() + (0 if self.launcher.kind == "Slurm" else SAVE_SECONDS)
            while time.monotonic() < deadline and self._any_training():
                time.sleep(0.1)
            time.sleep(0.2)  # joblib's tracker removes its semaphores once the workers are gone
            os.killpg(process.pid, signal.SIGKILL)

    def _slurm_ids(self) -> list[str]:
        submitted = self.folder.glob(".submitit/*/*_submitted.pkl")
        return sorted({path.name.split("_")[0] for path in submitted})

    def _fail(self, number: int, reason: str, keep_reason: bool = False) -> None:
        """With `keep_reason`, a run that has recorded its own failure is left as it is."""
        for folder in (run.folder for run in self.jobs[number].runs):
            explained = keep_reason and folder.summary()["status"] == "failed"
            if not (explained or folder.is_final() or folder.is_busy()):
                folder.mark_failed(reason)


def _any_queued(ids: list[str]) -> bool:
    if not ids:
        return False
    command = ["squeue", "--noheader", f"--jobs={','.join(ids)}"]
    answer = subprocess.run(command, capture_output=True, text=True)
    if answer.returncode:  # a busy controller is no reason to give up on the jobs
        return "Invalid job id" not in answer.stderr
    return bool(answer.stdout.strip())


def _cancel(ids: list[str]) -> None:
    if ids:
        subprocess.run(["scancel", *ids], capture_output=True)
