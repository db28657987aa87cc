"""Carry runs to their end: lock their folders, pick up their checkpoints, log, and save."""

import pickle
import time
import traceback
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import replace
from functools import partial
from itertools import batched
from pathlib import Path
from typing import Any

from early_late.base.errors import Stopped, UserError, first_line
from early_late.base.files import import_from_working_folder
from early_late.base.randomness import seeded
from early_late.data.images.folder import opened_folders
from early_late.launch.callbacks import run_as_job
from early_late.launch.speed import speed_ups
from early_late.launch.stopping import StopRequest
from early_late.store.folder import locked
from early_late.store.hashes import hashes_of
from early_late.store.identity import changed_keys, differences
from early_late.training.batches import Loader
from early_late.training.checkpoint import load_checkpoint, restore
from early_late.training.devices import Ranks, pick_device, process_settings
from early_late.training.log import RunLog
from early_late.training.spec import RunSpec
from early_late.training.trainer import Trainer, train

LOCK_WAIT_SECONDS = 30  # the previous attempt at a job may still be saving
SAVE_BUDGET = 0.01  # the share of the time that checkpoints at the end of epochs may take
Checkpoint = dict[str, Any]  # empty for a new run
ShowProgress = Callable[[Trainer], None]  # called at every step


def train_job(
    pickled: bytes, slot: int, stop: StopRequest, show_share: Callable[[float], None]
) -> None:
    """A worker's job. `show_share` gets the share of its steps that is done."""
    import_from_working_folder()  # the job may hold the user's schedule or callbacks
    with seeded(0):  # as parts.find_target imports the user's files
        job = pickle.loads(pickled)
    if not opened_folders:
        opened_folders.update(pickle.loads(job.shared.read_bytes()))
    total_steps = sum(run.total_steps for run in job.runs)
    steps_done: dict[Path, int] = {}

    def show_progress(trainer: Trainer) -> None:
        steps_done[trainer.run.folder.path] = trainer.step
        show_share(sum(steps_done.values()) / total_steps)

    ranks = Ranks(pick_device(job.runs[0].config.device, slot))
    work = partial(train_runs, job.runs, ranks, stop, show_progress, job.threads, LOCK_WAIT_SECONDS)
    run_as_job(job.callbacks, job.runs[0], work, job.number)


def train_runs(
    runs: list[RunSpec],
    ranks: Ranks,
    stop: StopRequest,
    show_progress: ShowProgress,
    threads: int | None = None,
    wait_seconds: float = 3,
) -> None:
    """Train one run, or several that may stack. The first failure is raised at the end."""

    def check_stop() -> None:
        if ranks.any(bool(stop)):
            raise Stopped(stop.signal_number)

    failures: list[Exception] = []
    config = runs[0].config
    settings = process_settings(ranks.device, config.precision, config.threads or threads)
    with ExitStack() as locks, settings:
        if ranks.rank == 0:
            for run in runs:
                locks.enter_context(locked(run.folder.path, wait_seconds))
        by_step = defaultdict(list)  # a kill may have come between the checkpoints of two runs
        for run in runs:
            with _noting_failure([run], ranks, failures):
                checkpoint = ranks.from_first(_resume_point(run) if ranks.rank == 0 else None)
                if checkpoint is not None:
                    by_step[checkpoint.get("step", 0)].append((run, checkpoint))
        for group in by_step.values():
            stacks = []
            with _noting_failure([run for run, _ in group], ranks, failures):
                loader = Loader(group[0][0], group[0][0].data, ranks, check_stop)
                size = speed_ups.stack_size(loader, len(group))
                stacks = list(batched(group, size))
            for stack in stacks:
                with _noting_failure([run for run, _ in stack], ranks, failures):
                    _train(stack, loader, show_progress)
    if failures:
        raise failures[0]


def _train(
    group: Sequence[tuple[RunSpec, Checkpoint]], loader: Loader, show_progress: ShowProgress
) -> None:
    trainers = [Trainer(replace(loader, run=run)) for run, _ in group]
    for trainer, (_, checkpoint) in zip(trainers, group, strict=True):
        if checkpoint:
            restore(trainer, checkpoint)
    with speed_ups.accelerated(trainers) as (stepping, notes), ExitStack() as open_logs:
        writing = trainers if loader.ranks.rank == 0 else []
        logs = [open_logs.enter_context(closing(RunLog(t, len(trainers)))) for t in writing]
        for log in logs:
            log.folder.note(*notes)
        timer = _CheckpointTimer(loader.run, logs)

        def after_step() -> None:
            for log in logs:
                log.update()
            timer.save_if_due(stepping.step)
            for trainer in trainers:
                show_progress(trainer)
            if stepping.is_running():
                loader.check_stop()

        try:
            train(stepping, after_step)
        except Stopped:
            for log in logs:
                log.update()
                log.save(interrupted=True)
            raise


class _CheckpointTimer:
    """Saves after an epoch where that is cheap, and otherwise every `checkpoint_minutes`."""

    def __init__(self, run: RunSpec, logs: list[RunLog]) -> None:
        self.run, self.logs = run, logs
        self.saved_at = time.monotonic()
        self.save_seconds = 0.01 * len(logs)  # a guess, until the first save

    def save_if_due(self, step: int) -> None:
        now = time.monotonic()
        unsaved = now - self.saved_at
        cheap = self.run.evaluates_at(step) and self.save_seconds < SAVE_BUDGET * unsaved
        if cheap or unsaved > 60 * self.run.config.checkpoint_minutes:
            for log in self.logs:
                log.save()
            self.saved_at = time.monotonic()
            self.save_seconds = self.saved_at - now


def _resume_point(run: RunSpec) -> Checkpoint | None:
    """None for a run that is done."""
    if run.folder.is_final():
        return None
    # A job may have waited days in a queue, and an earlier one may have changed this process.
    now = hashes_of(run.config, run.data, run.source_files)
    if changed_keys(run.hashes, now):
        raise UserError(
            f"Since this run was planned, {differences(run.hashes, now)} changed.\nRun "
            "the command again. A model must start alike in every process that builds it."
        )
    if not run.folder.checkpoint.exists():
        return {}
    checkpoint = load_checkpoint(run.folder.checkpoint)
    if checkpoint.get("identity") != run.folder.identity_hash():
        raise UserError(f"{run.folder.checkpoint} is another run's. Restore or delete it.")
    return checkpoint


@contextmanager
def _noting_failure(runs: list[RunSpec], ranks: Ranks, failures: list[Exception]) -> Iterator[None]:
    try:
        yield
    except Stopped:
        raise
    except Exception as error:
        details = "" if isinstance(error, UserError) else traceback.format_exc()
        for run in runs:
            with suppress(OSError, UserError):  # the disk may be full
                if ranks.rank == 0 and not run.folder.is_final():
                    run.folder.mark_failed(first_line(error), details)
        if ranks.size > 1:
            raise  # the other ranks are waiting for this one
        failures.append(error)
