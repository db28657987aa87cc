"""What `sweep` and `diagnose` share: the user's command as a source of arms, and their folder."""

from collections.abc import Iterator
from contextlib import contextmanager

from early_late.base.files import make_folder
from early_late.config.compose import Composer, output_dir_of
from early_late.config.overrides import key_of, make_override
from early_late.config.schema import CommandConfig
from early_late.launch.callbacks import around_command
from early_late.launch.launcher import choose_launcher
from early_late.launch.supervisor import train_all
from early_late.store.folder import locked
from early_late.studies.arms import Arm, Settings
from early_late.studies.folder import StudyFolder
from early_late.training.prepare import prepare
from early_late.training.prepare_parts import ScheduleOptions
from early_late.training.spec import RunSpec


class CommandRecipe:
    def __init__(self, composer: Composer, config: CommandConfig) -> None:
        self.composer, self.config = composer, config
        self.typed_keys, self.set_in_files = composer.typed_keys, composer.set_in_files
        config.output_dir = output_dir_of(composer.raw, "sweep")
        self.launcher = choose_launcher(composer.raw)
        plain = composer.config({"schedule": "none"})
        self.schedule_options = ScheduleOptions()
        self.schedule_options.keep_known(plain)
        self.base = prepare(plain, self.typed_keys, self.launcher.gpu_on_cluster)

    def arm(self, settings: Settings) -> Arm:
        return Arm(settings, self._prepare)

    def train(self, runs: list[RunSpec], title: str) -> None:
        train_all(runs, self.launcher, title)

    @contextmanager
    def working_in(self, folder: StudyFolder) -> Iterator[None]:
        make_folder(folder.path)
        with locked(folder.path), around_command(self.launcher.callbacks, folder.path, "multirun"):
            folder.claim()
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
        run = prepare(config, settings)
        kept = [override for override in self.composer.overrides if key_of(override) not in changes]
        run.overrides = [*kept, *(make_override(key, value) for key, value in changes.items())]
        return run
