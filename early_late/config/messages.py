"""Hydra's and OmegaConf's errors, as one line that names the cause and the fix."""

import difflib
import re
from collections.abc import Iterator
from contextlib import contextmanager

import yaml
from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from omegaconf.errors import ConfigKeyError, MissingMandatoryValue, OmegaConfBaseException

from early_late.base.errors import UserError, first_line
from early_late.config import GROUPS
from early_late.config.schema import CommandConfig, flatten


@contextmanager
def plain_errors() -> Iterator[None]:
    try:
        yield
    except (HydraException, OmegaConfBaseException, yaml.YAMLError, ValueError) as error:
        raise UserError(_explain(error)) from error


def unsupported_sweeper(name: str) -> str:
    return (
        f"The sweeper {name} is not supported: only Hydra's basic one works here. Remove the "
        "choice of hydra/sweeper, and list the values, as in dropout.rate=0.1,0.2."
    )


def _explain(error: BaseException) -> str:
    if isinstance(error, OverrideParseException):
        return (
            f"Cannot read {error.override!r}. Write key=value, and put a value with special "
            "characters in quotes: \"key='a value'\"."
        )
    if isinstance(error, MissingConfigException) and error.options:
        group, _, option = (error.missing_cfg_file or "").rpartition("/")
        if group == "hydra/sweeper":
            return unsupported_sweeper(option)
        return f"{group}={option} is unknown. Use one of {', '.join(error.options)}."
    if "Ambiguous value" in str(error):
        return (
            f"{first_line(error)}: a comma makes a list of runs. For that, use `train -m`; "
            "for a decimal number, use a point."
        )
    if "Config group override must be a string" in str(error):
        return f"{first_line(error)}. For no dropout, write schedule=none."
    behind = error.__cause__ or error.__context__
    cause = behind if behind and getattr(behind, "full_key", None) else error
    key = getattr(cause, "full_key", None) or ""
    if isinstance(cause, MissingMandatoryValue):
        group = key.removesuffix(".name")
        chosen = group if group in GROUPS and group != "model" else key
        return f"{key} has no value. Set it with {chosen}=..."
    if isinstance(cause, ConfigKeyError | AttributeError) and key:
        return _unknown_key(key)
    if "is not a subclass of" in str(cause):
        if re.search("subclass of (Dropout|Augment|Probe)Config", str(cause)):
            return "That key is a section. Name a key inside it, as in dropout.rate=0.2."
        return (
            f"{first_line(cause)}. In YAML, choose a group in the defaults list, "
            "as in `- override /schedule: late`."
        )
    detail = (
        " ".join(str(cause).split()) if isinstance(cause, yaml.YAMLError) else first_line(cause)
    )
    return f"Bad value for {key}: {detail}." if key else detail


def _unknown_key(key: str) -> str:
    if key.startswith("model."):
        return f"This model's config has no {key}. If the model takes it, write +{key}=..."
    known = list(flatten(CommandConfig().as_tree()))
    if key in known:
        return f"In a group's YAML file, write {key} as nested keys, one to a line."
    close = [name for name in known if name.endswith(f".{key}")]
    close = close or difflib.get_close_matches(key, known, n=1)
    hint = f"Did you mean {close[0]}?" if close else "`--cfg job` lists the keys."
    return f"Unknown key {key}. {hint}"
