"""Carry runs to their end: lock their folders, pick up their checkpoints, record their failures."""

import traceback
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch

from early_late.data.load import load_data
from early_late.errors import Stopped, UserError, first_line
from early_late.runs.checkpoint import load_checkpoint
from early_late.runs.folder import locked
from early_late.runs.identity import differences, digest
from early_late.training.feed import Feed
from early_late.training.loop import Trainer, Watcher
from early_late.training.prepare import hashes_of
from early_late.training.record import Record
from early_late.training.run import Run
from early_late.training.signals import StopRequest
from early_late.training.world import World


def train_runs(
    runs: list[Run],
    world: World,
    stop: StopRequest,
    watch: Watcher,
    threads: int | None = None,
    wait_seconds: float = 3,
) -> None:
    """Train one run, or a stack, in claimed folders. Raises the first failure after the rest is done."""

    def check_stop() -> None:
        if world.any(bool(stop)):
            raise Stopped(stop.signal_number)

    failures: list[Exception] = []
    by_step = defaultdict(list)  # a kill may have come between two members' checkpoints
    with ExitStack() as held, cpu_settings(runs[0], world, threads):
        for run in runs:
            if world.rank == 0:
                held.enter_context(locked(run.folder.path, wait_seconds))
            with _noting_failure([run], world, failures):
                checkpoint = world.from_first(_resume_point(run) if world.rank == 0 else None)
                if checkpoint is not None:
                    by_step[checkpoint.get("step", 0)].append((run, checkpoint))
        for group in by_step.values():
            members = [run for run, _ in group]
            with _noting_failure(members, world, failures):
                feed = Feed(members[0], load_data(members[0].config.dataset), world, check_stop)
                trainer = Trainer(members, feed)
                for member, (_, checkpoint) in enumerate(group):
                    if checkpoint:
                        trainer.restore(member, checkpoint)
                trainer.train([Record(run, saved, world) for run, saved in group], watch)
    if failures:
        raise failures[0]


@contextmanager
def cpu_settings(run: Run, world: World, threads: int | None) -> Iterator[None]:
    before = torch.get_num_threads()
    # A second thread slows a stack down, and would make its rounding depend on its members.
    stacked = run.stackable and world.size == 1
    torch.set_num_threads(1 if stacked else run.config.threads or threads or before)
    # The moments of dead units decay into denormals, on which some CPUs crawl.
    torch.set_flush_denormal(stacked)
    torch.backends.cudnn.deterministic = True
    try:
        yield
    finally:
        torch.set_flush_denormal(False)
        torch.set_num_threads(before)


def _resume_point(run: Run) -> dict[str, Any] | None:
    """The checkpoint; empty for a new run, and None for one that is done."""
    if run.folder.is_final():
        return None
    now = hashes_of(run.config)  # a job may have waited days in a queue
    if now != run.hashes:
        raise UserError(
            f"Since this run was planned, {differences(run.hashes, now)} changed. "
            "Run the command again."
        )
    if not run.folder.checkpoint.exists():
        return {}
    checkpoint = load_checkpoint(run.folder.checkpoint)
    if checkpoint.get("identity") != digest(run.identity):
        raise UserError(f"{run.folder.checkpoint} is another run's. Restore or delete it.")
    return checkpoint


@contextmanager
def _noting_failure(runs: list[Run], world: World, failures: list[Exception]) -> Iterator[None]:
    try:
        yield
    except Stopped:
        raise
    except Exception as error:
        details = "" if isinstance(error, UserError) else traceback.format_exc()
        for run in runs if world.rank == 0 else []:
            with suppress(OSError, UserError):  # the disk may be full
                if not run.folder.is_final():
                    run.folder.mark_failed(first_line(error), details)
        if world.size > 1:
            raise  # the other ranks are waiting for this one
        failures.append(error)
