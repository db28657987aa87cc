"""What a report is made from: runs, in arms that differ only by seed."""

import math
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import pandas as pd

from early_late.store.folder import RunFolder
from early_late.store.identity import TREATMENT, Identity, digest, without
from early_late.studies.statistics import Difference, holm, over_seeds
from early_late.tasks.metric import Metric


@dataclass
class RunResult:
    folder: RunFolder
    label: str
    identity: Identity  # as it is compared
    stored_arm: str  # the key of the identity as it is stored, by which sweep.json names an arm
    summary: dict[str, Any]
    metrics: list[Metric]  # those that it logged
    curves: dict[str, pd.Series] = field(default_factory=dict)  # by column of its CSV files
    layers: pd.DataFrame | None = None  # of layers.csv
    environment: str = ""  # its device and versions, as far as the runs differ in them

    @property
    def status(self) -> str:
        return self.summary["status"]

    @property
    def is_trial(self) -> bool:
        """Of the user's own loop. It has a score, but no epochs and no train loss."""
        return "command" in self.identity


@dataclass(eq=False)
class ArmResults:
    key: str
    settings: Identity  # all but the seed and the gradient measurement
    by_seed: dict[int, RunResult] = field(default_factory=dict)
    name: str = ""
    baseline: "ArmResults | None" = None  # what it is compared with

    @property
    def schedule(self) -> str:
        return self.settings["schedule.name"]

    def recipe(self, *apart_from: str) -> str:
        """The same for arms that differ only in their schedule and dropout, and in these keys."""
        return digest(without(self.settings, *TREATMENT, *apart_from) | {"model": None})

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

    @property
    def layers(self) -> list[pd.DataFrame]:
        return [run.layers for run in self.finished.values() if run.layers is not None]

    def final(self, column: str) -> dict[int, float]:
        """A number from the summary of each finished run that has it, by seed."""
        return {seed: r.summary[column] for seed, r in self.finished.items() if column in r.summary}

    def mean(self, column: str) -> Difference:
        return over_seeds(list(self.final(column).values()))

    def minus(self, other: "ArmResults | None", column: str) -> Difference:
        """Over the seeds that finished in both arms."""
        ours, theirs = self.final(column), other.final(column) if other else {}
        return over_seeds([ours[seed] - theirs[seed] for seed in ours if seed in theirs])

    def curve(self, column: str) -> pd.DataFrame:
        """A row for each epoch or step, and a column for each seed. Empty if no run logged it."""
        runs = {seed: run for seed, run in self.finished.items() if column in run.curves}
        return pd.DataFrame({seed: run.curves[column] for seed, run in runs.items()}).sort_index()

    def curve_change(self, column: str, baseline_column: str | None = None) -> pd.DataFrame:
        """The curve minus the baseline's, at the seeds and steps that both have."""
        if self.baseline is None:
            return pd.DataFrame()
        change = self.curve(column) - self.baseline.curve(baseline_column or column)
        return change.dropna(how="all").dropna(how="all", axis="columns")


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
    def runs(self) -> list[RunResult]:
        return [run for arm in self.arms for run in arm.by_seed.values()]

    @property
    def finished_arms(self) -> list[ArmResults]:
        return [arm for arm in self.arms if arm.finished]

    @property
    def baselines(self) -> list[ArmResults]:
        return [arm for arm in self.arms if any(other.baseline is arm for other in self.arms)]

    @property
    def baseline_name(self) -> str:
        """A schedule, if each arm meets it in its own recipe. Else the arm, if there is one."""
        pairs = [(arm, arm.baseline) for arm in self.arms if arm.baseline]
        if all(a.recipe() == b.recipe() and a.schedule != b.schedule for a, b in pairs):
            return pairs[0][1].schedule if pairs else "none"
        return self.baselines[0].name if len(self.baselines) == 1 else "its baseline"

    @property
    def against(self) -> str:
        """The baseline, as it stands in a sentence."""
        return "no dropout" if self.baseline_name == "none" else in_a_sentence(self.baseline_name)

    @property
    def at_best_epoch(self) -> bool:
        return self.study.get("metric") == "best"

    @property
    def column(self) -> str:
        """The key in a run's summary that the arms are compared on."""
        return self.metric.column(self.at_best_epoch)

    @property
    def is_about_gradients(self) -> bool:
        with_cosine = any(run.identity.get("gde.cosine") for run in self.runs)
        logged_by_user = any(run.is_trial and "gde" in run.curves for run in self.runs)
        return bool(self.study.get("probe_points")) or with_cosine or logged_by_user

    def changes(self, column: str) -> dict[ArmResults, Difference]:
        """Each arm's paired difference from its baseline, with its p corrected for all the arms."""
        raw = [arm.minus(arm.baseline, column) for arm in self.arms]
        # Seeds that all differ by the same few examples give the t-test no spread to work with.
        corrected = holm([math.nan if d.mean and not d.margin else d.p for d in raw])
        return {arm: replace(d, p=p) for arm, d, p in zip(self.arms, raw, corrected, strict=True)}

    @property
    def held_out(self) -> str:
        splits = {run.summary.get("evaluate_on", "") for run in self.runs} - {""}
        return " or ".join(sorted(splits)) or "held-out"

    @cached_property
    def title(self) -> str:
        models = ", ".join(sorted({arm.settings["model"] for arm in self.arms}))
        one_each = {run.identity.get("data"): run for run in self.runs}.values()
        names = {run.folder.data_name() or run.identity.get("dataset.name", "") for run in one_each}
        datasets = ", ".join(sorted(names))
        if datasets:
            return f"{models} on {datasets}"
        command = models if len(models) <= 35 else f"{models[:33].rsplit(maxsplit=1)[0]} …"
        return command or "your own training loop"


def in_a_sentence(name: str) -> str:
    """An arm's name as "early (cutoff 2)", since a comma would get lost in a list."""
    schedule, _, settings = name.partition(", ")
    return f"{schedule} ({settings})" if settings else schedule
