"""A diagnosis's tables and figure. They need nothing but verdict.json, whoever trained the runs."""

import math
from statistics import fmean

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from early_late.report import figures
from early_late.report.figures import COLOURS, OTHER_COLOURS, Drawing
from early_late.report.results import Results
from early_late.report.tables import Table
from early_late.store.outputs import main_figure
from early_late.studies.sentences import digits_for, spell_lr
from early_late.studies.statistics import Difference
from early_late.studies.trials import Setting
from early_late.studies.verdict import ArmScores
from early_late.tasks.metric import Metric


class DiagnosisReport:
    def __init__(self, results: Results) -> None:
        self.results, verdict = results, results.verdict
        self.metric = Metric(**verdict["metric_details"])
        self.lr, self.baseline = verdict["lr"], verdict["baseline"]
        covered = "seeds and examples" if verdict["covers_examples"] else "seeds only"
        self.intervals = f"95% intervals over {covered}"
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
        arms.sort(key=_order)
        self.validation = [arm for arm in arms if arm.split == "validation"]
        self.test = [arm for arm in arms if arm.split == "test" and verdict["regime"]]
        self.test.sort(key=lambda arm: arm.name != self.baseline)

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
                f"paired by seed, with {self.intervals}."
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
        caption = (
            f"Each dot is an arm's change from the baseline on fresh seeds, with {self.intervals}. "
            "A bar that crosses the dotted line shows no measurable change."
        )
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
        axes.set_xlim(-0.5, len(arms) - 0.5)
        axes.set_xlabel("Learning rate without dropout, evenly spaced")
        axes.set_ylabel(figures.axis_label(self.results, self.metric, "validation"))
        figures.keep_to_percent(axes, self.metric)

    def _draw_confirmation(self, axes: Axes) -> None:
        baseline, *others = self.test
        rows = []
        for arm in others:
            name, colour = (
                arm.name.replace(", ", "\n"),
                COLOURS.get(arm.setting.schedule, OTHER_COLOURS[0]),
            )
            if arm.gain:
                rows.append((name, self.metric.gain(arm.gain.mean), arm.gain.margin, colour))
            else:
                rows.append((f"{name}\n(diverged)", math.nan, math.nan, colour))
        figures.draw_intervals(axes, rows)
        label = f"Baseline: {baseline.name} ({self._score(baseline)}{self.metric.unit})"
        axes.axvline(0, color=COLOURS["none"], linestyle=":", label=label)
        axes.legend(loc="upper center", frameon=True, framealpha=1, edgecolor="white", fontsize=8)
        axes.set_ylim(top=-1)  # room for the legend
        change = figures.axis_label(self.results, self.metric, "test", as_change=True)
        axes.set_xlabel(f"{change}\nBars: {self.intervals}")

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
    rank = {"none": 0, "standard": 1}.get(setting.schedule, 2)
    return rank, setting.schedule, setting.lr_factor, setting.rate, setting.cutoff_share
