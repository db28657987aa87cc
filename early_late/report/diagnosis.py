"""A diagnosis's tables and figure. They need nothing but verdict.json."""

import math
from statistics import fmean
from typing import Any

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from early_late.report import figures
from early_late.report.figures import COLOURS, OTHER_COLOURS, Drawing
from early_late.report.results import Results
from early_late.report.tables import Table
from early_late.studies.sentences import digits_for, spell_lr
from early_late.studies.statistics import Difference
from early_late.tasks.metric import Metric

Arm = dict[str, Any]  # an ArmScores, as verdict.json holds it


class DiagnosisReport:
    def __init__(self, results: Results) -> None:
        self.results, verdict = results, results.verdict
        self.metric, self.baseline = Metric(**verdict["metric_details"]), verdict["baseline"]
        covered = "seeds and examples" if verdict["covers_examples"] else "seeds only"
        self.intervals = f"95% intervals over {covered}"
        arms = sorted(verdict["arms"], key=_order)
        self.validation = [arm for arm in arms if arm["split"] == "validation"]
        self.test = [arm for arm in arms if arm["split"] == "test" and verdict["regime"]]
        self.test.sort(key=lambda arm: arm["name"] != self.baseline)

    def trial_table(self) -> pd.DataFrame:
        return pd.DataFrame(
            {"evaluate_on": arm["split"], **arm["setting"], "seed": int(seed), "score": score}
            for arm in (*self.validation, *self.test)
            for seed, score in arm["scores"].items()
        )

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
        caption = (
            f"{metric.heading('validation')}, mean over n seeds.{direction} Settings that fell "
            "behind got no more seeds, and the winners' scores flatter them."
        )
        return tables | {"Search": Table(header, list(map(self._cells, self.validation)), caption)}

    def drawing(self) -> Drawing | None:
        if not self.test:
            return None
        lrs = [arm for arm in self.validation if arm["setting"]["schedule"] == "none"]
        figure = Figure(figsize=(9, 3.2), layout="constrained")
        [panels] = figure.subplots(1, min(len(lrs), 2), squeeze=False)
        self._draw_confirmation(panels[-1])
        caption = (
            f"Each dot is an arm's change from the baseline on fresh seeds, with {self.intervals}. "
            "A bar that crosses the dotted line shows no measurable change."
        )
        if len(lrs) > 1:
            caption += " On the left, the tuning without dropout, with a dash for each seed."
            self._draw_tuning(panels[0], lrs)
        return Drawing(figure, "diagnose", caption)

    def _draw_tuning(self, axes: Axes, arms: list[Arm]) -> None:
        colour, labels = COLOURS["none"], []
        axes.plot([_mean(arm) for arm in arms], color=colour, marker="o", ms=4, clip_on=False)
        for position, arm in enumerate(arms):
            scores = [score for score in arm["scores"].values() if score is not None]
            axes.plot([position] * len(scores), scores, "_", color=colour, alpha=0.5)
            factor = arm["setting"]["lr_factor"]
            marks = {"yours": factor == 1, "tuned": arm["name"] == self.baseline}
            marks["diverged"] = math.isnan(_mean(arm))
            words = [spell_lr(factor, self.results.verdict["lr"]), *filter(marks.get, marks)]
            labels.append("\n".join(words))
        axes.set_xticks(range(len(arms)), labels)
        axes.set(
            xlim=(-0.5, len(arms) - 0.5), xlabel="Learning rate without dropout, evenly spaced"
        )
        axes.set_ylabel(figures.axis_label(self.results, self.metric, "validation"))
        figures.keep_to_percent(axes, self.metric)

    def _draw_confirmation(self, axes: Axes) -> None:
        baseline, *others = self.test
        rows = []
        for arm in others:
            name, gain = arm["name"].replace(", ", "\n"), self._gain(arm)
            colour = COLOURS.get(arm["setting"]["schedule"], OTHER_COLOURS[0])
            if gain:
                rows.append((name, gain.mean, gain.margin, colour))
            else:
                rows.append((f"{name}\n(diverged)", math.nan, math.nan, colour))
        figures.draw_intervals(axes, rows)
        label = f"Baseline: {self.baseline} ({self._cells(baseline)[-1]}{self.metric.unit})"
        axes.axvline(0, color=COLOURS["none"], linestyle=":", label=label)
        axes.legend(loc="upper center", frameon=True, framealpha=1, edgecolor="white", fontsize=8)
        axes.set_ylim(top=-1)  # room for the legend
        change = figures.axis_label(self.results, self.metric, "test", as_change=True)
        axes.set_xlabel(f"{change}\nBars: {self.intervals}")

    def _cells(self, arm: Arm) -> list[str]:
        score = "diverged" if math.isnan(_mean(arm)) else format(_mean(arm), self.metric.digits)
        return [arm["name"], str(len(arm["scores"])), score]

    def _gain(self, arm: Arm) -> Difference | None:
        """In the metric's own direction."""
        return self.metric.gain(Difference(**arm["gain"])) if arm["gain"] else None

    def _change(self, arm: Arm) -> str:
        if gain := self._gain(arm):
            return format(gain, f"+{digits_for(gain, self.metric)}")
        return "the baseline" if arm["name"] == self.baseline else ""


def _mean(arm: Arm) -> float:
    """NaN if any seed diverged."""
    return fmean(math.nan if score is None else score for score in arm["scores"].values())


def _order(arm: Arm) -> tuple:
    setting = arm["setting"]
    rank = {"none": 0, "standard": 1}.get(setting["schedule"], 2)
    return rank, *(setting[key] for key in ("schedule", "lr_factor", "rate", "cutoff_share"))
