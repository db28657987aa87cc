"""A finished run for use from Python, which prepares further inputs as its training data was."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from PIL import Image
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map

from early_late.base.errors import UserError
from early_late.base.tensors import send
from early_late.config.overrides import quote_text
from early_late.data import user_items
from early_late.data.arrays import as_inputs
from early_late.data.images.decoding import as_tensor, centre_crop, open_image
from early_late.data.splits import Inputs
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
        prepared = _prepare_inputs(inputs, self._preprocessing)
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


def _prepare_inputs(inputs: Any, preprocessing: dict[str, Any]) -> Inputs:
    """Turn a user's inputs into a batch, by the Data.preprocessing that a checkpoint holds."""
    encoding, shape = preprocessing["encoding"], tuple(preprocessing["facts"]["input_shape"])
    if encoding["kind"] == "items":
        return _from_items(inputs, shape)
    if encoding["kind"] == "text":
        return _from_text(inputs, shape[0])
    if encoding["kind"] == "table":
        from early_late.data.tables.table import encode_further_rows

        batch = encode_further_rows(inputs, encoding)
    elif encoding["kind"] == "images" and not isinstance(inputs, np.ndarray | Tensor):
        batch = _from_images(inputs, encoding["decoding"])
    else:
        batch = _from_array(np.asarray(inputs), shape, preprocessing["holds_pixels"])
    mean, std = preprocessing["mean"], preprocessing["std"]
    return batch if mean is None else ((batch.double() - mean) / std).float()


def _from_array(array: np.ndarray, shape: tuple[int, ...], holds_pixels: bool) -> Tensor:
    if holds_pixels and array.dtype != np.uint8:
        raise UserError(f"The run was trained on uint8 pixels from 0 to 255, not on {array.dtype}.")
    batch = as_inputs(array)
    if batch.ndim == 4 and tuple(batch.shape[1:]) != shape:  # its channels are last
        batch = batch.permute(0, 3, 1, 2)
    if tuple(batch.shape[1:]) != shape:
        raise UserError(f"The run takes a batch of examples of shape {shape}, not {array.shape}.")
    return batch


def _from_images(inputs: Any, decoding: dict[str, Any]) -> Tensor:
    files = [inputs] if isinstance(inputs, str | Path | Image.Image) else inputs
    opened = (open_image(file, decoding["channels"], decoding.get("pixel_range")) for file in files)
    size, fraction = decoding["image_size"], decoding["crop_fraction"]
    return torch.stack([as_tensor(centre_crop(image, size, fraction)) for image in opened])


def _from_text(inputs: Any, context: int) -> Tensor:
    texts = [inputs] if isinstance(inputs, str | bytes) else inputs
    rows = [list(text.encode() if isinstance(text, str) else text) for text in texts]
    if len({len(row) for row in rows}) != 1 or not 0 < len(rows[0]) <= context:
        raise UserError(f"The run takes texts of one length, from 1 to {context} bytes.")
    return torch.tensor(rows)


def _from_items(inputs: Any, shape: tuple[int, ...]) -> Inputs:
    named = inputs if isinstance(inputs, Mapping) else {"": inputs}
    arrays = {
        key: np.asarray(value) for key, value in named.items() if key not in user_items.TARGET_KEYS
    }
    batch = {
        key: user_items.as_input(array) for key, array in arrays.items() if array.dtype.kind != "U"
    }
    if all(value.ndim <= len(shape) for value in batch.values()):
        raise UserError(f"predict takes a batch of examples of shape {shape}. Add a first axis.")
    return next(iter(batch.values())) if len(batch) == 1 else batch
