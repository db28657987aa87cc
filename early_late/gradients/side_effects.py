"""Undo what the passes of a measurement do to a model."""

import copy
import random
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from early_late.base.randomness import python_and_numpy_kept, torch_generators_kept

MODULE_INTERNALS = frozenset(vars(nn.Module()))  # the tables of parameters, buffers and hooks
CONTAINERS = (list, dict, set, deque, defaultdict, OrderedDict, Counter)  # a subclass may be frozen
GENERATORS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)


@contextmanager
def undisturbed(model: nn.Module, *others: Any) -> Iterator[None]:
    """Put the model in training mode, and afterwards undo all that forward passes change.

    Assignments to the attributes of the `others` are undone too.
    """
    attributes = [(vars(owner), dict(vars(owner))) for owner in (*model.modules(), *others)]
    # named_buffers() would leave out those that are None.
    buffers = [(module, dict(module._buffers)) for module in model.modules()]
    values = [(buffer, buffer.clone()) for buffer in model.buffers()]
    try:
        if not model.training:  # otherwise keep layers that the user froze in eval mode
            model.train()
        with (
            python_and_numpy_kept(),
            torch_generators_kept(next(model.parameters()).device),
            torch.inference_mode(False),
            torch.enable_grad(),
        ):
            yield
    finally:
        for current, originals in attributes:  # such as the mode, or a cached buffer's length
            current.clear()
            current.update(originals)
        for buffer, saved in values:
            with torch.inference_mode(buffer.is_inference()):
                buffer.data.copy_(saved)
        for module, originals in buffers:
            for name in module._buffers.keys() - originals.keys():
                delattr(module, name)
            module._buffers.update(originals)


def work_on_copies(owner: Any) -> None:
    """Inside `undisturbed`, give it copies of its counters, lists, metric states and generators."""
    for name in vars(owner).keys() - MODULE_INTERNALS:
        vars(owner)[name] = _scratch_copy(vars(owner)[name])


def _scratch_copy(value: Any) -> Any:
    if isinstance(value, Tensor) and not value.requires_grad:
        return value.clone()
    if type(value) in GENERATORS:
        return copy.deepcopy(value)
    if type(value) not in CONTAINERS:
        return value
    scratch = copy.copy(value)
    if isinstance(scratch, dict):  # as in self.history["loss"].append(loss)
        for key, item in scratch.items():
            scratch[key] = _scratch_copy(item)
    return scratch


@contextmanager
def weights_kept(model: nn.Module) -> Iterator[list[str]]:
    """Put back any parameter that changes. Afterwards the list holds their names."""
    saved = {name: p.detach().to("cpu", copy=True) for name, p in model.named_parameters()}
    changed: list[str] = []
    try:
        yield changed
    finally:
        weights = dict(model.named_parameters())
        for name, before in saved.items():
            weight = weights[name].data
            if not torch.allclose(weight.cpu(), before, rtol=0, atol=0, equal_nan=True):
                weight.copy_(before)
                changed.append(name)
