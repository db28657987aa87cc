"""A finished run, for use from Python."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map

from early_late.base.errors import UserError
from early_late.base.tensors import send
from early_late.config.overrides import quote_text
from early_late.data.prediction_inputs import prepare_inputs
from early_late.finished.reopen import RESTORE_ADVICE, finished_run, load_trained_weights, reopen
from early_late.models.build import build_model, call
from early_late.models.weights import sample_outputs
from early_late.store.folder import GRADIENT_COLUMNS
from early_late.tasks.task import tensor_of


@dataclass
class TrainedRun:
    model: nn.Module = field(repr=False)  # on the CPU, in eval mode
    classes: list[str]  # empty unless the task is classification
    epochs: pd.DataFrame = field(repr=False)
    gradients: pd.DataFrame = field(repr=False)
    _preprocessing: dict[str, Any] = field(repr=False)

    @torch.no_grad()
    def predict(self, inputs: Any, batch_size: int = 256) -> Tensor:
        """The model's outputs for raw inputs. Those of a regression are in the target's units."""
        prepared = prepare_inputs(inputs, self._preprocessing)
        device, parts = next(self.model.parameters()).device, []
        for rows in torch.arange(len(tree_leaves(prepared)[0])).split(batch_size):
            batch = tree_map(lambda tensor, rows=rows: tensor[rows], prepared)
            parts.append(tensor_of(call(self.model, send(batch, device))).cpu())
        outputs = torch.cat(parts)
        mean, std = self._preprocessing["target_mean"], self._preprocessing["target_std"]
        if mean is None:
            return outputs
        return outputs.reshape(len(outputs), *self._preprocessing["target_shape"]) * std + mean


def load_run(folder: str | Path, *overrides: str) -> TrainedRun:
    """A finished run's model, classes and curves. It predicts without its training data.

    For a run that stored no preprocessing, overrides such as "dataset.path=..." say where that is.
    """
    path, quoted = Path(folder).expanduser(), [quote_text(word) for word in overrides]
    config, checkpoint = finished_run(path, quoted)
    preprocessing = checkpoint["preprocessing"]
    if preprocessing is None:  # then it is fitted to the data again
        model, loader, _ = reopen(path, ["device=cpu", *quoted])
        preprocessing = loader.data.preprocessing
    else:
        inputs, expected = checkpoint["sample"]
        model = build_model(config, preprocessing["facts"], inputs)
        load_trained_weights(model, checkpoint, path)
        # The margin is for the rounding of another device.
        if not (sample_outputs(model.eval(), inputs) - expected).norm() <= 0.01 * expected.norm():
            raise UserError(f"The model of {path} no longer computes the same.\n{RESTORE_ADVICE}")
    # The same rows as in the CSV files, but the checkpoint has a checksum.
    epochs = pd.DataFrame(checkpoint["epochs"])
    gradients = pd.DataFrame(checkpoint["gradients"], columns=GRADIENT_COLUMNS)
    return TrainedRun(model.eval(), preprocessing["classes"], epochs, gradients, preprocessing)
