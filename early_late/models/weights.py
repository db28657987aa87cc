"""A model's state: what a checkpoint holds of it, and files of weights, ours or the paper's."""

import sys
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map

from early_late.base.errors import UserError
from early_late.base.randomness import seeded
from early_late.base.tensors import send
from early_late.data.splits import Inputs
from early_late.dropout.head import weight_layers
from early_late.dropout.sites import nothing_dropped
from early_late.models.build import call
from early_late.tasks.task import tensor_of

# Beside the weights, the paper's code pickles its flags, and learning rates as NumPy scalars.
SKIPPED_OBJECTS = (
    *("argparse.Namespace", "numpy.dtype"),
    *("numpy.core.multiarray.scalar", "numpy._core.multiarray.scalar"),
)
# timm's files for the two families whose layers it names differently from the paper's code.
RENAMING = ("timm.models.swin_transformer", "timm.models.convnext")
Weights = dict[str, Any]  # a state_dict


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


class _Skipped:
    """Is unpickled in the place of an object that we do not need, so that its code never runs."""

    def __init__(self, *arguments: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        pass


def read_weights(path: Path) -> tuple[Weights, Weights | None]:
    """The file's weights, and their EMA if it holds one."""
    try:
        with torch.serialization.safe_globals([(_Skipped, name) for name in SKIPPED_OBJECTS]):
            content = torch.load(path, map_location="cpu", weights_only=True)
        weights = _unwrapped(content.get("model", content.get("state_dict", content)))
        return weights, _unwrapped(content["model_ema"]) if "model_ema" in content else None
    except Exception as error:  # unpickling some other file can fail in any way
        raise UserError(
            f"{path} is not a readable file of weights. It must exist and hold a state_dict, alone "
            "or under `model`, and no object that needs code to be unpickled."
        ) from error


def load_weights(model: nn.Module, weights: Weights, path: Path) -> str | None:
    """A head of another size is left as it was built, and a sentence about it is returned."""
    own = model.state_dict()
    try:
        family = type(model).__module__
        if family in RENAMING and weights.keys() != own.keys():
            weights = sys.modules[family].checkpoint_filter_fn(weights, model)
        head = _head_of_another_size(model, weights)
        kept = {key: value for key, value in own.items() if key.rpartition(".")[0] == head}
        model.load_state_dict(weights | kept)
    except (RuntimeError, KeyError, AttributeError) as error:
        detail = str(error).splitlines()[-1].strip()[:200]
        raise UserError(
            f"{path} does not fit this model: {detail}\n"
            "Choose the model and the image size that the weights were trained with."
        ) from error
    if head is None:
        return None
    there, here = len(weights[f"{head}.weight"]), len(own[f"{head}.weight"])
    return f"The head in {path.name} has {there:,} outputs, and this dataset needs {here:,}."


def _unwrapped(stored: Weights) -> Weights:
    weights = dict(stored)
    for wrapper in ("module.", "_orig_mod."):  # what DDP and torch.compile add
        nn.modules.utils.consume_prefix_in_state_dict_if_present(weights, wrapper)
    return weights


def _head_of_another_size(model: nn.Module, weights: Weights) -> str | None:
    """The last layer's name, if the file's differs from it only in the number of outputs."""
    for name in weight_layers(model)[-1:]:
        own = model.state_dict().get(f"{name}.weight")
        stored = weights.get(f"{name}.weight")
        if own is not None and stored is not None and stored.shape[1:] == own.shape[1:]:
            return name if len(stored) != len(own) else None
    return None
