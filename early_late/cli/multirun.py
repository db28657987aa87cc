"""`early-late train -m`: a grid of runs, through the launcher."""

import re
import shlex
from dataclasses import replace
from typing import Any

from omegaconf import DictConfig, OmegaConf

from early_late.base.console import say_unwrapped, short, show_location, show_notes
from early_late.base.errors import UserError
from early_late.base.files import output_path
from early_late.config.compose import Composer, check_sweeper, output_dir_of
from early_late.config.schema import COMMAND_KEYS, MAX_RUNS
from early_late.launch.callbacks import around_command
from early_late.launch.estimate import show_dry_run
from early_late.launch.launcher import choose_launcher
from early_late.launch.placing import place, refuse_unnamed_reuse
from early_late.launch.supervisor import train_all
from early_late.store.identity import folder_name
from early_late.training.prepare import prepare
from early_late.training.prepare_parts import ScheduleOptions

LAUNCH_KEYS = (*COMMAND_KEYS, "hydra.launcher", "hydra.callbacks", "hydra.job.env_set")


def multirun(composer: Composer) -> int:
    jobs = _jobs(composer)
    raw = jobs[0][0].raw
    launcher = choose_launcher(raw)
    runs, schedule_options = [], ScheduleOptions()
    while jobs:  # taken off the list, since a composed config is large
        job, seeds = jobs.pop(0)
        _refuse_other_launch_settings(raw, job.raw)
        config = job.config()
        schedule_options.keep_known(config)
        run = prepare(config, launcher.gpu_on_cluster)
        run.overrides = job.overrides
        if seeds:
            runs += [run.with_seed(seed, bool(run.config.gde.enabled)) for seed in seeds]
        else:
            runs.append(run)
    schedule_options.refuse_unknown()

    default = folder_name("multirun", runs[0].label, runs[0].config.dataset.name)
    output_dir = output_dir_of(raw, "sweep")
    parent = output_path(output_dir, default)
    if not output_dir:
        refuse_unnamed_reuse(runs[0], parent)
    if (parent / "sweep.json").exists() or (parent / "identity.json").exists():
        raise UserError(f"{parent} holds a sweep or a single run. Choose another output_dir.")
    runs = place(runs, parent)
    show_notes([*runs[0].notes, *runs[-1].notes])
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


def _jobs(composer: Composer) -> list[tuple[Composer, list[int]]]:
    """Each config of the grid with its seeds, so that it is composed and checked only once."""
    jobs, count = [], 0
    for overrides, own_seeds in _by_config(composer.expand(composer.overrides)).items():
        job = replace(composer, overrides=list(overrides))
        check_sweeper(job.raw)
        # Each experiment may bring its own sweeps.
        for more, file_seeds in _by_config(composer.expand(job.swept_in_files())).items():
            seeds = own_seeds or file_seeds
            jobs.append((replace(job, overrides=[*more, *overrides]) if more else job, seeds))
            count += len(seeds) or 1
        if count > MAX_RUNS:
            raise UserError(f"A multirun takes up to {MAX_RUNS:,} runs. Sweep fewer values.")
    return jobs


def _by_config(jobs: list[list[str]]) -> dict[tuple[str, ...], list[int]]:
    """The seeds of each set of other overrides."""
    seeds: dict[tuple[str, ...], list[int]] = {}
    for overrides in jobs:
        of_seed = [override for override in overrides if re.fullmatch(r"seed=\d+", override)]
        others = tuple(override for override in overrides if override not in of_seed)
        seeds.setdefault(others, []).extend(int(o.removeprefix("seed=")) for o in of_seed)
    return seeds


def _refuse_other_launch_settings(first: DictConfig, other: DictConfig) -> None:
    def as_written(config: DictConfig, key: str) -> Any:
        """Not resolved, since a launcher's folder may hold the time of day."""
        value = OmegaConf.select(config, key)
        return OmegaConf.to_container(value) if OmegaConf.is_config(value) else value

    for key in LAUNCH_KEYS:
        if as_written(first, key) != as_written(other, key):
            raise UserError(
                f"The runs differ in {key}, but one command has only one. "
                "Set it on the command line, or use a command for each."
            )
