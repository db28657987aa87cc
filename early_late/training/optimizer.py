"""The optimizers that we name, the building of any optimizer, and which parameters decay."""

import re
from collections import defaultdict
from collections.abc import Sequence
from itertools import groupby
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from early_late.config.parts import bind_part
from early_late.config.schema import OptimizerConfig
from early_late.dropout.head import weight_layers

EMBEDDINGS = ("pos_embed", "cls_token", "class_token", "relative_position_bias_table")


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
    # On a CPU, torch's optimizers would loop over the tensors in Python.
    is_torchs = config.target_path.startswith("torch.optim.") and not config.options.get("fused")
    build = bind_part("optimizer", config, {"foreach": True} if is_torchs else {})
    return build([group for group in groups if group["params"]])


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


def parameter_groups(model: nn.Module, layer_decay: float) -> list[dict[str, Any]]:
    """For an optimizer: first the parameters with weight decay, then the others."""
    scales = _lr_scales([name for name, _ in model.named_parameters()], layer_decay)
    decayed: dict[float, list] = defaultdict(list)  # by their share of the learning rate
    others: dict[float, list] = defaultdict(list)
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            (decayed if is_decayed(name, parameter) else others)[scales[name]].append(parameter)
    groups = [{"params": params, "lr_scale": scale} for scale, params in decayed.items()]
    return groups + [
        {"params": params, "lr_scale": scale, "weight_decay": 0.0}
        for scale, params in others.items()
    ]


def is_decayed(name: str, parameter: Tensor) -> bool:
    """All but 1-D parameters, position embeddings and tables, and the class token."""
    return parameter.ndim > 1 and not any(word in name for word in EMBEDDINGS)


def _lr_scales(names: list[str], layer_decay: float) -> dict[str, float]:
    """The last layer gets 1, and each one before it `layer_decay` times the next one's.

    A layer is a numbered block, such as blocks.3, or all that stands between such blocks.
    """

    def block_of(name: str) -> str:
        numbered = re.match(r"(.*?\.)??\d+(?=\.)", name)
        return numbered[0] if numbered else ""

    has_blocks = any(map(block_of, names))
    key = block_of if has_blocks else lambda name: name.rpartition(".")[0]
    layers = [list(members) for _, members in groupby(names, key)]
    return {
        name: layer_decay**depth for depth, layer in enumerate(reversed(layers)) for name in layer
    }
