"""What the Lightning and Transformers callbacks share: their scheduler and their measurement."""

import copy
import math
import sys
import warnings
from collections.abc import Callable, Iterator, Sized
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import islice
from numbers import Integral
from typing import Any

import numpy as np
import torch
from torch import Tensor, distributed, nn
from torch.utils.data import DataLoader, IterableDataset, TensorDataset, default_collate

from early_late.dropout.scheduler import WITH_CUTOFF, DropoutScheduler
from early_late.dropout.schedules import shortest_cutoff
from early_late.gradients.losses import WeightedLoss
from early_late.gradients.measure import Meter, check_measurable
from early_late.gradients.side_effects import undisturbed, weights_kept, work_on_copies

SHARDED = "gde_every needs the whole model on each device. Use one device or DDP, or leave it out."
ASK_FOR_LOSS = "Pass gde_loss=lambda model, batch: ..., which returns the loss and changes nothing."
NEEDS = "gde_every needs {}. Give it that, or call measure_gradients yourself."
# Forking needs neither a main guard nor a dataset that can be pickled.
START_METHOD = "spawn" if sys.platform == "win32" else "fork"
Indices = list[list[int]]  # of the examples in each batch


class SchedulerCallback:
    """Takes DropoutScheduler's arguments, and `cutoff_epoch` as an alternative to `cutoff_step`.

    Logs `dropout_rate` at the trainer's logging steps.

    Args:
        gde_every: also log `gde` and the other GradientStats, at step 0 and every so many steps.
        gde_batches: the number of mini-batches to measure.
        gde_reference_size: estimate the whole-set gradient from about so many examples.
        gde_loss: `gde_loss(model, batch)` gives the loss to measure, or its (sum, count).
    """

    def __init__(
        self,
        schedule: str | Callable[[int], float] = "early",
        rate: float = 0.1,
        *,
        cutoff_step: int | None = None,
        cutoff_epoch: float | None = None,
        gde_every: int | None = None,
        gde_batches: int = 16,
        gde_reference_size: int | None = None,
        gde_loss: Callable[[Any, Any], Any] | None = None,
        **options: Any,
    ) -> None:
        if cutoff_step is not None and cutoff_epoch is not None:
            raise ValueError("Give cutoff_step or cutoff_epoch, not both.")
        counts = {"every": gde_every, "batches": gde_batches, "reference_size": gde_reference_size}
        for name, count in counts.items():
            if count is not None and (not isinstance(count, Integral) or count < 1):
                raise ValueError(f"gde_{name} is {count!r}. Give a whole number of at least 1.")
        options.update(schedule=schedule, rate=rate, cutoff_step=cutoff_step)
        self._options = options
        self._cutoff_epoch, self._gde_every, self._gde_loss = cutoff_epoch, gde_every, gde_loss
        self._new_measurement = partial(
            Measurement, gde_batches, gde_reference_size, trusts_loss=gde_loss is not None
        )
        self.scheduler: DropoutScheduler  # from the start of training on

    def _attach(self, model: nn.Module, step: int, per_epoch: float, total_steps: float) -> None:
        """Make the scheduler. A number of steps that the trainer cannot know is infinite."""
        options = dict(self._options)
        schedule = options["schedule"]
        if self._cutoff_epoch is not None:
            options["cutoff_step"] = self._steps_in(self._cutoff_epoch, per_epoch)
        # A fast_dev_run may last one step, or end before the cutoff, and must work all the same.
        known = 0 < total_steps < math.inf
        if known and schedule not in WITH_CUTOFF:
            options.setdefault("total_steps", max(int(total_steps), 2))
        self.scheduler = DropoutScheduler(model, **options)
        self.scheduler.set_step(step)
        if known and schedule in WITH_CUTOFF and options["cutoff_step"] >= total_steps:
            warnings.warn(
                f"Training ends at step {total_steps}, and never passes the {schedule} schedule's "
                f"cutoff, step {options['cutoff_step']}. Unless this is a trial, lower the cutoff.",
                stacklevel=1,
            )

    def _is_due(self, step: int) -> bool:
        return self._gde_every is not None and step % self._gde_every == 0

    def _steps_in(self, epochs: float, steps_per_epoch: float) -> int:
        if math.isinf(steps_per_epoch):
            raise ValueError("The data has no length, so no epochs. Give cutoff_step instead.")
        steps = round(epochs * steps_per_epoch)
        # A fast_dev_run's epoch is a single batch.
        shortest = shortest_cutoff(self._options["schedule"], self._options.get("shape", "linear"))
        return max(steps, shortest) if epochs > 0 else steps

    def on_train_end(self, *_: Any, **__: Any) -> None:
        self.scheduler.close()


