"""Early and late dropout in a Lightning Trainer."""

import math
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from lightning.pytorch import Callback, LightningDataModule, LightningModule, Trainer
from lightning.pytorch.loggers.logger import DummyLogger
from lightning.pytorch.strategies import DDPStrategy, DeepSpeedStrategy, SingleDeviceStrategy
from lightning.pytorch.utilities.signature_utils import is_param_in_hook_signature

from early_late.integrations.callback import SHARDED, Measurement, SchedulerCallback


class DropoutCallback(SchedulerCallback, Callback):
    """A step is one batch, or one group of accumulated batches, however many optimizers run."""

    _logged_step: int | None = None

    def on_train_start(self, trainer: Trainer, module: LightningModule) -> None:
        if self._options.get("kind") == "input" and not self._options.get("include"):
            # training_step need not call the LightningModule itself, so a hook there may not run.
            raise ValueError("Name the submodule that takes the input, as in include='net'.")
        groups = trainer.num_training_batches / trainer.accumulate_grad_batches
        per_epoch = math.ceil(groups) if math.isfinite(groups) else groups
        total = trainer.estimated_stepping_batches
        if len(trainer.optimizers) > 1 and total == trainer.max_steps:
            total = math.inf  # max_steps counts every optimizer's steps, so the batches are unknown
        self._attach(module, _steps_done(trainer), per_epoch, total)
        self._logged_step = None
        if self._gde_every:
            self._measurement(trainer, batch_idx=0)  # so that a refusal comes before training

    def on_train_batch_start(
        self, trainer: Trainer, module: LightningModule, batch: Any, batch_idx: int
    ) -> None:
        step = _steps_done(trainer)
        self.scheduler.set_step(step)
        if step != self._logged_step:  # or else it is a further batch of the same update
            self._log_step(trainer, step, batch_idx)
        if recording := self.scheduler.watch.recording:
            recording.enter(module)  # training_step is no call of the module, but may drop too

    def on_train_batch_end(self, trainer: Trainer, module: LightningModule, *_: Any) -> None:
        if recording := self.scheduler.watch.recording:
            recording.leave(module)
        self.scheduler.pause()

    def on_exception(self, *_: Any) -> None:
        if hasattr(self, "scheduler"):
            self.scheduler.close()

    def _log_step(self, trainer: Trainer, step: int, batch_idx: int) -> None:
        self._logged_step = step
        metrics = {}
        if trainer.log_every_n_steps and (step + 1) % trainer.log_every_n_steps == 0:
            metrics["dropout_rate"] = float(self.scheduler.rate)
        if self._is_due(step):
            measurement, loggers = self._measurement(trainer, batch_idx), trainer.loggers
            trainer.loggers = [DummyLogger() for _ in loggers]  # training_step may write to them
            try:
                metrics |= measurement.take(step)
            finally:
                trainer.loggers = loggers
        if metrics:  # module.log() would lose what falls between logging steps
            for logger in trainer.loggers:
                logger.log_metrics(metrics, step=step)
            trainer.callback_metrics.update({k: torch.tensor(v) for k, v in metrics.items()})

    def _measurement(self, trainer: Trainer, batch_idx: int) -> Measurement:
        module = trainer.lightning_module
        replicated = isinstance(trainer.strategy, SingleDeviceStrategy | DDPStrategy)
        if not replicated or isinstance(trainer.strategy, DeepSpeedStrategy):
            raise ValueError(SHARDED)
        pulls = is_param_in_hook_signature(module.training_step, "dataloader_iter", explicit=True)
        if self._gde_loss is None and (pulls or not module.automatic_optimization):
            raise ValueError(
                "gde_every cannot call a training_step that optimizes or fetches batches itself. "
                "Pass gde_loss=lambda module, batch: ..., which returns the loss."
            )
        return self._new_measurement(
            model=module,
            loss_of=partial(self._loss_of, trainer, batch_idx),
            loader=trainer.train_dataloader,
            accumulation=trainer.accumulate_grad_batches,
            world_size=trainer.world_size,
            owners_of_log=[part for part in module.modules() if isinstance(part, LightningModule)],
            batch_limit=trainer.num_training_batches,
        )

    def _loss_of(self, trainer: Trainer, batch_idx: int, batch: Any) -> Any:
        """Takes the batch along the way that the training loop does."""
        module = trainer.lightning_module
        hooks = trainer.datamodule  # as in training, its hook wins if it has one of its own
        default = LightningDataModule.on_before_batch_transfer
        if hooks is None or type(hooks).on_before_batch_transfer is default:
            hooks = module
        batch = hooks.on_before_batch_transfer(trainer.precision_plugin.convert_input(batch), 0)
        batch = trainer.strategy.batch_to_device(batch)
        with trainer.precision_plugin.train_step_context():
            if batch is None:
                output = None
            elif self._gde_loss is not None:
                output = self._gde_loss(module, batch)
            elif is_param_in_hook_signature(module.training_step, "batch_idx", min_args=2):
                output = module.training_step(batch, batch_idx)
            else:
                output = module.training_step(batch)
        if output is None:  # Lightning skips such a batch, so it has a count of 0
            return torch.zeros(()), 0
        return output["loss"] if isinstance(output, Mapping) else output


def _steps_done(trainer: Trainer) -> int:
    if trainer.lightning_module.automatic_optimization:
        return trainer.global_step
    # Here global_step counts every optimizer's steps. This count is checkpointed too.
    return trainer.fit_loop.epoch_loop.batch_progress.total.processed
