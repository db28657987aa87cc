"""The figures of what was measured during training."""

import math
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.colors import LinearSegmentedColormap, LogNorm, Normalize
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from early_late.report import figures
from early_late.report.figures import MAX_ARMS, Drawing, axis_label, clip_axis
from early_late.report.results import ArmResults, Results
from early_late.tasks.metric import LOSS

GRADIENT_PANELS = {
    "gde": "Gradient direction error (0 to 1)",
    "gdv": "Gradient direction variance (0 to 1)",
    "gradient_norm": "Mini-batch gradient (L2 norm)",
    "distance": "From the initial weights (L2 distance)",
}
GDE_PART_PANELS = {
    "whole_set_norm": "Whole-set gradient (L2 norm)",
    "gradient_noise": "Mini-batch noise (L2 norm)",
    "whole_set_cosine": "Whole-set gradients one\nstep apart (cosine)",
    "gde_masks_off": "GDE with the masks off (0 to 1)",
}
FEW_ARMS = 4  # with more, curves and their bands hide each other
MAX_LAYER_LABELS, MAX_STEP_LABELS = 30, 8
SMALLEST_SHARE = 1e-4  # of the gradient, that a layer's colour shows

Curves = dict[ArmResults, pd.DataFrame]


def draw_training(results: Results) -> Drawing | None:
    """The curves of many arms lie on top of each other, so those are drawn as differences."""
    metric, column = results.metric, results.metric.column()
    arms = list(_curves(results.arms, "train_loss"))  # a trial of the user's loop has no curves
    compared = [arm for arm in arms if arm not in results.baselines]
    as_changes = len(arms) > FEW_ARMS and compared == list(_curves(arms, column, as_changes=True))
    labels = {
        column: axis_label(results, metric, results.held_out, as_changes),
        "train_loss": axis_label(results, LOSS, "train", as_changes),
        "dropout_rate": "Mean drop rate (probability)",
    }
    reading = "Each line is one arm over the epochs, and the last panel shows when it drops."
    if as_changes:
        reading += (
            f" Lines are differences from {results.against}, so zero is the baseline. The axes fit "
            "the second half of the run, and earlier values may pass them."
        )
    drawing = _draw(results, arms, "curves", labels, reading, as_changes)
    if drawing:
        for axes in drawing.figure.axes:
            axes.xaxis.set_major_locator(MaxNLocator(6, integer=axes.get_xlim()[1] > 3))
            axes.set_xlabel("Epoch")
        if not as_changes:
            figures.keep_to_percent(drawing.figure.axes[0], metric)
    return drawing


def draw_gradients(results: Results) -> Drawing | None:
    reading = (
        "A lower direction error means that mini-batch gradients point more as the whole set's "
        "does, and a lower variance that they agree more with each other."
    )
    if not results.is_about_gradients:
        reading += " For every seed at 40 steps, run `early-late sweep study=gradients`."
    return _draw_by_step(results, "gradients", GRADIENT_PANELS, reading)


def draw_gde_parts(results: Results) -> Drawing | None:
    reading = (
        "GDE is low where the whole-set gradient is large beside a mini-batch's noise, so compare "
        "which of the two dropout shrinks more."
    )
    return _draw_by_step(results, "gde_parts", GDE_PART_PANELS, reading)


