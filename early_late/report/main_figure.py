"""A study's main figure: each arm's final metric and train loss. Two keys give a heat map."""

import math
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import Normalize
from matplotlib.figure import Figure

from early_late.report import figures
from early_late.report.arms import sort_key, spell
from early_late.report.figures import AXIS_NAMES, MAX_ARMS, Drawing, schedule_colours
from early_late.report.results import ArmResults, Results
from early_late.store.outputs import main_figure
from early_late.studies.statistics import Difference
from early_late.tasks.metric import Metric

BASELINE_DASHES = (":", "--", "-.")
SPACING = 0.12  # between the bars of two schedules at one value, as a share of a step on the axis
MAX_SIDE = 30  # of a heat map, in cells; a longer one could not be read

Points = dict[ArmResults, tuple[float, float]]  # each a mean and its margin
Grid = dict[tuple[int, int], ArmResults]  # by row and column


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


def draw_heat_map(results: Results) -> Drawing | None:
    """A row of panels for each schedule that spans both keys. None if there is no such one."""
    keys = [results.study.get("key") or "", results.study.get("second_key") or ""]
    if not all(key in results.shown for key in keys):
        keys = sorted(results.shown, key=lambda key: key == "dropout.rate")
    if len(keys) != 2:
        return None
    arms = [arm for arm in results.arms if all(key in arm.settings for key in keys)]
    paired = any(arm.baseline and arm.baseline.finished for arm in arms)
    if paired:
        arms = [arm for arm in arms if arm.baseline]
    columns, rows = (_values(arms, key) for key in keys)
    by_schedule: dict[str, Grid] = {}
    for arm in arms:
        cell = rows.index(arm.settings[keys[1]]), columns.index(arm.settings[keys[0]])
        by_schedule.setdefault(arm.schedule, {})[cell] = arm
    grids = [grid for grid in by_schedule.values() if _spans_both_keys(grid)]
    if not grids or max(len(rows), len(columns)) > MAX_SIDE:
        return None

    measures = figures.final_measures(results, as_change=paired)
    width, height = 2 + 0.7 * max(len(columns), 3), 1 + 0.45 * max(len(rows), 4)
    size = len(measures) * width, 0.3 + len(grids) * height
    figure = Figure(figsize=size, layout="constrained")
    mapped = [arm for grid in grids for arm in grid.values()]
    panels = figure.subplots(len(grids), len(measures), squeeze=False)
    for side, (column, metric, heading) in zip(panels.T, measures, strict=True):
        changes = results.changes(column)
        numbers = {arm: changes[arm] if paired else arm.mean(column) for arm in mapped}
        colours = _colour_scale([number.mean for number in numbers.values()], metric, paired)
        figure.colorbar(colours, ax=side, label=heading.replace(" (", "\n("))
        for axes, grid in zip(side, grids, strict=True):
            means = np.full((len(rows), len(columns)), np.nan)
            for cell, arm in grid.items():
                means[cell] = numbers[arm].mean
                text = _cell_text(arm, numbers[arm], metric, paired)
                _label_cell(axes, cell, text, colours.to_rgba(means[cell]))
            axes.pcolormesh(means, norm=colours.norm, cmap=colours.cmap, edgecolors="white", lw=1)
            axes.set_frame_on(False)
            axes.grid(False)
            axes.tick_params(length=0)
            axes.set_xticks(
                np.arange(len(columns)) + 0.5, [spell(v, keys[0])[:12] for v in columns]
            )
            axes.set_yticks(np.arange(len(rows)) + 0.5, [spell(v, keys[1])[:20] for v in rows])
            axes.set_xlabel(figures.key_label(keys[0]))
            schedule = figures.legend_name(next(iter(grid.values())))
            axes.set_ylabel(f"{AXIS_NAMES.get(keys[1], keys[1])}\n{schedule}")
    seeds = [len(arm.finished) for arm in mapped]
    reading = "Each cell is an arm's mean. None is tested, since there is no baseline."
    if paired:
        reading = (
            f"Each cell is an arm's paired difference from {results.against}, and blue is better. "
            "A star marks a difference that is significant after Holm's correction."
        )
        if max(seeds) > 1:
            figure.supxlabel(f"* differs from {results.against} at Holm p < 0.05", fontsize=9)
    text = figures.caption(results, seeds, reading)
    return Drawing(figure, main_figure(results.study.get("name", "")), text)


def _values(arms: list[ArmResults], key: str) -> list[Any]:
    distinct = {repr(arm.settings[key]): arm.settings[key] for arm in arms}
    return sorted(distinct.values(), key=sort_key)


def _spans_both_keys(grid: Grid) -> bool:
    """Not so where one key follows the other, as a learning rate that scales with the batch."""
    rows, columns = ({cell[axis] for cell in grid} for axis in (0, 1))
    return len(grid) > max(len(rows), len(columns))


def _colour_scale(values: list[float], metric: Metric, paired: bool) -> ScalarMappable:
    """One for all schedules. Blue is better."""
    known = [value for value in values if np.isfinite(value)] or [0]
    direction = "" if metric.higher_is_better else "_r"
    if not paired:
        return ScalarMappable(Normalize(min(known), max(known)), f"Blues{direction}")
    reach = max(map(abs, known)) or 1
    return ScalarMappable(Normalize(-reach, reach), f"RdBu{direction}")


def _cell_text(arm: ArmResults, number: Difference, metric: Metric, paired: bool) -> str:
    if not number.n:
        return "diverged" if arm.diverged else "missing"
    if not paired:
        return format(number.mean, metric.digits)
    return format(number.mean, f"+{metric.digits}") + ("*" if number.is_significant else "")


def _label_cell(axes: Axes, cell: tuple[int, int], text: str, colour: Any) -> None:
    row, column = cell
    red, green, blue, opacity = colour  # a cell without a number is transparent
    ink = "white" if opacity and red + green + blue < 1.4 else "black"
    weight = "bold" if text.endswith("*") else "normal"
    axes.text(column + 0.5, row + 0.5, text, ha="center", va="center", size=8, c=ink, weight=weight)
