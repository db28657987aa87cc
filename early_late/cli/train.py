"""`early-late train`: one run in this process or, with -m, a grid through the launcher."""

import math
import re
import shlex
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from omegaconf import OmegaConf

from early_late.base.console import (
    console,
    progress_bar,
    say,
    say_unwrapped,
    short,
    show_location,
    show_notes,
)
from early_late.base.errors import Stopped, UserError, first_line
from early_late.base.files import output_path
from early_late.config.compose import Composer, output_dir_of
from early_late.config.schema import COMMAND_KEYS, MAX_RUNS, Config
from early_late.data.images.folder import opened_folders
from early_late.launch.callbacks import around_command, callbacks_of, run_as_job
from early_late.launch.estimate import show_dry_run
from early_late.launch.launcher import Launcher, choose_launcher
from early_late.launch.placing import claim, place, refuse_unnamed_reuse
from early_late.launch.runner import train_runs
from early_late.launch.stopping import StopRequest
from early_late.launch.supervisor import train_all
from early_late.store.folder import RunFolder
from early_late.store.identity import folder_name
from early_late.training.devices import Ranks, join_ranks
from early_late.training.log import epoch_line, show_metrics
from early_late.training.precision import describe_device, keep_precision
from early_late.training.prepare import prepare
from early_late.training.prepare_parts import ScheduleOptions
from early_late.training.probe import describe_probe
from early_late.training.spec import RunSpec
from early_late.training.trainer import Trainer

MAX_EPOCH_LINES = 50  # on screen; train.log has them all
HYDRA_KEYS = ("hydra.launcher", "hydra.sweeper._target_", "hydra.callbacks", "hydra.job.env_set")


def train(composer: Composer, is_multirun: bool) -> int:
    if is_multirun:
        return _multirun(composer)
    run = train_one(composer)
    return 0 if console.quiet or composer.raw.dry_run else _show_result(run)


def train_one(composer: Composer) -> RunSpec:
    config = composer.config()
    with join_ranks(config.device) as ranks:  # more than one only under torchrun
        is_first = ranks.rank == 0  # it alone prints and writes
        console.quiet = not is_first
        config.output_dir = output_dir_of(composer.raw, "run")
        run = _prepare_first_rank_first(config, ranks)
        run.overrides = composer.overrides
        _check_shares(run, ranks)
        callbacks = callbacks_of(composer.raw) if is_first else None
        if config.output_dir:
            run.folder = RunFolder(output_path(config.output_dir))
            keep_precision([run], [run.folder.path])
        else:
            keep_precision([run], output_path(None).glob(f"*-seed{config.seed}-*"))
            place([run], output_path(None))
            if is_first:
                refuse_unnamed_reuse(run, run.folder.path)
        if is_first:
            run.folder.check_free_for(run.identity, run.ignores_code_changes)
            if not config.dry_run:
                claim(run)
        show_notes([*run.notes, *describe_probe(run), describe_device(run.config)])
        if config.dry_run:
            show_dry_run([[run]], Launcher("Basic", {}, 1))
            return run
        with around_command(callbacks, run.folder.path, "run"):
            if ranks.from_first(run.folder.is_final()):
                say("This run is done already.")
            else:
                run_as_job(callbacks, run, partial(_train_here, run, ranks))
    return run


def _prepare_first_rank_first(config: Config, ranks: Ranks) -> RunSpec:
    """So that a large folder of images is opened only once."""
    run = prepare(config) if ranks.rank == 0 else None
    opened_folders.update(ranks.from_first(opened_folders))
    return run or prepare(config)


def _show_result(run: RunSpec) -> int:
    summary = run.folder.summary()
    if summary["status"] == "diverged":
        say(f"The run diverged: no finite loss at step {summary['step']}. Lower optimizer.lr.")
    else:
        show_metrics(summary, run)
    show_location(run.folder.path)
    return 0 if summary["status"] == "finished" else 1


def _check_shares(run: RunSpec, ranks: Ranks) -> None:
    smallest = min(run.micro_batch_size, len(run.data.held_out))
    if smallest < ranks.size:
        raise UserError(
            f"{ranks.size} processes cannot share {smallest} examples. batch_size is the global "
            "batch: raise it, or use fewer processes or accumulation_steps."
        )


