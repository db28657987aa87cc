"""From overrides and YAML files to a checked, typed config, through Hydra."""

import copy
import math
import re
import tempfile
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from itertools import islice, product
from pathlib import Path
from typing import Any, cast
from unittest.mock import patch

import hydra
from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override
from omegaconf import DictConfig, OmegaConf

from early_late.base.errors import UserError
from early_late.config import CONF, GROUPS, WITH_CUSTOM, packaged_options, user_files
from early_late.config.adapted import adapted_defaults
from early_late.config.messages import UNSUPPORTED, plain_errors
from early_late.config.overrides import key_of, make_override
from early_late.config.schema import (
    COMMAND_KEYS,
    MAX_RUNS,
    MISSING,
    PARTS,
    CommandConfig,
    flatten,
    overruling,
)

# Without its types, so that a part's YAML file may add options. typed_config checks the types.
ConfigStore.instance().store(name="schema", node=CommandConfig().as_tree())
TYPED_SCHEMA = OmegaConf.structured(CommandConfig)  # a copy takes a fifth as long as a new one
# Setting one of these changes which YAML files and defaults apply.
COMPOSED_KEYS = (*GROUPS, "model.name", "model.pretrained")
SCHEDULE_KEYS = ("schedule", "schedule.name", "schedule._target_")  # each chooses the schedule
# These always exist, so Hydra would refuse the plus sign that its users add by habit.
NEEDLESS_PLUS = r"^\+(?=experiment=|study=|task=|\w+\._target_=)"


