"""From a model's config to a module that fits the dataset."""

import inspect
import io
import logging
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr
from typing import Any

from torch import nn

from early_late.base.errors import UserError, as_user_error
from early_late.base.randomness import Stream, derive, seeded
from early_late.config.parts import bind, find_target
from early_late.config.schema import Config
from early_late.dropout.sites import find_sites, mark_included_rates

RESERVED = ("_target_", "label", "checkpoint")  # the other keys are the target's arguments
MAX_TENSORS = 50_000
BYTES_PER_TRAINED_VALUE = 16  # the weight, its gradient and Adam's two moments

_built_before: set[str] = set()  # targets


def label_of(config: dict[str, Any]) -> str:
    return str(config.get("label") or config.get("name") or config["_target_"].split(".")[-1])


def call(model: nn.Module, inputs: Any) -> Any:
    return model(**inputs) if isinstance(inputs, dict) else model(inputs)


def build_model(config: Config, facts: dict[str, Any], example: Any = None) -> nn.Module:
    """The model, with every drop rate at zero. Lazy layers take their sizes from `example`."""
    path, label = config.model["_target_"], label_of(config.model)
    facts, seed = facts | {"dropout_kind": config.dropout_kind}, config.seed
    options = {key: value for key, value in config.model.items() if key not in RESERVED}
    if path.startswith("early_late.") and type(options.get("pretrained", False)) is not bool:
        raise UserError("model.pretrained must be true or false.")
    parameters = inspect.signature(find_target("model", path)).parameters.values()
    missing = {p.name for p in parameters if p.default is p.empty} - facts.keys() - options.keys()
    if missing & {"in_channels", "image_size"}:
        raise UserError(f"{label} takes images. For rows use model=mlp, and for text gpt_micro.")
    if missing & {"vocab_size", "context"}:
        raise UserError(f"{label} takes token ids. Use dataset=text, or another model.")
    hint = f"\nIts options are model.{', model.'.join(options)}." if options else ""
    explained = as_user_error(f"Cannot build {label}", hint)
    with explained, _quiet_if_repeated(path), seeded(derive(seed, Stream.WEIGHTS)), size_limit():
        model = bind("model", path, options, facts)()
        if not isinstance(model, nn.Module):
            raise TypeError(f"it gave a {type(model).__name__}, not a torch module")
        if example is not None and any(map(nn.parameter.is_lazy, model.parameters())):
            call(model.eval(), example)
    # Also without dropout: a rate that only dropout.include makes known must be zero there too.
    mark_included_rates(model, config.dropout.kind, config.dropout.include)
    for site in find_sites(model):
        site.set_rate(0.0)
    # Weights that were saved in 16 bits would round most small updates away.
    return model.float().train()


@contextmanager
def _quiet_if_repeated(target: str) -> Iterator[None]:
    """A command builds its model many times, and Transformers would report on each of them."""
    with ExitStack() as quiet:
        if target in _built_before:
            quiet.callback(logging.disable, logging.root.manager.disable)
            logging.disable(logging.WARNING)
            quiet.enter_context(redirect_stderr(io.StringIO()))  # where progress bars go
        yield
    _built_before.add(target)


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

    with nn.modules.module.register_module_parameter_registration_hook(count):
        yield
