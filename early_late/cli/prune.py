"""`early-late prune`: accuracy against the hidden units kept, for finished runs."""

from pathlib import Path

import numpy as np
import pandas as pd
import torch
from torch import nn

from early_late.base.console import say, say_unwrapped, short, show_table
from early_late.base.errors import UserError
from early_late.base.files import output_path
from early_late.data.splits import send
from early_late.finished.pruning import METHODS
from early_late.finished.reopen import reopen
from early_late.models.build import call
from early_late.models.setup import called_layers
from early_late.report.figures import draw_pruning, figure_files
from early_late.report.tables import as_csv
from early_late.store.identity import digest
from early_late.store.outputs import Outputs
from early_late.tasks.task import tensor_of
from early_late.training.batches import Loader

POINTS = 12
MAX_RUNS = 20
MAX_DRAWS = 10_000


def prune(paths: list[Path], overrides: list[str], output_dir: str | None, draws: int) -> int:
    paths = list(dict.fromkeys(path.resolve() for path in paths))
    if len(paths) > MAX_RUNS or not 1 <= draws <= MAX_DRAWS:
        raise UserError(f"prune takes up to {MAX_RUNS} runs, and draws from 1 to {MAX_DRAWS:,}.")
    if output_dir:
        Outputs(output_path(output_dir), "prune").check(["prune.csv", "prune.png", "prune.pdf"])
    same_names = len({path.name for path in paths}) < len(paths)
    curves: list[pd.DataFrame] = []
    identities = []
    for path in paths:
        model, loader, _ = reopen(path, overrides)
        run = loader.run
        name = (
            short(path) if same_names else path.name.removesuffix(f"-{run.folder.identity_hash()}")
        )
        if any(name == curve["run"].iloc[0] for curve in curves):
            name = path.name
        curve = _curve(*_last_hidden_layer(model.cpu().eval(), loader), draws)
        curves.append(curve.assign(run=name, evaluate_on=run.config.dataset.evaluate_on))
        identities.append(run.identity)
    table = pd.concat(curves)[
        ["run", "evaluate_on", "method", "units", "accuracy", "accuracy_sd", "draws"]
    ]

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


@torch.no_grad()
def _last_hidden_layer(
    model: nn.Module, loader: Loader
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Its activations on the held-out data, the output layer's weights and bias, and the labels."""
    held_out = loader.data.held_out
    refusal = UserError(
        f"{loader.run.label} has no hidden linear layer with ReLU right before its output "
        "layer, so it has no such units to prune. model=mlp and model=cnn have one."
    )
    if not held_out.classes:
        raise UserError("prune measures accuracy, so it takes classification runs only.")
    layers = list(map(model.get_submodule, called_layers(model, loader.data.example[0])[-2:]))
    if len(layers) < 2 or not all(isinstance(layer, nn.Linear) for layer in layers):
        raise refusal
    hidden, head = layers
    seen: list[torch.Tensor] = []
    hidden.register_forward_hook(lambda _, inputs, output: seen.append(output.relu()))
    activations, labels = [], []
    for inputs, targets in loader.plain(
        held_out, loader.chunks(np.arange(len(held_out)), loader.run.micro_batch_size)
    ):
        logits, units = tensor_of(call(model, send(inputs, torch.device("cpu")))), seen.pop()
        fits = (
            units.shape == (len(targets), head.in_features) and head.out_features == logits.shape[1]
        )
        if not (fits and torch.allclose(head(units), logits, atol=1e-4)):
            raise refusal
        activations.append(units)
        labels.append(targets.cpu())
    weights = head.get_parameter("weight").numpy()
    bias = np.zeros(len(weights)) if head.bias is None else head.get_parameter("bias").numpy()
    return torch.cat(activations).numpy(), weights, bias, torch.cat(labels).numpy()


def _curve(
    activations: np.ndarray, weights: np.ndarray, bias: np.ndarray, labels: np.ndarray, draws: int
) -> pd.DataFrame:
    rng = np.random.default_rng(0)
    rows = []
    for method, choose in METHODS.items():
        for k in np.unique(np.geomspace(1, weights.shape[1], POINTS).round().astype(int)):
            accuracies = []
            for _ in range(1 if method == "magnitude" else draws):
                pruned = (weights * choose(weights, k, rng)).astype(np.float32)
                accuracies.append(
                    100 * np.mean((activations @ pruned.T + bias).argmax(1) == labels)
                )
            spread = np.std(accuracies, ddof=1) if len(accuracies) > 1 else np.nan
            rows.append([method, k, np.mean(accuracies), spread, len(accuracies)])
    return pd.DataFrame(rows, columns=["method", "units", "accuracy", "accuracy_sd", "draws"])