@dataclass(frozen=True)
class Measurement:
    """One measurement, on a trainer's data and loss. Making it checks that this can be done."""

    batches: int  # the number of mini-batches
    reference_size: int | None
    trusts_loss: bool  # to change nothing, as a gde_loss must
    model: nn.Module
    loss_of: Callable[[Any], Any]  # a batch's loss, or its (sum, count)
    loader: DataLoader
    accumulation: int
    world_size: int
    owners_of_log: list[Any]  # whose log() the loss may call
    batch_limit: float = math.inf  # on the batches of an epoch

    def __post_init__(self) -> None:
        loader = self.loader
        if not isinstance(loader, DataLoader):
            raise ValueError(NEEDS.format(f"one DataLoader, not a {type(loader).__name__}"))
        if isinstance(loader.dataset, IterableDataset):  # it would take batches from training
            raise ValueError(NEEDS.format("a dataset with indices, not an iterable dataset"))
        if not isinstance(loader.batch_sampler, Sized):
            raise ValueError(NEEDS.format("a batch_size, or a batch_sampler with a length"))
        check_measurable(self.model)

    def take(self, step: int) -> dict[str, float]:
        """The metrics to log. Every rank must call this, and all get the same numbers."""
        loader, loss = self.loader, WeightedLoss(self.loss_of, "gde_loss")
        meter = Meter(self.model, loss, self._over_ranks)
        with weights_kept(self.model) as changed, self._isolated():  # the sampler is random too
            chosen, available, mini_batches = self._choose(step)
            if not self.trusts_loss:
                self._check_repeatable(next(_load(loader, chosen[:1])))
            loaded = loss.checked(_load(loader, chosen), meter.trial_gradient)
            # Counted in batches, on which all ranks agree.
            if len(chosen) == available:
                reference = meter.whole_set(loaded)
            else:
                reference, _ = meter.sampled(loaded, [1] * len(chosen), available, len(chosen))
            stats = meter.compare(_load(loader, mini_batches), reference, self.accumulation)
        if changed and not self.trusts_loss:
            raise ValueError(f"Measuring the loss changes {changed[0]}.\n{ASK_FOR_LOSS}")
        examples = self._count_over_ranks(sum(map(len, chosen)), "SUM")
        return stats.row() | {"reference_size": float(examples)}

    def _choose(self, step: int) -> tuple[Indices, int, Indices]:
        """This rank's batches for the reference, the count in an epoch, and those to compare."""
        loader = self.loader
        # The sampler knows which examples are trained on. Iterating its original would advance it.
        sampler: Any = copy.deepcopy(loader.batch_sampler, {id(loader.dataset): loader.dataset})
        epoch = list(islice(sampler, int(min(len(loader), self.batch_limit))))
        rng = np.random.default_rng(step)

        def draw(count: int) -> Indices:
            # A rank that went on alone would wait for the others.
            count = self._count_over_ranks(min(count, len(epoch)), "MIN")
            return [epoch[index] for index in rng.permutation(len(epoch))[:count]]

        for_reference = available = self._count_over_ranks(len(epoch), "MIN")
        if self.reference_size is not None:
            examples = sum(map(len, epoch)) * self.world_size
            wanted = math.ceil(len(epoch) * self.reference_size / examples)
            for_reference = max(wanted, 2)  # a sample's noise is told from how its batches differ
        return draw(for_reference), available, draw(self.batches * self.accumulation)

    @contextmanager
    def _isolated(self) -> Iterator[None]:
        eagerly = torch.compiler.set_stance("force_eager")  # to see the loss's denominator
        with eagerly, undisturbed(self.model, *self.owners_of_log):
            for owner in [*self.model.modules(), *self.owners_of_log]:
                work_on_copies(owner)
            for owner in self.owners_of_log:
                owner.log = lambda *args, **kwargs: None
            yield

    def _check_repeatable(self, batch: Any) -> None:
        """A loss that differs the second time depends on state that `_isolated` cannot undo."""

        def loss_once() -> Tensor:
            with self._isolated():
                loss = self.loss_of(copy.deepcopy(batch))
            return (loss[0] if isinstance(loss, tuple) else loss).detach()

        # Some kernels on a GPU add in another order each time.
        if not torch.allclose(loss_once(), loss_once(), rtol=1e-4, equal_nan=True):
            raise ValueError(f"Measuring the loss changes the next loss.\n{ASK_FOR_LOSS}")

    def _over_ranks(self, tensor: Tensor, operation: str = "SUM") -> Tensor:
        if self.world_size > 1:
            distributed.all_reduce(tensor, getattr(distributed.ReduceOp, operation))
        return tensor

    def _count_over_ranks(self, count: int, operation: str) -> int:
        device = next(self.model.parameters()).device
        return int(self._over_ranks(torch.tensor(count, device=device), operation))


def _load(loader: DataLoader, batches: Indices) -> Iterator:
    """Load in new worker processes, whose copies of the dataset and collator are thrown away."""
    # These hold no state, and may lie on a GPU, which a forked process cannot use.
    is_plain = type(loader.dataset) in (TensorDataset, Tensor)
    needs_worker = not is_plain or loader.collate_fn is not default_collate
    workers = loader.num_workers or (1 if needs_worker else 0)
    context = loader.multiprocessing_context if workers == loader.num_workers else START_METHOD
    yield from DataLoader(
        loader.dataset,
        batch_sampler=batches,
        collate_fn=loader.collate_fn,
        num_workers=workers,
        worker_init_fn=loader.worker_init_fn,
        multiprocessing_context=context,
    )
