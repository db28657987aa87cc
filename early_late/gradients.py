"""Gradient direction error (GDE) and variance (GDV), in memory that does not grow with the data."""

import math
import random
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from early_late.dropout.sites import nothing_dropped, unwrap

Batch = tuple[Any, Tensor]
LossFunction = Callable[[Any, Tensor], Tensor]


@dataclass(frozen=True)
class GradientStats:
    """Distances are (1 - cosine) / 2: 0 for parallel gradients, 0.5 for orthogonal ones."""

    gde: float  # mean distance from a mini-batch gradient to the whole-set gradient
    gdv: float  # mean distance between two mini-batch gradients; NaN from a single one
    gradient_norm: float  # mean L2 norm of the mini-batch gradients


def measure_gradients(
    model: nn.Module, loss_fn: LossFunction, batches: Iterable[Batch], full_data: Iterable[Batch]
) -> GradientStats:
    """Compare mini-batch gradients, dropout on, with the whole-set gradient, dropout off.

    Weights, buffers, `.grad`, training mode and the random generators are left as they were.

    Args:
        model: called as `model(inputs)`, in training mode.
        loss_fn: `loss_fn(outputs, targets)` gives the mean loss of a batch.
        batches: the mini-batches to measure, as (inputs, targets).
        full_data: one pass over the training set, as (inputs, targets), in batches of any size.
    """
    model = unwrap(model)
    with undisturbed(model):
        with nothing_dropped(model):
            reference = mean_gradient(model, loss_fn, full_data)
        return compare((mean_gradient(model, loss_fn, [batch]) for batch in batches), reference)


def mean_gradient(
    model: nn.Module,
    loss_fn: LossFunction,
    batches: Iterable[Batch],
    sum_over_ranks: Callable[[Tensor], Tensor] = lambda tensor: tensor,
) -> Tensor:
    """The flat gradient of the mean loss by sample, so that a short batch counts for less."""
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    device = parameters[0].device
    dtype = torch.float32 if device.type == "mps" else torch.float64
    total = torch.zeros(sum(p.numel() for p in parameters), dtype=dtype, device=device)
    count = 0
    for inputs, targets in batches:
        inputs = inputs.to(device) if isinstance(inputs, Tensor) else inputs
        loss = loss_fn(model(inputs), targets.to(device))
        gradients = torch.autograd.grad(loss, parameters, materialize_grads=True)
        total.add_(torch.cat([g.to_dense().flatten() for g in gradients]), alpha=len(targets))
        count += len(targets)
    if count == 0:
        raise ValueError("The data gave no samples. Is it an iterator that was already used?")
    return sum_over_ranks(total) / sum_over_ranks(total.new_tensor(count))


def compare(gradients: Iterable[Tensor], reference: Tensor) -> GradientStats:
    # For n unit vectors with sum s, the cosines of all ordered pairs add up to |s|² - n.
    directions = torch.zeros_like(reference)
    norms, count = 0.0, 0
    for gradient in gradients:
        norm = gradient.norm()
        directions += gradient / norm
        norms += norm.item()
        count += 1
    if count == 0:
        raise ValueError("There are no mini-batches. Is it an iterator that was already used?")
    to_reference = (directions @ reference / reference.norm()).item() / count
    pairs = count * (count - 1)
    between = (directions.square().sum().item() - count) / pairs if pairs else math.nan
    gde, gdv = np.clip([(1 - to_reference) / 2, (1 - between) / 2], 0, 1).tolist()
    return GradientStats(gde, gdv, norms / count)


@contextmanager
def undisturbed(model: nn.Module) -> Iterator[None]:
    """Put the model in training mode, and afterwards undo all that forward passes change."""
    modes = [(module, module.training) for module in model.modules()]
    buffers = [
        (module, name, buffer, buffer.clone())
        for module in model.modules()
        for name, buffer in module.named_buffers(recurse=False)
    ]
    python_state, numpy_state = random.getstate(), np.random.get_state()
    device = next(model.parameters()).device
    devices, device_type = ([], "cuda") if device.type == "cpu" else ([device], device.type)
    try:
        if not model.training:  # otherwise keep layers that the user froze in eval mode
            model.train()
        with torch.random.fork_rng(devices, device_type=device_type), torch.enable_grad():
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
        for module, training in modes:
            module.training = training
        for module, name, buffer, saved in buffers:
            buffer.data.copy_(saved)
            setattr(module, name, buffer)
