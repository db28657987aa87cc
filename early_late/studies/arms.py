"""An arm is one setting of a study, run with many seeds."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Protocol

from early_late.config.schema import CommandConfig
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


class Recipe(Protocol):
    """The user's command, from which a study's arms are made. See cli/recipe.py."""

    config: CommandConfig
    base: RunSpec  # without dropout
    typed_keys: set[str]

    def arm(self, settings: Settings) -> Arm: ...

    def set_in_files(self, keys: Iterable[str]) -> Settings:
        """Those of the keys that the user's own YAML files change."""


def notes_on_files(recipe: Recipe, keys: set[str], reason: str) -> list[str]:
    """A file that serves many commands may well set what one of them varies. That is no error."""
    values = recipe.set_in_files(keys)
    return [f"Your config's {key}={values[key]} is not used: {reason}" for key in sorted(values)]
