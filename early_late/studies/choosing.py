"""A study's folder and runs: choose on validation data, then confirm once on other seeds."""

from collections.abc import Callable, Container, Iterable
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

from early_late.base.errors import UserError
from early_late.base.files import output_path
from early_late.config.schema import flatten
from early_late.launch.placing import place, refuse_unnamed_reuse
from early_late.store.identity import (
    EarlierFolders,
    Identity,
    digest,
    folder_name,
    refuse_unless_same,
    without,
)
from early_late.store.manifest import Manifest, read_manifest
from early_late.store.migrations.records import upgrade_identity
from early_late.store.outputs import Outputs, report_files
from early_late.studies.arms import Arm, Recipe
from early_late.training.spec import RunSpec

# A command that differs in anything else of its study may share the folder, and the finished runs.
QUESTION = ("name", "key", "schedules", "references", "tune_key", "scale_lr")


@dataclass
class StudyFolder:
    """The folder of a sweep or a diagnosis."""

    path: Path
    identity: Identity
    study: dict[str, Any]  # as sweep.json records it
    ignores_code_changes: bool
    notes: list[str]  # on why an earlier folder is not used

    @classmethod
    def of(cls, recipe: Recipe, study: dict[str, Any]) -> "StudyFolder":
        config, tree = recipe.config, recipe.config.as_tree()
        question = {key: study[key] for key in QUESTION if key in study}
        if study.get("second_key"):  # left out otherwise, so that older folders keep their identity
            question["second_key"] = study["second_key"]
        asked = flatten(
            {"schedule": tree["schedule"], "dropout": tree["dropout"], "study": question}
        )
        identity = without(recipe.base.identity, "gde.") | asked
        del identity["schedule.name"]
        name = folder_name(study["name"], recipe.base.label, config.dataset.name)
        path = output_path(config.output_dir, f"{name}-{digest(identity)}")
        notes: list[str] = []
        if not config.output_dir:
            studies = _studies_in(path.parent.glob(f"{name}-*"), identity)
            earlier, notes = studies.find(identity, config.ignore_code_changes)
            path = earlier or path
            refuse_unnamed_reuse(recipe.base, path)
        folder = cls(path, identity, study, config.ignore_code_changes, notes)
        folder.check()
        return folder

    def check(self) -> None:
        if manifest := read_manifest(self.path):
            there = upgrade_identity(manifest.identity, {}, self.identity)
            refuse_unless_same(self.path, there, self.identity, self.ignores_code_changes)
        if (self.path / "identity.json").exists():
            raise UserError(f"{self.path} holds other results: a run. Choose another output_dir.")
        Outputs(self.path, "report").check(report_files(self.study["name"]))
        if self.study["name"] == "diagnose":
            Outputs(self.path, "diagnose").check(["verdict.json"])

    def claim(self) -> None:
        """Call this with the folder's lock held."""
        self.check()
        if not (self.path / "sweep.json").exists():
            self.record([], [])

    def record(self, runs: list[RunSpec], picks: list[dict]) -> None:
        """Name the study's final runs. A report or a verdict on other runs is removed first."""
        names = [run.folder.path.name for run in runs]
        before = read_manifest(self.path) or Manifest()
        if (before.study, before.runs) != (self.study, names):
            Outputs(self.path, "report").remove()
            Outputs(self.path, "diagnose").remove()
        earlier = sorted({*before.earlier_runs, *before.runs} - set(names))
        identity = before.identity or self.identity
        metric = asdict(runs[0].metric) if runs else None
        ignoring = self.ignores_code_changes
        Manifest(self.study, picks, names, earlier, identity, metric, ignoring).write(self.path)


@dataclass
class Study:
    folder: StudyFolder
    train: Callable[[list[RunSpec], str], None]  # trains what is not done yet, under a title
    at_best_epoch: bool = False
    probed_seeds: Container[int] = ()

    def tuning_runs(self, arms: list[Arm], seeds: range) -> list[RunSpec]:
        runs = [arm.validation_run.with_seed(s, probe=False) for arm in arms for s in seeds]
        return self.place(runs, final=False)

    def final_runs(self, arms: list[Arm], seeds: range) -> list[RunSpec]:
        runs = [arm.run.with_seed(s, s in self.probed_seeds) for arm in arms for s in seeds]
        return self.place(runs, final=True)

    def place(self, runs: list[RunSpec], final: bool) -> list[RunSpec]:
        for run in runs:
            run.keeps_weights = final
        return place(runs, self.folder.path / ("runs" if final else "tuning"))

    def tune(self, runs: list[RunSpec], title: str) -> None:
        self.train(runs, title)
        require_done(runs)

    def validation_score(self, arm: Arm, seeds: range) -> float | None:
        """The mean over the seeds, or None if any of them diverged."""
        column = arm.validation_run.metric.column(self.at_best_epoch)
        scores = [run.folder.summary()[column] for run in self.tuning_runs([arm], seeds)]
        return None if None in scores else fmean(scores)

    def best(self, arms: list[Arm], seeds: range) -> Arm | None:
        """An arm that diverged on any seed is never chosen."""
        scores = [self.validation_score(arm, seeds) for arm in arms]
        finished = [score for score in scores if score is not None]
        if not finished:
            return None
        return arms[scores.index(arms[0].validation_run.metric.best(finished))]

    def confirm(self, arms: list[Arm], seeds: range, picks: list[dict], title: str) -> None:
        runs = self.final_runs(arms, seeds)
        self.folder.record(runs, picks)
        self.train(runs, title)


def require_done(runs: list[RunSpec]) -> None:
    failed = [run for run in runs if not run.folder.is_final()]
    if failed:
        folder = failed[0].folder
        raise UserError(
            f"{len(failed)} runs failed, such as: {folder.summary().get('error', 'unknown')}\n"
            f"See {folder.log}. The same command retries them."
        )


def _studies_in(folders: Iterable[Path], today: Identity) -> EarlierFolders:
    """Those with the most runs are preferred."""
    identities = {}
    for path in sorted(folders, key=lambda path: -len(list(path.glob("*/*/checkpoint.pt")))):
        with suppress(UserError):  # a damaged folder, or a newer release's
            if manifest := read_manifest(path):
                identities[path] = upgrade_identity(manifest.identity, {}, today)
    return EarlierFolders(identities)
