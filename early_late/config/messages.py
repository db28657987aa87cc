"""Hydra's and OmegaConf's errors, as one line that names the cause and the fix."""

import difflib
from collections.abc import Iterator
from contextlib import contextmanager

import yaml
from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from omegaconf.errors import ConfigKeyError, MissingMandatoryValue, OmegaConfBaseException

from early_late.base.errors import UserError, first_line
from early_late.config.schema import CommandConfig, flatten

UNSUPPORTED = "is not supported. Use Hydra's basic sweeper, with values as in a,b,c or range(a,b)."
ADVICE = {  # by a phrase of the error
    "Ambiguous value": "A list of runs needs `train -m`. For a decimal number, use a point.",
    "Config group override must be a string": "For no dropout, write schedule=none.",
    "is not a subclass of": "Name a key inside the section, as in dropout.rate=0.2. An experiment "
    "chooses a group in its defaults list, as in `- override /schedule: late`.",
}


@contextmanager
def plain_errors() -> Iterator[None]:
    try:
        yield
    except (HydraException, OmegaConfBaseException, yaml.YAMLError, ValueError) as error:
        raise UserError(_explain(error)) from error


def _explain(error: BaseException) -> str:
    if isinstance(error, OverrideParseException):
        return f"Cannot read {error.override!r}. Write key=value, or \"key='a quoted value'\"."
    if isinstance(error, MissingConfigException) and error.options:
        group, _, option = (error.missing_cfg_file or "").rpartition("/")
        if group == "hydra/sweeper":
            return f"The sweeper {option} {UNSUPPORTED}"
        return f"{group}={option} is unknown. Use one of {', '.join(error.options)}."
    behind = error.__cause__ or error.__context__
    if behind and getattr(behind, "full_key", None):  # OmegaConf's error, which Hydra has wrapped
        error = behind
    key = getattr(error, "full_key", None)
    if isinstance(error, MissingMandatoryValue):
        return f"{key} has no value. Set it, or choose another option of its group."
    if isinstance(error, ConfigKeyError | AttributeError) and key:
        return unknown_key(key, "`--cfg job` lists the keys. A new option needs a plus sign.")
    for phrase, advice in ADVICE.items():
        if phrase in str(error):
            return f"{first_line(error)}\n{advice}"
    return f"Bad value for {key}: {first_line(error)}." if key else first_line(error)


def unknown_key(key: str, advice: str) -> str:
    """Suggest a similar key, or else give the advice."""
    known = flatten(CommandConfig().as_tree())
    if key in known:
        return f"In a group's YAML file, write {key} as nested keys, one to a line."
    close = [name for name in known if name.endswith(f".{key}")]
    close += difflib.get_close_matches(key, known, n=1, cutoff=0.85)
    return f"Unknown key {key}. " + (f"Did you mean {close[0]}?" if close else advice)
