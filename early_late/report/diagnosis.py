"""A diagnosis's tables and figure. They need nothing but verdict.json, whoever trained the runs."""

import math
from dataclasses import dataclass
from statistics import fmean
from typing import Any

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from early_late.report.figures import COLOURS, Drawing, change_unit, keep_to_percent
from early_late.report.tables import Table
from early_late.store.outputs import main_figure
from early_late.studies.sentences import digits_for, spell_lr
from early_late.studies.statistics import Difference
from early_late.studies.trials import Setting
from early_late.studies.verdict import ArmScores
from early_late.tasks.metric import Metric


@dataclass
class DiagnosisReport:
    metric: Metric
    lr: float | None
    covers_examples: bool
    baseline: str
    validation: list[ArmScores]
    test: list[ArmScores]  # empty where there is no verdict

    @classmethod
    def of(cls, verdict: dict[str, Any]) -> "DiagnosisReport":
        arms = [
            ArmScores(
                name=arm["name"],
                split=arm["split"],
                setting=Setting(**arm["setting"]),
                scores={int(seed): score for seed, score in arm["scores"].items()},
                gain=Difference(**arm["gain"]) if arm["gain"] else None,
            )
            for arm in verdict["arms"]
        ]
        validation = [arm for arm in arms if arm.split == "validation"]
        test = [arm for arm in arms if arm.split == "test" and verdict["regime"]]
        return cls(
            metric=Metric(**verdict["metric_details"]),
            lr=verdict["lr"],
            covers_examples=verdict["covers_examples"],
            baseline=verdict["baseline"],
            validation=sorted(validation, key=_order),
            test=sorted(test, key=lambda arm: (arm.name != verdict["baseline"], _order(arm))),
        )

    def trial_table(self) -> pd.DataFrame:
        rows = [
            {"evaluate_on": arm.split, **vars(arm.setting), "seed": seed, self.metric.name: score}
            for arm in (*self.validation, *self.test)
            for seed, score in arm.scores.items()
        ]
        return pd.DataFrame(rows, columns=None if rows else ["evaluate_on"])

    def tables(self) -> dict[str, Table]:
        metric, tables = self.metric, {}
        direction = "" if metric.higher_is_better else " Lower is better."
        header = ["Arm", "n", metric.title]
        if self.test:
            rows = [[*self._cells(arm), self._change(arm)] for arm in self.test]
            caption = (
                f"{metric.heading('test')}, mean over n fresh seeds.{direction} Differences are "
                f"paired by seed, with {self._intervals}."
            )
            tables["Confirmation"] = Table([*header, "Δ from baseline"], rows, caption)
        if self.validation:
            caption = (
                f"{metric.heading('validation')}, mean over n seeds.{direction} Settings that "
                "fell behind got no more seeds, and the winners' scores flatter them."
            )
            tables["Search"] = Table(header, list(map(self._cells, self.validation)), caption)
        return tables

    def drawing(self) -> Drawing | None:
        if not self.test:
            return None
        lrs = [arm for arm in self.validation if arm.setting.schedule == "none"]
        figure = Figure(figsize=(9, 3.2), layout="constrained")
        caption = f"The change from the baseline on fresh seeds, with {self._intervals}."
        if len(lrs) > 1:
            caption += " On the left, the tuning without dropout, with a dash for each seed."
            tuning, confirmation = figure.subplots(1, 2)
            self._draw_tuning(tuning, lrs)
        else:
            confirmation = figure.subplots()
        self._draw_confirmation(confirmation)
        return Drawing(figure, main_figure("diagnose"), caption)

    def _draw_tuning(self, axes: Axes, arms: list[ArmScores]) -> None:
        colour, labels = COLOURS["none"], []
        axes.plot([_mean(arm) for arm in arms], color=colour, marker="o", ms=4, clip_on=False)
        for position, arm in enumerate(arms):
            scores = [score for score in arm.scores.values() if score is not None]
            axes.plot([position] * len(scores), scores, "_", color=colour, alpha=0.5)
            words = [spell_lr(arm.setting.lr_factor, self.lr)]
            if arm.setting.lr_factor == 1:
                words.append("yours")
            if arm.name == self.baseline:
                words.append("tuned")
            if math.isnan(_mean(arm)):
                words.append("diverged")
            labels.append("\n".join(words))
        axes.set_xticks(range(len(arms)), labels)
        axes.set(
            xlabel="Learning rate without dropout (evenly spaced)",
            ylabel=self._heading("validation"),
        )
        axes.set(xlim=(-0.5, len(arms) - 0.5))
        keep_to_percent(axes, "y", self.metric)

    def _draw_confirmation(self, axes: Axes) -> None:
        baseline, *others = self.test
        for position, arm in enumerate(others):
            if arm.gain:
                change, colour = self.metric.gain(arm.gain), COLOURS[arm.setting.schedule]
                axes.errorbar(
                    change.mean, position, xerr=change.margin, fmt="o", capsize=3, c=colour
                )
        label = f"Baseline: {baseline.name} ({self._score(baseline)}{self.metric.unit})"
        axes.axvline(0, color=COLOURS["none"], linestyle=":", label=label)
        axes.legend(loc="upper center", frameon=True, framealpha=1, edgecolor="white", fontsize=8)
        names = [arm.name.replace(", ", "\n") for arm in others]
        names = [
            n if arm.gain else f"{n}\n(diverged)" for n, arm in zip(names, others, strict=True)
        ]
        axes.set_yticks(range(len(others)), names)
        axes.set_ylim(len(others) - 0.5, -1)
        axes.set_xlabel(
            f"Change in test {self.metric.label}{change_unit(self.metric)}\nBars: {self._intervals}"
        )
        axes.xaxis.set_major_locator(MaxNLocator(5))

    @property
    def _intervals(self) -> str:
        return f"95% intervals over seeds {'and examples' if self.covers_examples else 'only'}"

    def _heading(self, split: str) -> str:
        direction = "" if self.metric.higher_is_better else " (lower is better)"
        return self.metric.heading(split) + direction

    def _cells(self, arm: ArmScores) -> list[str]:
        return [arm.name, str(len(arm.scores)), self._score(arm)]

    def _score(self, arm: ArmScores) -> str:
        return "diverged" if math.isnan(_mean(arm)) else format(_mean(arm), self.metric.digits)

    def _change(self, arm: ArmScores) -> str:
        if arm.name == self.baseline:
            return "the baseline"
        if arm.gain is None:
            return ""
        return format(self.metric.gain(arm.gain), f"+{digits_for(arm.gain, self.metric)}")


def _mean(arm: ArmScores) -> float:
    """NaN if any seed diverged."""
    return fmean(math.nan if score is None else score for score in arm.scores.values())


def _order(arm: ArmScores) -> tuple:
    setting = arm.setting
    rank = ["none", "standard", "early", "late"].index(setting.schedule)
    return rank, setting.lr_factor, setting.rate, setting.cutoff_share
