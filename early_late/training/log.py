"""A run's files while it trains: train.log, TensorBoard, the CSV files, checkpoint and summary."""

import platform
import time
from functools import cache
from importlib.metadata import version
from typing import Any

import torch

from early_late.store.folder import FINAL, PACKAGES, metric_columns
from early_late.store.identity import OUR_SOURCE, changed_code, digest
from early_late.training.checkpoint import save_checkpoint
from early_late.training.screen import epoch_line
from early_late.training.sources import our_code
from early_late.training.tensorboard_log import TensorBoardLog
from early_late.training.trainer import Trainer


class RunLog:
    def __init__(self, trainer: Trainer, stack_size: int) -> None:
        self.trainer, self.run, self.history = trainer, trainer.run, trainer.history
        self.folder = trainer.run.folder
        self.stack_size = stack_size  # its members share the time
        self.clock = time.monotonic()
        self.status = "running"  # as last saved
        self.earlier_versions = self._earlier_versions()
        self.ignored_code_changes = self._ignored_code_changes()
        self.epochs_logged = len(self.history.epochs)
        self.folder.write_config(self.run.config)
        self.folder.write_summary(self._summary())
        self.folder.note(
            *([f"Resumed at step {trainer.step}."] if trainer.step else self.run.notes)
        )
        self.tensorboard = TensorBoardLog(self.history)
        self.tensorboard.update(trainer.step)

    def update(self) -> None:
        """Log the rows that are new, and save a run that has ended."""
        if not self.tensorboard.is_up_to_date():
            self.tensorboard.update(self.trainer.step)
            for row in self.history.epochs[self.epochs_logged :]:
                self.folder.note(epoch_line(row, self.run))
            self.epochs_logged = len(self.history.epochs)
        if self.history.status in FINAL:
            self.save()

    def save(self, interrupted: bool = False) -> None:
        if self.status in FINAL:
            return
        self.status = "interrupted" if interrupted else self.history.status
        now = time.monotonic()
        self.history.seconds += (now - self.clock) / self.stack_size
        self.clock = now
        # The summary comes last: a run that it calls finished has all its files.
        self.tensorboard.writer.flush()
        save_checkpoint(self.trainer)
        self.folder.write_rows("epochs.csv", self.history.epochs, self.run.metrics)
        self.folder.write_rows("gradients.csv", self.history.gradients, self.run.metrics)
        self.folder.write_summary(self._summary())

    def close(self) -> None:
        self.tensorboard.close()

    def _summary(self) -> dict[str, Any]:
        config = self.run.config
        return {
            "status": self.status,
            **self._final_metrics(),
            "trivial": self.run.trivial,
            "evaluate_on": config.dataset.evaluate_on,
            "train_eval_size": config.dataset.train_eval_size,
            "gde_reference_size": config.gde.reference_size,
            "step": self.trainer.step,
            "total_steps": self.run.total_steps,
            "seconds": round(self.history.seconds, 3),
            "probe_seconds": round(self.history.probe_seconds, 3),
            "threads": torch.get_num_threads(),
            "processes": self.trainer.ranks.size,
            **self._environment(),
            "earlier_versions": self.earlier_versions,
            "ignored_code_changes": self.ignored_code_changes,
        }

    def _final_metrics(self) -> dict[str, float | None]:
        """They are null unless the run has finished."""
        rows, columns = self.history.epochs, metric_columns(self.run.metrics)
        bests = {metric.column(at_best_epoch=True): metric for metric in self.run.metrics}
        if self.status != "finished":
            return dict.fromkeys([*columns, *bests])
        final: dict[str, float | None] = {column: rows[-1][column] for column in columns}
        for column, metric in bests.items():
            final[column] = metric.best(row[metric.column()] for row in rows)
        return final

    def _environment(self) -> dict[str, Any]:
        device = self.trainer.ranks.device
        name = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
        return {"device": name, "versions": _versions()}

    def _ignored_code_changes(self) -> list[str]:
        """The files that have changed since the run began, at this resume or an earlier one."""
        today = self.run.identity
        changed = changed_code(self.folder.identity_beside(today), today)
        return sorted({*self.folder.summary().get("ignored_code_changes", []), *changed})

    def _earlier_versions(self) -> list[dict[str, Any]]:
        """The devices and versions that trained the steps so far, where they were other ones."""
        step = self.trainer.step
        if step == 0:
            return []
        before = self.folder.summary()
        earlier = before.get("earlier_versions", [])
        environment = {key: before.get(key) for key in ("device", "versions")}
        trained_since = step > max((part["until_step"] for part in earlier), default=0)
        if "versions" in before and trained_since and environment != self._environment():
            earlier.append({"until_step": step} | environment)
        return earlier


@cache
def _versions() -> dict[str, str]:
    versions = {"python": platform.python_version()} | {name: version(name) for name in PACKAGES}
    return versions | {OUR_SOURCE: digest(our_code())}
