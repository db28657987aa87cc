"""What a model holds, as a checkpoint stores it, and what it gives for a few inputs."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map

from early_late.base.randomness import seeded
from early_late.data.splits import Inputs, send
from early_late.dropout.sites import nothing_dropped
from early_late.models.build import call
from early_late.tasks.task import tensor_of


def state_of(model: nn.Module) -> dict[str, Any]:
    """The state_dict, and the buffers that it leaves out: training changes both."""
    weights = model.state_dict()
    buffers = {name: buffer for name, buffer in model.named_buffers() if name not in weights}
    return {"model": weights, "buffers": buffers}


def load_state(model: nn.Module, state: dict[str, Any]) -> None:
    """Also loads the buffers that a new model fills or resizes only once it runs."""
    device, own = next(model.parameters()).device, model.state_dict(keep_vars=True)

    def register(name: str, buffer: Tensor, persistent: bool) -> None:
        owner, _, attribute = name.rpartition(".")
        own_copy = buffer.to(device, copy=True)
        model.get_submodule(owner).register_buffer(attribute, own_copy, persistent)

    for name, value in state["model"].items():
        is_buffer = torch.is_tensor(value) and not isinstance(own.get(name), nn.Parameter)
        if is_buffer and (name not in own or own[name].shape != value.shape):
            register(name, value, persistent=True)
    model.load_state_dict(state["model"])
    for name, buffer in state["buffers"].items():
        register(name, buffer, persistent=False)


def copied(tensors: dict[str, Any]) -> dict[str, Any]:
    """Copy to the CPU. The views of a stack's member would bring the whole stack into a file."""
    return {
        name: value.detach().to("cpu", copy=True) if torch.is_tensor(value) else value
        for name, value in tensors.items()
    }


@torch.no_grad()
def outputs_of(model: nn.Module, inputs: Inputs) -> Tensor:
    """The outputs under a fixed seed and with nothing dropped, in the mode that the model is in."""
    own_inputs = tree_map(torch.clone, send(inputs, next(model.parameters()).device))
    with seeded(0), nothing_dropped(model):
        return tensor_of(call(model, own_inputs)).cpu()


def sample_outputs(model: nn.Module, inputs: Inputs, count: int = 256) -> Tensor:
    """Up to `count` of those outputs, by which to know the model again."""
    values = outputs_of(model, inputs).flatten()
    return values[:: 1 + len(values) // count].clone()
