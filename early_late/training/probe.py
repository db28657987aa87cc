"""The probe: it measures GDE during a run, and the distance from the first weights."""

import math
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import asdict

import numpy as np
import torch
from torch import Tensor, nn

from early_late.base.randomness import Stream, derive, generator, seed_all
from early_late.data.splits import Inputs
from early_late.dropout.sites import Site, nothing_dropped
from early_late.gradients.measure import Meter, as_real
from early_late.gradients.side_effects import undisturbed, weights_kept
from early_late.gradients.statistics import GradientStats, Reference, cosine
from early_late.store.folder import Row
from early_late.training.batches import Loader
from early_late.training.probe_size import MAX_SAMPLE_GROWTH, sample_batches
from early_late.training.spec import RunSpec

REFERENCE, MINI_BATCHES, MASKS = range(3)  # each has a random stream of its own


class Probe:
    def __init__(self, run: RunSpec, model: nn.Module, sites: list[Site], loader: Loader) -> None:
        """The model must still hold its initial weights."""
        self.run, self.model, self.sites, self.loader = run, model, sites, loader
        self.meter = Meter(model, self._mean_loss, loader.ranks.sum)
        self.initial_weights = self._weights() if run.probe_steps else torch.empty(0)
        self.chunk_size = run.piece_size  # of the whole set; BatchNorm and mixup depend on it
        self.gradient_before: Tensor | None = None  # the whole-set gradient of the previous step

    def measure(self, step: int) -> tuple[Row, float]:
        """A row of gradients.csv, and the seconds that it took."""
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
        row = asdict(stats) | {
            "step": step,
            "dropout_rate": rate,
            "distance": float(np.linalg.norm((self._weights() - self.initial_weights).double())),
            "gde_masks_off": masks_off.gde,
            "reference_size": reference_size,
            "whole_set_cosine": math.nan if before is None else cosine(before, reference.gradient),
        }
        return row, time.monotonic() - started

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
        if gde.reference_size is None:
            wanted = sample_batches(gde.batches or 0) * self.run.batch_size
            allowed = order[: MAX_SAMPLE_GROWTH * wanted]
        elif gde.reference_size != "all" and gde.reference_size < len(order):
            wanted, allowed = gde.reference_size, order[: gde.reference_size]
        else:
            chunks = loader.chunks(order, self.chunk_size)
            return self.meter.whole_set(loader.augmented(chunks, step, REFERENCE)), len(order)
        # Two chunks at least, since the sample's noise is told from how they differ.
        chunks = loader.chunks(
            allowed, min(self.run.piece_size, max(wanted // 2, 2 * loader.ranks.size))
        )
        with closing(loader.augmented(chunks, step, REFERENCE)) as loaded:
            return self.meter.sampled(loaded, list(map(len, chunks)), len(order), wanted)

    def _compare(self, batches: list[np.ndarray], reference: Reference, step: int) -> GradientStats:
        pieces = [piece for batch in batches for piece in self.loader.pieces(batch)]
        loaded = self.loader.augmented(pieces, step, MINI_BATCHES)
        return self.meter.compare(loaded, reference, self.run.config.accumulation_steps)

    def _mean_loss(self, batch: tuple[Inputs, Tensor]) -> tuple[Tensor, float]:
        inputs, targets = batch
        loss_sum, count = self.run.task.loss(self.model(inputs), targets)
        return loss_sum / float(count), float(count)

    def _weights(self) -> Tensor:
        return torch.cat([as_real(p.detach()).flatten().cpu() for p in self.model.parameters()])
