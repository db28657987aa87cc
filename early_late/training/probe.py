"""The probe: it measures GDE during a run, and the distance from the first weights."""

import math
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager

import numpy as np
import torch
from torch import Tensor, nn

from early_late.base.errors import UserError
from early_late.base.randomness import Stream, derive, generator, seed_all
from early_late.config.schema import MAX_POINTS, Config
from early_late.data.run_data import Data
from early_late.data.splits import Inputs
from early_late.dropout.sites import Site, nothing_dropped
from early_late.gradients.measure import Meter, as_real
from early_late.gradients.side_effects import undisturbed, weights_kept
from early_late.gradients.statistics import GradientStats, Reference, cosine
from early_late.models.small import MLP
from early_late.store.folder import Row
from early_late.training.batches import Loader
from early_late.training.spec import RunSpec

REFERENCE, MINI_BATCHES, MASKS = range(3)  # each has a random stream of its own
# By default the probe is as thorough as it can be for this share of the run's own work. Work is
# counted in passes over one batch, and never timed, so that one config always measures the same.
SHARE_OF_WORK = 0.2
EVALUATION_COST = 0.35  # of a training pass over the same examples
SIZES = ((10, 16), (10, 8), (6, 8), (4, 4), (2, 4))  # points and batches, from the default down
# A sample has this many times the mini-batches' examples, so that most of the error is theirs.
SAMPLE_FACTOR = 2
MAX_SAMPLE_GROWTH = 4  # where the gradient is too weak for the first sample

# For a small MLP, starting Python takes as long as thousands of passes, and the probe gets its
# share of that too. Its whole set goes in large chunks, which cost less.
SMALL_MLP_PARAMETERS = 20_000
SMALL_MLP_EXTRA_PASSES = 700
SMALL_MLP_WHOLE_SET_COST = 1 / 3


