"""What the gradient curves say about the first sixth of the steps."""

import numpy as np
import pandas as pd

from early_late.report.results import ArmResults, Results
from early_late.report.tables import Table
from early_late.studies.statistics import Difference, over_seeds

GDE_PARTS = {
    "gde": "GDE",
    "whole_set_norm": "Norm",
    "gradient_noise": "Noise",
    "whole_set_cosine": "Cosine",
}


def gradient_table(results: Results) -> Table | None:
    rows = []
    for arm in results.finished_arms:
        until = _early_steps(arm)
        for name, column in (("masks on", "gde"), ("masks off", "gde_masks_off")):
            excess = arm.curve_change(column, baseline_column="gde")
            if excess.empty:
                continue
            ours = arm.curve(column).reindex_like(excess).where(excess.notna())
            area = ours.apply(early_area, until=until).mean()
            change = over_seeds(excess.apply(early_area, until=until).tolist())
            areas = [f"{area:.1f}", f"{area - change.mean:.1f}", f"{change:+.1f}"]
            crossing = crossover(excess.mean(axis="columns"))
            where = "never" if crossing is None else f"step {crossing:.0f}"
            rows.append([f"{arm.name}, {name}", str(change.n), f"0-{until}", *areas, where])
    caption = (
        "Area under GDE over the first sixth of the steps, with a paired 95% interval over seeds. "
        "Masks off: at the weights that dropout led to. Higher from: the first of three "
        "measurements in a row with a higher mean GDE than the baseline's."
    )
    header = ["Arm", "n", "Steps", "Area", "Baseline", "Δ area", "Higher from"]
    return Table(header, rows, caption) if rows else None


def gde_parts_table(results: Results) -> Table | None:
    rows = []
    for column, name in GDE_PARTS.items():
        for arm in results.finished_arms:
            mean = early_mean(arm, arm.curve(column))
            change = early_mean(arm, arm.curve_change(column))
            if mean.n:
                cells = [str(mean.n), f"{mean:.3f}", f"{change:+.3f}" if change.n else ""]
                rows.append([f"{name}: {arm.name}", *cells])
    caption = (
        "Means over the first sixth of the steps, with 95% intervals over seeds; differences are "
        "paired. GDE rises when the whole-set gradient shrinks, or the noise of a mini-batch's "
        "gradient grows. The cosine is between whole-set gradients one step apart: the "
        "nearer to 1, the steadier the direction."
    )
    header = ["Measure: arm", "n", "Mean", f"Δ from {results.baseline_name}"]
    return Table(header, rows, caption) if rows else None


def early_mean(arm: ArmResults, curve: pd.DataFrame) -> Difference:
    """The mean of one of the arm's curves. Each step counts alike, whichever were measured."""
    until, means = _early_steps(arm), []
    for _, values in curve.items():
        first = values.first_valid_index()  # step 0 has no cosine
        if first < until:
            means.append(early_area(values, until) / (until - first))
    return over_seeds(means)


def early_area(values: pd.Series, until: float) -> float:
    """The area under a curve from its first step to `until`."""
    values = values.dropna()
    steps = [*values.index[values.index < until], until]
    return float(np.trapezoid(np.interp(steps, values.index, values), steps))


def crossover(excess: pd.Series) -> float | None:
    """The first of three steps in a row at which dropout's GDE is the higher one."""
    lowest_of_three = excess.rolling(3).min().shift(-2)
    return next(iter(excess.index[lowest_of_three > 0]), None)


def _early_steps(arm: ArmResults) -> int:
    return max(1, arm.total_steps // 6)
