"""What has been measured of a run so far."""

import math
from dataclasses import dataclass, field
from statistics import fmean

import numpy as np

from early_late.store.folder import Row
from early_late.training.spec import RunSpec

Scores = dict[str, np.ndarray]  # by metric, one value for each example
Evaluation = dict[str, Scores]  # for "train" and "test"


@dataclass
class History:
    run: RunSpec
    status: str = "running"  # or finished, or diverged
    epochs: list[Row] = field(default_factory=list)  # the rows of epochs.csv
    gradients: list[Row] = field(default_factory=list)  # and of gradients.csv
    layers: list[Row] = field(default_factory=list)  # and of layers.csv
    scores: Scores = field(default_factory=dict)  # of the latest evaluation's held-out examples
    seconds: float = 0.0
    probe_seconds: float = 0.0

    def needs_evaluation(self, step: int) -> bool:
        """A resumed run may have its row for this step already."""
        due = self.status == "running" and self.run.evaluates_at(step)
        return due and step != self._last_evaluated_step()

    def needs_probe(self, step: int) -> bool:
        due = self.status == "running" and step in self.run.probe_steps
        return due and not (self.gradients and self.gradients[-1]["step"] == step)

    def needs_look_ahead(self, step: int) -> bool:
        """For gde.cosine, the step before a measurement takes a whole-set gradient too."""
        return self.run.config.gde.cosine and self.needs_probe(step + 1)

    def add_evaluation(self, step: int, evaluation: Evaluation) -> None:
        run = self.run
        epoch = step / run.steps_per_epoch
        row = {
            "epoch": int(epoch) if epoch.is_integer() else epoch,
            "dropout_rate": fmean(map(run.rate_at, range(self._last_evaluated_step(), step))),
            "lr": run.lr_at(step - 1),
            **metrics_of(run, evaluation),
        }
        self.epochs.append(row)
        self.scores = {metric.name: evaluation["test"][metric.name] for metric in run.metrics}
        self.update_status()

    def update_status(self) -> None:
        if not all(map(math.isfinite, self.epochs[-1].values())):
            self.status = "diverged"
        elif self._last_evaluated_step() == self.run.total_steps:
            self.status = "finished"

    def add_gradients(self, row: Row, layers: list[Row], seconds: float) -> None:
        self.gradients.append(row)
        self.layers += layers
        self.probe_seconds += seconds

    def _last_evaluated_step(self) -> int:
        return self.run.steps(self.epochs[-1]["epoch"]) if self.epochs else 0


def metrics_of(run: RunSpec, evaluation: Evaluation) -> Row:
    return {
        f"{split}_{metric.name}": float(scores[metric.name].mean(dtype=np.float64))
        for split, scores in evaluation.items()
        for metric in run.metrics
    }