def one_for_each_schedule(arms: list[ArmResults]) -> list[ArmResults]:
    """Of a schedule's arms, the middle one in the table."""
    by_schedule: dict[str, list[ArmResults]] = {}
    for arm in arms:
        by_schedule.setdefault(arm.schedule, []).append(arm)
    return [family[len(family) // 2] for family in by_schedule.values()]


def _draw_by_step(
    results: Results, name: str, labels: dict[str, str], reading: str
) -> Drawing | None:
    curves = _curves(results.arms, "gde")
    arms = list(curves)
    if len(arms) > FEW_ARMS:
        arms = one_for_each_schedule(arms)
        reading += " One arm of each schedule is drawn."
    drawing = _draw(results, arms, name, labels, reading)
    if drawing:
        figures.step_axes(drawing.figure, (curves[arm] for arm in arms))
    return drawing


def _curves(arms: list[ArmResults], column: str, as_changes: bool = False) -> Curves:
    read = ArmResults.curve_change if as_changes else ArmResults.curve
    curves = {arm: read(arm, column) for arm in arms[:MAX_ARMS]}
    return {arm: curve for arm, curve in curves.items() if not curve.empty}


def _draw(
    results: Results,
    arms: list[ArmResults],
    name: str,
    labels: dict[str, str],
    reading: str,
    as_changes: bool = False,
) -> Drawing | None:
    """Draw a panel for each column in `labels` that any of the arms has logged."""
    panels = {key: _curves(arms, key, as_changes and key != "dropout_rate") for key in labels}
    panels = {column: curves for column, curves in panels.items() if curves}
    if not panels:
        return None
    seeds = {arm: curve.shape[1] for curves in panels.values() for arm, curve in curves.items()}
    styles, banded = _styles(arms), len(arms) <= FEW_ARMS
    rows = 2 if len(panels) == 4 else 1
    legend_columns = 3 if max(len(arm.name) for arm in arms) > 22 else 5
    height = 0.5 + 2.7 * rows + 0.2 * math.ceil(len(arms) / legend_columns)
    figure = Figure(figsize=(9.5, height), layout="constrained")
    grid = figure.subplots(rows, len(panels) // rows, squeeze=False)
    for axes, (column, curves) in zip(grid.flat, panels.items(), strict=True):
        for arm, curve in curves.items():
            figures.draw_mean(axes, curve, banded, label=arm.name[:45], **styles[arm])
        axes.set_ylabel(labels[column])
        if as_changes and column != "dropout_rate":
            axes.axhline(0, color="black", linewidth=1.6, zorder=3)
            reach = _late_reach(curves) or math.inf
            clip_axis(axes, -reach, reach)
        elif column == "whole_set_cosine":  # a band may pass what a cosine or a norm can be
            clip_axis(axes, -1, 1.02)
        elif column in GRADIENT_PANELS | GDE_PART_PANELS:
            clip_axis(axes, 0, 1 if column.startswith(("gde", "gdv")) else math.inf)
    lines = max((axes.get_legend_handles_labels()[0] for axes in grid.flat), key=len)
    figure.legend(handles=lines, loc="outside lower center", ncols=legend_columns)
    if banded and max(seeds.values()) > 1:
        reading += " Bands are 95% intervals."
    return Drawing(figure, name, figures.caption(results, list(seeds.values()), reading))


def _late_reach(changes: Curves) -> float:
    """The scale of the run's second half. Differences in the first epochs can be far larger."""
    means = [curve.mean(axis="columns") for curve in changes.values()]
    return 1.5 * max(mean.iloc[len(mean) // 2 :].abs().max() for mean in means)


def _styles(arms: list[ArmResults]) -> dict[ArmResults, dict[str, Any]]:
    """Each schedule has its colour, in shades from light to dark if it has several arms."""
    colours, styles = figures.schedule_colours(arms), {}
    for arm in arms:
        family = [other for other in arms if other.schedule == arm.schedule]
        shades = LinearSegmentedColormap.from_list("", ["white", colours[arm.schedule], "black"])
        shade = np.linspace(0.2, 0.8, len(family))[family.index(arm)] if len(family) > 1 else 0.5
        styles[arm] = {
            "color": shades(shade),
            "linestyle": "--" if arm.schedule == "standard" else "-",
            "linewidth": 1.6 if len(family) == 1 else 1.1,
        }
    return styles


def draw_layers(results: Results) -> Drawing | None:
    """GDE by layer: layers against steps, with each schedule beside no dropout."""
    measured = [arm for arm in results.arms if arm.layers]
    arms = one_for_each_schedule(measured)
    if not arms:
        return None
    # The model's own parameters have no layer name.
    tables = {arm: pd.concat(arm.layers).fillna({"layer": "(top level)"}) for arm in arms}
    layers = list(tables[arms[0]]["layer"].unique())
    highest = max(0.5, *(table["gde"].max() for table in tables.values()))
    rows = {
        "gde": ("GDE (0 to 1)", "viridis", Normalize(0, highest)),
        "share": ("Share of the squared gradient", "magma", LogNorm(SMALLEST_SHARE, 1, clip=True)),
    }
    height = 1 + 0.15 * min(max(len(layers), 10), MAX_LAYER_LABELS)
    figure = Figure(figsize=(2.8 + 2.4 * len(arms), 2 * height), layout="constrained")
    grid = figure.subplots(2, len(arms), sharey=True, squeeze=False)
    for panels, (column, (label, colours, scale)) in zip(grid, rows.items(), strict=True):
        for axes, (arm, table) in zip(panels, tables.items(), strict=True):
            means = table.pivot_table(column, "layer", "step", dropna=False).reindex(layers)
            image = axes.imshow(means, colours, scale, aspect="auto", interpolation="nearest")
            axes.set_yticks(range(len(layers)), [name[-32:] for name in layers], size=7)
            axes.set_xticks(range(means.shape[1]), means.columns, size=7)
            axes.locator_params("y", nbins=MAX_LAYER_LABELS)
            axes.locator_params("x", nbins=MAX_STEP_LABELS)
            axes.set(xlabel=f"Step, as measured\n{arm.name[:32]}")
            axes.grid(False)
        figure.colorbar(image, ax=panels, label=label, format="{x:g}")
    reading = (
        "Each row is a layer, from the input at the top. Above, each layer's own GDE: darker is "
        "lower. Below, its share of the whole-set gradient's squared norm. The model's GDE "
        "follows the layers with a large share, so compare those between the panels."
    )
    seeds = [len(arm.layers) for arm in arms]
    return Drawing(figure, "layers", figures.caption(results, seeds, reading))
