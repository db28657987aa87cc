"""Our results beside those of Liu et al., "Dropout Reduces Underfitting" (arXiv 2303.01500)."""

from pathlib import Path

import numpy as np
import pandas as pd
import yaml
from matplotlib.figure import Figure

from early_late.report.figures import COLOURS, Drawing, caption, draw_mean, legend_name, step_axes
from early_late.report.results import Results

CUTOFF = "schedule.cutoff_epoch"
PAPER_COLOUR = "#AA3377"
BOLD = {"weight": "bold"}
PAPER = yaml.safe_load(Path(__file__).with_suffix(".yaml").read_bytes())
PAPER_GDE = pd.DataFrame(PAPER["gde"], index=range(100, 3001, 100))


def draw_cutoffs(results: Results) -> Drawing | None:
    """For a study of the cutoff alone. The paper has only accuracies to compare with."""
    arms = [arm for arm in results.finished_arms if arm.settings.get(CUTOFF)]
    schedules = {arm.schedule for arm in arms}
    if results.shown != [CUTOFF] or results.metric.name != "accuracy" or len(schedules) != 1:
        return None
    paper = PAPER["cutoffs"].get(arms[0].schedule, {})
    reference = next((a for a in results.arms if a.schedule == paper.get("reference")), None)
    gains = [arm.minus(reference, results.column) for arm in arms]
    if reference is None or not all(gain.n for gain in gains):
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
    theirs = pd.Series(paper["accuracy"]) - paper["reference_accuracy"]
    theirs.index /= paper["epochs"]
    axes.plot(theirs, "s--", c=PAPER_COLOUR, mfc="white", ms=5, label=f"Paper: {paper['label']}")
    figure.legend(loc="outside lower center")
    axes.set(xscale="log", xlabel="Cutoff as a share of the run (log scale)")
    start = axes.get_xlim()[0]
    ticks = [share for share in (0.0001, 0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 1) if share >= start]
    axes.set_xticks(ticks, [f"{100 * share:g}%" for share in ticks])
    axes.minorticks_off()
    over = "no dropout" if reference.schedule == "none" else "the standard schedule"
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
        theirs.plot(PAPER_GDE[schedule], ".-", color=COLOURS[schedule], label=name)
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
