"""How the schema says what a key means, what it must be, and how it is used."""

import copy
import math
from collections.abc import Callable, Iterator
from dataclasses import Field, dataclass, field, fields, is_dataclass
from functools import partial
from typing import Any, Literal

from early_late.base.errors import UserError

MISSING: Any = "???"  # OmegaConf's mark for a value that a file or the command line must give


@dataclass(frozen=True)
class Rule:
    description: str  # completes "KEY must be ..."
    holds: Callable[[Any], bool]


def between(low: int, high: int) -> Rule:
    return Rule(f"from {low:,} to {high:,}", lambda value: low <= value <= high)


def one_of(*choices: Any) -> Rule:
    return Rule(f"one of {', '.join(map(str, choices))}", lambda value: value in choices)


POSITIVE = Rule("above 0", lambda value: 0 < value < math.inf)
NOT_NEGATIVE = Rule("0 or more", lambda value: 0 <= value < math.inf)
BELOW_ONE = Rule("at least 0 and below 1", lambda value: 0 <= value < 1)
UP_TO_ONE = Rule("above 0 and at most 1", lambda value: 0 < value <= 1)
FRACTION = Rule("between 0 and 1", lambda value: 0 < value < 1)


def setting(
    default: Any,
    meaning: str,
    rule: Rule | None = None,
    *,
    argument: bool = False,
    in_identity: bool = True,
    text: Literal["path", "name", "names"] | None = None,
) -> Any:
    """A field of the schema.

    Args:
        meaning: for --help and docs/keys.md, which scripts/write_keys.py writes.
        rule: what the value, or each item of a list, must be. Null always passes.
        argument: whether the key is there only to be passed to its part's `_target_`.
        in_identity: false where the key decides no result, or another entry records its effect.
        text: for the user's own words, which need no quotes on the command line.
    """
    usage = {"argument": argument, "in_identity": in_identity, "text": text}
    metadata = {"meaning": meaning, "rule": rule, **usage}
    if isinstance(default, list | dict):
        return field(default_factory=lambda: copy.copy(default), metadata=metadata)
    return field(default=default, metadata=metadata)


argument = partial(setting, argument=True)


@dataclass
class Part:
    """A section that names a function or class to build, which parts.py does."""

    name: str = setting(MISSING, "Set by the group.")
    _target_: str | None = setting(None, "Your own class or function.")
    options: dict[str, Any] = field(default_factory=dict)  # the keys that the schema lacks
    OUR_TARGET = ""  # the pattern of the path that stands in for a null `_target_`

    @property
    def target_path(self) -> str:
        return self._target_ or self.OUR_TARGET.format(name=self.name, Name=self.name.capitalize())

    def arguments(self) -> list[str]:
        return [entry.name for entry in fields(self) if entry.metadata.get("argument")]


def walk(section: Any, prefix: str = "") -> Iterator[tuple[str, Field, Any]]:
    """The full key, the field and the section of every setting."""
    for entry in fields(section):
        value = getattr(section, entry.name)
        if is_dataclass(value):
            yield from walk(value, f"{prefix}{entry.name}.")
        else:
            yield f"{prefix}{entry.name}", entry, section


def check_rules(config: Any) -> None:
    for key, entry, section in walk(config):
        rule, value = entry.metadata.get("rule"), getattr(section, entry.name)
        for item in value if isinstance(value, list) else [value]:
            if rule and item is not None and not rule.holds(item):
                raise UserError(f"{key} must be {rule.description}, not {item}.")
