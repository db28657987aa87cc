"""Take a model's gradients for GDE and GDV, and leave the model as it was."""

import random
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from early_late.dropout.sites import nothing_dropped, unwrap
from early_late.gradients.losses import (
    Batch,
    ExamplesApart,
    LossFunction,
    WeightedLoss,
    loss_of_batch,
)
from early_late.gradients.statistics import GradientStats, Sample, compare

BatchLoss = Callable[[Any], tuple[Tensor, float]]  # gives a batch's loss and its weight
SAMPLE_PARTS = 32  # enough to tell the noise of a sample; each costs a copy of the gradient


def measure_gradients(
    model: nn.Module,
    loss_fn: LossFunction | None,
    batches: Iterable[Batch],
    full_data: Iterable[Batch],
) -> GradientStats:
    """Compare mini-batch gradients, dropout on, with the whole-set gradient, dropout off.

    Weights, buffers, `.grad`, training mode and the random generators are left as they were.

    Args:
        model: called in training mode, as `model(inputs)` or, with a dict, `model(**batch)`.
        loss_fn: `loss_fn(outputs, targets)` gives the loss of a batch, or its (sum, count).
            A dict's targets are its "labels", and there None stands for the model's own loss.
        batches: the mini-batches to measure, as (inputs, targets) or as dicts.
        full_data: one pass over the training set, in batches of that form and of any size.
    """
    model = unwrap(model)
    updates = ([batch] for batch in batches)
    loss = WeightedLoss(partial(loss_of_batch, model, loss_fn), "loss_fn")
    return measure_updates(model, loss, updates, [full_data])


def measure_updates(
    model: nn.Module,
    loss: WeightedLoss,
    updates: Iterable[Iterable[Any]],
    reference_parts: Iterable[Iterable[Any]],
    reference_share: float = 1.0,
    sum_over_ranks: Callable[[Tensor], Tensor] = lambda tensor: tensor,
) -> GradientStats:
    """`measure_gradients` for batches of any form, several of which may make up one update.

    The batches of the reference come in parts, which hold `reference_share` of the training set.
    """
    check_measurable(model)
    gradient_of = partial(mean_gradient, model, loss, sum_over_ranks=sum_over_ranks)
    # Compiled code would hide the loss's denominator, and compile again for the rates of zero.
    with undisturbed(model), torch.compiler.set_stance("force_eager"):
        sample = Sample()
        with nothing_dropped(model):
            for part in reference_parts:
                sample.add(*gradient_of(loss.checked(part, partial(_trial_gradient, model, loss))))
        reference = sample.reference(reference_share)
        del sample  # it holds two copies of the gradient
        return compare((gradient_of(update)[0] for update in updates), reference)


def _trial_gradient(model: nn.Module, loss: WeightedLoss, batch: Any) -> Tensor:
    """This rank's gradient for the check of the loss, without what ties examples together."""
    with undisturbed(model), ExamplesApart():
        for module in model.modules():
            if isinstance(module, nn.SyncBatchNorm):  # it bypasses F.batch_norm in training mode
                module.eval()
        return mean_gradient(model, lambda b: (loss.loss_of(b), 1), [batch], lambda t: t)[0]


def mean_gradient(
    model: nn.Module,
    batch_loss: BatchLoss,
    batches: Iterable[Any],
    sum_over_ranks: Callable[[Tensor], Tensor],
) -> tuple[Tensor, float]:
    """The flat gradient of the loss of all batches together, on the CPU, and the loss's count.

    The device holds one copy of the gradient meanwhile, as it does in a training step.
    """
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    device = parameters[0].device
    dtype = torch.promote_types(parameters[0].dtype.to_real(), torch.float32)
    sizes = [_as_real(parameter).numel() for parameter in parameters]
    total = torch.zeros(sum(sizes), dtype=dtype, device=device)
    counts = []
    for batch in batches:
        loss, count = batch_loss(batch)
        if count > 0:  # a batch of nothing but padding has a loss of 0 / 0
            _add_gradient(loss, parameters, total.split(sizes), count)
        counts.append(count)
    if not counts:
        raise ValueError("The data gave no samples. Is it an iterator that was already used?")
    total, count = sum_over_ranks(total), sum_over_ranks(total.new_tensor(sum(counts))).item()
    return total.div_(count or 1).cpu(), count


