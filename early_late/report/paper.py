"""Our results beside those of Liu et al., "Dropout Reduces Underfitting" (arXiv 2303.01500)."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator

from early_late.report.figures import COLOURS, Drawing, caption, draw_mean, legend_name, step_axes
from early_late.report.results import Results

CUTOFF = "schedule.cutoff_epoch"
PAPER_COLOUR = "#AA3377"
BOLD = {"weight": "bold"}


@dataclass
class PaperCurve:
    label: str
    epochs: int
    reference: str  # the schedule that the paper measures this one against
    reference_accuracy: float
    accuracy_by_cutoff: dict[int, float]


# Top-1 accuracy on ImageNet-1K in percent, as the paper reports it.
PAPER_CUTOFFS = {
    "early": PaperCurve(
        "ViT-T on ImageNet, early dropout",
        epochs=600,
        reference="none",
        reference_accuracy=76.29,
        accuracy_by_cutoff={2: 76.22, 5: 76.47, 20: 76.56, 50: 76.70}
        | {100: 76.64, 150: 76.55, 300: 76.62, 450: 76.28},
    ),
    "late": PaperCurve(
        "ViT-B on ImageNet, late stochastic depth",
        epochs=300,
        reference="standard",
        reference_accuracy=81.6,
        accuracy_by_cutoff={2: 81.44, 5: 81.80, 20: 82.15, 50: 82.28}
        | {100: 81.94, 150: 81.64, 200: 81.09},
    ),
}
# Read from the paper's plot: ViT-T at steps 100, 200, ... 3,000 of 93,600, with rate 0 and 0.1.
PAPER_GDE_STEPS = range(100, 3001, 100)
PAPER_GDE = {
    "none": [
        *(0.3396, 0.2982, 0.2019, 0.1844, 0.1004, 0.1012, 0.0856, 0.1060, 0.0533, 0.0408),
        *(0.0821, 0.0522, 0.1229, 0.0522, 0.0850, 0.0850, 0.0575, 0.0641, 0.0472, 0.0943),
        *(0.0512, 0.0759, 0.0596, 0.0612, 0.0769, 0.0567, 0.0571, 0.0421, 0.0735, 0.0707),
    ],
    "standard": [
        *(0.2644, 0.1698, 0.1525, 0.1151, 0.0483, 0.0513, 0.0292, 0.0438, 0.1522, 0.0299),
        *(0.1094, 0.0879, 0.1241, 0.1521, 0.0874, 0.0812, 0.0921, 0.1063, 0.0993, 0.1206),
        *(0.1629, 0.1926, 0.0860, 0.1363, 0.0963, 0.3123, 0.2272, 0.0874, 0.1654, 0.2364),
    ],
}


def draw_cutoffs(results: Results) -> Drawing | None:
    """For a study of the cutoff alone. The paper has only accuracies to compare with."""
    arms = [arm for arm in results.finished_arms if arm.settings.get(CUTOFF)]
    schedules = {arm.schedule for arm in arms}
    if results.shown != [CUTOFF] or results.metric.name != "accuracy" or len(schedules) != 1:
        return None
    paper = PAPER_CUTOFFS.get(arms[0].schedule)
    reference = next((a for a in results.arms if paper and a.schedule == paper.reference), None)
    gains = [arm.minus(reference, results.column) for arm in arms]
    if paper is None or reference is None or not all(gain.n for gain in gains):
        return None

    figure = Figure(figsize=(7.5, 3.9), layout="constrained")
    axes = figure.subplots()
    axes.axhline(0, color=COLOURS["none"], linewidth=1)
    shares = [arm.settings[CUTOFF] / arm.settings["epochs"] for arm in arms]
    means, margins = np.array([(gain.mean, gain.margin) for gain in gains]).T
    colour = COLOURS[arms[0].schedule]
    axes.fill_between(shares, means - margins, means + margins, fc=colour, alpha=0.15)
    seeds = [gain.n for gain in gains]
    interval = f" (band: 95% interval over {min(seeds)} seeds)" if min(seeds) > 1 else ""
    here = f"Here: {results.title[:45]}, {legend_name(arms[0])}{interval}"
    axes.plot(shares, means, "o-", color=colour, linewidth=2, zorder=3, label=here)
    theirs = pd.Series(paper.accuracy_by_cutoff) - paper.reference_accuracy
    theirs.index /= paper.epochs
    axes.plot(theirs, "s--", color=PAPER_COLOUR, mfc="white", ms=5, label=f"Paper: {paper.label}")
    figure.legend(loc="outside lower center")
    axes.set(xscale="log", xlabel="Cutoff as a share of the run (log scale)")
    start = axes.get_xlim()[0]
    ticks = [share for share in (0.0001, 0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 1) if share >= start]
    axes.set_xticks(ticks, [f"{100 * share:g}%" for share in ticks])
    axes.xaxis.set_minor_locator(NullLocator())
    over = "no dropout" if paper.reference == "none" else "the standard schedule"
    best = "Best " + results.held_out if results.at_best_epoch else results.held_out.capitalize()
    axes.set_ylabel(f"{best} accuracy: gain over\n{over} (points)")
    reading = (
        f"A point above zero is a cutoff that beats {over}, and the band is the 95% interval of "
        "that paired difference. The paper's points are its own results on ImageNet, and were not "
        "run here. Compare the shapes of the curves, not their heights."
    )
    return Drawing(figure, "paper_cutoff", caption(results, seeds, reading))


def draw_gde(results: Results) -> Drawing | None:
    """For a study with one arm of standard dropout, which is what the paper measured."""
    curves = {arm: arm.curve("gde") for arm in results.arms if arm.schedule in PAPER_GDE}
    is_one_pair = [arm.schedule for arm in curves] == ["none", "standard"]
    if not is_one_pair or any(curve.empty for curve in curves.values()):
        return None

    figure = Figure(figsize=(8, 3.4), layout="constrained")
    theirs, ours = figure.subplots(1, 2, sharex=True, sharey=True)
    for schedule, name in (("none", "no dropout"), ("standard", "standard dropout")):
        theirs.plot(PAPER_GDE_STEPS, PAPER_GDE[schedule], ".-", color=COLOURS[schedule], label=name)
    for arm, curve in curves.items():
        draw_mean(ours, curve, color=COLOURS[arm.schedule], label=legend_name(arm))
    sources = {theirs: "Paper: ViT-T on ImageNet", ours: f"Here: {results.title[:35]}"}
    for axes, source in sources.items():
        axes.legend(title=source, loc="upper left", alignment="left", title_fontproperties=BOLD)
    step_axes(figure, curves.values())
    theirs.set(ylabel="Gradient direction error (0 to 1)", ylim=(0, 1.2 * theirs.get_ylim()[1]))
    seeds = [curve.shape[1] for curve in curves.values()]
    reading = (
        "Lower means that mini-batch gradients point more as the whole set's does. The paper's "
        "claim is that dropout's curve starts below the other: check that on the right, where "
        "bands are 95% intervals. The paper's curves are read from its plot, which runs from "
        "step 100 to step 3,000 of 93,600."
    )
    return Drawing(figure, "paper_gde", caption(results, seeds, reading))
