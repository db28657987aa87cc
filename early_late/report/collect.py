"""Read run folders, and sort the runs into arms that differ only by seed."""

import math
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from early_late.base.console import short
from early_late.base.errors import UserError
from early_late.base.files import read_json
from early_late.report.environments import describe_environments, environment_note
from early_late.report.pooling import make_comparable, notes_on_code
from early_late.store.folder import FINAL, Row, RunFolder, check_version
from early_late.store.identity import (
    DATA_LAYOUT,
    OUR_SOURCE,
    START,
    TREATMENT,
    Identity,
    arm_key,
    digest,
    varying_keys,
    without,
)
from early_late.store.manifest import Manifest, read_manifest
from early_late.studies.statistics import Difference, holm, over_seeds
from early_late.tasks.metric import LOSS, Metric

SHORT_NAMES = {
    "schedule.cutoff_epoch": "cutoff",
    "dropout.rate": "rate",
    "optimizer.lr": "lr",
    "optimizer.name": "optimizer",
    "dataset.name": "dataset",
    "warmup_epochs": "warm-up",
    "batch_size": "batch",
    "schedule.shape": "",
    "dropout.kind": "",
    "model": "",
    OUR_SOURCE: "code",
}
# These mostly follow from another key, and are shown only where two arms would look the same.
SECONDARY = (
    "data",
    START,
    "model_source",
    "model.",
    "warmup_epochs",
    "dataset.",
    "schedule.",
    "optimizer._target_",
    "optimizer.source",
    "task._target_",
    "task.source",
)
ALWAYS_SHOWN = ("dataset.name", "schedule.cutoff_epoch", "schedule.shape")


@dataclass
class RunResult:
    folder: RunFolder
    label: str
    identity: Identity  # as it is compared
    stored_arm: str  # the key of the identity as it is stored, by which sweep.json names an arm
    summary: dict[str, Any]
    metrics: list[Metric]  # those that it logged
    rows: dict[str, list[Row]] = field(default_factory=dict)  # of a finished run's whole CSV files
    environment: str = ""  # its device and versions, as far as the runs differ in them

    @property
    def status(self) -> str:
        return self.summary["status"]


@dataclass(eq=False)
class ArmResults:
    key: str
    settings: Identity  # all but the seed and the probe
    by_seed: dict[int, RunResult] = field(default_factory=dict)
    name: str = ""
    baseline: "ArmResults | None" = None  # the arm without dropout that is otherwise the same

    @property
    def schedule(self) -> str:
        return self.settings["schedule.name"]

    @property
    def finished(self) -> dict[int, RunResult]:
        return {seed: run for seed, run in self.by_seed.items() if run.status == "finished"}

    @property
    def diverged(self) -> int:
        return len([run for run in self.by_seed.values() if run.status == "diverged"])

    @property
    def total_steps(self) -> int:
        """Of an arm with a finished run."""
        return next(iter(self.finished.values())).summary["total_steps"]

    def mean(self, metric: str) -> Difference:
        return over_seeds([run.summary[metric] for run in self.finished.values()])

    def minus(self, other: "ArmResults | None", metric: str) -> Difference:
        """Over the seeds that finished in both arms."""
        ours, theirs = self.finished, other.finished if other else {}
        seeds = sorted(ours.keys() & theirs.keys())
        return over_seeds([ours[s].summary[metric] - theirs[s].summary[metric] for s in seeds])


@dataclass
class Results:
    arms: list[ArmResults]
    metric: Metric  # what the arms are compared on
    varying: list[str]
    shown: list[str]  # the varying keys that name the arms
    problems: list[str]  # a line for each run that is not finished
    incomplete: bool  # whether any of those is worse than diverged
    study: dict[str, Any]  # from sweep.json, where one sweep is all there is
    picks: list[dict[str, Any]]
    verdict: dict[str, Any]  # a diagnosis's, where the runs are exactly those that it rests on
    notes: list[str]  # what a reader must know about how the runs were pooled
    damaged: list[str]  # a line for each CSV file that is left out of the curves

    @property
    def at_best_epoch(self) -> bool:
        return self.study.get("metric") == "best"

    @property
    def column(self) -> str:
        """The key in a run's summary that the arms are compared on."""
        return self.metric.column(self.at_best_epoch)

    @property
    def probes_densely(self) -> bool:
        """Whether the gradients are what the runs are about."""
        runs = [run for arm in self.arms for run in arm.by_seed.values()]
        with_cosine = any(run.identity.get("gde.cosine") for run in runs)
        return bool(self.study.get("probe_points")) or with_cosine

    def changes(self, column: str) -> dict[ArmResults, Difference]:
        """Each arm's paired difference from no dropout, with its p corrected for all the arms."""
        raw = [arm.minus(arm.baseline, column) for arm in self.arms]
        # Seeds that all differ by the same few examples give the t-test no spread to work with.
        corrected = holm([math.nan if d.mean and not d.margin else d.p for d in raw])
        return {arm: replace(d, p=p) for arm, d, p in zip(self.arms, raw, corrected, strict=True)}

    @property
    def held_out(self) -> str:
        return " or ".join(sorted({arm.settings["dataset.evaluate_on"] for arm in self.arms}))

    @property
    def title(self) -> str:
        keys = ("model", "dataset.name")
        models, datasets = (sorted({arm.settings[key] for arm in self.arms}) for key in keys)
        return f"{', '.join(models)} on {', '.join(datasets)}"


