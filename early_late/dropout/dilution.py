"""Dropped weights and dropped inputs, as hooks that leave modules and state_dict as they are."""

from typing import Any

from torch import Tensor, nn

from early_late.dropout.head import is_weight_layer, weight_layers
from early_late.dropout.layers import Dropout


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
    """Finds its layer from the module that is called, which under DataParallel is a replica."""

    def __init__(self, path: str, weight: str) -> None:
        super().__init__()
        self.path, self.weight = path, weight

    def before(self, host: nn.Module, args: Any) -> None:
        layer = host.get_submodule(self.path)
        if host.training:
            # An attribute hides the parameter until `after`, so a Ctrl-C leaves state_dict whole.
            layer.__dict__["whole_weight"] = weight = getattr(layer, self.weight)
            layer.__dict__[self.weight] = self.drop(weight)

    def after(self, host: nn.Module, args: Any, output: Any) -> None:
        layer = host.get_submodule(self.path)
        if "whole_weight" in layer.__dict__:
            weight = layer.__dict__["whole_weight"]
            del layer.whole_weight
            if self.weight not in layer._parameters:
                # A replica's or a pruned layer's weight is itself an instance attribute.
                layer.__dict__[self.weight] = weight
            elif self.weight in layer.__dict__:  # unless FSDP has put its shard back by now
                del layer.__dict__[self.weight]


def hook_input(model: nn.Module) -> None:
    if "input_dropout" not in vars(model):
        hook = model.__dict__["input_dropout"] = InputDropout()
        model.register_forward_pre_hook(hook.before, with_kwargs=True)


def hook_weights(model: nn.Module, head: str | None = None) -> None:
    """Hook the weight of every linear, convolution and attention layer but the head."""
    modules = dict(model.named_modules())
    heads = weight_layers(model)[-1:] if head is None else [head]
    for name, layer in modules.items():
        is_attention = isinstance(layer, nn.MultiheadAttention) and layer.in_proj_weight is not None
        if not (is_attention or is_weight_layer(layer)):
            continue
        if name in heads or "weight_dropout" in vars(layer):
            continue
        weight = "in_proj_weight" if is_attention else "weight"
        # Attention modules often read their projections' weights without calling them.
        parent, _, child = name.rpartition(".")
        in_attention = "Attention" in type(modules[parent]).__name__
        host, path = (modules[parent], child) if in_attention else (layer, "")
        hook = layer.__dict__["weight_dropout"] = WeightDropout(path, weight)
        host.register_forward_pre_hook(hook.before)
        host.register_forward_hook(hook.after, always_call=True)
