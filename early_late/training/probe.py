"""The gradient probe of a run: GDE, what it is made of, and the distance from the first weights."""

import math
import time
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from dataclasses import asdict
from itertools import islice

import numpy as np
import torch
from torch import Tensor, nn

from early_late.base.randomness import Stream, derive, generator, seed_all
from early_late.data.splits import Inputs
from early_late.dropout.sites import Site, nothing_dropped
from early_late.gradients.measure import SAMPLE_PARTS, mean_gradient, undisturbed
from early_late.gradients.statistics import Reference, Sample, compare, cosine
from early_late.models.state import copied
from early_late.store.folder import Row
from early_late.training.batches import Loader
from early_late.training.probe_size import MAX_SAMPLE_GROWTH, sample_batches
from early_late.training.spec import RunSpec

REFERENCE, MINI_BATCHES, MASKS = range(3)  # each has a random stream of its own
Piece = tuple[Inputs, Tensor]


class Probe:
    def __init__(self, run: RunSpec, model: nn.Module, sites: list[Site], loader: Loader) -> None:
        """The model must still hold its initial weights."""
        self.run, self.model, self.sites, self.loader = run, model, sites, loader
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
            with nothing_dropped(self.model):
                reference, reference_size = self._reference(order, step)
                masks_off = compare(self._gradients(batches, step), reference)
            stats = compare(self._gradients(batches, step), reference) if rate else masks_off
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
        with self._measuring(step + 1), nothing_dropped(self.model):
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
        # A pass may also move weights, such as those of a codebook or an averaged teacher.
        weights = copied(dict(self.model.named_parameters()))
        try:
            with undisturbed(self.model):
                seed = derive(self.run.config.seed, Stream.PROBE, step, MASKS, ranks.rank)
                seed_all(seed, ranks.device)
                yield
        finally:
            for name, parameter in self.model.named_parameters():
                parameter.data.copy_(weights[name])

    def _reference(self, order: np.ndarray, step: int) -> tuple[Reference, int]:
        """The whole-set gradient, and the number of examples that it comes from."""
        gde = self.run.config.gde
        if gde.reference_size is None:
            size = sample_batches(gde.batches or 0) * self.run.batch_size
            return self._sampled(order[: MAX_SAMPLE_GROWTH * size], size, step)
        if gde.reference_size != "all" and gde.reference_size < len(order):
            return self._sampled(order[: gde.reference_size], gde.reference_size, step)
        chunks = self.loader.chunks(order, self.chunk_size)
        gradient, _ = self._gradient(self.loader.augmented(chunks, step, REFERENCE))
        return Reference(gradient), len(order)

    def _sampled(self, allowed: np.ndarray, size: int, step: int) -> tuple[Reference, int]:
        """From the first `size` examples, and twice as many each time that those are too few."""
        # Two chunks at least, since the sample's noise is told from how they differ.
        chunk_size = min(self.run.piece_size, max(size // 2, 2 * self.loader.ranks.size))
        chunks = self.loader.chunks(allowed, chunk_size)
        chunks_per_part = math.ceil(size / chunk_size / SAMPLE_PARTS)
        sample, used = Sample(), 0
        with closing(self.loader.augmented(chunks, step, REFERENCE)) as loaded:
            for start in range(0, len(chunks), chunks_per_part):
                sample.add(*self._gradient(islice(loaded, chunks_per_part)))
                used += sum(map(len, chunks[start : start + chunks_per_part]))
                if used >= min(size, len(allowed)):
                    reference = sample.reference(used / len(self.loader.data.train))
                    if not reference.is_weak:
                        break
                    size *= 2
        return reference, used

    def _gradients(self, batches: list[np.ndarray], step: int) -> Iterator[Tensor]:
        pieces = [piece for batch in batches for piece in self.loader.pieces(batch)]
        with closing(self.loader.augmented(pieces, step, MINI_BATCHES)) as loaded:
            for _ in batches:
                yield self._gradient(islice(loaded, self.run.config.accumulation_steps))[0]

    def _gradient(self, pieces: Iterable[Piece]) -> tuple[Tensor, float]:
        return mean_gradient(self.model, self._mean_loss, pieces, self.loader.ranks.sum)

    def _mean_loss(self, piece: Piece) -> tuple[Tensor, float]:
        inputs, targets = piece
        loss_sum, count = self.run.task.loss(self.model(inputs), targets)
        return loss_sum / float(count), float(count)

    def _weights(self) -> Tensor:
        tensors = (parameter.detach().flatten().cpu() for parameter in self.model.parameters())
        return torch.cat(
            [torch.view_as_real(t).flatten() if t.is_complex() else t for t in tensors]
        )
