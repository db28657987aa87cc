"""From a model's config to a module that fits the dataset."""

import inspect
import os
import types
import typing
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

from early_late.base.errors import UserError, as_user_error
from early_late.base.randomness import Stream, derive, seeded
from early_late.config.parts import bind, find_target

RESERVED = ("_target_", "label", "checkpoint")  # the other keys are the target's arguments
MAX_TENSORS = 50_000
BYTES_PER_TRAINED_VALUE = 16  # the weight, its gradient and Adam's two moments


def label_of(config: dict[str, Any]) -> str:
    return str(config.get("label") or config.get("name") or config["_target_"].split(".")[-1])


def call(model: nn.Module, inputs: Any) -> Any:
    return model(**inputs) if isinstance(inputs, dict) else model(inputs)


def build_model(
    config: dict[str, Any], facts: dict[str, Any], seed: int, example: Any = None
) -> nn.Module:
    """`example` is a batch of inputs, from which lazy layers take their sizes."""
    path, label = config["_target_"], label_of(config)
    target = find_target("model", path)
    if inspect.isclass(target) and not issubclass(target, nn.Module):
        raise UserError(f"model._target_={path} is no torch module, nor a function that makes one.")
    options = {key: value for key, value in config.items() if key not in RESERVED}
    if path.startswith("early_late."):
        _check_types(target, options)
    parameters = inspect.signature(target).parameters.values()
    missing = {p.name for p in parameters if p.default is p.empty} - facts.keys() - options.keys()
    if missing & {"in_channels", "in_chans", "image_size", "img_size"}:
        raise UserError(f"{label} takes images. For rows use model=mlp, and for text gpt_micro.")
    if missing & {"vocab_size", "context"}:
        raise UserError(f"{label} takes token ids. Use dataset=text, or another model.")
    with as_user_error(f"Cannot build {label}"), seeded(derive(seed, Stream.WEIGHTS)), size_limit():
        model = bind("model", path, options, facts)()
        if not isinstance(model, nn.Module):
            raise TypeError(f"it gave a {type(model).__name__}, not a torch module")
        if example is not None and any(map(nn.parameter.is_lazy, model.parameters())):
            call(model.eval(), example)
    # Weights that were saved in 16 bits would round most small updates away.
    return model.float().train()


def _check_types(target: Callable[..., Any], options: dict[str, Any]) -> None:
    hints = typing.get_type_hints(target.__init__ if inspect.isclass(target) else target)
    for key in options.keys() & hints.keys():
        hint = hints[key]
        allowed = typing.get_args(hint) if isinstance(hint, types.UnionType) else [hint]
        if type(options[key]) not in [typing.get_origin(kind) or kind for kind in allowed]:
            name = getattr(hint, "__name__", hint)
            raise UserError(f"model.{key} must be of type {name}, not {options[key]!r}.")


def memory_bytes() -> int:
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")


@contextmanager
def size_limit() -> Iterator[None]:
    """A layer registers a parameter before it fills it, so the refusal costs no memory."""
    tensors = values = 0
    max_values = memory_bytes() // BYTES_PER_TRAINED_VALUE

    def count(module: nn.Module, name: str, parameter: nn.Parameter) -> None:
        nonlocal tensors, values
        tensors += 1
        if not (nn.parameter.is_lazy(parameter) or parameter.is_meta):
            values += parameter.numel()
        if tensors > MAX_TENSORS:
            raise ValueError(f"it has over {MAX_TENSORS:,} parameter tensors. Use fewer layers.")
        if values > max_values:
            raise ValueError(
                f"it has over {max_values / 1e9:.1f} billion parameters, too many to train in this "
                "machine's memory. Use a smaller model or dataset.image_size."
            )

    hook = nn.modules.module.register_module_parameter_registration_hook(count)
    try:
        yield
    finally:
        hook.remove()
