"""Read run folders, and sort the runs into arms that differ only by seed."""

import os
from collections.abc import Iterator
from pathlib import Path

import pandas as pd

from early_late.base.console import short
from early_late.base.errors import UserError
from early_late.report.arms import compare_with_named, compare_with_schedule, name_arms
from early_late.report.pooling import make_comparable, note_environments, notes_on_code
from early_late.report.results import ArmResults, Results, RunResult
from early_late.store.folder import FINAL, RunFolder, read_record
from early_late.store.identity import arm_key, without
from early_late.store.manifest import Manifest, read_manifest
from early_late.store.outputs import EARLIER_REPORTS
from early_late.tasks.metric import LOSS, Metric


def collect(
    paths: list[Path], ignore_code_changes: bool = False, baseline: str | None = None
) -> Results:
    for path in paths:
        if not path.is_dir():
            raise UserError(f"{path} is not a folder.")
    root = paths[0].resolve()
    manifest = (read_manifest(root) if len(paths) == 1 else None) or Manifest()
    verdict = read_record(root / "verdict.json") if len(paths) == 1 else {}
    folders = list(dict.fromkeys(run for path in paths for run in _run_folders(path.resolve())))
    found, problems = _read_runs(folders)
    if not (found or verdict):
        detail = f" ({problems[0]})" if problems else ""
        raise UserError(f"There are no runs in {', '.join(map(str, paths))}{detail}.")

    metric = Metric(**manifest.metric) if manifest.metric else _shared_metric(found)
    ignore_code_changes = ignore_code_changes or manifest.ignore_code_changes
    notes = notes_on_code(found, ignore_code_changes)
    make_comparable([run.identity for run in found], metric, ignore_code_changes)
    arms = _group([r for r in found if r.status != "finished" or metric.column() in r.summary])
    runs = [run for arm in arms for run in arm.by_seed.values()]
    if len(runs) < len(found):
        notes.append(
            f"{len(found) - len(runs)} runs are left out: they repeat another, or did not log the "
            f"{metric.label}."
        )
    if stays_on := sorted({name for run in runs for name in run.summary.get("stays_on", [])}):
        notes.append(f"These dropped in every arm: {', '.join(stays_on[:6])}.")
    incomplete = bool(problems) or any(run.status not in FINAL for run in runs)
    problems += [_problem(run) for run in runs if run.status != "finished"]
    damaged = [line for arm in arms for run in arm.finished.values() for line in _read_curves(run)]

    study = manifest.study
    listed = {RunFolder(root / "runs" / name) for name in (*manifest.runs, *manifest.earlier_runs)}
    if listed and (others := len(set(folders) - listed)):
        notes.append(f"{others} of the runs lie in the study's folder, but are not part of it.")
        study, verdict = study | {"key": None, "second_key": None}, {}  # any key may differ

    # A study lists its references first.
    order = {name: place for place, name in enumerate(manifest.runs)}
    varying, shown = name_arms(arms)
    if baseline:
        compare_with_named(arms, baseline)
    else:
        as_listed = sorted(arms, key=lambda arm: _place_in(order, arm))
        tune_key = manifest.study.get("tune_key")
        tuned = [tune_key] if tune_key and tune_key != manifest.study.get("key") else []
        compare_with_schedule(as_listed, (study.get("references") or ["none"])[0], *tuned)
    arm_of = {run.stored_arm: arm_key(run.identity) for run in found}
    return Results(
        arms=arms,
        metric=metric,
        varying=varying,
        shown=shown,
        problems=problems,
        incomplete=incomplete,
        study=study,
        picks=[pick | {"arm": arm_of.get(pick["arm"])} for pick in manifest.picks],
        verdict={} if incomplete or baseline else verdict,
        notes=[*note_environments(arms), *notes],
        damaged=damaged,
    )


def _run_folders(root: Path) -> Iterator[RunFolder]:
    left_out: set[Path] = set()
    for name, children, files in os.walk(root):
        parent = Path(name)
        left_out.add(parent / EARLIER_REPORTS)
        if manifest := read_manifest(parent):  # it also knows of runs that are gone
            yield from (RunFolder(parent / "runs" / name) for name in manifest.runs)
            for path in (parent / "runs" / name for name in manifest.earlier_runs):
                # A sweep grows, but a verdict rests on the runs of one command.
                if manifest.study["name"] == "diagnose" or not RunFolder(path).is_final():
                    left_out.add(path)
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
                key = arm_key(description["identity"])
                runs.append(
                    RunResult(folder, label, identity, key, folder.summary(), folder.metrics())
                )
            else:
                problems.append(f"missing: {short(folder.path)}")
        except UserError as error:
            problems.append(f"unreadable: {error}")
    return runs, problems


def _shared_metric(runs: list[RunResult]) -> Metric:
    """The one that all runs chose. Runs that chose different ones still have their loss."""
    chosen = {m for run in runs for m in run.metrics if m.name == run.identity["task.metric"]}
    return chosen.pop() if len(chosen) == 1 else LOSS


def _place_in(order: dict[str, int], arm: ArmResults) -> int:
    return min(order.get(run.folder.path.name, len(order)) for run in arm.by_seed.values())


def _read_curves(run: RunResult) -> list[str]:
    """Fill in the run's curves. Returns a line for each file that is not whole."""
    path, damaged = run.folder.path, []
    steps = range(0, run.summary["total_steps"], run.identity.get("gde.every", 1))
    files = {"epochs.csv": ("epoch", run.identity.get("epochs"))}  # each with its last row's place
    if run.is_trial:  # it logs at steps of its own, if at all
        files = {"gradients.csv": ("step", None)} if (path / "gradients.csv").exists() else {}
        run.curves["test_score"] = pd.Series({1: run.summary["test_score"]})  # as of one epoch
    elif run.identity["gde.enabled"]:
        files["gradients.csv"] = ("step", steps[-1])
    for file, (column, end) in files.items():
        try:
            rows = run.folder.read_rows(file, run.metrics)
        except UserError:
            rows = []
        if rows and end in (None, rows[-1][column]):
            table = pd.DataFrame(rows).set_index(column)
            if column == "step":
                del table["dropout_rate"]  # the curve of that name is by epoch
            run.curves.update(table.dropna(how="all", axis="columns").items())
        else:
            damaged.append(file)
    if (path / "layers.csv").exists():
        types = {"step": int, "layer": str, "gde": float, "share": float}
        try:
            run.layers = pd.read_csv(path / "layers.csv", usecols=list(types), dtype=types)
        except ValueError:
            damaged.append("layers.csv")
    return [f"damaged, and left out of the curves: {short(path / file)}" for file in damaged]


def _group(runs: list[RunResult]) -> list[ArmResults]:
    def rank(run: RunResult) -> tuple:
        """Of two copies of a run, the finished one with gradients comes last, and stays."""
        return run.identity["seed"], run.status in FINAL, bool(run.identity.get("gde.enabled"))

    arms: dict[str, ArmResults] = {}
    for run in sorted(runs, key=rank):
        key = arm_key(run.identity)
        settings = without(run.identity, "seed", "gde.")
        arm = arms.setdefault(key, ArmResults(key, {"model": run.label} | settings))
        arm.by_seed[run.identity["seed"]] = run
    return list(arms.values())


def _problem(run: RunResult) -> str:
    if run.status == "failed":
        return f"failed: {run.summary.get('error')}\n  log: {short(run.folder.log)}"
    return f"{run.status}: {short(run.folder.path)}"
