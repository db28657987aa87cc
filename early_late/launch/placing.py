"""Which folder a run gets, and how it takes possession of it."""

import re
from collections.abc import Iterable
from contextlib import suppress
from functools import cache
from pathlib import Path

from early_late.base.console import short
from early_late.base.errors import UserError
from early_late.base.files import make_folder, replacing
from early_late.config.schema import MAX_RUNS
from early_late.store.folder import RunFolder, locked
from early_late.store.identity import (
    CODE,
    DATA_LAYOUT,
    START,
    EarlierFolders,
    Identity,
    digest,
    folder_name,
    spelled,
    varying_keys,
)
from early_late.training.spec import RunSpec

ALWAYS_SHOWN = {"dropout.rate": "p", "schedule.cutoff_epoch": "cut"}
# These stand elsewhere in a name, or are too long for one.
NOT_SHOWN = ("schedule.name", "seed", "dataset.name", "data", DATA_LAYOUT, START, *CODE)


def place(runs: list[RunSpec], parent: Path) -> list[RunSpec]:
    """Give each run its folder under `parent`, and return the distinct ones."""
    if len(runs) > MAX_RUNS:
        raise UserError(f"{len(runs):,} runs are over the limit of {MAX_RUNS:,}. Use fewer seeds.")
    varying = varying_keys(run.identity for run in runs)
    by_hash = _by_hash(parent)
    earlier = cache(lambda seed: _runs_in(parent.glob(f"*-seed{seed}-*"), runs[0].identity))
    distinct = {}
    for run in runs:
        key = digest(run.identity)
        path = by_hash.get(key)
        if path is None or run.ignores_code_changes:
            found, notes = earlier(run.config.seed).find(run.identity, run.ignores_code_changes)
            path, run.notes = found or path, [*run.notes, *notes]
        run.folder = RunFolder(path or parent / _run_name(run, varying))
        distinct[key] = run
    return list(distinct.values())


def reuse_across_metrics(runs: list[RunSpec], parent: Path) -> None:
    """Point a new run at a finished one that chose another task.metric, but logged this one."""
    by_hash = _by_hash(parent)
    for run in (run for run in runs if by_hash and not run.folder.is_final()):
        for metric in run.task.metrics:
            if path := by_hash.get(digest(run.identity | {"task.metric": metric.name})):
                folder = RunFolder(path)
                if folder.is_final() and run.metric in folder.metrics():
                    run.folder = folder


def _by_hash(parent: Path) -> dict[str, Path]:
    """The readable part of a name depends on what else is run; the hash at its end does not."""
    return {path.name.rpartition("-")[2]: path for path in parent.glob("*-seed*-*")}


def refuse_unnamed_reuse(run: RunSpec, folder: Path) -> None:
    """For a default folder. Where we have compared only a sample of the data, the user must say."""
    if folder.exists() and (run.data.train.is_sampled or run.data.held_out.is_sampled):
        raise UserError(
            "This data is too large to compare whole with what an earlier command had.\nIf it is "
            f"unchanged, add output_dir={short(folder)} to carry on. If not, name a new output_dir."
        )


def claim(run: RunSpec) -> None:
    """Make the run's folder, unless it has begun there. A folder with anything else is refused."""
    folder = run.folder
    if folder.check_free_for(run.identity, run.ignores_code_changes):
        return
    make_folder(folder.path)
    with locked(folder.path):
        folder.check_free_for(run.identity, run.ignores_code_changes)
        folder.write_description(
            run.label, run.metrics, run.identity, precision_was_auto=run.precision_was_auto
        )
        folder.write_config(run.config)
        if run.data.source.splitting or run.config.dataset.evaluate_on == "validation":
            with replacing(folder.split) as file:
                file.write(run.data.split_file)


def _runs_in(paths: Iterable[Path], today: Identity) -> EarlierFolders:
    """Those that have come furthest are preferred."""
    found = []
    for folder in map(RunFolder, paths):
        with suppress(UserError, KeyError):  # a damaged folder, or a newer release's
            steps = folder.summary().get("step", 0)
            found.append((-steps, folder.path, folder.identity_beside(today)))
    return EarlierFolders({path: identity for _, path, identity in sorted(found)})


def _run_name(run: RunSpec, varying: Iterable[str]) -> str:
    """Such as mlp-fashion14-early-p0.1-cut2-seed0-3f09c1d2ab, with up to three keys that vary."""
    identity = run.identity
    others = [
        key
        for key in varying
        if key not in (*ALWAYS_SHOWN, *NOT_SHOWN) and not re.search(r"^gde\.|_target_$", key)
    ]
    prefixes = ALWAYS_SHOWN | {key: f"{key.rpartition('.')[2]}=" for key in others[:3]}
    shown = [key for key in prefixes if identity.get(key) is not None]
    words = [prefixes[key] + spelled(identity[key]) for key in shown]
    start = (run.label, identity["dataset.name"], identity["schedule.name"])
    return folder_name(*start, *words, f"seed{identity['seed']}", digest(identity))
