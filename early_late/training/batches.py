"""Which examples a process gets, and when."""

from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass
from itertools import islice

import numpy as np
import torch
from torch import Tensor, nn

from early_late.base.randomness import Stream, derive, generator
from early_late.config.schema import AugmentConfig
from early_late.data.run_data import Data
from early_late.data.splits import Batches, Inputs, Request, Split, TensorSplit
from early_late.data.streaming import streamed
from early_late.training.devices import Calling, Ranks
from early_late.training.spec import RunSpec

# The examples of one update, as `accumulation_steps` micro-batches of (inputs, targets).
Batch = Iterable[tuple[Inputs, Tensor]]


@dataclass
class Loader:
    run: RunSpec
    data: Data
    ranks: Ranks
    check_stop: Callable[[], None] = lambda: None  # raises Stopped after a signal
    evaluation_size: int | None = None  # examples in one pass of an evaluation, if set

    def calling(self, model: nn.Module) -> nn.Module:
        """What to call with a batch's inputs: the model, if need be in a wrapper."""
        bf16 = self.run.config.precision == "bf16"
        is_plain = not (bf16 or isinstance(self.data.example[0], dict))
        return model if is_plain else Calling(model, bf16, self.ranks.device)

    def training_batches(self, start: int) -> Generator[Batch, None, None]:
        """Every batch from step `start` on. Each must be used up before the next is taken."""
        with closing(self._load(self.training_requests(start))) as parts:
            for _ in range(start, self.run.total_steps):
                yield islice(parts, self.run.config.accumulation_steps)

    def plain(self, split: Split, chunks: list[np.ndarray]) -> Batches:
        """These examples, without augmentation."""
        requests = (Request(self.ranks.share(chunk)) for chunk in chunks)
        return self._interruptible(split.batches(requests, AugmentConfig(), self.ranks.device))

    def augmented(self, chunks: list[np.ndarray], *position: int) -> Batches:
        """These training examples, augmented as in training, for the probe."""
        requests = (
            self._augmented_request(chunk, Stream.PROBE, *position, number)
            for number, chunk in enumerate(chunks)
        )
        return self._interruptible(self._load(requests))

    def micro_batches(self, batch: np.ndarray) -> list[np.ndarray]:
        count = self.run.config.accumulation_steps
        return [batch] if count == 1 else np.array_split(batch, count)

    def chunks(self, indices: np.ndarray, size: int) -> list[np.ndarray]:
        """A last chunk that would leave BatchNorm a single example joins the one before."""
        last_start = len(indices) - 2 * self.ranks.size
        return np.split(indices, range(size, last_start + 1, size))

    def training_requests(self, start: int) -> Iterator[Request]:
        run, size = self.run, self.run.batch_size
        for step in range(start, run.total_steps):
            epoch, index = divmod(step, run.steps_per_epoch)
            if index == 0 or step == start:
                rng = generator(run.config.seed, Stream.ORDER, epoch)
                order = rng.permutation(len(self.data.train))
            batch = order[index * size : (index + 1) * size]
            for number, micro_batch in enumerate(self.micro_batches(batch)):
                yield self._augmented_request(micro_batch, Stream.AUGMENT, step, number)

    def _augmented_request(self, indices: np.ndarray, stream: Stream, *position: int) -> Request:
        config, share = self.run.config, self.ranks.share(indices)
        if config.augment == AugmentConfig() and not self.data.train.draws_random:
            return Request(share)
        return Request(share, derive(config.seed, stream, *position, self.ranks.rank))

    def _load(self, requests: Iterable[Request]) -> Batches:
        split, augment, device = self.data.train, self.run.config.augment, self.ranks.device
        if augment.randaugment and device.type != "cpu" and isinstance(split, TensorSplit):
            # It is slow, and would wait for the device, so workers do it on the CPU.
            def make_batch(request: Request) -> tuple[Inputs, Tensor]:
                return next(split.batches([request], augment, torch.device("cpu")))

            return streamed(make_batch, requests, None, device)
        return split.batches(requests, augment, device)

    def _interruptible(self, batches: Batches) -> Batches:
        with closing(batches):
            for batch in batches:
                self.check_stop()
                yield batch
