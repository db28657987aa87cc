"""What all figures share, and the one of pruning."""

import io
import itertools
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import matplotlib
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.layout_engine import ConstrainedLayoutEngine
from matplotlib.ticker import MaxNLocator

from early_late.report.results import ArmResults, Results
from early_late.studies.statistics import mean_and_margin
from early_late.tasks.metric import Metric

matplotlib.rcParams.update(
    {
        "font.size": 9,
        "axes.spines.top": False,
        "axes.spines.right": False,
        "axes.grid": True,
        "grid.alpha": 0.25,
        "legend.frameon": False,
        "pdf.fonttype": 42,  # journals refuse the default Type 3 fonts
        "text.parse_math": False,  # a $ in a user's label is text
    }
)
# Okabe and Ito's colours, which colour-blind readers tell apart.
COLOURS = {
    "none": "#444444",
    "standard": "#D55E00",
    "early": "#0072B2",
    "late": "#009E73",
    "increasing": "#CC79A7",
    "decreasing": "#E69F00",
}
OTHER_COLOURS = ("#56B4E9", "#882255", "#999933", "#332288")  # for users' own schedules
AXIS_NAMES = {
    "schedule.cutoff_epoch": "Cutoff epoch",
    "dropout.rate": "Drop rate",
    "optimizer.lr": "Learning rate",
    "warmup_epochs": "Warm-up epochs",
    "batch_size": "Batch size",
}
DPI = 160
TRAIN_LOSS = "Train loss (dropout off)"
TRAIN_LOSS_CHANGE = "Change in train loss (dropout off)"
MAX_ARMS = 60  # in one figure; the tables have them all


@dataclass
class Drawing:
    """A figure has no title, so that it can go into a paper. The page shows its caption."""

    figure: Figure
    name: str  # of its files
    caption: str

    @cached_property
    def files(self) -> dict[str, bytes]:
        return figure_files(self.figure, self.name)

    @property
    def png(self) -> bytes:
        return self.files[f"{self.name}.png"]


def figure_files(figure: Figure, name: str) -> dict[str, bytes]:
    png, pdf = io.BytesIO(), io.BytesIO()
    figure.set_dpi(DPI)
    # Laid out once. As long as a figure has a layout engine, savefig draws it twice.
    ConstrainedLayoutEngine().execute(figure)
    figure.set_layout_engine(None)
    figure.savefig(png, format="png", dpi=DPI)
    figure.savefig(pdf, format="pdf", metadata={"CreationDate": None})
    return {f"{name}.png": png.getvalue(), f"{name}.pdf": pdf.getvalue()}


def draw_mean(axes: Axes, curve: pd.DataFrame, band: bool = True, **style: Any) -> None:
    """Draw a curve's mean over seeds, inside its 95% interval."""
    mean, margin = mean_and_margin(curve)
    axes.plot(mean, marker="." if len(mean) < 3 else "", **style)
    if band:
        low, high = mean - margin, mean + margin
        axes.fill_between(mean.index, low, high, color=style["color"], alpha=0.2, lw=0)


def draw_intervals(axes: Axes, rows: list[tuple[str, float, float, str]]) -> None:
    """Draw a dot with a bar for each (name, mean, margin, colour), from the top down."""
    for position, (_, mean, margin, colour) in enumerate(rows):
        axes.errorbar(mean, position, xerr=margin, fmt="o", ms=4, capsize=3, c=colour)
    axes.set_yticks(range(len(rows)), [name for name, *_ in rows])
    axes.set_ylim(len(rows) - 0.5, -0.5)
    axes.xaxis.set_major_locator(MaxNLocator(5))


def clip_axis(axes: Axes, lowest: float, highest: float, axis: str = "y") -> None:
    low, high = axes.get_xlim() if axis == "x" else axes.get_ylim()
    axes.set(**{f"{axis}lim": (max(low, lowest), min(high, highest))})


def keep_to_percent(axes: Axes, metric: Metric, axis: str = "y") -> None:
    """End the axis at 0 and 100, which an interval may pass but a percentage cannot."""
    if metric.unit == "%":
        clip_axis(axes, 0, 100, axis)


def schedule_colours(arms: list[ArmResults]) -> dict[str, str]:
    others = sorted({arm.schedule for arm in arms} - COLOURS.keys())
    return COLOURS | dict(zip(others, itertools.cycle(OTHER_COLOURS)))


def legend_name(arm: ArmResults) -> str:
    kind = arm.settings.get("dropout.kind", "dropout").replace("input", "input dropout")
    return "no dropout" if arm.schedule == "none" else f"{arm.schedule} {kind.replace('_', ' ')}"


def score_label(metric: Metric, split: str, at_best_epoch: bool = False) -> str:
    """Such as "Test accuracy (%)"."""
    best = ", best epoch" if at_best_epoch else ""
    return metric.heading(split) + best + ("" if metric.higher_is_better else " (lower is better)")


def change_label(metric: Metric, split: str, at_best_epoch: bool = False) -> str:
    """Such as "Change in test accuracy (points)"."""
    text = f"Change in {split} {metric.label}{', best epoch' if at_best_epoch else ''}"
    if not metric.higher_is_better:
        return f"{text} (lower is better)"
    return f"{text} (points)" if metric.unit == "%" else text


def caption(results: Results, seeds: list[int], spread: str) -> str:
    """`seeds` has the count of each arm. `spread` says what the bars or the bands are."""
    count = f"{min(seeds)} to {max(seeds)}" if min(seeds) < max(seeds) else str(max(seeds))
    if max(seeds) == 1:
        return f"{results.title}, 1 seed."
    return f"{results.title}, mean over {count} seeds. {spread}".strip()


def draw_pruning(table: pd.DataFrame) -> Figure:
    runs = list(table["run"].unique())
    figure = Figure(figsize=(9, 3.3 + 0.1 * len(runs)), layout="constrained")
    methods = table.groupby("method", sort=False)
    panels = figure.subplots(1, len(methods), sharey=True)
    for axes, (method, rows) in zip(panels, methods, strict=True):
        for run, curve in rows.groupby("run", sort=False):
            mean, spread = curve["accuracy"], curve["accuracy_sd"]
            colour = axes.plot(curve["units"], mean, marker=".", label=run)[0].get_color()
            axes.fill_between(
                curve["units"], mean - spread, mean + spread, color=colour, alpha=0.15, lw=0
            )
        axes.set_xscale("log", base=2)
        axes.xaxis.set_major_formatter("{x:g}")
        axes.set(title=method, xlabel="Units drawn" if method == "sampling" else "Units kept")
    panels[0].set_ylabel(f"{' or '.join(table['evaluate_on'].unique()).capitalize()} accuracy (%)")
    clip_axis(panels[0], 0, 100)
    bands = "Bands: one standard deviation over draws"
    figure.legend(panels[0].get_lines(), runs, loc="outside lower center", ncols=2, title=bands)
    return figure
