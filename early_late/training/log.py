"""What a run writes and shows: train.log, TensorBoard, CSV files, summary, and its metrics."""

import platform
import time
from functools import cache
from importlib.metadata import version
from typing import Any

import numpy as np
import torch
from torch.utils.tensorboard import SummaryWriter

from early_late.base.console import show_table
from early_late.store.folder import FINAL, PACKAGES, Row, metric_columns
from early_late.store.hashes import our_code
from early_late.store.identity import OUR_SOURCE, changed_code, digest
from early_late.store.migrations.records import is_earlier_event_file
from early_late.tasks.metric import LOSS
from early_late.training.checkpoint import save_checkpoint
from early_late.training.probe import describe_probe
from early_late.training.spec import RunSpec
from early_late.training.trainer import Trainer

SUFFIX = ".early-late"
RATE_POINTS = 60  # over the run, and as many again before the cutoff


class RunLog:
    """TensorBoard's events are a view of the CSV rows, and are written anew at each resume."""

    def __init__(self, trainer: Trainer, stack_size: int) -> None:
        self.trainer, self.run, self.history = trainer, trainer.run, trainer.history
        self.folder = trainer.run.folder
        self.stack_size = stack_size  # its members share the time
        self.clock = time.monotonic()
        self.status = "running"  # as last saved
        device = trainer.ranks.device
        name = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
        self.environment = {"device": name, "versions": _versions()}
        self.past = self._past()
        self.folder.write_config(self.run.config)
        self.folder.write_summary(self._summary())
        if trainer.step:
            self.folder.note(f"Resumed at step {trainer.step}.")
        else:
            self.folder.note(*self.run.notes, *describe_probe(self.run))
        self.tensorboard = _new_tensorboard(self.run)
        self.epochs_logged = self.gradients_logged = 0
        self._plot_new_rows()

    def update(self) -> None:
        """Log the rows that are new, and save a run that has ended."""
        for row in self.history.epochs[self.epochs_logged :]:
            self.folder.note(epoch_line(row, self.run))
        self._plot_new_rows()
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
        self.tensorboard.flush()
        save_checkpoint(self.trainer)
        self.folder.write_rows("epochs.csv", self.history.epochs, self.run.metrics)
        self.folder.write_rows("gradients.csv", self.history.gradients, self.run.metrics)
        if self.history.layers:
            self.folder.write_rows("layers.csv", self.history.layers, [])
        self.folder.write_summary(self._summary())

    def close(self) -> None:
        self.tensorboard.close()

    def _plot_new_rows(self) -> None:
        run, history, plot = self.run, self.history, self.tensorboard.add_scalar
        for row in history.epochs[self.epochs_logged :]:
            step = run.steps(row["epoch"])
            for name in (metric.name for metric in run.metrics):
                plot(f"{name}/train", row[f"train_{name}"], step)
                plot(f"{name}/{run.config.dataset.evaluate_on}", row[f"test_{name}"], step)
        for row in history.gradients[self.gradients_logged :]:
            for column in row.keys() - {"step", "dropout_rate"}:
                if column != "whole_set_cosine" or run.config.gde.cosine:
                    plot(f"gradients/{column.removeprefix('gradient_')}", row[column], row["step"])
        self.epochs_logged, self.gradients_logged = len(history.epochs), len(history.gradients)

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
            **self.environment,
            **self.past,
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

    def _past(self) -> dict[str, list]:
        """The other devices, versions and code that have trained this run's steps so far."""
        before, step, today = self.folder.summary(), self.trainer.step, self.run.identity
        earlier = before.get("earlier_versions", []) if step else []
        environment = {key: before.get(key) for key in self.environment}
        trained_since = step > max((part["until_step"] for part in earlier), default=0)
        if "versions" in before and trained_since and environment != self.environment:
            earlier.append({"until_step": step} | environment)
        changed = changed_code(self.folder.identity_beside(today), today)
        ignored = sorted({*before.get("ignored_code_changes", []), *changed})
        return {"earlier_versions": earlier, "ignored_code_changes": ignored}


@cache
def _versions() -> dict[str, str]:
    versions = {"python": platform.python_version()} | {name: version(name) for name in PACKAGES}
    return versions | {OUR_SOURCE: digest(our_code())}


def _new_tensorboard(run: RunSpec) -> SummaryWriter:
    """It starts with the two schedules, which are known in advance."""
    for path in run.folder.path.iterdir():
        if path.name.endswith(SUFFIX) or is_earlier_event_file(path.name):
            path.unlink()
    writer = SummaryWriter(run.folder.path, max_queue=1000, flush_secs=2, filename_suffix=SUFFIX)
    charts = {
        run.metric.heading(): ["Multiline", [f"{run.metric.name}/.*"]],
        "Gradient direction error": ["Multiline", ["gradients/gde$"]],
        "Dropout rate": ["Multiline", ["schedule/dropout_rate"]],
    }
    writer.add_custom_scalars({"Early and late dropout": charts})
    last, cutoff = run.total_steps - 1, run.cutoff_step
    marks = [*np.linspace(0, last, RATE_POINTS), *np.linspace(0, cutoff, RATE_POINTS), cutoff - 1]
    for step in sorted({round(step) for step in marks if 0 <= step <= last}):
        writer.add_scalar("schedule/dropout_rate", run.rate_at(step), step)
        writer.add_scalar("schedule/learning_rate", run.lr_at(step), step)
    return writer


def epoch_line(row: Row, run: RunSpec) -> str:
    digits = 0 if float(run.config.eval_every or 1).is_integer() else 2
    line = f"epoch {row['epoch']:>{len(str(run.epochs))}.{digits}f}/{run.epochs}"
    line += f"  rate {row['dropout_rate']:.3f}"
    for split, title in (("train", "train"), ("test", run.config.dataset.evaluate_on)):
        if run.metric != LOSS:
            title += f" {run.metric.spell(row[f'{split}_{run.metric.name}'])}"
        line += f"  {title} loss {row[f'{split}_loss']:.4f}"
    return line


def show_metrics(values: Row, run: RunSpec) -> None:
    held_out, metrics = run.config.dataset.evaluate_on, run.metrics[::-1]

    def row(title: str, numbers: dict, prefix: str) -> list[str]:
        columns = {metric: f"{prefix}_{metric.name}" for metric in metrics}
        return [title, *(m.spell(numbers[c]) if c in numbers else "" for m, c in columns.items())]

    rows = [row("train", values, "train"), row(held_out, values, "test")]
    best = run.metric.column(at_best_epoch=True)  # another metric may be best in another epoch
    if best in values:
        rows.append(row(f"{held_out}, best epoch", {best: values[best]}, "best_test"))
    if run.trivial:
        rows.append(row(f"{held_out}, {run.trivial['name']}", run.trivial, "test"))
    show_table(["Dropout off", *(metric.title for metric in metrics)], rows)
