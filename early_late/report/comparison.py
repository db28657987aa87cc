"""A study's main figure: the final metric and train loss of every arm."""

import math
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from early_late.report import figures
from early_late.report.arm_names import spell
from early_late.report.figures import AXIS_NAMES, COLOURS, MAX_ARMS, Drawing, schedule_colours
from early_late.report.results import ArmResults, Results
from early_late.store.outputs import main_figure

BASELINE_DASHES = (":", "--", "-.")
Points = dict[ArmResults, tuple[float, float]]  # each a mean and its margin


def draw_comparison(results: Results) -> Drawing:
    """The metric and train loss: against the swept key if that is a number, or else arm by arm."""
    arms = results.finished_arms
    key = _numeric_key(results, arms)
    height = 3.5 if key else 1.5 + 0.28 * min(len(arms), MAX_ARMS)
    figure = Figure(figsize=(8, height), layout="constrained")
    panels = figure.subplots(1, 2, sharey=key is None)
    score = figures.score_label(results.metric, results.held_out, results.at_best_epoch)
    labels = {results.column: score, "train_loss": figures.TRAIN_LOSS}
    paired = any(arm.baseline for arm in arms)
    for axes, (column, label) in zip(panels, labels.items(), strict=True):
        points = {arm: _point(arm, column, paired) for arm in arms[:MAX_ARMS]}
        if key:
            _against_key(axes, points, key, results.study.get("references", []))
            axes.set(xlabel=f"{AXIS_NAMES.get(key, key)} (evenly spaced)", ylabel=label)
        else:
            _arm_by_arm(axes, points)
            axes.set(xlabel=label)
    figures.keep_to_percent(panels[0], results.metric, "y" if key else "x")
    if handles := panels[0].get_legend_handles_labels()[0]:
        figure.legend(handles=handles, loc="outside lower center", ncols=6 if key else 3)
    bars = "of the paired difference from no dropout" if paired else "of the mean"
    seeds = [len(arm.finished) for arm in arms]
    text = figures.caption(results, seeds, f"Bars and bands are 95% intervals {bars}.")
    if len(arms) > MAX_ARMS:
        text += f" Only the first {MAX_ARMS} arms are drawn."
    return Drawing(figure, main_figure(results.study.get("name", "")), text)


def _numeric_key(results: Results, arms: list[ArmResults]) -> str | None:
    key = results.study.get("key") or (results.shown[0] if len(results.shown) == 1 else None)
    if key is None:
        return None
    points = [(arm.schedule, arm.settings.get(key)) for arm in arms]
    values = [arm.settings[key] for arm in arms if key in arm.settings]
    enough = results.study.get("key") or len(set(map(repr, values))) > 2  # to make a curve
    numeric = enough and values and all(type(value) in (int, float) for value in values)
    return key if numeric and len(set(points)) == len(points) and len(arms) <= MAX_ARMS else None


def _point(arm: ArmResults, column: str, paired: bool) -> tuple[float, float]:
    """The mean, and a bar that clears the baseline exactly when the paired interval clears zero."""
    own = arm.mean(column)
    return own.mean, arm.minus(arm.baseline, column).margin if paired else own.margin


def _against_key(axes: Axes, points: Points, key: str, references: list[str]) -> None:
    arms, colours = list(points), schedule_colours(list(points))
    series: dict[str, list[ArmResults]] = {}
    for arm in arms:
        series.setdefault(arm.schedule, []).append(arm)
    flat = [
        name
        for name, members in series.items()
        if key not in members[0].settings or (len(members) == 1 and name in references)
    ]
    values = sorted({arm.settings[key] for arm in arms if arm.schedule not in flat})
    for name, members in series.items():
        style: dict[str, Any] = {"color": colours[name], "label": figures.legend_name(members[0])}
        means, margins = zip(*(points[arm] for arm in members), strict=True)
        if name in flat:
            axes.axhline(means[0], linestyle=":" if name == "none" else "--", **style)
            if not math.isnan(margins[0]):
                band = (means[0] - margins[0], means[0] + margins[0])
                axes.axhspan(*band, color=colours[name], alpha=0.1, lw=0)
            continue
        members_at = [values.index(arm.settings[key]) for arm in members]
        line = ":" if name == "none" else "-"
        axes.errorbar(members_at, means, margins, marker="o", ms=4, capsize=3, ls=line, **style)
    labels = [spell(value) for value in values]
    crowded = len(labels) * max(map(len, labels), default=0) > 40
    axes.set_xticks(range(len(values)), labels, rotation=45 if crowded else 0)


def _arm_by_arm(axes: Axes, points: Points) -> None:
    colours = schedule_colours(list(points))
    rows = [(arm.name[:60], *point, colours[arm.schedule]) for arm, point in points.items()]
    figures.draw_intervals(axes, rows)
    baselines = [arm for arm in points if any(other.baseline is arm for other in points)]
    if len(baselines) <= len(BASELINE_DASHES):  # more lines could not be told apart
        for arm, dashes in zip(baselines, BASELINE_DASHES, strict=False):
            label = f"baseline: {arm.name[:40]}"
            axes.axvline(points[arm][0], color=COLOURS["none"], ls=dashes, lw=1, label=label)
