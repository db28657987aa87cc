"""hydra.callbacks, fired as Hydra does for its own jobs. Each run that trains is one job."""

import copy
import logging
import os
import pickle
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, cast

from hydra._internal.callbacks import Callbacks as Hooks
from hydra.core.utils import JobStatus, configure_log, run_job, setup_globals
from hydra.types import HydraContext, RunMode
from omegaconf import DictConfig, OmegaConf, read_write

from early_late.base.console import say, short
from early_late.base.errors import UserError, first_line
from early_late.config.parts import find_target
from early_late.training.spec import RunSpec


@dataclass
class Callbacks:
    hooks: Hooks  # as in Hydra, a launcher's jobs get copies of these
    config: DictConfig  # the command's, with the `hydra` node


def callbacks_of(raw: DictConfig) -> Callbacks | None:
    """None where nothing in the config needs Hydra's own handling of a job."""
    if not (raw.hydra.callbacks or raw.hydra.job.env_set):
        return None
    try:
        for callback in raw.hydra.callbacks.values():
            find_target("callback", callback._target_)
        hooks = Hooks(raw)
        pickle.dumps(hooks)
    except Exception as error:  # the user's code may raise anything
        advice = "Each needs a _target_ in a file that can be imported, and must be picklable."
        cause = first_line(error.__cause__ or error)
        raise UserError(f"Cannot set up hydra.callbacks: {cause}\n{advice}") from error
    return Callbacks(hooks, copy.deepcopy(raw))


@contextmanager
def around_command(
    callbacks: Callbacks | None, folder: Path, mode: Literal["run", "multirun"]
) -> Iterator[None]:
    """Fire on_run_start and on_run_end, or the same for a multirun."""
    if callbacks is None:
        yield
        return
    config = callbacks.config
    with read_write(config.hydra):
        config.hydra.mode = RunMode[mode.upper()]
        config.hydra.run.dir = config.hydra.sweep.dir = str(folder)
    configure_log(config.hydra.hydra_logging, config.hydra.verbose)
    getattr(callbacks.hooks, f"on_{mode}_start")(config=config)
    try:
        yield
    finally:
        getattr(callbacks.hooks, f"on_{mode}_end")(config=config)


def run_as_job(
    callbacks: Callbacks | None, run: RunSpec, train: Callable[[], None], number: int = 0
) -> None:
    """Call `train` between on_job_start and on_job_end, which gets the run's summary."""
    if callbacks is None:
        train()
        return

    def task(_: DictConfig) -> dict[str, Any]:
        train()
        return run.folder.summary()

    config = OmegaConf.create(run.config.as_tree() | {"hydra": callbacks.config.hydra})
    with read_write(config.hydra):
        config.hydra.run.dir = str(run.folder.path)
        config.hydra.job.num = number
        config.hydra.job.id = os.environ.get("SLURM_JOB_ID", str(number))
        config.hydra.overrides.task = [o for o in run.overrides if not re.match(r"\W*hydra\b", o)]
    setup_globals()  # Hydra's resolvers, which a worker may not have yet
    logging.captureWarnings(True)  # Hydra turns a callback's error into a warning
    context = HydraContext(config_loader=cast(Any, None), callbacks=callbacks.hooks)
    result = run_job(task, config, "hydra.run.dir", None, context)
    if result.status is JobStatus.FAILED:
        raise result._return_value  # the public property would also print a message


def report_failed_callbacks(runs: list[RunSpec]) -> None:
    """Nobody sees a worker's output, so look for Hydra's warning in the runs' logs."""
    logs = [run.folder.log for run in runs if run.folder.log.exists()]
    for log in logs:
        if warning := re.search(r"Callback \w+\.\w+ raised .*", log.read_text(errors="replace")):
            say(f"{warning[0]}\nSee {short(log)}. Other runs' logs may have the same.")
            return
