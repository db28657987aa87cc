"""Build a model, dataset, task, optimizer or schedule from its `_target_`.

A target gets the options in its config, and each of the `facts` about the run (`rate`,
`num_classes` and so on) that its signature lists.
"""

import inspect
import pkgutil
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import fields
from functools import partial
from typing import Any

from hydra.utils import instantiate

from early_late.base.errors import UserError, as_user_error, first_line
from early_late.base.files import import_from_working_folder
from early_late.base.randomness import python_and_numpy_kept, seeded
from early_late.config import packaged_options
from early_late.config.messages import unknown_key
from early_late.config.settings import Part

IMPORTED_AT: dict[str, float] = {}  # for each target, when this process began to import it


def find_target(group: str, path: str) -> Callable[..., Any]:
    import_from_working_folder()
    module, opening = path.partition(".")[0], f"Cannot load {group}._target_={path}"
    advice = "\nPut the class or function in a file in the working folder, and write my_file.Name."
    if module == "early_late":  # the path comes from the part's name
        advice = f"\nChoose a {group} from {', '.join(packaged_options(group))}."
    with as_user_error(opening, advice):
        if module == "__main__":  # nor could its code be hashed
            raise ImportError("workers cannot import from a notebook or a running script.")
        if module in sys.stdlib_module_names:
            raise UserError(f"{opening}: {module} is part of Python. Give your file another name.")
        if path not in IMPORTED_AT or module not in sys.modules:
            IMPORTED_AT[path] = time.time()
            # Seeded, so that what a file draws as it loads is the same in every process.
            with python_and_numpy_kept(), seeded(0):
                pkgutil.resolve_name(path)
        target = pkgutil.resolve_name(path)
        if not (inspect.isroutine(target) or inspect.isclass(target)):
            raise TypeError("it is neither a class nor a function.")
    return target


def bind(group: str, path: str, options: dict[str, Any], facts: dict[str, Any]) -> partial:
    """The target with its arguments filled in, ready to call. Nested targets are built here."""
    if unknown := unknown_options(group, path, options):
        raise UserError(unknown_option_message(group, unknown[0]))
    for nested in nested_targets(options):
        find_target(group, nested)
    try:
        bound = instantiate({"_target_": path, **options}, _partial_=True, _convert_="all")
    except Exception as error:  # a nested target may raise anything
        cause = first_line(error.__cause__ or error)
        raise UserError(f"Cannot build an option of the {group}: {cause}") from error
    for key in facts.keys() & inspect.signature(bound.func).parameters.keys():
        bound.keywords.setdefault(key, facts[key])
    return bound


def bind_part(group: str, part: Part, facts: dict[str, Any]) -> partial:
    """Also pass the config fields that the target accepts."""
    bound = bind(group, part.target_path, part.options, facts)
    for key, value in _accepted_fields(group, part).items():
        bound.keywords.setdefault(key, value)
    return bound


def _accepted_fields(group: str, part: Part) -> dict[str, Any]:
    """A null leaves the target's default in place. **kwargs gets what the user has changed."""
    parameters, accepted = parameters_of(group, part), {}
    kwargs = part.arguments() if _takes_any(parameters) else []
    for entry in fields(part):
        key, value = entry.name, getattr(part, entry.name)
        if key in parameters and key not in ("name", "options"):
            if value is not None:
                accepted[key] = value
            elif parameters[key].default is inspect.Parameter.empty:
                accepted[key] = entry.default
        elif key in kwargs and value not in (None, entry.default):
            accepted[key] = value
    return accepted


def parameters_of(group: str, part: Part) -> Mapping[str, inspect.Parameter]:
    return inspect.signature(find_target(group, part.target_path)).parameters


def unused_arguments(group: str, part: Part) -> list[str]:
    """The schema's keys for this kind of part that this target does not take."""
    taken = [*parameters_of(group, part), *_accepted_fields(group, part)]
    return [key for key in part.arguments() if key not in taken]


def unknown_options(group: str, path: str, options: dict[str, Any]) -> list[str]:
    parameters = inspect.signature(find_target(group, path)).parameters
    return [] if _takes_any(parameters) else [key for key in options if key not in parameters]


def unknown_option_message(group: str, key: str) -> str:
    return unknown_key(f"{group}.{key}", f"This {group} takes no such argument.")


def nested_targets(value: Any) -> Iterator[str]:
    if isinstance(value, dict):
        if "_target_" in value:
            yield value["_target_"]
        value = list(value.values())
    if isinstance(value, list):
        for item in value:
            yield from nested_targets(item)


def _takes_any(parameters: Mapping[str, inspect.Parameter]) -> bool:
    return any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
