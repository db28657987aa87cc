"""`early-late prune`: accuracy against the hidden units kept, for finished runs."""

import re
from pathlib import Path

import matplotlib
import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from early_late.base.console import say, say_unwrapped, short, show_table
from early_late.base.errors import UserError
from early_late.base.files import output_path
from early_late.finished.pruning import METHODS, pruning_curves
from early_late.finished.reopen import reopen
from early_late.report.figures import STYLE, Drawing, clip_axis
from early_late.report.tables import as_csv
from early_late.store.identity import digest
from early_late.store.outputs import Outputs

MAX_RUNS = 20
MAX_DRAWS = 10_000


def prune(paths: list[Path], overrides: list[str], output_dir: str | None, draws: int) -> int:
    paths = list(dict.fromkeys(path.resolve() for path in paths))
    if len(paths) > MAX_RUNS or not 1 <= draws <= MAX_DRAWS:
        raise UserError(f"prune takes up to {MAX_RUNS} runs, and draws from 1 to {MAX_DRAWS:,}.")
    names = [re.sub(r"-[0-9a-f]{10}$", "", path.name) for path in paths]  # without the hash
    if len(set(names)) < len(names):
        names = list(map(short, paths))
    curves, identities = [], []
    for name, path in zip(names, paths, strict=True):
        model, loader, _ = reopen(path, overrides)
        labels = {"run": name, "evaluate_on": loader.run.config.dataset.evaluate_on}
        curves += [labels | point for point in pruning_curves(model, loader, draws)]
        identities.append(loader.run.identity)
    table = pd.DataFrame(curves)

    folder = output_path(output_dir, f"prune-{digest([identities, draws])}")
    files = {"prune.csv": as_csv(table).encode()} | _draw(table).files
    Outputs(folder, "prune").write(files)
    for name, rows in table.groupby("run", sort=False):
        say(f"{name}: {rows['evaluate_on'].iloc[0]} accuracy (%) ± its spread over {draws} draws")
        cells = [
            [str(units), *(_cell(row.accuracy, row.accuracy_sd) for row in group.itertuples())]
            for units, group in rows.groupby("units")
        ]
        show_table(["Units kept", *METHODS], cells)
    say_unwrapped(f"Results: {short(folder)}")
    return 0


def _cell(mean: float, spread: float) -> str:
    return f"{mean:.2f}" if np.isnan(spread) else f"{mean:.2f} ± {spread:.2f}"


@matplotlib.rc_context(STYLE)
def _draw(table: pd.DataFrame) -> Drawing:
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
    return Drawing(figure, "prune", bands)