@dataclass
class Composer:
    """One command line. Studies ask it for the config again, with each arm's settings."""

    overrides: list[str]
    config_dir: Path | None = None
    config_name: str | None = None
    upgrade: Callable[[dict], dict] = dict  # for a config.yaml that an earlier release stored
    _variants: dict[tuple[str, ...], "Composer"] = field(default_factory=dict, init=False)

    @cached_property
    def raw(self) -> DictConfig:
        """The config as Hydra composes it, with its own settings under `hydra`."""
        with self._initialized() as (name, overrides):
            raw = hydra.compose(name, overrides, return_hydra_config=True)
            defaults = adapted_defaults(raw)
            if not defaults:
                return raw
            store = ConfigStore.instance().store
            store("defaults", defaults, "adapted", package="_global_", replace=True)
            return hydra.compose(name, [*overrides, "adapted=defaults"], return_hydra_config=True)

    def config(self, settings: dict[str, Any] | None = None) -> CommandConfig:
        return self._with(dict(settings)) if settings else copy.deepcopy(self._plain)

    @cached_property
    def _plain(self) -> CommandConfig:
        return self._with({})

    def _with(self, settings: dict[str, Any]) -> CommandConfig:
        """Only a setting that chooses other YAML files makes Hydra compose again."""
        chosen = [key for key in settings if key in COMPOSED_KEYS or key.endswith("._target_")]
        raw = self._choosing({key: settings.pop(key) for key in chosen}).raw
        settings = dict.fromkeys(overruling(self._overridden) + overruling(settings)) | settings
        raw = copy.deepcopy(raw)
        with plain_errors():
            for key, value in settings.items():
                OmegaConf.update(raw, key, value, merge=False, force_add=True)
        return typed_config(raw)

    def set_by_user(self, keys: Collection[str]) -> dict[str, Any]:
        """Those of the keys or groups that an override sets or a user's file changes, with values.

        A file that repeats a default changes nothing, since a run's config.yaml lists every key.
        """
        values = {key: self._value_of(key) for key in keys if self._is_set(key)}
        if "schedule" in keys and any(map(self._is_set, SCHEDULE_KEYS)):
            values["schedule"] = self.config().schedule.name
        return values

    def keys_following_seed(self) -> list[str]:
        """A run's keys that change with its seed, as after dataset.split_seed=${seed}."""
        own = flatten(self._plain.as_tree())
        other = flatten(self.config({"seed": self._plain.seed + 1}).as_tree())
        changed = [key for key in own if repr(own[key]) != repr(other[key])]
        return [key for key in changed if key not in ("seed", *COMMAND_KEYS)]

    def swept_in_files(self) -> list[str]:
        """The sweeps under hydra.sweeper.params, as overrides. A real override wins over one."""
        params = self.raw.hydra.sweeper.get("params") or {}
        return [f"{key}={params[key]}" for key in params if key_of(key) not in self._overridden]

    def expand(self, overrides: list[str]) -> list[list[str]]:
        """The overrides of each job of a multirun: every combination, in Hydra's order."""
        choices: dict[str, list[str]] = {}
        with self._initialized():
            parser = OverridesParser.create(GlobalHydra.instance().config_loader())
            for override in parser.parse_overrides(overrides):
                key = override.get_key_element()
                # As in Hydra, the last override of a key wins, whereas `train` would merge dicts.
                if any(choice.startswith(f"{key}={{") for choice in choices.get(key, [])):
                    raise UserError(
                        f"{key} is given twice, and under -m its first dict would be lost. "
                        "Name each key in full, as in dropout.rate=0.2,0.3."
                    )
                choices[key] = [f"{key}={value}" for value in _values_of(override)]
        if not 0 < math.prod(map(len, choices.values())) <= MAX_RUNS:
            raise UserError(f"A multirun takes 1 to {MAX_RUNS:,} runs. Change the swept values.")
        return [list(job) for job in product(*choices.values())]

    @contextmanager
    def hydra_arguments(self) -> Iterator[tuple[Path, str, list[str]]]:
        """The config folder, primary config and overrides to give to Hydra."""
        overrides = [re.sub(NEEDLESS_PLUS, "", override) for override in self.overrides]
        # In a grid over schedules, an option exists only for some of them.
        overrides = [re.sub(r"^\+?(?=schedule\.)", "++", override) for override in overrides]
        for group in WITH_CUSTOM:
            if f"{group}._target_" in self._overridden and group not in self._overridden:
                overrides.insert(0, f"{group}=custom")
        with plain_errors():
            if self.config_dir is None and self.config_name in (None, "config"):
                yield CONF, "config", overrides
                return
            folder = (self.config_dir or Path()).expanduser().resolve()
            primary = self.upgrade(user_files.read_primary(folder, self.config_name))
            with tempfile.TemporaryDirectory() as staging:
                user_files.stage(folder, primary, Path(staging), set(map(key_of, overrides)))
                search = make_override("hydra.searchpath", [f"file://{CONF}", f"file://{folder}"])
                yield Path(staging), "primary", [*overrides, search]

    @contextmanager
    def _initialized(self) -> Iterator[tuple[str, list[str]]]:
        with (
            self.hydra_arguments() as (folder, name, overrides),
            patch.object(GlobalHydra.instance(), "hydra", None),  # the caller's own, if it has one
            hydra.initialize_config_dir(str(folder), job_name="train"),
        ):
            yield name, overrides

    def _choosing(self, choices: dict[str, Any]) -> "Composer":
        """The same command with these group options or targets."""
        if not choices:
            return self
        replaced = [*choices, *SCHEDULE_KEYS] if "schedule" in choices else choices
        kept = [override for override in self.overrides if key_of(override) not in replaced]
        # The plus signs let a study vary an option that a model's YAML file does not list.
        keys = {key: f"++{key}" if key.startswith("model.") else key for key in choices}
        overrides = (*kept, *(make_override(keys[key], value) for key, value in choices.items()))
        if overrides not in self._variants:
            self._variants[overrides] = replace(self, overrides=list(overrides))
        return self._variants[overrides]

    def _is_set(self, key: str) -> bool:
        return key in self._overridden or self._value_of(key) != self._packaged._value_of(key)

    def _value_of(self, key: str) -> Any:
        if key == "schedule":  # a user's file may hold one of our schedules
            key = "schedule.name"
        where = f"hydra.runtime.choices.{key}" if key in GROUPS else key
        return OmegaConf.select(self.raw, where, throw_on_resolution_failure=False)

    @property
    def _overridden(self) -> set[str]:
        return {key_of(override) for override in self.overrides}

    @cached_property
    def _packaged(self) -> "Composer":
        """The config without the user's files: the same options of each group but `schedule`."""
        if self.config_dir is None and self.config_name is None:
            return self
        choices = self.raw.hydra.runtime.choices
        groups = [group for group in GROUPS if choices.get(group) in packaged_options(group)]
        return Composer([f"{group}={choices[group]}" for group in groups if group != "schedule"])


