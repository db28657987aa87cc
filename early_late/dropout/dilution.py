"""Dropped weights and dropped inputs, as hooks that leave modules and state_dict as they are."""

from typing import Any

from torch import Tensor, nn

from early_late.dropout.layers import Dropout

WEIGHT_LAYERS = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d)


class InputDropout(Dropout):
    def before(self, host: nn.Module, args: tuple, kwargs: dict) -> tuple[tuple, dict]:
        if not host.training:
            return args, kwargs
        values = {**dict(enumerate(args)), **kwargs}
        for key, value in values.items():
            if isinstance(value, Tensor) and value.is_floating_point():
                values[key] = self.drop(value)
                return tuple(values[i] for i in range(len(args))), {k: values[k] for k in kwargs}
        raise ValueError("Input dropout needs a floating-point input, and this model got none.")


class WeightDropout(Dropout):
    def __init__(self, layer: nn.Module, weight: str) -> None:
        super().__init__()
        self.target = (layer, weight)  # in a tuple, so that the layer does not become a child

    def before(self, host: nn.Module, args: Any) -> None:
        layer, weight = self.target
        if host.training:
            # An instance attribute hides the parameter until `after`; gradients flow through it.
            layer.__dict__[weight] = self.drop(getattr(layer, weight))

    def after(self, host: nn.Module, args: Any, output: Any) -> None:
        layer, weight = self.target
        layer.__dict__.pop(weight, None)


def attach_input_dropout(model: nn.Module) -> None:
    if "input_dropout" not in vars(model):
        hook = model.__dict__["input_dropout"] = InputDropout()
        model.register_forward_pre_hook(hook.before, with_kwargs=True)


def attach_weight_dropout(model: nn.Module, head: nn.Module | None = None) -> None:
    """Hook every linear and convolution weight but the head's: by default, the last layer."""
    modules = dict(model.named_modules())
    layers = {name: module for name, module in modules.items() if _has_weight_matrix(module)}
    if head is None and layers:
        head = list(layers.values())[-1]
    for name, layer in layers.items():
        if layer is head or "weight_dropout" in vars(layer):
            continue
        weight = "in_proj_weight" if isinstance(layer, nn.MultiheadAttention) else "weight"
        hook = layer.__dict__["weight_dropout"] = WeightDropout(layer, weight)
        # Attention modules often read their projections' weights without calling them.
        parent = modules[name.rpartition(".")[0]]
        host = parent if "Attention" in type(parent).__name__ else layer
        host.register_forward_pre_hook(hook.before)
        host.register_forward_hook(hook.after, always_call=True)


def _has_weight_matrix(module: nn.Module) -> bool:
    if isinstance(module, nn.MultiheadAttention):
        return module.in_proj_weight is not None
    return isinstance(module, WEIGHT_LAYERS) or type(module).__name__ == "Conv1D"  # GPT-2's linear
