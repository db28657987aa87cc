"""The recipe of a study whose runs our own trainer trains."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np

from early_late.base.console import say
from early_late.base.errors import UserError
from early_late.base.files import output_path
from early_late.config.compose import Composer
from early_late.config.overrides import key_of, make_override
from early_late.config.schema import overruling
from early_late.launch.callbacks import around_command
from early_late.launch.estimate import describe_cost
from early_late.launch.launcher import choose_launcher
from early_late.launch.placing import place, refuse_unnamed_reuse, reuse_across_metrics
from early_late.launch.supervisor import train_all
from early_late.store.folder import locked
from early_late.store.identity import folder_name, without
from early_late.studies.recipe import Recipe, Settings
from early_late.studies.statistics import mean_by_group
from early_late.training.checkpoint import load_checkpoint
from early_late.training.precision import describe_device, keep_precision
from early_late.training.prepare import prepare
from early_late.training.prepare_parts import ScheduleOptions
from early_late.training.spec import RunSpec


class TrainerRecipe(Recipe):
    def __init__(
        self, composer: Composer, words: Sequence[str] = (), uses_study: bool = False
    ) -> None:
        """`words` are the overrides as the user wrote them, before they were quoted for Hydra."""
        if uses_study:
            composer = _with_experiment_of_study(composer)
        super().__init__(composer)
        self.words = words
        if self.config.resume:
            raise UserError("resume=true is for a script after `--`. Our own runs always resume.")
        if keys := composer.keys_following_seed():
            raise UserError(
                f"{keys[0]} follows the seed, but an arm's runs may differ in the seed alone.\n"
                "Give it a fixed value, or use `train -m`."
            )
        self.launcher = choose_launcher(composer.raw)
        plain = composer.config({"schedule": "none"})
        self.schedule_options = ScheduleOptions()
        self.schedule_options.keep_known(plain)
        self.base = prepare(plain, self.launcher.gpu_on_cluster)  # without dropout
        self.label = folder_name(self.base.label, self.config.dataset.name)
        if self.config.output_dir:
            keep_precision([self.base], [output_path(self.config.output_dir)])
        else:
            keep_precision([self.base], output_path(None).glob(f"*-{self.label}-??????????"))
        self.identity, self.metric = without(self.base.identity, "gde."), self.base.metric

    def prepare(self, settings: Settings) -> RunSpec:
        changes = dict(settings)
        # The user's own choice stays as it is, with any settings from its YAML file.
        if changes["schedule"] == self.config.schedule.name and "experiment" not in changes:
            del changes["schedule"]
        config = self.composer.config(changes)
        self.schedule_options.keep_known(config)
        if config.precision == "auto":
            config.precision = self.base.config.precision
        # Arms must last equally long, also where that depends on the size of the training set.
        # Another experiment or dataset brings its own length.
        if settings.keys().isdisjoint(("experiment", "dataset")):
            config.epochs = config.epochs or self.base.epochs
            config.batch_size = config.batch_size or self.base.batch_size
        run = prepare(config)
        if settings.get("batch_size") and run.batch_size != config.batch_size:
            raise UserError(  # lowered, the arm would not be the one that the study names
                f"batch_size={config.batch_size} is more than the {run.batch_size:,} training "
                "examples."
            )
        replaced = [*changes, *overruling(changes)]
        kept = [word for word in self.composer.overrides if key_of(word) not in replaced]
        run.overrides = [*kept, *(make_override(key, value) for key, value in changes.items())]
        return run

    def place(self, runs: list[RunSpec], parent: Path) -> list[RunSpec]:
        for run in runs:
            run.keeps = "scores" if parent.name == "tuning" else "weights"
        distinct = place(runs, parent)
        reuse_across_metrics(runs, parent)
        return distinct

    def check_plan(self, folder: Path) -> None:
        self.schedule_options.refuse_unknown()
        if not self.config.output_dir:
            refuse_unnamed_reuse(self.base, folder)
        say(describe_device(self.base.config, self.launcher.gpu_on_cluster))

    def describe_cost(self, stages: list[list[RunSpec]]) -> str:
        return describe_cost(stages, self.launcher)

    @contextmanager
    def working_in(self, folder: Path, first: RunSpec) -> Iterator[None]:
        with locked(folder), around_command(self.launcher.callbacks, folder, "multirun"):
            yield

    def train(self, runs: list[RunSpec], title: str) -> None:
        train_all(runs, self.launcher, title)

    def scores_of(self, run: RunSpec) -> np.ndarray:
        checkpoint = load_checkpoint(run.folder.checkpoint)
        scores = checkpoint["other_scores"].get(run.metric.name, checkpoint["scores"])
        return mean_by_group(scores.numpy(), run.data.units)


def _with_experiment_of_study(composer: Composer) -> Composer:
    """Add study.experiment, unless the user names a recipe."""
    experiment = composer.config().study.experiment
    keys = ("model", "dataset", "experiment", "model._target_", "dataset._target_")
    if not experiment or composer.config_name or composer.config_dir or composer.set_by_user(keys):
        return composer
    say(f"No recipe is named, so this study uses experiment={experiment}.")
    return replace(composer, overrides=[*composer.overrides, f"experiment={experiment}"])
