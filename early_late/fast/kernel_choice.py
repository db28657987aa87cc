"""Which of kernels.py a model gets on a CPU, with how many threads, and how it is evaluated.

All of it follows from one trial step, with seed 0 and without dropout, and never from a clock. So
every arm, every seed and every resume gets the same answer, and rounds the same.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map

from early_late.base.randomness import seeded
from early_late.config.schema import ScheduleConfig
from early_late.data.images.decoding import FileSplit
from early_late.dropout.sites import find_sites, nothing_dropped
from early_late.fast import kernels
from early_late.models.setup import model_of
from early_late.store.identity import TREATMENT, digest, without
from early_late.tasks.task import tensor_of
from early_late.training.batches import Loader
from early_late.training.devices import using_threads

# A step's work is judged by the tensors that it keeps for its backward pass, counted in values.
VALUES_PER_THREAD = 2_000_000  # with less to do, another thread only waits
MIN_MEAN_VALUES_FOR_ONEDNN = 16_384  # it takes 10 µs to start a product
VALUES_PER_EVALUATION = 4_000_000  # more would fall out of the cache
MAX_EVALUATION_SIZE = 2048
MIN_CONVOLUTIONS_FOR_CHANNELS_LAST = 3  # with fewer, changing the layout costs more than it gains

OUR_FUNCTIONS, ONEDNN, CHANNELS_LAST = "our dropout and attention", "oneDNN", "channels last"
KERNELS = {
    OUR_FUNCTIONS: lambda model: kernels.our_dropout_and_attention(),
    ONEDNN: lambda model: kernels.onednn_products(),
    CHANNELS_LAST: kernels.channels_last,
}
# How far outputs and gradient may be off. Products that were rounded to bf16 would be off by 3e-3.
# With channels last, BatchNorm adds up its statistics in another order.
TOLERANCES = {OUR_FUNCTIONS: 1e-3, ONEDNN: 1e-3, CHANNELS_LAST: 1e-2}
BF16_TOLERANCE = 3e-2  # in bf16, torch's own kernels are 1e-2 from fp32

_outcomes: dict[str, Any] = {}


@dataclass(frozen=True)
class Tuning:
    kernels: tuple[str, ...]
    max_threads: int | None
    evaluation_size: int  # examples in one forward pass
    notes: tuple[str, ...] = ()  # for train.log: what is used, and what failed


@contextmanager
def tuned(model: nn.Module, loader: Loader) -> Iterator[tuple[str, ...]]:
    """Gives the notes for train.log."""
    tuning = Tuning((), None, loader.run.micro_batch_size)
    if loader.ranks.device.type == "cpu":
        tuning = loader.ranks.from_first(outcome_of(_choose_tuning, loader))
    loader.evaluation_size = tuning.evaluation_size
    threads = torch.get_num_threads()
    if tuning.max_threads and not loader.run.config.threads:
        threads = min(threads, tuning.max_threads)
    with using_threads(threads), _using(tuning.kernels, model):
        yield tuning.notes


def outcome_of(trial: Callable[..., Any], loader: Loader, *arguments: object) -> Any:
    """Make a trial once in this process and with seed 0, for all seeds and schedules."""
    shared = without(loader.run.identity, *TREATMENT, "seed", "gde.")
    setting = [shared, loader.run.micro_batch_size, str(loader.ranks.device)]
    key = digest([trial.__name__, *setting, *arguments])
    if key not in _outcomes:
        run = loader.run.with_seed(0, probe=False)
        _outcomes[key] = trial(Loader(run, loader.data, loader.ranks), *arguments)
    return _outcomes[key]


@contextmanager
def _using(names: tuple[str, ...], model: nn.Module) -> Iterator[None]:
    with ExitStack() as stack:
        for name in names:
            stack.enter_context(KERNELS[name](model))
        yield


@contextmanager
def _optional(name: str, notes: list[str]) -> Iterator[None]:
    """A speed-up that fails is left out. If the fault is the model's, training will meet it too."""
    try:
        yield
    except Exception as error:
        notes.append(f"Not used: {name}, which raised {error!r}")


def _choose_tuning(loader: Loader) -> Tuning:
    notes: list[str] = []
    tuning = Tuning((), None, loader.run.micro_batch_size)
    with _optional("the trial of quicker kernels", notes):
        tuning = _Trial(loader, notes).choose()
    if tuning.kernels:
        notes.append(f"Sped up with: {'; '.join(tuning.kernels)}.")
    return replace(tuning, notes=tuple(notes))


