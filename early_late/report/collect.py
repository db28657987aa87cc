"""Read run folders, and sort the runs into arms that differ only by seed."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pandas as pd

from early_late.base.console import short
from early_late.base.errors import UserError
from early_late.base.files import read_json
from early_late.report.arm_names import name_arms
from early_late.report.pooling import make_comparable, note_environments, notes_on_code
from early_late.report.results import ArmResults, Results, RunResult
from early_late.store.folder import FINAL, RunFolder, check_version
from early_late.store.identity import TREATMENT, arm_key, digest, without
from early_late.store.manifest import Manifest, read_manifest
from early_late.store.migrations.records import upgrade_verdict
from early_late.tasks.metric import LOSS, Metric


def collect(paths: list[Path], ignore_code_changes: bool = False) -> Results:
    for path in paths:
        if not path.is_dir():
            raise UserError(f"{path} is not a folder.")
    folders = dict.fromkeys(run for path in paths for run in _run_folders(path.resolve()))
    entries, problems = _read_runs(list(folders))
    if not entries:
        detail = f" ({problems[0]})" if problems else ""
        raise UserError(f"There are no runs in {', '.join(map(str, paths))}{detail}.")

    root = paths[0].resolve()
    manifest = (read_manifest(root) if len(paths) == 1 else None) or Manifest()
    ignore_code_changes = ignore_code_changes or manifest.ignore_code_changes
    code_notes = notes_on_code(entries, ignore_code_changes)
    make_comparable([run.identity for run in entries], ignore_code_changes)
    arms = _group(entries)
    runs = [run for arm in arms for run in arm.by_seed.values()]
    incomplete = bool(problems) or any(run.status not in FINAL for run in runs)
    problems += [_problem(run) for run in runs if run.status != "finished"]
    damaged = [line for arm in arms for run in arm.finished.values() for line in _read_curves(run)]
    notes = [*note_environments(arms), *code_notes]
    if len(runs) < len(entries):
        notes.append(f"{len(entries) - len(runs)} runs repeat another one, and are left out.")

    study, verdict = manifest.study, {}
    listed = {RunFolder(root / "runs" / name) for name in manifest.runs}
    if listed and (others := len(folders.keys() - listed)):
        notes.append(f"{others} of the runs lie in the study's folder, but are not part of it.")
        study = study | {"key": None, "second_key": None}  # they may differ in any key
    elif study.get("name") == "diagnose" and not incomplete:
        verdict = read_verdict(root)
    if manifest.earlier_runs:
        notes.append(f"{len(manifest.earlier_runs)} runs of earlier commands are left out.")
    varying, shown = name_arms(arms)
    arm_of = {run.stored_arm: arm_key(run.identity) for run in entries}
    return Results(
        arms=arms,
        metric=_shared_metric(arms),
        varying=varying,
        shown=shown,
        problems=problems,
        incomplete=incomplete,
        study=study,
        picks=[pick | {"arm": arm_of.get(pick["arm"])} for pick in manifest.picks],
        verdict=verdict,
        notes=notes,
        damaged=damaged,
    )


def read_verdict(folder: Path) -> dict[str, Any]:
    """Empty if the folder has none."""
    path = folder / "verdict.json"
    if not path.is_file():
        return {}
    content = read_json(path)
    check_version(content, path)
    return upgrade_verdict(content)


def _run_folders(root: Path) -> Iterator[RunFolder]:
    left_out: set[Path] = set()
    for name, children, files in os.walk(root):
        parent = Path(name)
        if manifest := read_manifest(parent):  # it also knows of runs that are gone
            yield from (RunFolder(parent / "runs" / name) for name in manifest.runs)
            left_out.update(parent / "runs" / name for name in manifest.earlier_runs)
            if manifest.runs:
                left_out.add(parent / "tuning")
        elif "identity.json" in files:
            yield RunFolder(parent)
        children[:] = sorted(c for c in children if c[0] != "." and parent / c not in left_out)


def _read_runs(folders: list[RunFolder]) -> tuple[list[RunResult], list[str]]:
    """Returns the runs, and a line for each folder that could not be read."""
    runs, problems = [], []
    for folder in folders:
        try:
            if description := folder.description():
                label, identity = description["label"], folder.identity_beside({})
                metrics = [Metric(**metric) for metric in description["metrics"]]
                key = arm_key(description["identity"])
                runs.append(RunResult(folder, label, identity, key, folder.summary(), metrics))
            else:
                problems.append(f"missing: {short(folder.path)}")
        except UserError as error:
            problems.append(f"unreadable: {error}")
    return runs, problems


def _shared_metric(arms: list[ArmResults]) -> Metric:
    """The one that all runs chose. Runs that chose different ones still have their loss."""
    names = {arm.settings["task.metric"] for arm in arms}
    first = next(iter(arms[0].by_seed.values()))
    return next((metric for metric in first.metrics if names == {metric.name}), LOSS)


def _read_curves(run: RunResult) -> list[str]:
    """Fill in the run's curves. Returns a line for each file that is not whole."""
    ends = {"epochs.csv": ("epoch", run.identity["epochs"])}
    if run.identity["gde.enabled"]:
        ends["gradients.csv"] = ("step", run.summary["total_steps"] - 1)
    damaged = []
    for file, (column, end) in ends.items():
        try:
            rows = run.folder.read_rows(file, run.metrics)
        except UserError:
            rows = []
        if rows and rows[-1][column] == end:
            table = pd.DataFrame(rows).set_index(column).dropna(how="all", axis="columns")
            if column == "step":
                del table["dropout_rate"]  # the curve of that name is by epoch
            run.curves.update(table.items())
        else:
            damaged.append(f"damaged, and left out of the curves: {short(run.folder.path / file)}")
    return damaged


def _group(entries: list[RunResult]) -> list[ArmResults]:
    arms: dict[str, ArmResults] = {}
    # Where a run exists twice, the finished copy with gradients comes last and stays.
    for run in sorted(entries, key=lambda r: (r.status in FINAL, bool(r.identity["gde.enabled"]))):
        key = arm_key(run.identity)
        settings = without(run.identity, "seed", "gde.")
        arm = arms.setdefault(key, ArmResults(key, {"model": run.label} | settings))
        arm.by_seed[run.identity["seed"]] = run
    plain = {_context(arm): arm for arm in arms.values() if arm.schedule == "none"}
    for arm in arms.values():
        arm.by_seed = dict(sorted(arm.by_seed.items()))
        arm.baseline = None if arm.schedule == "none" else plain.get(_context(arm))
    return list(arms.values())


def _context(arm: ArmResults) -> str:
    return digest(without(arm.settings, *TREATMENT) | {"model": None})


def _problem(run: RunResult) -> str:
    if run.status == "failed":
        return f"failed: {run.summary.get('error')}\n  log: {short(run.folder.log)}"
    return f"{run.status}: {short(run.folder.path)}"
