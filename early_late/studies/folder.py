"""A study's folder: sweep.json, its runs under runs/, and those that only choose under tuning/."""

from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from early_late.base.errors import UserError
from early_late.base.files import make_folder, output_path
from early_late.config.schema import flatten
from early_late.launch import pool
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
from early_late.studies.recipe import Recipe, Run

# A command that differs in anything else of its study may share the folder, and the finished runs.
QUESTION = ("name", "key", "second_key", "schedules", "references", "tune_key", "scale_lr")


class StudyFolder:
    def __init__(self, recipe: Recipe, study: dict[str, Any]) -> None:
        """`study` is what sweep.json records of it."""
        self.recipe, self.study, config = recipe, study, recipe.config
        tree, question = config.as_tree(), {key: study[key] for key in QUESTION if key in study}
        asked = flatten({"study": question})
        if recipe.identity:  # without one, any runs may share the folder
            asked |= flatten({"schedule": tree["schedule"], "dropout": tree["dropout"]})
        self.identity = without(recipe.identity | asked, "schedule.name", "task.metric")
        self.notes: list[str] = []  # on why an earlier folder is not used

        name = f"{folder_name(study['name'])}-{recipe.label}"
        self.path = output_path(config.output_dir, name)
        if recipe.identity and not config.output_dir:
            alike = self._earlier(self.path.parent.glob(f"{name}-*"))
            earlier, self.notes = alike.find(self.identity, config.ignore_code_changes)
            self.path = earlier or self.path.with_name(f"{name}-{digest(self.identity)}")
        self._check()

    def place(self, runs: list[Run], final: bool) -> list[Run]:
        return self.recipe.place(runs, self.path / ("runs" if final else "tuning"))

    @contextmanager
    def opened(self, first: Run) -> Iterator[None]:
        """Make the folder and hold it. `first` is the run that the study begins with."""
        make_folder(self.path)
        with closing(pool), self.recipe.working_in(self.path, first):
            self._check()  # again, now that no other command can write here
            if not (self.path / "sweep.json").exists():
                self.record([], [])
            yield

    def record(self, runs: list[Run], picks: list[dict]) -> None:
        """Name the study's final runs. A report or a verdict on other runs is removed first."""
        names = [run.folder.path.name for run in runs]
        before = read_manifest(self.path) or Manifest()
        if (before.study, before.runs) != (self.study, names):
            Outputs(self.path, "report").remove()
            Outputs(self.path, "diagnose").remove()
        Manifest(
            study=self.study,
            picks=picks,
            runs=names,
            earlier_runs=sorted({*before.earlier_runs, *before.runs} - set(names)),
            identity=before.identity or self.identity,
            metric=asdict(self.recipe.metric),
            ignore_code_changes=self.recipe.config.ignore_code_changes,
            precision_was_auto=before.precision_was_auto or self.recipe.config.precision == "auto",
        ).write(self.path)

    def _check(self) -> None:
        if manifest := read_manifest(self.path):
            there, ignoring = self._identity_in(manifest), self.recipe.config.ignore_code_changes
            refuse_unless_same(self.path, there, self.identity, ignoring)
        if (self.path / "identity.json").exists():
            raise UserError(f"{self.path} holds other results: a run. Choose another output_dir.")
        Outputs(self.path, "report").check(report_files(self.study["name"]))
        if self.study["name"] == "diagnose":
            Outputs(self.path, "diagnose").check(["verdict.json"])

    def _earlier(self, folders: Iterable[Path]) -> EarlierFolders:
        """Those with the most runs are preferred."""
        identities = {}
        for path in sorted(folders, key=lambda path: -len(list(path.glob("*/*/summary.json")))):
            with suppress(UserError):  # a damaged folder, or a newer release's
                if manifest := read_manifest(path):
                    identities[path] = self._identity_in(manifest)
        return EarlierFolders(identities)

    def _identity_in(self, manifest: Manifest) -> Identity:
        return without(upgrade_identity(manifest.identity, {}, self.identity), "task.metric")
