"""A study's main figure: the final metric and train loss of every arm."""

import math
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from early_late.report.collect import ArmResults, Results, spell
from early_late.report.figures import (
    AXIS_NAMES,
    COLOURS,
    MAX_ARMS,
    Drawing,
    caption,
    keep_to_percent,
    legend_name,
    schedule_colours,
)
from early_late.store.outputs import main_figure

BASELINE_DASHES = (":", "--", "-.")


def draw_comparison(results: Results) -> Drawing:
    """The metric and train loss: against the swept key if that is a number, or else arm by arm."""
    arms = [arm for arm in results.arms if arm.finished]
    key = _numeric_key(results, arms)
    height = 3.5 if key else 1.5 + 0.28 * min(len(arms), MAX_ARMS)
    figure = Figure(figsize=(8, height), layout="constrained")
    panels = figure.subplots(1, 2, sharey=key is None)
    best = ", best epoch" if results.at_best_epoch else ""
    direction = "" if results.metric.higher_is_better else " (lower is better)"
    names = (
        results.metric.heading(results.held_out) + best + direction,
        "Train loss (dropout off)",
    )
    for axes, metric, name in zip(panels, (results.column, "train_loss"), names, strict=True):
        if key:
            _against_key(axes, arms, key, metric, results.study.get("references", []))
            axes.set(xlabel=f"{AXIS_NAMES.get(key, key)} (evenly spaced)", ylabel=name)
        else:
            _arm_by_arm(axes, arms[:MAX_ARMS], metric)
            axes.set(xlabel=name)
    keep_to_percent(panels[0], "y" if key else "x", results.metric)
    handles, labels = panels[0].get_legend_handles_labels()
    if handles:
        figure.legend(handles, labels, loc="outside lower center", ncols=6 if key else 3)
    paired = any(arm.baseline for arm in arms)
    bars = "of the paired difference from no dropout" if paired else "of the mean"
    seeds = [len(arm.finished) for arm in arms]
    text = caption(results, seeds, f"Bars and bands are 95% intervals {bars}.")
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


def _point(arm: ArmResults, metric: str, any_paired: bool) -> tuple[float, float]:
    """The mean, and a bar that clears the baseline exactly when the paired interval clears zero."""
    own, paired = arm.mean(metric), arm.minus(arm.baseline, metric)
    return own.mean, paired.margin if any_paired else own.margin


def _against_key(
    axes: Axes, arms: list[ArmResults], key: str, metric: str, references: list[str]
) -> None:
    paired, colours = any(arm.baseline for arm in arms), schedule_colours(arms)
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
        style: dict[str, Any] = {"color": colours[name], "label": legend_name(members[0])}
        means, margins = zip(*(_point(arm, metric, paired) for arm in members), strict=True)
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


def _arm_by_arm(axes: Axes, arms: list[ArmResults], metric: str) -> None:
    paired, colours = any(arm.baseline for arm in arms), schedule_colours(arms)
    baselines = [arm for arm in arms if any(other.baseline is arm for other in arms)]
    if len(baselines) > len(BASELINE_DASHES):  # too many lines to tell apart
        baselines = []
    for position, arm in enumerate(arms):
        mean, margin = _point(arm, metric, paired)
        axes.errorbar(
            mean, position, xerr=margin, fmt="o", ms=4, capsize=3, c=colours[arm.schedule]
        )
        if arm in baselines:
            dashes = BASELINE_DASHES[baselines.index(arm)]
            label = f"baseline: {arm.name[:40]}"
            axes.axvline(mean, color=COLOURS["none"], ls=dashes, linewidth=1, label=label)
    axes.set_yticks(range(len(arms)), [arm.name[:60] for arm in arms])
    axes.set_ylim(len(arms) - 0.5, -0.5)
    axes.xaxis.set_major_locator(MaxNLocator(5))
