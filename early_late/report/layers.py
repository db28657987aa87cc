"""The figure of GDE by layer: layers against steps, with each schedule beside no dropout."""

import math

import numpy as np
import pandas as pd
from matplotlib.colors import LogNorm, Normalize
from matplotlib.figure import Figure

from early_late.report import figures
from early_late.report.curve_figures import one_for_each_schedule
from early_late.report.figures import Drawing
from early_late.report.results import Results

MAX_LAYER_LABELS, MAX_STEP_LABELS = 30, 8
SMALLEST_SHARE = 1e-4


def draw_layers(results: Results) -> Drawing | None:
    measured = [arm for arm in results.arms if arm.layers]
    arms = one_for_each_schedule(measured)
    if not arms:
        return None
    # The model's own parameters have no layer name.
    tables = {arm: pd.concat(arm.layers).fillna({"layer": "(top level)"}) for arm in arms}
    layers = list(tables[arms[0]]["layer"].unique())
    highest = max(0.5, *(table["gde"].max() for table in tables.values()))
    rows = {
        "gde": ("Gradient direction error (0 to 1)", "viridis", Normalize(0, highest)),
        "share": ("Share of the squared gradient", "magma", LogNorm(SMALLEST_SHARE, 1, clip=True)),
    }
    height = 1 + 0.15 * min(max(len(layers), 10), MAX_LAYER_LABELS)
    figure = Figure(figsize=(2.8 + 2.4 * len(arms), 2 * height), layout="constrained")
    grid = figure.subplots(2, len(arms), sharey=True, squeeze=False)
    for panels, (column, (label, colours, scale)) in zip(grid, rows.items(), strict=True):
        for axes, (arm, table) in zip(panels, tables.items(), strict=True):
            means = table.pivot_table(column, "layer", "step", dropna=False).reindex(layers)
            image = axes.imshow(means, colours, scale, aspect="auto", interpolation="nearest")
            axes.set_yticks(*_thinned([name[-32:] for name in layers], MAX_LAYER_LABELS), size=7)
            axes.set_xticks(*_thinned(list(means.columns), MAX_STEP_LABELS), size=7)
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


def _thinned(labels: list, most: int) -> tuple[np.ndarray, list]:
    stride = math.ceil(len(labels) / most)
    return np.arange(0, len(labels), stride), labels[::stride]
