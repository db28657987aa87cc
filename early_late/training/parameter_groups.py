"""Which parameters decay, and at what share of the learning rate."""

import re
from collections import defaultdict
from itertools import groupby
from typing import Any

from torch import Tensor, nn

EMBEDDINGS = ("pos_embed", "cls_token", "class_token", "relative_position_bias_table")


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
