"""A run's model, with every drop rate at zero and the scheduled ones in hand."""

from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from torch import nn

from early_late.base.errors import UserError, listed
from early_late.config.schema import Config
from early_late.data.run_data import Data
from early_late.data.splits import Inputs
from early_late.dropout.head import weight_layers
from early_late.dropout.layers import Dropout
from early_late.dropout.sites import Site, name_matches, select_sites
from early_late.models.build import build_model, call
from early_late.models.weights import load_weights, read_weights


def model_of(config: Config, data: Data, notes: list[str] | None = None) -> nn.Module:
    """The model with every rate at zero. What to know of its weights is added to `notes`."""
    model = build_model(config, data.facts, data.example[0])
    if config.model.get("checkpoint"):
        path = Path(config.model["checkpoint"])
        weights, _ = read_weights(path)
        other_head = load_weights(model, weights, path)
        if other_head and notes is not None:
            notes.append(f"{other_head} So the head starts from random weights.")
    if config.optimizer.freeze:
        freeze(model, config.optimizer.freeze)
    return model


def set_up_model(
    config: Config, data: Data, notes: list[str] | None = None
) -> tuple[nn.Module, list[Site]]:
    """That model, and the rates to schedule."""
    dropout, kind, example = config.dropout, config.dropout_kind, data.example[0]
    model = model_of(config, data, notes)
    if config.schedule.name == "none":
        return model, []
    called = called_layers(model, example) if kind == "drop_connect" else []
    try:
        head = called[-1] if called else None
        sites = select_sites(model, kind, dropout.include, dropout.exclude, head)
    except ValueError as error:
        raise UserError(f"{error}\nOr choose another dropout.kind, or schedule=none.") from error
    if config.compile:
        _make_compilable(model, sites)
    return model, sites


@torch.no_grad()
def called_layers(model: nn.Module, inputs: Inputs) -> list[str]:
    """The layers with a weight matrix, in the order in which an evaluation calls them."""
    training, called = model.training, []
    with ExitStack() as hooks:
        for name in weight_layers(model):
            register = model.get_submodule(name).register_forward_pre_hook
            hooks.enter_context(register(lambda *_, name=name: called.append(name)))
        call(model.eval(), inputs)
    model.train(training)
    return called


def _make_compilable(model: nn.Module, sites: list[Site]) -> None:
    """Swap in our layer, whose rate torch.compile reads afresh instead of recompiling."""
    swaps: dict[nn.Module, Dropout] = {}
    for site in sites:
        if isinstance(site.owner, Dropout):
            continue
        per_sample = site.kind == "stochastic_depth" and site.is_layer
        if type(site.owner) is not nn.Dropout and not per_sample:
            raise UserError(
                f"compile=true would recompile for every new rate of {site.name}. "
                f"Add dropout.exclude=[{site.name}], or use compile=false."
            )
        swaps[site.owner] = Dropout(per_sample=per_sample)
        site.module = site.owner = swaps[site.owner]
        site.attribute = "p"
    for name, module in list(model.named_modules(remove_duplicate=False)):
        if module in swaps:
            model.set_submodule(name, swaps[module])
        if getattr(module, "attn_drop", None) in swaps:
            vars(module)["fused_attn"] = False  # timm's fused attention takes the rate as a float


def freeze(model: nn.Module, patterns: list[str]) -> None:
    """Patterns are the names of parameters or of layers, with wildcards."""
    parameters = dict(model.named_parameters())
    for pattern in patterns:
        matched = [p for name, p in parameters.items() if name_matches(name, [pattern])]
        if not matched:
            layers = listed(list(dict.fromkeys(name.partition(".")[0] for name in parameters)), 12)
            raise UserError(f"optimizer.freeze: {pattern!r} matches no layer. There are {layers}.")
        for parameter in matched:
            parameter.requires_grad_(False)
    for layer in model.modules():
        is_batch_norm = isinstance(layer, nn.modules.batchnorm._BatchNorm) and layer.affine
        if is_batch_norm and not any(parameter.requires_grad for parameter in layer.parameters()):
            layer.register_forward_pre_hook(_keep_statistics)


def _keep_statistics(batch_norm: nn.Module, inputs: Any) -> None:
    batch_norm.training = False
