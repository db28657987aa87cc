"""A recipe is what all arms of a study share.

There are two kinds: our trainer's in trainer_recipe.py, and the user's own loop in integrations/.
"""

from abc import ABC, abstractmethod
from collections.abc import Collection
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import numpy as np

from early_late.base.console import short
from early_late.base.errors import UserError
from early_late.config.compose import Composer, output_dir_of
from early_late.store.identity import Identity
from early_late.tasks.metric import Metric

Settings = dict[str, Any]  # by config key or group
Run = Any  # a RunSpec or a TrialSpec. Both have `identity`, `folder`, `notes` and `with_seed`.


class Recipe(ABC):
    label: str  # for the study's folder
    identity: Identity  # of what is trained, apart from the schedule
    metric: Metric  # what the arms are compared on

    def __init__(self, composer: Composer) -> None:
        self.composer, self.config = composer, composer.config()
        self.config.output_dir = output_dir_of(composer.raw, "sweep")

    def notes_on_unused(self, keys: Collection[str], reason: str) -> list[str]:
        """A config that serves many commands may set what one of them varies. That is no error."""
        return [
            f"Your config's {key}={value} is not used: {reason}"
            for key, value in self.composer.set_by_user(keys).items()
            if value is not None
        ]

    def train_or_raise(self, runs: list[Run], title: str) -> None:
        """For a step that cannot do without any of its runs."""
        self.train(runs, title)
        if failed := [run.folder for run in runs if not run.folder.is_final()]:
            opening = "A run failed" if len(failed) == 1 else f"{len(failed)} runs failed, such as"
            raise UserError(
                f"{opening}: {failed[0].summary().get('error')}\n"
                f"See {short(failed[0].log)}. The same command tries again."
            )

    def check_plan(self, folder: Path) -> None:  # noqa: B027
        """Called once all arms are prepared, and before the first run."""

    @abstractmethod
    def prepare(self, settings: Settings) -> Run:
        """The run with these settings. Raises if it cannot work."""

    @abstractmethod
    def place(self, runs: list[Run], parent: Path) -> list[Run]:
        """Give each run its folder under `parent`, and return the distinct ones."""

    @abstractmethod
    def describe_cost(self, stages: list[list[Run]]) -> str:
        """How many of the runs are still to train, and how long that will take."""

    @abstractmethod
    def working_in(self, folder: Path, first: Run) -> AbstractContextManager:
        """Hold the study's folder, and do what must come before and after its runs."""

    @abstractmethod
    def train(self, runs: list[Run], title: str) -> None:
        """Those that are not done yet. Each ends as finished, diverged or failed."""

    @abstractmethod
    def scores_of(self, run: Run) -> np.ndarray:
        """A finished run's score for each independent held-out example, or one for them all."""
