"""The training loop: batch, rate, loss, backward, step, measure."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, closing, nullcontext
from functools import cached_property

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from early_late.base.randomness import Stream, derive, seed_all
from early_late.data.splits import Inputs
from early_late.models.setup import set_up_model
from early_late.training.batches import Batch, Loader
from early_late.training.devices import for_training, syncing_gradients
from early_late.training.ema import WeightEMA
from early_late.training.evaluation import evaluate
from early_late.training.history import History
from early_late.training.optimizer import build_optimizer, set_learning_rate
from early_late.training.probe import Probe


def train(trainer: "Trainer", after_step: Callable[[], None]) -> None:
    """Train to the end. `after_step` logs, saves and answers signals: see launch/runner.py.

    For small MLPs, fast/ has a stand-in for the Trainer. Any edit to this file's code turns it
    off, so you can read on as if it were not there.
    """
    with closing(trainer.loader.training_batches(start=trainer.step)) as batches:
        while True:
            trainer.measure()
            after_step()
            if not trainer.is_running():
                return
            trainer.train_step(next(batches))


class Trainer:
    def __init__(self, loader: Loader) -> None:
        self.loader, self.ranks = loader, loader.ranks
        self.run = run = loader.run
        self.model, self.dropout_sites = set_up_model(run.config, loader.data)
        self.model.to(self.ranks.device)
        self.parameters = list(self.model.parameters())
        self.step = 0  # the number of updates done
        self.history = History(run)
        # Two ways to call the same model: the second adds DDP and torch.compile, where asked for.
        self.predict = loader.calling(self.model)
        self.forward = for_training(self.predict, run.config, self.ranks)
        self.probe = Probe(self.model, self.dropout_sites, loader)
        self.ema = WeightEMA(self.model, run.config.ema_decay) if run.config.ema_decay else None

    @cached_property
    def optimizer(self) -> Optimizer:
        return build_optimizer(self.run.config.optimizer, self.model)

    def train_step(self, batch: Batch) -> None:
        rate = self.run.rate_at(self.step)
        for site in self.dropout_sites:
            site.set_rate(rate)
        set_learning_rate(self.optimizer, self.run.lr_at(self.step))

        self.optimizer.zero_grad()
        count = 0
        for inputs, targets in self._micro_batches(batch):  # one, unless gradients are accumulated
            loss_sum, terms = self.run.task.loss(self.forward(inputs), targets)
            loss_sum.backward()
            count += terms
        self._divide_gradients(count)
        if self.run.config.clip_grad_norm:
            nn.utils.clip_grad_norm_(self.parameters, self.run.config.clip_grad_norm)
        self.optimizer.step()
        if self.ema:
            self.ema.update()
        self.step += 1

    def measure(self) -> None:
        if self.history.needs_evaluation(self.step):
            with self.evaluated_weights():
                self.history.add_evaluation(self.step, evaluate(self.predict, self.loader))
        if self.history.needs_probe(self.step):
            self.optimizer.zero_grad()  # leaves their memory to the probe's own gradients
            self.history.add_gradients(*self.probe.measure(self.step))
        if self.history.needs_look_ahead(self.step):
            self.history.probe_seconds += self.probe.look_ahead(self.step)

    def is_running(self) -> bool:
        return self.history.status == "running"

    def evaluated_weights(self) -> AbstractContextManager:
        return self.ema.swapped_in() if self.ema else nullcontext()

    def _micro_batches(self, batch: Batch) -> Iterator[tuple[Inputs, Tensor]]:
        """Seed the masks from the position, so that arms pair up and resumes are exact."""
        config, ranks = self.run.config, self.ranks
        for number, micro_batch in enumerate(batch):
            seed_all(derive(config.seed, Stream.MASKS, self.step, number, ranks.rank), ranks.device)
            with syncing_gradients(self.forward, number == config.accumulation_steps - 1):
                yield micro_batch

    def _divide_gradients(self, count: Tensor | int) -> None:
        """Turn the gradient of the batch's summed loss into that of its mean."""
        divisor = self.ranks.mean(count)  # DDP has averaged the gradients over the ranks too
        if isinstance(divisor, Tensor):
            divisor = divisor.where(divisor > 0, 1)  # a batch may be nothing but padding
        gradients = [parameter.grad for parameter in self.parameters if parameter.grad is not None]
        torch._foreach_div_(gradients, divisor)
