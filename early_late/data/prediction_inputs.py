"""Further inputs, as a user has them, prepared as a run's training data was."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from early_late.base.errors import UserError
from early_late.data import user_items
from early_late.data.arrays import as_inputs
from early_late.data.images.decoding import as_tensor, centre_crop, open_image
from early_late.data.splits import Inputs


def prepare_inputs(inputs: Any, preprocessing: dict[str, Any]) -> Inputs:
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
