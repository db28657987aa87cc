"""Take a model's gradients for GDE and GDV, and leave the model as it was."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, islice
from typing import Any

import torch
from torch import Tensor, nn

from early_late.dropout.sites import nothing_dropped, unwrap
from early_late.gradients.losses import ExamplesApart, LossFn, WeightedLoss, loss_of_batch
from early_late.gradients.side_effects import undisturbed, weights_kept
from early_late.gradients.statistics import GradientStats, Reference, Sample, compare

SAMPLE_PARTS = 32  # enough to tell the noise of a sample; each costs a copy of the gradient


def measure_gradients(
    model: nn.Module,
    loss_fn: LossFn | None,
    batches: Iterable[Any],
    full_data: Iterable[Any],
    *,
    batch_loss: LossFn | None = None,
    by_layer: bool = False,
) -> GradientStats:
    """Compare mini-batch gradients, dropout on, with the whole-set gradient, dropout off.

    Weights, buffers, `.grad`, training mode and the random generators are left as they were.

    Args:
        model: called in training mode, as `model(inputs)` or, with a dict, `model(**batch)`.
        loss_fn: `loss_fn(outputs, targets)` gives the loss of a batch, or its (sum, count).
            A dict's targets are its "labels", and there None stands for the model's own loss.
        batches: the mini-batches to measure, as (inputs, targets) or as dicts.
        full_data: one pass over the training set, in batches of that form and of any size.
        batch_loss: in place of `loss_fn`, for any other model or batch. `batch_loss(model, batch)`
            calls the model itself, and gives the loss or its (sum, count).
        by_layer: also fill the result's `layers`, from the same passes.
    """
    if loss_fn is not None and batch_loss is not None:
        raise ValueError("Give loss_fn or batch_loss, not both. Pass None for loss_fn.")
    model = unwrap(model)
    check_measurable(model)
    argument = "batch_loss" if batch_loss else "batch_loss or loss_fn"
    loss = WeightedLoss(partial(loss_of_batch, model, loss_fn, batch_loss), argument)
    meter = Meter(model, loss, by_layer=by_layer)
    # Compiled code would hide the loss's denominator, and compile again for the rates of zero.
    with undisturbed(model), weights_kept(model), torch.compiler.set_stance("force_eager"):
        reference = meter.whole_set(loss.checked(full_data, meter.trial_gradient))
        return meter.compare(batches, reference)


@dataclass
class Meter:
    """The measurement itself, for the library, the callbacks and our trainer.

    Use it inside `undisturbed`. Every rank must make the same calls, and all get the same numbers.
    """

    model: nn.Module
    batch_loss: Callable[[Any], tuple[Tensor, float]]  # gives a batch's loss and its weight
    sum_over_ranks: Callable[[Tensor], Tensor] = lambda tensor: tensor
    by_layer: bool = False

    def whole_set(self, batches: Iterable[Any]) -> Reference:
        with nothing_dropped(self.model):
            gradient, _ = self._gradient(batches)
        layers = {name: Reference(part) for name, part in self._layers_of(gradient).items()}
        return Reference(gradient, layers=layers)

    def sampled(
        self, batches: Iterable[Any], sizes: list[int], population: int, wanted: int
    ) -> tuple[Reference, int]:
        """Estimate the whole-set gradient, and say from how many examples.

        It takes `wanted` examples, and twice as many each time that those give too much noise.
        `sizes` are those of the batches, and `population` is that of the training set.
        """
        per_part = math.ceil(wanted / sizes[0] / SAMPLE_PARTS)
        sample, used = Sample(), 0
        layer_samples: dict[str, Sample] = defaultdict(Sample)  # each has its own noise
        with nothing_dropped(self.model):
            for part in _in_groups(batches, per_part):
                gradient, weight = self._gradient(part)
                sample.add(gradient, weight)
                for name, of_layer in self._layers_of(gradient).items():
                    layer_samples[name].add(of_layer, weight)
                used = sum(sizes[: sample.parts * per_part])
                if wanted <= used < sum(sizes):
                    if not sample.reference(used / population).is_weak:
                        break
                    wanted *= 2
        layers = {name: each.reference(used / population) for name, each in layer_samples.items()}
        return replace(sample.reference(used / population), layers=layers), used

    def compare(
        self, batches: Iterable[Any], reference: Reference, per_update: int = 1
    ) -> GradientStats:
        updates = _in_groups(batches, per_update)
        return compare((self._gradient(update)[0] for update in updates), reference)

    def trial_gradient(self, loss_of: Callable[[Any], Tensor], batch: Any) -> Tensor:
        """This rank's gradient without what ties examples together, for WeightedLoss's check."""
        with undisturbed(self.model), ExamplesApart():
            for module in self.model.modules():
                if isinstance(module, nn.SyncBatchNorm):  # it bypasses F.batch_norm in training
                    module.eval()
            return Meter(self.model, lambda each: (loss_of(each), 1))._gradient([batch])[0]

    def _layers_of(self, gradient: Tensor) -> dict[str, Tensor]:
        """A flat gradient's slices by module. A shared weight belongs to its first holder."""
        if not self.by_layer:
            return {}
        sizes: dict[str, int] = defaultdict(int)
        for name, parameter in unwrap(self.model).named_parameters():
            if parameter.requires_grad:
                layer = name.replace("_orig_mod.", "").rpartition(".")[0]
                sizes[layer] += as_real(parameter).numel()
        return dict(zip(sizes, gradient.split(list(sizes.values())), strict=True))

    def _gradient(self, batches: Iterable[Any]) -> tuple[Tensor, float]:
        """The flat gradient of all the batches together, on the CPU, and their loss's count.

        The device holds one copy of the gradient meanwhile, as it does in a training step.
        """
        parameters = [parameter for parameter in self.model.parameters() if parameter.requires_grad]
        dtype = torch.promote_types(parameters[0].dtype.to_real(), torch.float32)
        sizes = [as_real(parameter).numel() for parameter in parameters]
        total = torch.zeros(sum(sizes), dtype=dtype, device=parameters[0].device)
        counts = []
        for batch in batches:
            loss, count = self.batch_loss(batch)
            if count > 0:  # a batch of nothing but padding has a loss of 0 / 0
                _add_gradient(loss, parameters, total.split(sizes), count)
            counts.append(count)
        if not counts:
            raise ValueError("The data gave no samples. Is it an iterator that was already used?")
        total = self.sum_over_ranks(total)
        count = self.sum_over_ranks(total.new_tensor(sum(counts))).item()
        return total.div_(count or 1).cpu(), count


