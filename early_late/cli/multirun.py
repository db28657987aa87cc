"""`early-late train -m`: a grid of runs, through the launcher."""

import re
import shlex
from collections.abc import Iterator
from dataclasses import replace

from omegaconf import OmegaConf

from early_late.base.console import say_unwrapped, short, show_location, show_notes
from early_late.base.errors import UserError
from early_late.base.files import output_path
from early_late.config.compose import Composer, output_dir_of
from early_late.config.schema import COMMAND_KEYS, MAX_RUNS
from early_late.launch.callbacks import around_command
from early_late.launch.estimate import show_dry_run
from early_late.launch.launcher import choose_launcher
from early_late.launch.placing import place, refuse_unnamed_reuse
from early_late.launch.supervisor import train_all
from early_late.store.identity import folder_name
from early_late.training.precision import describe_device, keep_precision
from early_late.training.prepare import prepare
from early_late.training.prepare_parts import ScheduleOptions

HYDRA_KEYS = ("hydra.launcher", "hydra.sweeper._target_", "hydra.callbacks", "hydra.job.env_set")


def multirun(composer: Composer) -> int:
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