def collect(paths: list[Path], ignore_code_changes: bool = False) -> Results:
    for path in paths:
        if not path.is_dir():
            raise UserError(f"{path} is not a folder.")
    entries, problems = [], []
    folders = dict.fromkeys(run for path in paths for run in _run_folders(path.resolve()))
    for folder in folders:
        try:
            if description := folder.description():
                label, identity = description["label"], folder.identity_beside({})
                metrics = [Metric(**metric) for metric in description["metrics"]]
                key = arm_key(description["identity"])
                entries.append(RunResult(folder, label, identity, key, folder.summary(), metrics))
            else:
                problems.append(f"missing: {short(folder.path)}")
        except UserError as error:
            problems.append(f"unreadable: {error}")
    if not entries:
        detail = f" ({problems[0]})" if problems else ""
        raise UserError(f"There are no runs in {', '.join(map(str, paths))}{detail}.")

    root = paths[0].resolve()
    manifest = (read_manifest(root) if len(paths) == 1 else None) or Manifest()
    ignore_code_changes = ignore_code_changes or manifest.ignore_code_changes
    code_notes = notes_on_code(
        [(run.identity, run.summary) for run in entries], ignore_code_changes
    )
    make_comparable([run.identity for run in entries], ignore_code_changes)
    arms = _group(entries)
    runs = [run for arm in arms for run in arm.by_seed.values()]
    incomplete = bool(problems) or any(run.status not in FINAL for run in runs)
    problems += [_problem(run) for run in runs if run.status != "finished"]
    finished = [run for run in runs if run.status == "finished"]
    damaged = [problem for run in finished for problem in _read_curves(run)]
    notes = [*_note_environments(arms, finished), *code_notes]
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
    varying, shown = _name(arms)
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


def spell(value: Any) -> str:
    return f"{value:.4g}" if isinstance(value, float) else str(value)


def sort_key(value: Any) -> tuple:
    """Numbers in order, and then anything else as text."""
    return (0, value, "") if isinstance(value, int | float) else (1, 0, str(value))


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


def _shared_metric(arms: list[ArmResults]) -> Metric:
    """The one that all runs chose. Runs that chose different ones still have their loss."""
    names = {arm.settings["task.metric"] for arm in arms}
    first = next(iter(arms[0].by_seed.values()))
    return next((metric for metric in first.metrics if names == {metric.name}), LOSS)


def _read_curves(run: RunResult) -> list[str]:
    """Fill in the run's rows. Returns a line for each file that is not whole."""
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
            run.rows[file] = rows
        else:
            damaged.append(f"damaged, and left out of the curves: {short(run.folder.path / file)}")
    return damaged


def _note_environments(arms: list[ArmResults], finished: list[RunResult]) -> list[str]:
    environments = describe_environments([run.summary for run in finished])
    if not any(environments):
        return []
    for run, environment in zip(finished, environments, strict=True):
        run.environment = environment
    mixed_pairs = [
        seed
        for arm in arms
        if arm.baseline
        for seed in arm.finished.keys() & arm.baseline.finished.keys()
        if arm.by_seed[seed].environment != arm.baseline.by_seed[seed].environment
    ]
    return [environment_note(environments, len(mixed_pairs))]


def read_verdict(folder: Path) -> dict[str, Any]:
    """Empty if the folder has none."""
    path = folder / "verdict.json"
    if not path.is_file():
        return {}
    content = read_json(path)
    check_version(content, path)
    return content


def _group(entries: Iterable[RunResult]) -> list[ArmResults]:
    arms: dict[str, ArmResults] = {}
    # Where a run exists twice, the finished and probed copy comes last and stays.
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


def _name(arms: list[ArmResults]) -> tuple[list[str], list[str]]:
    """Sort and name the arms. Returns the keys that vary, and those among them in the names."""
    unset = {key: None for arm in arms for key in without(arm.settings, *TREATMENT)}
    varying = [k for k in varying_keys(unset | a.settings for a in arms) if k != "schedule.name"]

    def distinct(keys: list[str]) -> int:
        return len({repr([arm.schedule, *map(arm.settings.get, keys)]) for arm in arms})

    shown = list(varying)
    for key in reversed(varying):
        rest = [other for other in shown if other != key]
        is_secondary = key.startswith(SECONDARY) and key not in ALWAYS_SHOWN
        if is_secondary and distinct(rest) == len(arms):
            shown = rest

    def order(arm: ArmResults) -> list:
        values = [arm.settings.get(key) for key in sorted(shown, key=lambda k: k == "dropout.rate")]
        rank = {"none": 0, "standard": 1}.get(arm.schedule, 2)
        return [rank, arm.schedule, *map(sort_key, values)]

    # These follow from other keys, unless they alone tell two arms apart.
    varying = [key for key in varying if key in shown or key not in (START, DATA_LAYOUT)]
    arms.sort(key=order)
    for arm in arms:
        present = [key for key in shown if arm.settings.get(key) is not None]
        words = [
            f"{SHORT_NAMES.get(key, key)} {spell(arm.settings[key])}".strip() for key in present
        ]
        arm.name = ", ".join([arm.schedule, *words])
    return varying, shown


def _problem(run: RunResult) -> str:
    if run.status == "failed":
        return f"failed: {run.summary.get('error')}\n  log: {short(run.folder.log)}"
    return f"{run.status}: {short(run.folder.path)}"
