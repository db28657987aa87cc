"""A study's main figure: the final metric and train loss of every arm."""

import math
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from early_late.report import figures
from early_late.report.arm_names import spell
from early_late.report.figures import MAX_ARMS, Drawing, schedule_colours
from early_late.report.results import ArmResults, Results
from early_late.store.outputs import main_figure

BASELINE_DASHES = (":", "--", "-.")
SPACING = 0.12  # between the bars of two schedules at one value, as a share of a step on the axis

Points = dict[ArmResults, tuple[float, float]]  # each a mean and its margin


def draw_comparison(results: Results) -> Drawing:
    """The metric and train loss: against the swept key if that is a number, or else arm by arm."""
    arms, measures = results.finished_arms[:MAX_ARMS], figures.final_measures(results)
    key = _numeric_key(results, arms)
    size = 3 + 2.5 * len(measures), 3.5 if key else 1.5 + 0.28 * len(arms)
    figure = Figure(figsize=size, layout="constrained")
    [panels] = figure.subplots(1, len(measures), sharey=key is None, squeeze=False)
    for axes, (column, _, label) in zip(panels, measures, strict=True):
        points = {arm: _point(arm, column, bool(results.baselines)) for arm in arms}
        if key:
            _against_key(axes, points, key, results)
            axes.set(xlabel=figures.key_label(key), ylabel=label)
        else:
            _arm_by_arm(axes, points, results.baselines)
            axes.set(xlabel=label)
    figures.keep_to_percent(panels[0], results.metric, "y" if key else "x")
    if handles := panels[0].get_legend_handles_labels()[0]:
        figure.legend(handles=handles, loc="outside lower center", ncols=4 if key else 3)

    reading = "Bars are 95% intervals of the mean."
    if results.baselines:
        reading = (
            f"Bars and bands are 95% intervals of the paired difference from {results.against}. "
            "One that does not reach the baseline's line is significant before Holm's correction."
        )
    if len(measures) > 1:
        reading += " An arm with a lower train loss fits the training data better."
    text = figures.caption(results, [len(arm.finished) for arm in arms], reading)
    return Drawing(figure, main_figure(results.study.get("name", "")), text)


def _numeric_key(results: Results, arms: list[ArmResults]) -> str | None:
    key = results.study.get("key") or (results.shown[0] if len(results.shown) == 1 else "")
    points = [(arm.schedule, arm.settings.get(key)) for arm in arms]
    values = [arm.settings[key] for arm in arms if key in arm.settings]
    enough = results.study.get("key") or len(set(map(repr, values))) > 2  # to make a curve
    numeric = enough and values and all(type(value) in (int, float) for value in values)
    return key if numeric and len(set(points)) == len(points) else None


def _point(arm: ArmResults, column: str, paired: bool) -> tuple[float, float]:
    """The mean, and a bar that clears the baseline exactly when the paired interval clears zero."""
    own = arm.mean(column)
    return own.mean, arm.minus(arm.baseline, column).margin if paired else own.margin


def _against_key(axes: Axes, points: Points, key: str, results: Results) -> None:
    """A curve for each schedule that takes the key's values, and a level line for any other."""
    colours, references = schedule_colours(list(points)), results.study.get("references", [])
    curves: dict[str, list[ArmResults]] = {}
    for arm in points:
        curves.setdefault(arm.schedule, []).append(arm)
    levels = [
        curves.pop(name)[0]
        for name, arms in list(curves.items())
        if key not in arms[0].settings or (len(arms) == 1 and name in references)
    ]

    def style(arm: ArmResults) -> dict[str, Any]:
        return {"color": colours[arm.schedule], "label": figures.legend_name(arm)}

    for arm in levels:
        mean, margin = points[arm]
        axes.axhline(mean, linestyle=":" if arm.baseline is None else "--", **style(arm))
        if not math.isnan(margin):
            axes.axhspan(mean - margin, mean + margin, color=colours[arm.schedule], alpha=0.1, lw=0)
    values = sorted({arm.settings[key] for arms in curves.values() for arm in arms})
    for number, arms in enumerate(curves.values()):
        shift = SPACING * (number - (len(curves) - 1) / 2)
        places = [values.index(arm.settings[key]) + shift for arm in arms]
        means, margins = zip(*(points[arm] for arm in arms), strict=True)
        line = ":" if arms[0].schedule == "none" else "-"
        axes.errorbar(
            places, means, margins, marker="o", ms=4, capsize=2, ls=line, **style(arms[0])
        )
        for arm in set(arms) & set(results.baselines):
            if len(results.baselines) == 1:  # one point of a curve, as with baseline=ARM
                axes.axhline(points[arm][0], color="black", ls=":", label=f"baseline: {arm.name}")
    labels = [spell(value, key) for value in values]
    crowded = len(labels) * max(map(len, labels), default=0) > 40
    axes.set_xticks(range(len(values)), labels, rotation=45 if crowded else 0)


def _arm_by_arm(axes: Axes, points: Points, baselines: list[ArmResults]) -> None:
    colours = schedule_colours(list(points))
    rows = [(arm.name[:60], *point, colours[arm.schedule]) for arm, point in points.items()]
    figures.draw_intervals(axes, rows)
    if len(baselines) <= len(BASELINE_DASHES):  # more lines could not be told apart
        for arm, dashes in zip(
            [a for a in baselines if a in points], BASELINE_DASHES, strict=False
        ):
            label = f"baseline: {arm.name[:40]}"
            axes.axvline(points[arm][0], color="black", ls=dashes, lw=1, label=label)
