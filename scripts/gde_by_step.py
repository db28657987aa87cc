"""Print the tables of experiment=tiny_imagenet_gde: its protocol's test, and what lies behind it.

python scripts/gde_by_step.py STUDY_FOLDER
"""

import sys
from pathlib import Path

import pandas as pd

from early_late.report.collect import collect
from early_late.report.gradient_tables import GDE_PARTS
from early_late.report.paper import PAPER_GDE
from early_late.report.results import ArmResults
from early_late.report.tables import Table
from early_late.studies.statistics import over_seeds

PARTS = {"gdv": "GDV"} | {column: name for column, name in GDE_PARTS.items() if column != "gde"}


def beside_the_paper(none: ArmResults, standard: ArmResults) -> Table:
    steps = PAPER_GDE.index.intersection(none.curve("gde").index)
    curves = [
        PAPER_GDE[["none"]],
        PAPER_GDE[["standard"]],
        none.curve("gde"),
        standard.curve("gde"),
        standard.curve_change("gde"),
        standard.curve_change("gde_masks_off", baseline_column="gde"),
    ]
    rows = []
    for name, chosen in [*((f"{step:g}", [step]) for step in steps), ("Mean", steps)]:
        means = [over_seeds(curve.loc[chosen].mean().tolist()) for curve in curves]
        levels = [f"{mean.mean:.3f}" for mean in means[:4]]
        rows.append([name, *levels, *(f"{change:+.3f}" for change in means[4:])])
    header = ["Step", "Paper: none", "Paper: standard", "None", "Standard", "Δ", "Δ, masks off"]
    return Table(header, rows, "GDE. Differences are paired, with 95% intervals over seeds.")


def parts(arms: list[ArmResults]) -> Table:
    means = pd.DataFrame(
        {
            f"{name}: {arm.name}": arm.curve(column).mean(axis="columns")
            for column, name in PARTS.items()
            for arm in arms
        }
    )
    return as_table(means, "GDV and the parts of GDE, as means over seeds.")


def layer_shares(arm: ArmResults) -> Table:
    layers = pd.concat(arm.layers)
    # The ViT itself holds the class token and the position embedding, and has no name.
    groups = layers["layer"].fillna("embeddings").str.extract(r"(blocks\.\d+|\w+)")[0].to_numpy()
    sums = layers.assign(group=groups).pivot_table("share", "step", "group", "sum", sort=False)
    caption = f"Shares of the whole-set gradient's squared norm, as means over seeds: {arm.name}."
    return as_table(sums / len(arm.finished), caption)


def as_table(frame: pd.DataFrame, caption: str) -> Table:
    cells = frame.map("{:.3f}".format).replace("nan", "")
    rows = [[f"{index:g}", *row] for index, row in cells.iterrows()]
    return Table(["Step", *frame.columns], rows, caption)


if __name__ == "__main__":
    none, standard = collect([Path(sys.argv[1])]).arms
    tables = [beside_the_paper(none, standard), parts([none, standard])]
    print("\n".join(t.markdown() for t in (*tables, layer_shares(none), layer_shares(standard))))
