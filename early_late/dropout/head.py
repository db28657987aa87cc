"""A model's layers with a weight matrix. The last of them is its head."""

from torch import nn

WEIGHT_LAYERS = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d)


def weight_layers(model: nn.Module) -> list[str]:
    """Their names, in the order in which they were made."""
    return [name for name, module in model.named_modules() if is_weight_layer(module)]


def is_weight_layer(module: nn.Module) -> bool:
    return isinstance(module, WEIGHT_LAYERS) or type(module).__name__ == "Conv1D"  # GPT-2's linear
