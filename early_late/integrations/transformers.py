"""Early and late dropout in a Transformers Trainer."""

import copy
import inspect
import math
import traceback
from collections.abc import Callable
from typing import Any

import torch
from transformers import Trainer, TrainerCallback, TrainerState

from early_late.dropout.sites import unwrap
from early_late.gradients.side_effects import undisturbed
from early_late.integrations.callback import SHARDED, Measurement, SchedulerCallback


class DropoutCallback(SchedulerCallback, TrainerCallback):
    """Follows the trainer's own count of updates, which a resume restores."""

    def on_train_begin(self, args: Any, state: TrainerState, control: Any, **parts: Any) -> None:
        loader = parts["train_dataloader"]
        try:
            per_epoch: float = math.ceil(len(loader) / args.gradient_accumulation_steps)
        except TypeError:  # a streamed dataset
            per_epoch = math.inf
        self._attach(parts["model"], state.global_step, per_epoch, state.max_steps)
        trainer = _calling_trainer()
        # Go ahead of the callbacks that report, so that they see what on_log adds.
        handler = trainer.callback_handler
        handler.callbacks = sorted(handler.callbacks, key=lambda other: other is not self)
        if self._gde_every:
            self._measurement(trainer, loader)  # so that a refusal comes before training

    def on_step_begin(self, args: Any, state: TrainerState, control: Any, **parts: Any) -> None:
        self.scheduler.set_step(state.global_step)
        if self._is_due(state.global_step):
            trainer = _calling_trainer()
            metrics = self._measurement(trainer, parts["train_dataloader"]).take(state.global_step)
            Trainer.log(trainer, metrics)  # a subclass's log() may flush its own averages too soon

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self.scheduler.pause()

    def on_log(self, args: Any, state: TrainerState, control: Any, logs: dict, **_: Any) -> None:
        if "loss" in logs and hasattr(self, "scheduler"):  # not an evaluation, nor the summary
            logs["dropout_rate"] = float(self.scheduler.rate)
            state.log_history[-1]["dropout_rate"] = logs["dropout_rate"]  # a copy, made before

    def _measurement(self, trainer: Trainer, loader: Any) -> Measurement:
        if trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled:
            raise ValueError(SHARDED)
        return self._new_measurement(
            model=unwrap(trainer.model),
            loss_of=_TrainerLoss(trainer, self._gde_loss),
            loader=loader,
            accumulation=trainer.args.gradient_accumulation_steps,
            world_size=trainer.args.world_size,
            owners_of_log=[trainer],
        )


def _calling_trainer() -> Trainer:
    """Callbacks are not handed the Trainer, which alone has the loss and the reporters."""
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        if isinstance(frame.f_locals.get("self"), Trainer):
            return frame.f_locals["self"]
    raise ValueError("This callback needs a Trainer. In your own loop, use DropoutScheduler.")


class _TrainerLoss:
    """Does what the Trainer's training_step does, up to the backward pass."""

    def __init__(self, trainer: Trainer, gde_loss: Callable | None) -> None:
        self.trainer, self.model, self.gde_loss = trainer, unwrap(trainer.model), gde_loss
        self.divides_by_items: bool | None = None  # known from the first batch on

    def __call__(self, batch: Any) -> Any:
        batch = self.trainer._prepare_inputs(batch)  # subclasses override it
        with self.trainer.compute_loss_context_manager():
            if self.gde_loss is not None:
                return self.gde_loss(self.model, batch)
            if self.divides_by_items is None:
                self.divides_by_items = self._is_divided_by_items(batch)
            if self.divides_by_items:
                items = self._items_in(batch)
                return self._loss(batch, items) * items, items
            loss = self._loss(batch, None)
        if self.trainer.label_smoother is None or "labels" not in batch:
            return loss
        count = (batch["labels"] != -100).sum()  # the smoother is not one of torch's losses
        return loss * count, count

    def _is_divided_by_items(self, batch: Any) -> bool:
        """Whether a `num_items_in_batch` of 2 gives half the loss that 1 gives."""
        items = self._items_in(batch)
        if items is None:
            return False
        sums = []
        for count in (torch.ones_like(items), torch.full_like(items, 2)):
            with undisturbed(self.model):
                sums.append(self._loss(batch, count).detach() * count)
        return torch.allclose(sums[0], sums[1], rtol=1e-4, atol=0)

    def _items_in(self, batch: Any) -> Any:
        return self.trainer.get_batch_samples(iter([batch]), 1, self.trainer.args.device)[1]

    def _loss(self, batch: Any, items: Any) -> Any:
        batch = copy.copy(batch)  # compute_loss may pop the labels
        return self.trainer.compute_loss(self.model, batch, num_items_in_batch=items)
