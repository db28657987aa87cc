"""The optimizers that we name, and the building of any optimizer."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from early_late.config.parts import bind_part
from early_late.config.schema import OptimizerConfig
from early_late.dropout.head import weight_layers
from early_late.training.parameter_groups import parameter_groups


def adamw(
    params: list[dict],
    lr: float = 1e-3,
    weight_decay: float = 0.0,
    betas: Sequence[float] = (0.9, 0.999),
    eps: float = 1e-8,
) -> Optimizer:
    beta1, beta2 = betas
    return torch.optim.AdamW(params, lr, (beta1, beta2), eps, weight_decay, fused=_real(params))


def sgd(
    params: list[dict],
    lr: float = 0.1,
    weight_decay: float = 0.0,
    momentum: float = 0.0,
    nesterov: bool = False,
) -> Optimizer:
    return torch.optim.SGD(
        params, lr, momentum, weight_decay=weight_decay, nesterov=nesterov, fused=_real(params)
    )


def _real(groups: list[dict]) -> bool:
    """The fused optimizers take no complex weights."""
    return not any(parameter.is_complex() for group in groups for parameter in group["params"])


def build_optimizer(config: OptimizerConfig, model: nn.Module) -> Optimizer:
    groups = parameter_groups(model, config.layer_decay or 1.0)
    if config._target_ == "torch.optim.Muon":
        return _muon_with_adamw(config, model, groups)
    return optimizer_for(config, groups)


def optimizer_for(config: OptimizerConfig, groups: list[dict]) -> Optimizer:
    return bind_part("optimizer", config, {})([group for group in groups if group["params"]])


def set_learning_rate(optimizer: Optimizer, lr: float) -> None:
    for group in optimizer.param_groups:
        group["lr"] = lr * group.get("lr_scale", 1.0)


def _muon_with_adamw(config: OptimizerConfig, model: nn.Module, groups: list[dict]) -> Optimizer:
    """torch's Muon takes matrices only, and is meant for hidden layers. AdamW gets the rest."""
    heads = map(model.get_submodule, weight_layers(model)[-1:])
    embeddings = [layer for layer in model.modules() if isinstance(layer, nn.Embedding)]
    not_hidden = {layer.weight for layer in (*heads, *embeddings)}
    hidden = {p for p in model.parameters() if p.ndim == 2 and p.requires_grad} - not_hidden
    if not hidden:
        raise ValueError("it needs a hidden linear layer. Choose another optimizer or model.")
    for_muon = [group | {"params": [p for p in group["params"] if p in hidden]} for group in groups]
    rest = [group | {"params": [p for p in group["params"] if p not in hidden]} for group in groups]
    for_adamw = OptimizerConfig("adamw", lr=config.lr, weight_decay=config.weight_decay)
    return _Together([optimizer_for(config, for_muon), optimizer_for(for_adamw, rest)])


class _Together(Optimizer):
    """Several optimizers with one state_dict."""

    def __init__(self, parts: list[Optimizer]) -> None:
        super().__init__([group for part in parts for group in part.param_groups], {})
        self.parts = parts

    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        groups = iter(self.param_groups)
        for part in self.parts:
            # Loading a state_dict replaces our groups and state, so hand them on every time.
            part.param_groups = [next(groups) for _ in part.param_groups]
            part.state = self.state
            part.step()
