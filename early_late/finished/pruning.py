"""Three ways to keep k units of the hidden layer before the output.

Each gives a multiplier for every unit, so the pruned output is (hidden * multipliers) @ W.T + b.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import nn

from early_late.base.errors import UserError
from early_late.base.tensors import send
from early_late.models.build import call
from early_late.models.setup import called_layers
from early_late.tasks.task import tensor_of
from early_late.training.batches import Loader

POINTS = 12  # of a curve


def importance(output_weights: np.ndarray) -> np.ndarray:
    """The L1 norm of each unit's outgoing weights, from a matrix of (output, unit)."""
    return np.abs(output_weights).sum(axis=0, dtype=np.float64)


def at_random(output_weights: np.ndarray, k: int, rng: np.random.Generator) -> np.ndarray:
    """k different units, scaled up so that the output is unbiased."""
    units = output_weights.shape[1]
    return np.bincount(rng.choice(units, k, replace=False), minlength=units) * (units / k)


def by_magnitude(output_weights: np.ndarray, k: int, rng: np.random.Generator) -> np.ndarray:
    """The k units with the largest outgoing weights, unchanged."""
    largest = np.argsort(-importance(output_weights), kind="stable")[:k]
    return np.bincount(largest, minlength=output_weights.shape[1]).astype(float)


def by_sampling(output_weights: np.ndarray, k: int, rng: np.random.Generator) -> np.ndarray:
    """The mean of k rescaled features, drawn with replacement in proportion to their importance.

    Dividing a unit by its probability turns w[i]·h[i] into ±‖w‖₁·h[i], the rescaled feature.
    """
    probabilities = importance(output_weights) / importance(output_weights).sum()
    draws = rng.multinomial(k, probabilities)
    return np.divide(draws, k * probabilities, out=np.zeros(len(draws)), where=draws > 0)


METHODS = {"random": at_random, "magnitude": by_magnitude, "sampling": by_sampling}


def pruning_curves(model: nn.Module, loader: Loader, draws: int) -> Iterator[dict[str, Any]]:
    """The held-out accuracy for each method and number of units."""
    head, activations, labels = _last_hidden_layer(model.cpu().eval(), loader)
    weights = head.weight.detach().numpy()
    bias = np.zeros(len(weights)) if head.bias is None else head.bias.detach().numpy()
    rng = np.random.default_rng(0)
    for method, choose in METHODS.items():
        for k in np.unique(np.geomspace(1, weights.shape[1], POINTS).round().astype(int)):
            accuracies = []
            for _ in range(1 if method == "magnitude" else draws):
                pruned = (weights * choose(weights, k, rng)).astype(np.float32)
                predicted = (activations @ pruned.T + bias).argmax(1)
                accuracies.append(100 * np.mean(predicted == labels))
            yield {
                "method": method,
                "units": k,
                "accuracy": np.mean(accuracies),
                "accuracy_sd": np.std(accuracies, ddof=1) if len(accuracies) > 1 else np.nan,
                "draws": len(accuracies),
            }


@torch.no_grad()
def _last_hidden_layer(
    model: nn.Module, loader: Loader
) -> tuple[nn.Linear, np.ndarray, np.ndarray]:
    """The output layer, its inputs on the held-out data, and their labels."""
    held_out = loader.data.held_out
    needed = "hidden linear layer with ReLU right before its output layer"
    refusal = UserError(f"{loader.run.label} has no {needed}. model=mlp and model=cnn have one.")
    if not held_out.classes:
        raise UserError("prune measures accuracy, so it takes classification runs only.")
    layers = list(map(model.get_submodule, called_layers(model, loader.data.example[0])[-2:]))
    linear_layers = [layer for layer in layers if isinstance(layer, nn.Linear)]
    if len(linear_layers) < 2:
        raise refusal
    hidden, head = linear_layers
    seen: list[torch.Tensor] = []
    hidden.register_forward_hook(lambda _, inputs, output: seen.append(output.relu()))
    activations, labels = [], []
    chunks = loader.chunks(np.arange(len(held_out)), loader.run.micro_batch_size)
    for inputs, targets in loader.plain(held_out, chunks):
        logits, units = tensor_of(call(model, send(inputs, torch.device("cpu")))), seen.pop()
        fits = units.shape == (len(targets), head.in_features) and head(units).shape == logits.shape
        if not (fits and torch.allclose(head(units), logits, atol=1e-4)):
            raise refusal
        activations.append(units)
        labels.append(targets.cpu())
    return head, torch.cat(activations).numpy(), torch.cat(labels).numpy()