@contextmanager
def undisturbed(model: nn.Module) -> Iterator[None]:
    """Put the model in training mode, and afterwards undo all that forward passes change."""
    modes = [(module, module.training) for module in model.modules()]
    # named_buffers() would leave out those that are None.
    buffers = [(module, dict(module._buffers.items())) for module in model.modules()]
    values = [(buffer, buffer.clone()) for buffer in model.buffers()]
    python_state, numpy_state = random.getstate(), np.random.get_state()
    device = next(model.parameters()).device
    devices, device_type = ([], "cuda") if device.type == "cpu" else ([device], device.type)
    try:
        if not model.training:  # otherwise keep layers that the user froze in eval mode
            model.train()
        with (
            torch.random.fork_rng(devices, device_type=device_type),
            torch.inference_mode(False),
            torch.enable_grad(),
            attributes_kept(model.modules()),  # such as the length of a cached buffer
        ):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
        for module, training in modes:
            module.training = training
        for buffer, saved in values:
            with torch.inference_mode(buffer.is_inference()):
                buffer.data.copy_(saved)
        for module, originals in buffers:
            for name in set(module._buffers.keys()) - set(originals):
                delattr(module, name)
            for name, original in originals.items():
                module._buffers[name] = original


@contextmanager
def attributes_kept(owners: Iterable[Any]) -> Iterator[None]:
    """Undo assignments to the objects' attributes."""
    saved = [(vars(owner), dict(vars(owner))) for owner in owners]
    try:
        yield
    finally:
        for attributes, originals in saved:
            attributes.clear()
            attributes.update(originals)


def check_measurable(model: nn.Module) -> None:
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    if not trained:
        raise ValueError("The model has no parameter that requires grad. Unfreeze what you train.")
    if any(nn.parameter.is_lazy(parameter) for parameter in trained):
        raise ValueError("The model's lazy layers have no weights yet. Call it on a batch first.")
    if any(parameter.is_inference() for parameter in trained):
        raise ValueError(
            "The model was built in inference_mode, so has no gradients. Build it outside."
        )
    if any(type(m).__name__.startswith(("FSDP", "FullySharded")) for m in model.modules()):
        raise ValueError("FSDP shards the gradients. Measure an unsharded copy of the model.")


def _add_gradient(
    loss: Tensor, parameters: list[nn.Parameter], totals: tuple[Tensor, ...], weight: float
) -> None:
    """Add each parameter's gradient to its total as soon as it is known, and free it."""

    def add(total: Tensor, gradient: Tensor) -> Tensor:
        real = _as_real(gradient)
        total.view(real.shape).add_(real.to(total.device), alpha=weight)
        return gradient if gradient.is_sparse else gradient.new_zeros(()).expand_as(gradient)

    _check_graph(loss)
    hooks = [p.register_hook(partial(add, t)) for p, t in zip(parameters, totals, strict=True)]
    try:
        torch.autograd.grad(loss, parameters, allow_unused=True)
    finally:
        for hook in hooks:
            hook.remove()


def _as_real(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def _check_graph(loss: Tensor) -> None:
    if loss.grad_fn is None:
        raise ValueError("The loss has no gradient. Is it detached, or computed under no_grad?")
    waiting, seen = [loss.grad_fn], {loss.grad_fn}
    while waiting:
        node = waiting.pop()
        # autograd.grad either fails on it, or leaves out the parameters inside without a word.
        if node.name() == "CheckpointFunctionBackward":
            raise ValueError("Reentrant checkpointing hides gradients. Pass use_reentrant=False.")
        earlier = {n for n, _ in node.next_functions if n is not None} - seen
        seen |= earlier
        waiting += earlier
