"""An arm is one setting of a study, run with many seeds. The user's recipe makes the arms."""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from early_late.base.errors import UserError
from early_late.base.files import make_folder
from early_late.config.compose import Composer, output_dir_of
from early_late.config.overrides import key_of, make_override
from early_late.config.schema import overruling
from early_late.launch.callbacks import around_command
from early_late.launch.launcher import choose_launcher
from early_late.launch.supervisor import train_all
from early_late.store.folder import locked
from early_late.training.prepare import prepare
from early_late.training.prepare_parts import ScheduleOptions
from early_late.training.spec import RunSpec

Settings = dict[str, Any]  # by config key or group


@dataclass
class Arm:
    settings: Settings  # what sets it apart from the user's command
    prepare: Callable[[Settings], RunSpec]

    @cached_property
    def run(self) -> RunSpec:
        return self.prepare(self.settings)

    @cached_property
    def validation_run(self) -> RunSpec:
        return self.prepare(self.settings | {"dataset.evaluate_on": "validation"})


class Recipe:
    """The config that all arms of a sweep or a diagnosis share, and the launcher that runs them."""

    def __init__(self, composer: Composer) -> None:
        self.composer, self.config = composer, composer.config()
        self.config.output_dir = output_dir_of(composer.raw, "sweep")
        self.launcher = choose_launcher(composer.raw)
        plain = composer.config({"schedule": "none"})
        self.schedule_options = ScheduleOptions()
        self.schedule_options.keep_known(plain)
        self.base = prepare(plain, self.launcher.gpu_on_cluster)  # without dropout

    def arm(self, settings: Settings) -> Arm:
        return Arm(settings, self._prepare)

    def notes_on_unused(self, keys: Collection[str], reason: str) -> list[str]:
        """A config that serves many commands may set what one of them varies. That is no error."""
        return [
            f"Your config's {key}={value} is not used: {reason}"
            for key, value in self.composer.set_by_user(keys).items()
            if value is not None
        ]

    def train(self, runs: list[RunSpec], title: str) -> None:
        train_all(runs, self.launcher, title)

    @contextmanager
    def working_in(self, folder: Path) -> Iterator[None]:
        """Hold the folder's lock, and fire the user's callbacks before and after."""
        make_folder(folder)
        with locked(folder), around_command(self.launcher.callbacks, folder, "multirun"):
            yield

    def _prepare(self, settings: Settings) -> RunSpec:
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