def _in_groups(items: Iterable[Any], size: int) -> Iterator[Iterator[Any]]:
    """Each group must be used up before the next is taken."""
    remaining = iter(items)
    return (chain([first], islice(remaining, size - 1)) for first in remaining)


def check_measurable(model: nn.Module) -> None:
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    if not trained:
        raise ValueError("The model has no parameter that requires grad. Unfreeze what you train.")
    if any(nn.parameter.is_lazy(parameter) for parameter in trained):
        raise ValueError("The model's lazy layers have no weights yet. Call it on a batch first.")
    if any(parameter.is_inference() for parameter in trained):
        raise ValueError("A model built in inference_mode has no gradients. Build it outside.")
    if any(type(m).__name__.startswith(("FSDP", "FullySharded")) for m in model.modules()):
        raise ValueError("FSDP shards the gradients. Measure an unsharded copy of the model.")


def _add_gradient(
    loss: Tensor, parameters: list[nn.Parameter], totals: tuple[Tensor, ...], weight: float
) -> None:
    """Add each parameter's gradient to its total as soon as it is known, and free it."""

    def add(total: Tensor, gradient: Tensor) -> Tensor:
        real = as_real(gradient)
        total.view(real.shape).add_(real.to(total.device), alpha=weight)
        return gradient if gradient.is_sparse else gradient.new_zeros(()).expand_as(gradient)

    _check_graph(loss)
    hooks = [p.register_hook(partial(add, t)) for p, t in zip(parameters, totals, strict=True)]
    try:
        torch.autograd.grad(loss, parameters, allow_unused=True)
    finally:
        for hook in hooks:
            hook.remove()


def as_real(tensor: Tensor) -> Tensor:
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