def _train_here(run: RunSpec, ranks: Ranks) -> None:
    with StopRequest() as stop, progress_bar() as bar:
        task = bar.add_task("Training", total=run.total_steps)
        stride = math.ceil(run.epochs / (run.config.eval_every or 1) / MAX_EPOCH_LINES)
        shown: int | None = None

        def show_progress(trainer: Trainer) -> None:
            nonlocal shown
            step, rows = trainer.step, trainer.history.epochs
            if shown is None:
                bar.reset(task, completed=step)
                if step:
                    say(f"Resuming at step {step:,} of {run.total_steps:,}.")
            elif len(rows) > shown and (len(rows) % stride == 0 or step == run.total_steps):
                say(epoch_line(rows[-1], run))
            shown = len(rows)
            bar.update(task, completed=step)

        try:
            train_runs([run], ranks, stop, show_progress)
        except (Stopped, UserError):
            raise
        except Exception as error:
            raise UserError(
                f"The run failed: {first_line(error)}\nSee {run.folder.log}."
            ) from error


def _multirun(composer: Composer) -> int:
    raw = next(_jobs(composer))[0].raw
    launcher = choose_launcher(raw)
    runs, schedule_options = [], ScheduleOptions()
    for job, seeds in _jobs(composer):
        for key in (*COMMAND_KEYS, *HYDRA_KEYS):
            # As text, which is not resolved: a launcher's folder may hold the time of day.
            if str(OmegaConf.select(raw, key)) != str(OmegaConf.select(job.raw, key)):
                raise UserError(f"The runs differ in {key}. Set one value on the command line.")
        config = job.config()
        schedule_options.keep_known(config)
        run = prepare(config, launcher.gpu_on_cluster)
        run.overrides = job.overrides
        runs += [run.with_seed(seed, bool(run.config.gde.enabled)) for seed in seeds] or [run]
    schedule_options.refuse_unknown()

    default = folder_name("multirun", runs[0].label, runs[0].config.dataset.name)
    output_dir = output_dir_of(raw, "sweep")
    parent = output_path(output_dir, default)
    if not output_dir:
        refuse_unnamed_reuse(runs[0], parent)
    if (parent / "sweep.json").exists() or (parent / "identity.json").exists():
        raise UserError(f"{parent} holds a sweep or a single run. Choose another output_dir.")
    keep_precision(runs, parent.glob("*-seed*-*"))
    runs = place(runs, parent)
    devices = [describe_device(run.config, launcher.gpu_on_cluster) for run in (runs[0], runs[-1])]
    show_notes([*runs[0].notes, *runs[-1].notes, *devices])
    if raw.dry_run:
        show_dry_run([runs], launcher)
        return 0
    with around_command(launcher.callbacks, parent, "multirun"):
        train_all(runs, launcher)

    # Imported late, so that training need not wait for pandas and matplotlib.
    from early_late.report.collect import collect
    from early_late.report.write import show

    failed = show(collect([run.folder.path for run in runs], raw.ignore_code_changes))
    show_location(parent)
    say_unwrapped(f"Figures:     {shlex.join(['early-late', 'report', short(parent)])}")
    return 1 if failed else 0


def _jobs(composer: Composer) -> Iterator[tuple[Composer, list[int]]]:
    """Each config of the grid with its seeds, so that it is composed and checked only once."""
    grid = composer.expand(composer.overrides)
    for overrides, own_seeds in _by_config(grid).items():
        job = replace(composer, overrides=list(overrides))
        in_files = composer.expand(job.swept_in_files())  # each experiment may bring its own
        if len(grid) * len(in_files) > MAX_RUNS:
            raise UserError(f"A multirun takes up to {MAX_RUNS:,} runs. Sweep fewer values.")
        for more, file_seeds in _by_config(in_files).items():
            whole = replace(job, overrides=[*more, *overrides]) if more else job
            seeds = own_seeds or file_seeds
            if seeds and whole.keys_following_seed():
                for seed in seeds:
                    yield replace(whole, overrides=[*whole.overrides, f"seed={seed}"]), []
            else:
                yield whole, seeds


def _by_config(jobs: list[list[str]]) -> dict[tuple[str, ...], list[int]]:
    """The seeds of each set of other overrides."""
    seeds: dict[tuple[str, ...], list[int]] = {}
    for overrides in jobs:
        of_seed = [override for override in overrides if re.fullmatch(r"seed=\d+", override)]
        others = tuple(override for override in overrides if override not in of_seed)
        seeds.setdefault(others, []).extend(int(o.removeprefix("seed=")) for o in of_seed)
    return seeds
