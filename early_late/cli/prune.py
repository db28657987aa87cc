"""`early-late prune`: accuracy against the hidden units kept, for finished runs."""

import re
from pathlib import Path

import numpy as np
import pandas as pd

from early_late.base.console import say, say_unwrapped, short, show_table
from early_late.base.errors import UserError
from early_late.base.files import output_path
from early_late.finished.pruning import METHODS, pruning_curves
from early_late.finished.reopen import reopen
from early_late.report.figures import draw_pruning, figure_files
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
    files = {"prune.csv": as_csv(table).encode()} | figure_files(draw_pruning(table), "prune")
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
