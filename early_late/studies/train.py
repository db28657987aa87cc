"""`early-late train`: one run in this process, or with -m a grid of them through the launcher."""

import math
import shlex
from dataclasses import replace

from hydra.types import RunMode
from omegaconf import DictConfig

from early_late.config.compose import Composer, plain_errors, typed_config
from early_late.config.overrides import expand, key_of
from early_late.data.load import load_data
from early_late.errors import Stopped, UserError, first_line
from early_late.files import output_path
from early_late.launch.estimate import show_dry_run
from early_late.launch.settings import Launcher, choose_launcher
from early_late.launch.supervisor import train_all
from early_late.runs.console import (
    console,
    epoch_line,
    progress_bar,
    say,
    short,
    show_location,
    show_metrics,
    show_notes,
)
from early_late.runs.folder import RunFolder
from early_late.runs.identity import folder_name
from early_late.studies.arms import place
from early_late.training.job import train_runs
from early_late.training.prepare import prepare
from early_late.training.record import Record
from early_late.training.run import Run
from early_late.training.signals import StopRequest
from early_late.training.world import World, join_world

MAX_EPOCH_LINES = 50  # on screen; train.log has them all


def train(composer: Composer) -> int:
    raw = composer.raw()
    if raw.hydra.mode == RunMode.MULTIRUN:
        return multirun(composer)
    if "hydra/launcher" in composer.typed_keys:
        raise UserError("A launcher runs only a multirun. Add -m.")
    config = typed_config(raw)
    with join_world(config.device) as world:
        console.quiet = world.rank > 0
        run = prepare(config, composer.typed_keys)
        _check_shares(run, world)
        if typed := _output_dir(composer, raw, "run"):
            run.folder = RunFolder(output_path(typed))
        else:
            place([run], output_path(None))
        if world.rank == 0:
            run.folder.check_free_for(run.identity)
        if config.dry_run:
            show_dry_run([[run]], Launcher("Basic", {}, 1))
            return 0
        if world.rank == 0:
            run.folder.claim(run.identity, run.label, run.config)
        show_notes(run.notes)
        if world.from_first(run.folder.is_final()):
            say("This run is done already.")
        else:
            _train_here(run, world)
    if world.rank:
        return 0
    summary = run.folder.summary()
    if summary["status"] == "diverged":
        say(f"The run diverged: no finite loss at step {summary['step']}. Lower optimizer.lr.")
    else:
        show_metrics(summary, run.config.dataset.evaluate_on)
    show_location(run.folder.path)
    return int(summary["status"] != "finished")


def multirun(composer: Composer) -> int:
    with plain_errors():
        raw = replace(composer, overrides=expand(composer.overrides)[0]).raw()
        from_yaml = [f"{key}={values}" for key, values in (raw.hydra.sweeper.params or {}).items()]
        from_yaml = [o for o in from_yaml if key_of(o) not in composer.typed_keys]
        jobs = expand(from_yaml + composer.overrides)
    runs, made = [], {}
    for overrides in jobs:
        # Composing takes a while, and seeds need not repeat it.
        seeds = [int(o[5:]) for o in overrides if o.startswith("seed=") and o[5:].isdecimal()]
        rest = tuple(o for o in overrides if not (seeds and o.startswith("seed=")))
        if rest not in made:
            job = replace(composer, overrides=list(rest))
            made[rest] = prepare(job.config(), job.typed_keys)
        run = made[rest]
        runs.append(run.with_seed(seeds[-1], bool(run.config.gde.enabled)) if seeds else run)
    launcher = choose_launcher(raw)
    default = folder_name("multirun", runs[0].label, runs[0].config.dataset.name)
    parent = output_path(_output_dir(composer, raw, "sweep"), default)
    if (parent / "sweep.json").exists() or (parent / "identity.json").exists():
        raise UserError(f"{parent} holds a sweep or a single run. Choose another output_dir.")
    runs = place(runs, parent)
    show_notes([*runs[0].notes, *runs[-1].notes])
    if raw.dry_run:
        show_dry_run([runs], launcher)
        return 0
    train_all(runs, launcher)

    from early_late.results.collect import collect
    from early_late.results.report import show

    failed = show(collect([run.folder.path for run in runs]))
    show_location(parent)
    say(f"Figures:     {shlex.join(['early-late', 'report', short(parent)])}")
    return int(failed)


def _output_dir(composer: Composer, raw: DictConfig, mode: str) -> str | None:
    """Hydra's own key for the folder counts too, where the user typed it."""
    typed = f"hydra.{mode}.dir" in composer.typed_keys
    return raw.output_dir or (raw.hydra[mode].dir if typed else None)


def _check_shares(run: Run, world: World) -> None:
    smallest = min(
        run.batch_size // run.config.accumulation_steps, len(load_data(run.config.dataset).held_out)
    )
    if smallest < world.size:
        raise UserError(
            f"{world.size} processes cannot share {smallest} examples. batch_size is the global "
            "batch: raise it, or use fewer processes or accumulation_steps."
        )


def _train_here(run: Run, world: World) -> None:
    with StopRequest() as stop, progress_bar() as bar:
        task = bar.add_task("Training", total=run.total_steps)
        stride = math.ceil(run.epochs / run.config.eval_every / MAX_EPOCH_LINES)
        shown: int | None = None

        def watch(step: int, records: list[Record]) -> None:
            nonlocal shown
            rows = records[0].epochs
            if shown is None:
                bar.reset(task, completed=step)
                if step:
                    say(f"Resuming at step {step:,} of {run.total_steps:,}.")
            elif len(rows) > shown and (len(rows) % stride == 0 or step == run.total_steps):
                say(epoch_line(rows[-1], run.epochs, run.config.dataset.evaluate_on))
            shown = len(rows)
            bar.update(task, completed=step)

        try:
            train_runs([run], world, stop, watch)
        except (Stopped, UserError):
            raise
        except Exception as error:
            raise UserError(
                f"The run failed: {first_line(error)}\nSee {run.folder.log}."
            ) from error
