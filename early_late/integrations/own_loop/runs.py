"""A trial as a run: its folder, its script's process, and the checks on what it reports.

Workers import this, and need no torch for it.
"""

import json
import os
import pickle
import subprocess
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from early_late.base.errors import Stopped, UserError
from early_late.base.files import make_folder, replacing
from early_late.integrations.own_loop import ENVIRONMENT_VARIABLE, REPORT_FILE
from early_late.launch.stopping import StopRequest
from early_late.store.folder import RunFolder, locked
from early_late.store.identity import Identity
from early_late.studies.statistics import mean_by_group
from early_late.tasks.metric import Metric

KEYS = {  # in a run's identity, for the fields of a Trial
    "schedule": "schedule.name",
    "rate": "dropout.rate",
    "cutoff_share": "schedule.cutoff_share",
    "kind": "dropout.kind",
    "lr_factor": "lr_factor",
    "seed": "seed",
    "split": "dataset.evaluate_on",
}
IF_NOT_READ = {
    "split": "settings would be chosen and confirmed on the same data.\nScore validation or test "
    "examples, as trial.split says.",
    "seed": "its runs could not be paired.\nBegin with torch.manual_seed(trial.seed).",
    "rate": "every arm would be the same.\nUse trial.scheduler(model, total_steps).",
    "lr_factor": "the learning rate would not be tuned.\nMultiply yours by it.",
}
HANDS_ON_ALL = {"__dict__", "__reduce_ex__"}  # as vars() and pickle do
STEPS_MARGIN = 0.2  # how far from total_steps training may end, as a share of them
DIVERGED_ABOVE = 1e100  # the square of a larger score may overflow
LOG_LINES = 8  # that are shown of a crash


@dataclass
class TrialSpec:
    trial: dict[str, Any]  # the fields of its Trial
    label: str  # the function's name, or the script's command
    must_read: list[str]  # of those fields
    # For a script:
    command: list[str] = field(default_factory=list)
    environment: dict[str, str] = field(default_factory=dict)
    gpus: list[str] = field(default_factory=list)  # that the workers share out

    folder: RunFolder = field(default_factory=lambda: RunFolder(Path()))
    notes: tuple[str, ...] = ()

    @property
    def identity(self) -> Identity:
        """A rate or a cutoff of 0 is one that the schedule does not use."""
        unused = [name for name in ("rate", "cutoff_share") if not self.trial[name]]
        used = {key: self.trial[name] for name, key in KEYS.items() if name not in unused}
        return used | {"command": self.label, "task.metric": "score"}

    def with_seed(self, seed: int, probe: bool) -> "TrialSpec":
        return replace(self, trial=self.trial | {"seed": seed})

    def claim(self) -> None:
        make_folder(self.folder.path)
        self.folder.write_description(self.label, [], self.identity)


def score_metric(higher_is_better: bool) -> Metric:
    return Metric("score", "score", higher_is_better, digits=".4g")


def finish(run: TrialSpec, report: dict[str, Any], seconds: float) -> None:
    """Check what Trial.report has made, and store it as our own runs store their results."""
    folder, scores = run.folder, np.array(report["scores"])
    read = set(KEYS) if HANDS_ON_ALL.intersection(report["read"]) else set(report["read"])
    is_finished = bool((abs(scores) < DIVERGED_ABOVE).all())
    score = float(scores.mean()) if is_finished else None
    if report["groups"] is not None:
        if np.shape(report["groups"]) != scores.shape:
            raise UserError(f"Training gave {len(scores)} scores. Give one group for each score.")
        scores = mean_by_group(scores, report["groups"])
    if is_finished:
        _check_use(run, read, report["steps_done"])
    with replacing(folder.scores) as file:
        np.save(file, scores)
    for name in ("gradients", "layers"):
        if report[name]:
            folder.write_rows(f"{name}.csv", report[name], [])
    folder.write_description(run.label, [score_metric(report["higher_is_better"])], run.identity)
    last_measured = max((row["step"] for row in report["gradients"]), default=0)
    folder.write_summary(
        {
            "status": "finished" if is_finished else "diverged",
            "test_score": score,
            "evaluate_on": run.trial["split"] if "split" in read else "held-out",
            "total_steps": report["total_steps"] or last_measured + 1,
            "seconds": round(seconds, 3),
            "stays_on": report["stays_on"],
            "drops_only_in_head": report["drops_only_in_head"],
            "read_back": report["read_back"],
        }
    )
    (folder.path / REPORT_FILE).unlink(missing_ok=True)


def _check_use(run: TrialSpec, read: set[str], steps_done: list[tuple[int, int]]) -> None:
    for name in run.must_read:
        if name not in read:
            raise UserError(f"Training never read trial.{name}, so {IF_NOT_READ[name]}")
    for total, done in steps_done:
        if abs(done - total) > max(1, STEPS_MARGIN * total):
            raise UserError(
                f"The scheduler ended at step {done:,} of total_steps={total:,}, so its cutoff was "
                "misplaced.\nCall step() after every update, and give the number of updates as "
                "total_steps."
            )


def run_script(job: bytes, slot: int, stop: StopRequest, _: Callable[[float], None]) -> None:
    """A worker's job: the user's command, once, in a process of its own and through no shell."""
    [run] = pickle.loads(job).runs
    folder, report_file = run.folder, run.folder.path / REPORT_FILE
    given = json.dumps({"trial": run.trial, "folder": str(folder.path)})
    environment = os.environ | run.environment | {ENVIRONMENT_VARIABLE: given}
    if run.gpus:
        environment["CUDA_VISIBLE_DEVICES"] = run.gpus[slot % len(run.gpus)]
    with locked(folder.path, wait_seconds=30):
        if folder.is_final():
            return
        report_file.unlink(missing_ok=True)
        folder.write_summary({"status": "running"})
        started = time.monotonic()
        with folder.log.open("wb") as log:
            process = subprocess.Popen(
                run.command, env=environment, stdin=subprocess.DEVNULL, stdout=log, stderr=log
            )
        while process.poll() is None and not stop:
            time.sleep(0.01)
        if stop:  # whatever the script reports now is of a run that was cut short
            process.terminate()
            process.wait()
            folder.write_summary({"status": "interrupted"})
            raise Stopped(stop.signal_number)
        try:
            finish(run, _report_of(process, folder, report_file), time.monotonic() - started)
        except UserError as error:
            folder.write_summary({"status": "failed", "error": str(error)})


def _report_of(process: subprocess.Popen, folder: RunFolder, file: Path) -> dict[str, Any]:
    if process.returncode:
        last_lines = folder.log.read_text(errors="replace").splitlines()[-LOG_LINES:]
        shown = "".join(f"\n    {line[:200]}" for line in last_lines)
        raise UserError(f"The script exited with {process.returncode}. Its log ends:{shown}")
    if not file.exists():
        raise UserError(
            "The script reported nothing.\nEnd it with "
            "early_late.current_trial().report(score, higher_is_better=...)."
        )
    return json.loads(file.read_text())
