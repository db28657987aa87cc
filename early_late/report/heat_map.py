"""The main figure where two keys vary."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import Normalize
from matplotlib.figure import Figure

from early_late.report import figures
from early_late.report.arm_names import sort_key, spell
from early_late.report.figures import AXIS_NAMES, Drawing
from early_late.report.results import ArmResults, Results
from early_late.store.outputs import main_figure
from early_late.studies.statistics import Difference
from early_late.tasks.metric import Metric

MAX_SIDE = 30  # in cells; a longer map could not be read
Grid = dict[tuple[int, int], ArmResults]  # by row and column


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