def _values_of(override: Override) -> list[str]:
    if not override.is_sweep_override():
        return [override.get_value_element_as_str()]
    if not override.is_discrete_sweep():
        raise UserError(f"{override.input_line} {UNSUPPORTED}")
    return list(islice(override.sweep_string_iterator(), MAX_RUNS + 1))  # a range may be huge


def typed_config(raw: DictConfig) -> CommandConfig:
    if raw.hydra.job.chdir:
        raise UserError("Runs find their folders without hydra.job.chdir. Remove that setting.")
    with plain_errors():
        if raw.get("study") is not None and OmegaConf.is_missing(raw.study, "name"):
            raw.study.name = raw.hydra.runtime.choices.get("study", "study")
        values: dict[str, Any] = {}
        for key in (str(key) for key in raw if key != "hydra"):
            node = raw[key]
            is_section = OmegaConf.is_config(node)
            values[key] = OmegaConf.to_container(node, resolve=True) if is_section else node
        for group in PARTS:
            if isinstance(values.get(group), dict):  # the schema will refuse anything else
                _sort_options(group, values[group], raw.hydra.runtime.choices.get(group))
        # Merging into a fresh schema also refuses the keys that a plus sign let through.
        merged = OmegaConf.unsafe_merge(copy.deepcopy(TYPED_SCHEMA), values)
        config = cast(CommandConfig, OmegaConf.to_object(merged))
    config.check()
    return config


def _sort_options(group: str, section: dict[str, Any], chosen: str | None) -> None:
    """Name a part, and move the keys that the schema lacks into its `options`."""
    section["name"] = _name_of_part(section, chosen, packaged_options(group))
    known = {entry.name for entry in fields(getattr(CommandConfig(), group))} - {"options"}
    section["options"] = {key: section.pop(key) for key in list(section) if key not in known}


def _name_of_part(section: dict[str, Any], chosen: str | None, packaged: list[str]) -> Any:
    """`chosen` is the YAML file that the section came from."""
    target, name = section.get("_target_"), section.get("name", MISSING)
    if not target:
        return chosen if name == MISSING and chosen else name
    if name and name != MISSING and name not in packaged:  # the user named it
        return name
    if chosen and chosen not in packaged:  # the user's own file
        return chosen
    function = str(target).rpartition(".")[2]
    # `load` says nothing, and `early` would pass for ours.
    return target if function in (*packaged, "load") else function


def check_sweeper(raw: DictConfig) -> None:
    name = raw.hydra.sweeper._target_.rpartition(".")[2]
    if name != "BasicSweeper":
        raise UserError(f"The sweeper {name} {UNSUPPORTED}")


def output_dir_of(raw: DictConfig, mode: str) -> str | None:
    """`output_dir`, or Hydra's own key for the folder where the user has set it."""
    unresolved = cast(dict, OmegaConf.to_container(raw.hydra[mode]))["dir"]
    if raw.output_dir or unresolved.endswith("/${now:%Y-%m-%d}/${now:%H-%M-%S}"):  # Hydra's default
        return raw.output_dir
    with plain_errors():
        return raw.hydra[mode].dir
