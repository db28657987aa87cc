"""A model's layers with a weight matrix. The last of them is its head."""

from collections.abc import Callable
from contextlib import ExitStack

from torch import nn

WEIGHT_LAYERS = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d)


def weight_layers(model: nn.Module, run: Callable[[], object] | None = None) -> list[str]:
    """Their names: in the order in which `run` calls them or, without it, as they were made."""
    layers = {name: module for name, module in model.named_modules() if is_weight_layer(module)}
    if run is None:
        return list(layers)
    called: list[str] = []
    with ExitStack() as hooks:
        for name, layer in layers.items():
            hook = layer.register_forward_pre_hook(lambda *_, name=name: called.append(name))
            hooks.enter_context(hook)
        run()
    return called


def is_weight_layer(module: nn.Module) -> bool:
    return isinstance(module, WEIGHT_LAYERS) or type(module).__name__ == "Conv1D"  # GPT-2's linear
