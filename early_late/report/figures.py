"""What all figures share."""

import io
import itertools
import logging
from collections.abc import Iterable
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
from early_late.tasks.metric import LOSS, Metric

# Applied only while we draw, so that a notebook's own figures keep their look.
STYLE: Any = {
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "grid.alpha": 0.25,
    "legend.frameon": False,
    "pdf.fonttype": 42,  # journals refuse the default Type 3 fonts
    "text.parse_math": False,  # a $ in a user's label is text
}
logging.getLogger("fontTools").setLevel(logging.WARNING)  # it narrates every font of a PDF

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
    "schedule.cutoff_share": "Cutoff (share of the steps)",
    "lr_factor": "Learning rate (times your own)",
    "dropout.rate": "Drop rate (probability)",
    "optimizer.lr": "Learning rate",
    "warmup_epochs": "Warm-up epochs",
    "batch_size": "Batch size (examples)",
}
DPI = 160
UNITS = {  # by task and metric, where the metric has none of its own
    ("classification", "loss"): "nats",
    ("language", "loss"): "nats a token",
    ("regression", "loss"): "standardised MSE",
    ("regression", "mse"): "target's units squared",
    ("regression", "mae"): "target's units",
}
MAX_ARMS = 60  # in one figure; the tables have them all


@dataclass
class Drawing:
    """A figure has no title, so that it can go into a paper. The page shows its caption."""

    figure: Figure
    name: str  # of its files
    caption: str

    @cached_property
    def files(self) -> dict[str, bytes]:
        png, pdf = io.BytesIO(), io.BytesIO()
        self.figure.set_dpi(DPI)
        with matplotlib.rc_context(STYLE):
            # Laid out once. As long as a figure has a layout engine, savefig draws it twice.
            ConstrainedLayoutEngine().execute(self.figure)
            self.figure.set_layout_engine(None)
            self.figure.savefig(png, format="png", dpi=DPI)
            self.figure.savefig(pdf, format="pdf", metadata={"CreationDate": None})
        return {f"{self.name}.png": png.getvalue(), f"{self.name}.pdf": pdf.getvalue()}

    @property
    def png(self) -> bytes:
        return self.files[f"{self.name}.png"]


def draw_mean(axes: Axes, curve: pd.DataFrame, band: bool = True, **style: Any) -> None:
    """Draw a curve's mean over seeds, inside its 95% interval."""
    mean, margin = mean_and_margin(curve)
    axes.plot(mean, marker="." if len(mean) < 3 else "", **style)
    if band:
        low, high = mean - margin, mean + margin
        axes.fill_between(mean.index, low, high, color=style["color"], alpha=0.2, lw=0)


def step_axes(figure: Figure, curves: Iterable[pd.DataFrame]) -> None:
    """Linear up to the curves' last step if their steps are even, and otherwise logarithmic."""
    steps = pd.concat(curves).index.unique().sort_values()
    for axes in figure.axes:
        if steps.diff().nunique() == 1:
            axes.set(xlim=(0, 1.04 * steps[-1]), xlabel="Step")
        else:
            axes.set_xscale("symlog", linthresh=10, linscale=0.3)
            axes.xaxis.set_major_formatter("{x:g}")
            axes.set(xlim=(0, None), xlabel="Step (log scale)")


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


def axis_label(results: Results, metric: Metric, split: str, as_change: bool = False) -> str:
    """Such as "Test accuracy (%)" or "Change in test accuracy (points)"."""
    task = results.arms[0].settings.get("task.name", "") if results.arms else ""
    details = [metric.unit or UNITS.get((task, metric.name), "")]
    if as_change and metric.unit == "%":
        details = ["points"]
    if split == "train":
        details.append("dropout off")
    elif not metric.higher_is_better:
        details.append("lower is better")
    text = f"Change in {split}" if as_change else split.capitalize()
    return f"{text} {metric.label} ({', '.join(filter(None, details))})".removesuffix(" ()")


def final_measures(results: Results, as_change: bool = False) -> list[tuple[str, Metric, str]]:
    """What a study's main figure shows: the key in a summary, the metric and the axis's label."""
    split = f"best {results.held_out}" if results.at_best_epoch else results.held_out
    metric = results.metric
    measures = [(results.column, metric, axis_label(results, metric, split, as_change))]
    if any(arm.final("train_loss") for arm in results.arms):
        measures.append(("train_loss", LOSS, axis_label(results, LOSS, "train", as_change)))
    return measures


def key_label(key: str) -> str:
    return f"{AXIS_NAMES.get(key, key)}, evenly spaced"


def caption(results: Results, seeds: list[int], reading: str) -> str:
    """`seeds` has the count of each arm. `reading` says how to read the figure."""
    count = f"{min(seeds)} to {max(seeds)}" if min(seeds) < max(seeds) else str(max(seeds))
    over = "1 seed" if max(seeds) == 1 else f"mean over {count} seeds"
    if len(seeds) <= MAX_ARMS < len(results.arms):
        reading += f" Only {len(seeds)} of the {len(results.arms)} arms are drawn."
    return f"{results.title}, {over}. {reading}"
