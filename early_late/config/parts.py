"""Build a model, dataset, task, optimizer or schedule from its `_target_`.

A target gets the options in its config, and each of the `facts` about the run (`rate`,
`num_classes` and so on) that its signature lists.
"""

import difflib
import inspect
import pkgutil
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import fields
from functools import partial
from importlib import import_module
from typing import Any

from hydra.utils import instantiate

from early_late.base.errors import UserError, first_line
from early_late.base.files import import_from_working_folder
from early_late.base.randomness import python_and_numpy_kept, seeded
from early_late.config import packaged_options
from early_late.config.schema import Config, flatten
from early_late.config.settings import Part

IMPORTED_AT: dict[str, float] = {}  # for each target, when this process began to import it


def bind(group: str, path: str, options: dict[str, Any], facts: dict[str, Any]) -> partial:
    """The target with its arguments filled in, ready to call. Nested targets are built here."""
    signature = inspect.signature(find_target(group, path))
    if unknown := unknown_options(group, path, options):
        raise UserError(unknown_option_message(group, unknown[0]))
    for nested in nested_targets(options):
        find_target(group, nested)
    try:
        bound = instantiate({"_target_": path, **options}, _partial_=True, _convert_="all")
    except Exception as error:  # a nested target may raise anything
        cause = first_line(error.__cause__ or error)
        raise UserError(f"Cannot build an option of the {group}: {cause}") from error
    for key in facts.keys() & signature.parameters.keys():
        bound.keywords.setdefault(key, facts[key])
    return bound


def unknown_options(group: str, path: str, options: dict[str, Any]) -> list[str]:
    parameters = inspect.signature(find_target(group, path)).parameters
    return [] if _takes_any(parameters) else [key for key in options if key not in parameters]


def unknown_option_message(group: str, key: str) -> str:
    known = [name for name in flatten(Config().as_tree()) if name.startswith(f"{group}.")]
    close = difflib.get_close_matches(f"{group}.{key}", known, n=1, cutoff=0.85)
    hint = f"Did you mean {close[0]}?" if close else f"This {group} takes no such argument."
    return f"Unknown key {group}.{key}. {hint}"


def bind_part(group: str, part: Part, facts: dict[str, Any]) -> partial:
    """The part's own settings are on offer too. A null leaves the target's default in place."""
    parameters = parameters_of(group, part)
    settings = {}
    for entry in fields(part):
        value = getattr(part, entry.name)
        if entry.name in parameters and entry.name not in ("name", "options"):
            if value is not None:
                settings[entry.name] = value
            elif parameters[entry.name].default is inspect.Parameter.empty:
                settings[entry.name] = entry.default
    bound = bind(group, part.target_path, part.options, settings | facts)
    bound.keywords.update({key: getattr(part, key) for key in _passed_as_kwargs(group, part)})
    return bound


def parameters_of(group: str, part: Part) -> dict[str, inspect.Parameter]:
    if part._target_ is None:
        module, _, name = part.target_path.rpartition(".")
        try:
            getattr(import_module(module), name)
        except (ImportError, AttributeError):
            options = ", ".join(packaged_options(group))
            raise UserError(
                f"{group}.name={part.name} is unknown. Use one of {options}, or give a _target_."
            ) from None
    return dict(inspect.signature(find_target(group, part.target_path)).parameters)


def unused_arguments(group: str, part: Part) -> list[str]:
    """The schema's keys for this kind of part that this target does not take."""
    parameters = parameters_of(group, part)
    arguments = [entry.name for entry in fields(part) if entry.metadata.get("argument")]
    taken = [*parameters, *_passed_as_kwargs(group, part)]
    return [key for key in arguments if key not in taken]


def find_target(group: str, path: str) -> Callable[..., Any]:
    import_from_working_folder()
    if path.partition(".")[0] in sys.stdlib_module_names:
        raise UserError(f"{group}._target_={path} is part of Python. Give your file another name.")
    try:
        target = _imported(path)
    except Exception as error:  # the user's file may raise anything
        raise UserError(
            f"Cannot load {group}._target_={path}: {first_line(error)}. It must name a class or "
            "function, as my_file.Name does for my_file.py in the working folder."
        ) from error
    if not (inspect.isroutine(target) or inspect.isclass(target)):
        raise UserError(f"{group}._target_={path} is neither a class nor a function.")
    return target


def _imported(path: str) -> Any:
    if path in IMPORTED_AT and path.partition(".")[0] in sys.modules:
        return pkgutil.resolve_name(path)
    IMPORTED_AT[path] = time.time()
    # Seeded, so that what a file draws as it loads is the same in every process.
    with python_and_numpy_kept(), seeded(0):
        return pkgutil.resolve_name(path)


def nested_targets(value: Any) -> Iterator[str]:
    if isinstance(value, dict):
        if "_target_" in value:
            yield value["_target_"]
        value = list(value.values())
    if isinstance(value, list):
        for item in value:
            yield from nested_targets(item)


def _passed_as_kwargs(group: str, part: Part) -> list[str]:
    """A target with **kwargs gets the arguments that the user has set, listed or not."""
    if not _takes_any(parameters_of(group, part)):
        return []
    arguments = [entry for entry in fields(part) if entry.metadata.get("argument")]
    return [
        entry.name for entry in arguments if getattr(part, entry.name) not in (None, entry.default)
    ]


def _takes_any(parameters: Mapping[str, inspect.Parameter]) -> bool:
    return any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