class _Trial:
    def __init__(self, loader: Loader, notes: list[str]) -> None:
        self.run, self.notes, data = loader.run, notes, loader.data
        config = replace(self.run.config, schedule=ScheduleConfig("none"))
        self.is_bf16 = config.precision == "bf16"
        self.is_streamed = isinstance(data.train, FileSplit)
        self.model = model_of(config, data)
        self.predict = loader.calling(self.model)
        with closing(loader.training_batches(0)) as batches:
            self.inputs, self.targets = next(iter(next(batches)))

    def choose(self) -> Tuning:
        sizes: list[int] = []

        def note_size(tensor: Tensor) -> Tensor:
            sizes.append(tensor.numel())
            return tensor.detach()

        with torch.autograd.graph.saved_tensors_hooks(note_size, lambda tensor: tensor):
            expected = self._outputs_and_gradient()
        chosen: tuple[str, ...] = ()
        for name in self._promising_kernels(sizes or [1]):
            # A model may not take a kernel, as where a view() needs the usual layout.
            with _optional(name, self.notes), _using((*chosen, name), self.model):
                pairs = zip(self._outputs_and_gradient(), expected, strict=True)
                self._try_dropping_and_evaluating()
                tolerance = BF16_TOLERANCE if self.is_bf16 else TOLERANCES[name]
                if all(is_close(*pair, tolerance) for pair in pairs):
                    chosen += (name,)
        # Images that are read from disk get a worker for each thread, and need them all.
        threads = None if self.is_streamed else max(1, math.ceil(sum(sizes) / VALUES_PER_THREAD))
        parts = self._batches_in_an_evaluation(sum(sizes))
        return Tuning(chosen, threads, parts * self.run.micro_batch_size)

    def _promising_kernels(self, sizes: list[int]) -> list[str]:
        if self.run.config.compile:
            return []
        names = [OUR_FUNCTIONS]
        if self.is_bf16:
            return names
        if kernels.has_idle_avx512() and fmean(sizes) >= MIN_MEAN_VALUES_FOR_ONEDNN:
            names.append(ONEDNN)
        convolutions = [layer for layer in self.model.modules() if isinstance(layer, nn.Conv2d)]
        if len(convolutions) >= MIN_CONVOLUTIONS_FOR_CHANNELS_LAST:
            names.append(CHANNELS_LAST)
        return names

    def _outputs_and_gradient(self) -> tuple[Tensor, Tensor]:
        self.predict.train().zero_grad()
        with seeded(0):
            outputs = self.predict(tree_map(torch.clone, self.inputs))
            self.run.task.loss(outputs, self.targets)[0].backward()
        gradients = [p.grad for p in self.model.parameters() if p.grad is not None]
        flat = torch.cat([gradient.to_dense().flatten() for gradient in gradients])
        return tensor_of(outputs).detach(), flat

    def _try_dropping_and_evaluating(self) -> None:
        """A model may take other paths there."""
        with nothing_dropped(self.model):  # which afterwards puts the rates back
            for site in find_sites(self.model):
                site.set_rate(0.1)
            self._first_outputs(2, training=True)
            self._first_outputs(2, training=False)

    def _batches_in_an_evaluation(self, values_per_batch: int) -> int:
        """Several of training's micro-batches at once, unless a prediction depends on its batch."""
        parts = VALUES_PER_EVALUATION // max(1, values_per_batch)
        parts = min(parts, MAX_EVALUATION_SIZE // self.run.micro_batch_size)
        # In a user's Dataset, padding and random transforms depend on the batch too.
        if parts > 1 and len(self.targets) >= 4 and not self.run.config.dataset._target_:
            with _optional("larger batches in evaluations", self.notes):  # its size may be fixed
                few, more = (self._first_outputs(count, training=False) for count in (2, 4))
                if is_close(more[:2], few, 1e-4):
                    return parts
        return 1

    @torch.no_grad()
    def _first_outputs(self, count: int, training: bool) -> Tensor:
        inputs = tree_map(lambda tensor: tensor[:count].clone(), self.inputs)
        with seeded(0):
            return tensor_of(self.predict.train(training)(inputs))


def is_close(actual: Tensor, expected: Tensor, tolerance: float) -> bool:
    same_shape = actual.shape == expected.shape
    return same_shape and bool((actual - expected).norm() <= tolerance * expected.norm())
