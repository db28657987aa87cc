"""Measures gradients in the middle of another library's training, on its data and its loss."""

import copy
import math
import sys
from collections.abc import Callable, Iterator, Sized
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from itertools import islice
from numbers import Integral
from typing import Any

import numpy as np
import torch
from torch import Tensor, distributed, nn
from torch.utils.data import DataLoader, IterableDataset, TensorDataset, default_collate

from early_late.gradients.losses import WeightedLoss
from early_late.gradients.measure import Meter, check_measurable
from early_late.gradients.side_effects import (
    identical,
    scratch_attributes,
    undisturbed,
    weights_kept,
)

SHARDED = "gde_every needs the whole model on each device. Use one device or DDP, or leave it out."
ASK_FOR_LOSS = "Pass gde_loss=lambda model, batch: ..., which returns the loss and changes nothing."
# Forking needs neither a main guard nor a dataset that can be pickled.
START_METHOD = "spawn" if sys.platform == "win32" else "fork"
Indices = list[list[int]]  # of the examples in each batch


@dataclass(frozen=True)
class Training:
    """What a measurement has to know of a trainer."""

    model: nn.Module
    loss_of: Callable[[Any], Any]  # a batch's loss, or its (sum, count)
    has_gde_loss: bool
    loader: DataLoader
    batch_limit: float  # on the batches of an epoch; may be infinite
    accumulation: int
    world_size: int
    owners_of_log: list[Any]  # whose log() the loss may call

    def over_ranks(self, tensor: Tensor, operation: str = "SUM") -> Tensor:
        if self.world_size > 1:
            distributed.all_reduce(tensor, getattr(distributed.ReduceOp, operation))
        return tensor

    def count_over_ranks(self, count: int, operation: str) -> int:
        device = next(self.model.parameters()).device
        return int(self.over_ranks(torch.tensor(count, device=device), operation))


@dataclass(frozen=True)
class Measurements:
    """A callback's gde_* arguments: when to measure, and on which batches."""

    every: int
    batches: int
    reference_size: int | None

    def __post_init__(self) -> None:
        for name, value in asdict(self).items():
            if name == "reference_size" and value is None:
                continue
            if not isinstance(value, Integral) or value < 1:
                raise ValueError(f"gde_{name} is {value!r}. Give a whole number of at least 1.")

    def is_due(self, step: int) -> bool:
        return step % self.every == 0

    def check(self, training: Training) -> None:
        """Raise at the start of training, rather than at the first step that is due."""
        loader = training.loader
        if not isinstance(loader, DataLoader):
            raise ValueError(
                f"gde_every needs one DataLoader, not a {type(loader).__name__}. "
                "Train on one, or call measure_gradients yourself."
            )
        if isinstance(loader.dataset, IterableDataset):
            raise ValueError(
                "gde_every cannot read an iterable dataset without taking batches from training. "
                "Use a dataset with indices, or call measure_gradients on a stream of your own."
            )
        if not isinstance(loader.batch_sampler, Sized):
            raise ValueError(
                "gde_every needs a DataLoader that makes a known number of batches. "
                "Give it a batch_size, or a batch_sampler with a length."
            )
        _copy_of_sampler(loader)
        check_measurable(training.model)

    def measure(self, training: Training, step: int) -> dict[str, float]:
        """Every rank must call this, and all get the same numbers."""
        model, loader = training.model, training.loader
        loss = WeightedLoss(training.loss_of, "gde_loss")
        meter = Meter(model, loss, training.over_ranks)
        with weights_kept(model) as changed, _isolated(training):  # the sampler is random too
            chosen, available, mini_batches = self._choose(training, step)
            if not training.has_gde_loss:
                _check_repeatable(training, next(_load(loader, chosen[:1])))
            loaded, count = loss.checked(_load(loader, chosen), meter.trial_gradient), len(chosen)
            if count == available:
                reference = meter.whole_set(loaded)
            else:  # counted in batches, on which all ranks agree
                reference, _ = meter.sampled(loaded, [1] * count, available, wanted=count)
            stats = meter.compare(_load(loader, mini_batches), reference, training.accumulation)
        if changed and not training.has_gde_loss:
            raise ValueError(
                f"Computing the loss for gde_every changes {changed[0]}.\n{ASK_FOR_LOSS}"
            )
        examples = training.count_over_ranks(sum(map(len, chosen)), "SUM")
        return asdict(stats) | {"reference_size": float(examples)}

    def _choose(self, training: Training, step: int) -> tuple[Indices, int, Indices]:
        """This rank's batches for the reference, the count in an epoch, and those to compare."""
        length = int(min(len(training.loader), training.batch_limit))
        epoch = list(islice(_copy_of_sampler(training.loader), length))
        rng = np.random.default_rng(step)

        def draw(count: int) -> Indices:
            return [epoch[index] for index in rng.permutation(len(epoch))[: min(count, available)]]

        # A rank that went on alone would wait for the others.
        for_reference = available = training.count_over_ranks(len(epoch), "MIN")
        if self.reference_size is not None:
            examples = sum(len(batch) for batch in epoch) * training.world_size
            wanted = math.ceil(len(epoch) * self.reference_size / examples)
            for_reference = max(wanted, 2)  # a sample's noise is told from how its batches differ
        reference = draw(training.count_over_ranks(for_reference, "MIN"))
        return reference, available, draw(self.batches * training.accumulation)


@contextmanager
def _isolated(training: Training) -> Iterator[None]:
    owners = [*training.model.modules(), *training.owners_of_log]
    eagerly = torch.compiler.set_stance("force_eager")  # or the loss's denominator would be hidden
    with eagerly, undisturbed(training.model), scratch_attributes(owners):
        for owner in training.owners_of_log:
            owner.log = lambda *args, **kwargs: None
        yield


def _check_repeatable(training: Training, batch: Any) -> None:
    """A loss that differs the second time depends on state that `_isolated` does not put back."""
    losses = []
    for _ in range(2):
        with _isolated(training):
            loss = training.loss_of(copy.deepcopy(batch))
        losses.append((loss[0] if isinstance(loss, tuple) else loss).detach())
        del loss  # and its graph
    if not identical(*losses):
        raise ValueError(f"Computing the loss for gde_every changes the next loss.\n{ASK_FOR_LOSS}")


def _copy_of_sampler(loader: DataLoader) -> Any:
    """The sampler knows which examples are trained on. Iterating its original would advance it."""
    try:
        return copy.deepcopy(loader.batch_sampler, {id(loader.dataset): loader.dataset})
    except TypeError as error:
        raise ValueError(
            f"gde_every cannot copy the sampler ({error}). Create that part in its __iter__."
        ) from error


def _load(loader: DataLoader, batches: Indices) -> Iterator:
    """Load in new worker processes, whose copies of the dataset and collator are thrown away."""
    # These hold no state, and may lie on a GPU, which a forked process cannot use.
    is_plain = (
        type(loader.dataset) in (TensorDataset, Tensor) and loader.collate_fn is default_collate
    )
    workers = loader.num_workers or (0 if is_plain else 1)
    context = loader.multiprocessing_context if workers == loader.num_workers else START_METHOD
    yield from DataLoader(
        loader.dataset,
        batch_sampler=batches,
        collate_fn=loader.collate_fn,
        num_workers=workers,
        worker_init_fn=loader.worker_init_fn,
        multiprocessing_context=context,
    )
