"""Keeps a user's training step from leaving anything behind when it is run for a measurement."""

import copy
import random
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from early_late.gradients.measure import attributes_kept

MODULE_INTERNALS = frozenset(vars(nn.Module()))  # the tables of parameters, buffers and hooks
CONTAINERS = (list, dict, set, deque, defaultdict, OrderedDict, Counter)  # a subclass may be frozen
GENERATORS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)


@contextmanager
def scratch_attributes(owners: list[Any]) -> Iterator[None]:
    """Let the objects work on copies of their counters, lists, metric states and generators."""
    with attributes_kept(owners):
        for owner in owners:
            attributes = vars(owner)
            for name in attributes.keys() - MODULE_INTERNALS:
                attributes[name] = _scratch_copy(attributes[name])
        yield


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
        for name, before in saved.items():
            weight = model.get_parameter(name).data
            if not identical(weight.cpu(), before):
                weight.copy_(before)
                changed.append(name)


def identical(a: Tensor, b: Tensor) -> bool:
    return torch.allclose(a, b, rtol=0, atol=0, equal_nan=True)
