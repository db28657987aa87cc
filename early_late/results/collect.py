"""Read run folders, and sort the runs into arms that differ only by seed."""

import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from early_late.errors import UserError
from early_late.files import read_json
from early_late.results.statistics import Difference, over_seeds
from early_late.runs.console import short
from early_late.runs.folder import FINAL, RunFolder, check_version
from early_late.runs.identity import TREATMENT, Identity, arm_key, digest, varying_keys, without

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
}
# These mostly follow from another key, and are shown only where two arms would look the same.
SECONDARY = ("data", "model_source", "model.", "warmup_epochs", "dataset.")


@dataclass
class Entry:
    folder: RunFolder
    label: str
    identity: Identity
    summary: dict[str, Any]

    @property
    def status(self) -> str:
        return self.summary["status"]


@dataclass(eq=False)
class Arm:
    key: str
    settings: Identity  # all but the seed and the probe
    by_seed: dict[int, Entry] = field(default_factory=dict)
    name: str = ""
    baseline: "Arm | None" = None  # the arm without dropout that is otherwise the same

    @property
    def schedule(self) -> str:
        return self.settings["schedule.name"]

    @property
    def finished(self) -> dict[int, Entry]:
        return {seed: run for seed, run in self.by_seed.items() if run.status == "finished"}

    def mean(self, metric: str) -> Difference:
        return over_seeds([run.summary[metric] for run in self.finished.values()])

    def minus(self, other: "Arm | None", metric: str) -> Difference:
        """Over the seeds that finished in both arms."""
        ours, theirs = self.finished, other.finished if other else {}
        seeds = sorted(ours.keys() & theirs.keys())
        return over_seeds([ours[s].summary[metric] - theirs[s].summary[metric] for s in seeds])


@dataclass
class Results:
    arms: list[Arm]
    varying: list[str]
    shown: list[str]  # the varying keys that name the arms
    problems: list[str]  # a line for each run that is not finished
    incomplete: bool  # whether any of those is worse than diverged
    study: dict[str, Any]  # from sweep.json, where one sweep is all there is
    picks: list[dict[str, Any]]

    @property
    def metric(self) -> str:
        return "best_test_accuracy" if self.study.get("metric") == "best" else "test_accuracy"

    @property
    def held_out(self) -> str:
        return " or ".join(sorted({arm.settings["dataset.evaluate_on"] for arm in self.arms}))

    @property
    def title(self) -> str:
        keys = ("model", "dataset.name")
        models, datasets = (sorted({arm.settings[key] for arm in self.arms}) for key in keys)
        return f"{', '.join(models)} on {', '.join(datasets)}"


def collect(paths: list[Path]) -> Results:
    for path in paths:
        if not path.is_dir():
            raise UserError(f"{path} is not a folder.")
    entries, problems = [], []
    for folder in dict.fromkeys(run for path in paths for run in _run_folders(path.resolve())):
        try:
            if description := folder.description():
                label, identity = description["label"], description["identity"]
                entries.append(Entry(folder, label, identity, folder.summary()))
            else:
                problems.append(f"missing: {short(folder.path)}")
        except UserError as error:
            problems.append(f"unreadable: {error}")
    if not entries:
        detail = f" ({problems[0]})" if problems else ""
        raise UserError(f"There are no runs in {', '.join(map(str, paths))}{detail}.")

    arms = _group(entries)
    runs = [run for arm in arms for run in arm.by_seed.values()]
    incomplete = bool(problems) or any(run.status not in FINAL for run in runs)
    problems += [_problem(run) for run in runs if run.status != "finished"]
    manifest = _manifest(paths[0]) if len(paths) == 1 else {}
    varying, shown = _name(arms)
    study, picks = manifest.get("study", {}), manifest.get("picks", [])
    return Results(arms, varying, shown, problems, incomplete, study, picks)


def spell(value: Any) -> str:
    return f"{value:.4g}" if isinstance(value, float) else str(value)


def _manifest(folder: Path) -> dict[str, Any]:
    path = folder / "sweep.json"
    if not path.is_file():
        return {}
    content = read_json(path)
    check_version(content, path)
    return content


def _run_folders(root: Path) -> Iterator[RunFolder]:
    for parent, children, files in os.walk(root):
        children[:] = sorted(child for child in children if not child.startswith("."))
        if "sweep.json" in files:  # it knows of runs that are gone, and leaves out its tuning
            names = _manifest(Path(parent))["runs"]
            yield from (RunFolder(Path(parent, "runs", name)) for name in names)
            children[:] = [] if names else [child for child in children if child == "tuning"]
        elif "identity.json" in files:
            yield RunFolder(Path(parent))


def _group(entries: Iterable[Entry]) -> list[Arm]:
    arms: dict[str, Arm] = {}
    # Where a run exists twice, the finished and probed copy comes last and stays.
    for run in sorted(entries, key=lambda r: (r.status in FINAL, bool(r.identity["gde.enabled"]))):
        key, settings = arm_key(run.identity), without(run.identity, "seed", "gde.")
        arm = arms.setdefault(key, Arm(key, {"model": run.label} | settings))
        arm.by_seed[run.identity["seed"]] = run
    plain = {_context(arm): arm for arm in arms.values() if arm.schedule == "none"}
    for arm in arms.values():
        arm.by_seed = dict(sorted(arm.by_seed.items()))
        arm.baseline = None if arm.schedule == "none" else plain.get(_context(arm))
    return list(arms.values())


def _context(arm: Arm) -> str:
    return digest(without(arm.settings, *TREATMENT) | {"model": None})


def _name(arms: list[Arm]) -> tuple[list[str], list[str]]:
    """Sort and name the arms. Returns the keys that vary, and those among them in the names."""
    unset = {key: None for arm in arms for key in without(arm.settings, *TREATMENT)}
    varying = [k for k in varying_keys(unset | a.settings for a in arms) if k != "schedule.name"]

    def distinct(keys: list[str]) -> int:
        return len({repr([arm.schedule, *map(arm.settings.get, keys)]) for arm in arms})

    shown = list(varying)
    for key in reversed(varying):
        rest = [other for other in shown if other != key]
        if key.startswith(SECONDARY) and key != "dataset.name" and distinct(rest) == len(arms):
            shown = rest

    def order(arm: Arm) -> list:
        values = [arm.settings.get(key) for key in sorted(shown, key=lambda k: k == "dropout.rate")]
        sortable = [(0, v, "") if isinstance(v, int | float) else (1, 0, str(v)) for v in values]
        return [arm.schedule != "none", arm.schedule != "standard", arm.schedule, *sortable]

    arms.sort(key=order)
    for arm in arms:
        present = [key for key in shown if arm.settings.get(key) is not None]
        words = [
            f"{SHORT_NAMES.get(key, key)} {spell(arm.settings[key])}".strip() for key in present
        ]
        arm.name = ", ".join([arm.schedule, *words])
    return varying, shown


def _problem(run: Entry) -> str:
    if run.status == "failed":
        return f"failed: {run.summary.get('error')}\n  log: {short(run.folder.log)}"
    return f"{run.status}: {short(run.folder.path)}"
