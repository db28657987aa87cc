"""The items of a user's Dataset, as arrays and as batches."""

from collections.abc import Mapping
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from early_late.base.errors import UserError, first_line
from early_late.data.datasets import LABELLED_TEXT
from early_late.data.splits import Inputs
from early_late.data.targets import PADDING, next_tokens

TARGET_KEYS = ("labels", "label", "target", "targets", "y")
ITEM_FORMS = f"Return (inputs, target), or a dict with one of the keys {', '.join(TARGET_KEYS)}."
# An item's inputs by name, and its target. An input without a name is under "".
Example = tuple[dict[str, np.ndarray], np.ndarray]


class Reader:
    """Reads the items of every split in the way that the training split calls for."""

    def __init__(self, train: Any, task: str) -> None:
        inputs, target = _inputs_and_target(train, 0)
        ids = token_ids(inputs)
        # Token ids, with a target for each of them or none at all, are for a language model.
        are_tokens = ids is not None and (
            target is None or (target.shape == ids.shape and target.dtype.kind in "iu")
        )
        self.is_language = task == "language" or (not task and are_tokens)
        self.shift = self.is_language and _labels_repeat_ids(train)

    def read(self, dataset: Any, index: int) -> Example:
        inputs, target = _inputs_and_target(dataset, index)
        if self.is_language:
            inputs, labels = _padded_on_the_right(inputs, target)
            return inputs, next_tokens(labels) if self.shift else labels
        if target is None:
            raise UserError(f"An item has no target. {ITEM_FORMS}")
        return inputs, target


def _labels_repeat_ids(dataset: Any) -> bool:
    """As they do in Transformers. Otherwise they are the next tokens already."""
    repeat, follow = True, True
    for index in range(0, len(dataset), 1 + len(dataset) // 200):
        inputs, labels = _padded_on_the_right(*_inputs_and_target(dataset, index))
        ids, counts = cast(np.ndarray, token_ids(inputs)), labels != PADDING
        repeat &= bool((labels == ids)[counts].all())
        # The last target lies past the inputs.
        follow &= bool((labels[:-1] == ids[1:])[counts[:-1] & counts[1:]].all())
    if "input_ids" in inputs and not (repeat or follow):
        raise UserError(
            "The labels neither repeat input_ids nor are their next tokens. task=language "
            "predicts the next token; a class for each token is not supported."
        )
    return repeat


def token_ids(inputs: dict[str, np.ndarray]) -> np.ndarray | None:
    ids = inputs.get("input_ids", next(iter(inputs.values())))
    return ids if ids.ndim == 1 and ids.dtype.kind in "iu" else None


def batch_of_inputs(examples: list[dict[str, np.ndarray]], pad_id: int = 0) -> Inputs:
    """A single input goes to the model by position, and several go by name."""
    names = list(examples[0])
    padding = dict.fromkeys(names, 0) | {"input_ids" if "input_ids" in names else names[0]: pad_id}
    batch = {key: as_input(padded([e[key] for e in examples], padding[key])) for key in names}
    return next(iter(batch.values())) if len(batch) == 1 else batch


def padded(arrays: list[np.ndarray], padding: int = PADDING) -> np.ndarray:
    """Stack them, after filling up sequences of integers to the longest one."""
    shapes = {array.shape for array in arrays}
    if len(shapes) == 1:
        return np.stack(arrays)
    if any(array.ndim != 1 or array.dtype.kind not in "iub" for array in arrays):
        raise UserError(f"Items differ in shape: {min(shapes)} and {max(shapes)}. Resize them.")
    stacked = np.full((len(arrays), max(map(len, arrays))), padding, np.int64)
    for row, array in zip(stacked, arrays, strict=True):
        row[: len(array)] = array
    return stacked


def as_input(array: np.ndarray) -> Tensor:
    if array.dtype.kind == "f":
        return torch.from_numpy(array.astype(np.float32, copy=False))
    is_sequence = array.ndim <= 2 and array.dtype.kind in "iu"  # embeddings take no narrow types
    return torch.from_numpy(array.astype(np.int64, copy=False) if is_sequence else array)


def _inputs_and_target(dataset: Any, index: int) -> tuple[dict[str, np.ndarray], np.ndarray | None]:
    try:
        item = dataset[index]
    except Exception as error:  # the user's code may raise anything
        raise UserError(f"Item {index} of the dataset fails: {first_line(error)}") from error
    target = None
    if isinstance(item, tuple | list) and len(item) == 2 and not isinstance(item[0], int):
        item, target = item
    elif isinstance(item, tuple) and len(item) == 1:
        [item] = item
    elif isinstance(item, tuple):
        raise UserError(f"An item has {len(item)} parts. {ITEM_FORMS}")
    elif isinstance(item, Mapping):
        item = dict(item)
        target = next((item.pop(key) for key in TARGET_KEYS if key in item), None)
    named = item if isinstance(item, Mapping) else {"": item}
    # Text, such as a file's name, is not for the model.
    inputs = {key: _as_array(value) for key, value in named.items() if not isinstance(value, str)}
    if not inputs:
        raise UserError(f"The inputs are text. Turn them into token ids first.\n{LABELLED_TEXT}")
    return inputs, None if target is None else _as_array(target)


def _as_array(value: Any) -> np.ndarray:
    if isinstance(value, Tensor):
        return (value.float() if value.dtype == torch.bfloat16 else value).numpy(force=True)
    if isinstance(value, np.ndarray | np.number | np.bool_ | list | int | float):
        array = np.asarray(value)
        if array.dtype.kind in "fiub":
            return array
    raise UserError(
        f"An item holds a {type(value).__name__}, not numbers. Add a transform such as ToTensor, "
        "and give classes as numbers from 0."
    )


def _padded_on_the_right(inputs: dict[str, np.ndarray], target: np.ndarray | None) -> Example:
    """Padding on the left would move the tokens to other positions."""
    ids = token_ids(inputs)
    if ids is None or (target is not None and target.shape != ids.shape):
        raise UserError("task=language needs token ids as inputs, and one label an id or none.")
    is_padding = inputs.get("attention_mask", np.ones(len(ids))) == 0
    if is_padding.shape != ids.shape:
        raise UserError("attention_mask needs one value a token. The model makes its causal mask.")
    labels = (ids if target is None else target).astype(np.int64)
    labels[is_padding | (labels < 0)] = PADDING
    order = np.argsort(is_padding, kind="stable")
    moved = {key: value[order] for key, value in inputs.items() if value.shape == ids.shape}
    return inputs | moved, labels[order]
