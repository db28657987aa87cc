"""Early and late dropout in a Transformers Trainer."""

import math
from typing import Any

from transformers import TrainerCallback, TrainerState, TrainingArguments

from early_late.integrations import SchedulerCallback


class DropoutCallback(SchedulerCallback, TrainerCallback):
    """Follows the trainer's own count of updates, which a resume restores."""

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: Any, **parts: Any
    ) -> None:
        try:
            per_epoch: float = math.ceil(
                len(parts["train_dataloader"]) / args.gradient_accumulation_steps
            )
        except TypeError:  # a streamed dataset
            per_epoch = math.inf
        self._attach(parts["model"], state.global_step, per_epoch, state.max_steps)

    def on_step_begin(
        self, args: TrainingArguments, state: TrainerState, control: Any, **parts: Any
    ) -> None:
        self.scheduler.set_step(state.global_step)
