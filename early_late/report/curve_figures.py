"""The figures of what was measured during training."""

import math
from typing import Any

import matplotlib
import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from early_late.report import figures
from early_late.report.figures import MAX_ARMS, Drawing, clip_axis
from early_late.report.results import ArmResults, Results

GRADIENT_PANELS = {
    "gde": "GDE",
    "gdv": "GDV",
    "gradient_norm": "Norm of a mini-batch gradient",
    "distance": "Distance from the initial weights",
}
GDE_PART_PANELS = {
    "whole_set_norm": "Norm of the whole-set gradient",
    "gradient_noise": "Noise of a mini-batch gradient",
    "whole_set_cosine": "Cosine of whole-set gradients\none step apart",
    "gde_masks_off": "GDE with the masks off",
}
# A band may pass what a norm or a cosine can be.
POSSIBLE_VALUES = dict.fromkeys(GRADIENT_PANELS | GDE_PART_PANELS, (0.0, math.inf))
POSSIBLE_VALUES["whole_set_cosine"] = (-1, 1.02)
FEW_ARMS = 4  # with more, curves and their bands hide each other
# The colour map for several arms of one schedule, and the part of it that is used.
BASELINE_SHADES = {"none": ("gray", 0.0, 0.7), "standard": ("Oranges", 0.95, 0.4)}
OTHER_SHADES = ("viridis", 0.93, 0.2)
Curves = dict[ArmResults, pd.DataFrame]


def draw_training(results: Results) -> Drawing | None:
    """The curves of many arms lie on top of each other, so those are drawn as differences."""
    metric, column = results.metric, results.metric.column()
    arms = list(_curves(results, column))
    dropping = [arm for arm in arms if arm.schedule != "none"]
    all_paired = bool(dropping) and dropping == list(_curves(results, column, as_changes=True))
    as_changes = len(arms) > FEW_ARMS and all_paired
    labels = [metric.heading(results.held_out), figures.TRAIN_LOSS]
    if as_changes:
        labels = [figures.change_label(metric, results.held_out), figures.TRAIN_LOSS_CHANGE]
    panels = {column: labels[0], "train_loss": labels[1], "dropout_rate": "Mean drop rate"}
    drawing = _draw(results, "curves", panels, "Epoch", as_changes)
    if drawing:
        first = drawing.figure.axes[0]
        first.xaxis.set_major_locator(MaxNLocator(6, integer=first.get_xlim()[1] > 3))
        if not as_changes:
            figures.keep_to_percent(first, metric)
    return drawing


def draw_gradients(results: Results) -> Drawing | None:
    return _draw_by_step(results, "gradients", GRADIENT_PANELS)


def draw_gde_parts(results: Results) -> Drawing | None:
    return _draw_by_step(results, "gde_parts", GDE_PART_PANELS)


def _draw_by_step(results: Results, name: str, panels: dict[str, str]) -> Drawing | None:
    drawing = _draw(results, name, panels, "Step (log scale)")
    if drawing:
        first = drawing.figure.axes[0]
        first.set_xscale("symlog", linthresh=10, linscale=0.3)
        first.xaxis.set_major_formatter("{x:g}")
        first.set_xlim(left=0)
    return drawing


def _curves(results: Results, column: str, as_changes: bool = False) -> Curves:
    read = ArmResults.curve_change if as_changes else ArmResults.curve
    curves = {arm: read(arm, column) for arm in results.arms[:MAX_ARMS]}
    return {arm: curve for arm, curve in curves.items() if not curve.empty}


def _draw(
    results: Results, name: str, labels: dict[str, str], x_label: str, as_changes: bool = False
) -> Drawing | None:
    """Draw a panel for each column in `labels` that any run has logged."""
    panels = {column: _curves(results, column, as_changes) for column in labels}
    panels = {column: curves for column, curves in panels.items() if curves}
    if not panels:
        return None
    seeds = {arm: curve.shape[1] for curves in panels.values() for arm, curve in curves.items()}
    styles, banded = _styles(list(seeds)), len(seeds) <= FEW_ARMS
    rows = 2 if len(panels) == 4 else 1
    legend_columns = 3 if max(len(arm.name) for arm in seeds) > 22 else 5
    height = 0.4 + 2.6 * rows + 0.2 * math.ceil((len(seeds) + 1) / legend_columns)
    figure = Figure(figsize=(9.5, height), layout="constrained")
    grid = figure.subplots(rows, len(panels) // rows, squeeze=False, sharex=True)
    for axes, (column, curves) in zip(grid.flat, panels.items(), strict=True):
        if as_changes:
            axes.axhline(0, color="black", linewidth=1.6, zorder=3, label="none")
        for arm, curve in curves.items():
            figures.draw_mean(axes, curve, banded, label=arm.name[:45], **styles[arm])
        if column in POSSIBLE_VALUES:
            clip_axis(axes, *POSSIBLE_VALUES[column])
        elif as_changes and column != "dropout_rate" and (reach := _late_reach(curves)):
            clip_axis(axes, -reach, reach)
        axes.set_ylabel(labels[column])
    for axes in grid[-1]:
        axes.set_xlabel(x_label)
    figure.legend(handles=grid[0, 0].get_lines(), loc="outside lower center", ncols=legend_columns)
    spread = "Bands are 95% intervals." if banded else ""
    text = figures.caption(results, list(seeds.values()), spread)
    if as_changes:
        text += " Each curve is the difference from no dropout. Early values may be off the scale."
    if len(results.arms) > MAX_ARMS:
        text += f" Only the first {MAX_ARMS} arms are drawn."
    return Drawing(figure, name, text)


def _late_reach(changes: Curves) -> float:
    """The scale of the run's second half. Differences in the first epochs can be far larger."""
    means = [curve.mean(axis="columns") for curve in changes.values()]
    return 1.5 * max(mean.iloc[len(mean) // 2 :].abs().max() for mean in means)


def _styles(arms: list[ArmResults]) -> dict[ArmResults, dict[str, Any]]:
    """The baselines are thick and on top: none in black or grey, and standard in dashed orange."""
    colours = figures.schedule_colours(arms) | {"none": "black"}
    styles = {}
    for arm in arms:
        is_baseline = arm.schedule in BASELINE_SHADES
        colour: Any = colours[arm.schedule]
        family = [other for other in arms if other.schedule == arm.schedule]
        if len(family) > 1:
            if not is_baseline:
                family = [other for other in arms if other.schedule not in BASELINE_SHADES]
            palette, first, last = BASELINE_SHADES.get(arm.schedule, OTHER_SHADES)
            shades = matplotlib.colormaps[palette](np.linspace(first, last, len(family)))
            colour = shades[family.index(arm)]
        styles[arm] = {
            "color": colour,
            "linestyle": "--" if arm.schedule == "standard" else "-",
            "linewidth": 1.6 if is_baseline else 1.1,
            "zorder": 3 if is_baseline else 2,
        }
    return styles
