"""Early and late dropout in a Lightning Trainer."""

import math
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer

from early_late.integrations import SchedulerCallback


class DropoutCallback(SchedulerCallback, Callback):
    """A step is one batch, or one group of accumulated batches, however many optimizers run."""

    def on_train_start(self, trainer: Trainer, module: LightningModule) -> None:
        if self._options.get("kind") == "input" and not self._options.get("include"):
            # training_step need not call the LightningModule itself, so a hook there may not run.
            raise ValueError("Name the submodule that takes the input, as in include='net'.")
        groups = trainer.num_training_batches / trainer.accumulate_grad_batches
        per_epoch = math.ceil(groups) if math.isfinite(groups) else groups
        self._attach(module, _steps_done(trainer), per_epoch, trainer.estimated_stepping_batches)

    def on_train_batch_start(self, trainer: Trainer, *_: Any) -> None:
        self.scheduler.set_step(_steps_done(trainer))


def _steps_done(trainer: Trainer) -> int:
    if trainer.lightning_module.automatic_optimization:
        return trainer.global_step
    # Here global_step counts every optimizer's steps. This count is checkpointed too.
    return trainer.fit_loop.epoch_loop.batch_progress.total.processed