class Probe:
    def __init__(self, model: nn.Module, sites: list[Site], loader: Loader) -> None:
        """The model must still hold its initial weights."""
        self.model, self.sites, self.loader = model, sites, loader
        self.run = run = loader.run
        self.predict = loader.calling(model)
        self.meter = Meter(model, self._mean_loss, loader.ranks.sum, run.config.gde.by_layer)
        self.initial_weights = self._weights() if run.probe_steps else torch.empty(0)
        self.chunk_size = run.micro_batch_size  # of the whole set; BatchNorm and mixup depend on it
        self.gradient_before: Tensor | None = None  # the whole-set gradient of the previous step

    def measure(self, step: int) -> tuple[Row, list[Row], float]:
        """A row of gradients.csv, any rows of layers.csv, and the seconds that it took."""
        started = time.monotonic()
        order, batches = self._draw_examples(step)
        rate = self.run.rate_at(step)
        for site in self.sites:
            site.set_rate(rate)
        with self._measuring(step):
            reference, reference_size = self._reference(order, step)
            with nothing_dropped(self.model):
                masks_off = self._compare(batches, reference, step)
            stats = self._compare(batches, reference, step) if rate else masks_off
        before, self.gradient_before = self.gradient_before, None
        moved = (self._weights() - self.initial_weights).double().numpy()
        row = stats.row() | {
            "step": step,
            "dropout_rate": rate,
            "distance": math.sqrt(np.square(moved).sum()),  # norm() rounds by the thread count
            "gde_masks_off": masks_off.gde,
            "reference_size": reference_size,
            "whole_set_cosine": math.nan if before is None else cosine(before, reference.gradient),
        }
        return row, stats.layer_rows(step), time.monotonic() - started

    def look_ahead(self, step: int) -> float:
        """For gde.cosine: today's gradient on the next step's examples. Returns the seconds."""
        started = time.monotonic()
        order, _ = self._draw_examples(step + 1)
        with self._measuring(step + 1):
            self.gradient_before = self._reference(order, step + 1)[0].gradient
        return time.monotonic() - started

    def _draw_examples(self, step: int) -> tuple[np.ndarray, list[np.ndarray]]:
        """An order of the whole set, and mini-batches that are independent of it."""
        config, examples = self.run.config, len(self.loader.data.train)
        rng = generator(config.seed, Stream.PROBE, step)
        order = rng.permutation(examples)
        count, size = config.gde.batches or 0, self.run.batch_size
        return order, [rng.choice(examples, size, replace=False) for _ in range(count)]

    @contextmanager
    def _measuring(self, step: int) -> Iterator[None]:
        ranks = self.loader.ranks
        with undisturbed(self.model), weights_kept(self.model):  # a pass may move a codebook, say
            seed = derive(self.run.config.seed, Stream.PROBE, step, MASKS, ranks.rank)
            seed_all(seed, ranks.device)
            yield

    def _reference(self, order: np.ndarray, step: int) -> tuple[Reference, int]:
        """The whole-set gradient, and the number of examples that it comes from."""
        gde, loader = self.run.config.gde, self.loader
        wanted = gde.reference_size or SAMPLE_FACTOR * (gde.batches or 0) * self.run.batch_size
        if wanted == "all" or (gde.reference_size or 0) >= len(order):
            chunks = loader.chunks(order, self.chunk_size)
            return self.meter.whole_set(loader.augmented(chunks, step, REFERENCE)), len(order)
        # Two chunks at least, since the sample's noise is told from how they differ.
        size = min(self.run.micro_batch_size, max(wanted // 2, 2 * loader.ranks.size))
        chunks = loader.chunks(order[: gde.reference_size or MAX_SAMPLE_GROWTH * wanted], size)
        with closing(loader.augmented(chunks, step, REFERENCE)) as loaded:
            return self.meter.sampled(loaded, list(map(len, chunks)), len(order), wanted)

    def _compare(self, batches: list[np.ndarray], reference: Reference, step: int) -> GradientStats:
        parts = [part for batch in batches for part in self.loader.micro_batches(batch)]
        loaded = self.loader.augmented(parts, step, MINI_BATCHES)
        return self.meter.compare(loaded, reference, self.run.config.accumulation_steps)

    def _mean_loss(self, batch: tuple[Inputs, Tensor]) -> tuple[Tensor, float]:
        inputs, targets = batch
        loss_sum, count = self.run.task.loss(self.predict(inputs), targets)
        return loss_sum / float(count), float(count)

    def _weights(self) -> Tensor:
        return torch.cat([as_real(p.detach()).flatten().cpu() for p in self.model.parameters()])


def fill_in_probe(config: Config, data: Data, model: nn.Module, total_steps: int) -> None:
    """Afterwards a null reference_size means a sample. Epochs and batch size must be filled in."""
    gde, allowed = config.gde, SHARE_OF_WORK * passes_of_training(config, data)
    whole_set = len(data.train) / (config.batch_size or 1)
    if gde.every and gde.enabled:
        gde.points = _even_points(gde.every, total_steps)
    if type(model) is MLP and sum(p.numel() for p in model.parameters()) <= SMALL_MLP_PARAMETERS:
        allowed += SMALL_MLP_EXTRA_PASSES
        whole_set *= SMALL_MLP_WHOLE_SET_COST
    given = [(gde.points or SIZES[0][0], gde.batches or SIZES[0][1])]
    for points, batches in given if gde.points or gde.batches else SIZES:
        # The mini-batches go with and without masks. A sample mostly grows at the last point alone.
        with_whole_set = points * (whole_set + 2 * batches)
        sample = SAMPLE_FACTOR * batches
        with_sample = points * (sample + 2 * batches) + (MAX_SAMPLE_GROWTH - 1) * sample
        if min(with_whole_set, with_sample) <= allowed:
            break
    gde.points, gde.batches = points, batches
    if gde.reference_size is None and with_whole_set <= max(allowed, with_sample):
        gde.reference_size = "all"


def _even_points(every: int, total_steps: int) -> int:
    points = math.ceil(total_steps / every)
    if not 2 <= points <= MAX_POINTS:
        raise UserError(
            f"gde.every={every} gives {points:,} of the 2 to {MAX_POINTS:,} points that a run may "
            f"have. Fit it to the {total_steps:,} steps, or set gde.every=null."
        )
    return points


def passes_of_training(config: Config, data: Data) -> float:
    epochs, batch_size = config.epochs or 1, config.batch_size or 1
    evaluated = min(config.dataset.train_eval_size or math.inf, len(data.train))
    evaluated += len(data.held_out)
    evaluations = math.ceil(epochs / (config.eval_every or 1))
    return (epochs * len(data.train) + EVALUATION_COST * evaluations * evaluated) / batch_size


def reference_examples(config: Config, data: Data) -> int:
    """A sample may grow past this where the gradient is weak."""
    gde, examples = config.gde, len(data.train)
    size = gde.reference_size or SAMPLE_FACTOR * (gde.batches or 0) * (config.batch_size or 1)
    return examples if size == "all" else min(size, examples)


def describe_probe(run: RunSpec) -> list[str]:
    """A line for the user, if the run measures gradients."""
    gde, size = run.config.gde, reference_examples(run.config, run.data)
    is_sample = size < len(run.data.train)
    reference = f"a sample of {size:,} examples" if is_sample else "the whole training set"
    line = f"GDE at {gde.points} points: {gde.batches} mini-batches against {reference}."
    return [line] if gde.enabled else []
