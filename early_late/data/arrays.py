"""An .npz file of NumPy arrays."""

import zipfile
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch

from early_late.base.errors import UserError, as_user_error
from early_late.config.dataset_keys import DatasetConfig
from early_late.data.holding_out import check_group_key, copies_among, source_from, with_copies
from early_late.data.splits import Source, TensorSplit
from early_late.data.targets import (
    PADDING,
    as_numbers,
    is_one_hot,
    next_tokens,
    one_label_each,
    suitable_task,
)

SUFFIXES = {"train": "_train", "validation": "_val", "test": "_test"}
Pair = tuple[np.ndarray, np.ndarray]  # x and y


def load(config: DatasetConfig, task: str) -> Source:
    if not config.path:
        raise UserError("dataset=arrays needs dataset.path=FILE.npz.")
    check_group_key(config)
    pairs, groups, notes = _read(Path(config.path).expanduser(), config.group)
    x, y = pairs["train"]
    are_tokens = x.ndim == 2 and x.shape == y.shape and {x.dtype.kind, y.dtype.kind} <= {"i", "u"}
    task = "language" if are_tokens and not (task or is_one_hot(y)) else suitable_task(y, task)
    classes: list[str] = []
    vocab_size = max(int(x.max()) + 1 for x, _ in pairs.values()) if x.dtype.kind in "iu" else 0
    if task == "language":
        if not are_tokens:
            raise UserError("task=language needs x and y to be token ids of one shape (n, length).")
        # Where y repeats x, it holds labels as Transformers takes them.
        is_unshifted = bool(((y == x) | (y < 0)).all())
        labels = {
            name: np.where(y < 0, PADDING, y.astype(np.int64)) for name, (_, y) in pairs.items()
        }
        targets = {name: next_tokens(y) for name, y in labels.items()} if is_unshifted else labels
        vocab_size = max(vocab_size, *(int(y.max()) + 1 for y in targets.values()))
    elif task == "regression":
        targets = {name: as_numbers(y) for name, (_, y) in pairs.items()}
        if x.dtype == np.uint8 and _has_channels_last(x):
            targets = {name: _fields_channels_first(y, x) for name, y in targets.items()}
    else:
        labels = {name: one_label_each(y) for name, (_, y) in pairs.items()}
        values = np.unique(np.concatenate(list(labels.values())))
        targets = {name: np.searchsorted(values, labels[name]).astype(np.int64) for name in labels}
        classes = [str(value) for value in values.tolist()]

    splits = {}
    for name, (x, _) in pairs.items():
        inputs = as_inputs(x)
        splits[name] = TensorSplit(
            inputs=inputs,
            targets=targets[name],
            classes=classes,
            groups=groups if name == "train" else None,
            shape=tuple(inputs.shape[1:]),
        )
    copies = copies_among([split.inputs.numpy() for split in splits.values()])
    return source_from(
        with_copies(splits, copies), config, task=task, vocab_size=vocab_size, notes=notes
    )


def as_inputs(x: np.ndarray) -> torch.Tensor:
    """Inputs as a tensor. Examples of uint8 with two axes or more are images, channels first."""
    if x.dtype == np.uint8 and x.ndim == 3:
        x = x[:, None]
    elif x.dtype == np.uint8 and _has_channels_last(x):
        x = x.transpose(0, 3, 1, 2)
    elif x.dtype.kind in "iu" and not (x.dtype == np.uint8 and x.ndim > 2):
        x = x.astype(np.int64)
    elif x.dtype not in (np.uint8, np.float64):
        x = x.astype(np.float32)
    return torch.from_numpy(np.ascontiguousarray(x[:, None] if x.ndim == 1 else x))


def with_channels_first(source: Source) -> Source:
    """Float images as `load` gives those of uint8, and with them any fields of targets."""
    moved: dict[str, Any] = {}
    for name, split in cast(dict[str, TensorSplit], source.splits).items():
        x = split.inputs.numpy()
        if x.dtype.kind == "f" and _has_channels_last(x):
            y = _fields_channels_first(split.targets, x)
            inputs = split.inputs.permute(0, 3, 1, 2).contiguous()
            moved[name] = replace(split, inputs=inputs, targets=y, shape=tuple(inputs.shape[1:]))
    return replace(source, **moved)


def _fields_channels_first(targets: np.ndarray, images: np.ndarray) -> np.ndarray:
    """Targets with the height and width of these images have their channels last too."""
    are_fields = targets.ndim == 4 and targets.shape[1:3] == images.shape[1:3]
    return targets.transpose(0, 3, 1, 2).copy() if are_fields else targets


def _has_channels_last(x: np.ndarray) -> bool:
    return x.ndim == 4 and x.shape[3] in (1, 3) and x.shape[1] > 3


def _read(path: Path, group: str | None) -> tuple[dict[str, Pair], np.ndarray | None, list[str]]:
    """The examples by split, the training examples' groups, and notes."""
    if not (path.is_file() and zipfile.is_zipfile(path)):
        raise UserError(f"dataset.path={path} is no whole .npz file. Save one with numpy.savez.")
    hint = ". It must hold plain arrays, not objects."
    with as_user_error(f"Cannot read {path}", hint), np.load(path) as file:
        names = {name.lower(): name for name in file.files}
        suffixes = {"train": ""} if "x" in names else SUFFIXES
        present = {n: s for n, s in suffixes.items() if names.keys() & {f"x{s}", f"y{s}"}}
        wanted = [axis + suffix for suffix in present.values() for axis in "xy"]
        if "train" not in present or not names.keys() >= set(wanted):
            raise UserError(
                f"{path} holds {', '.join(file.files[:10])}. It needs x and y, or x_train, "
                "y_train, x_test and y_test, and optionally x_val and y_val."
            )
        arrays = {name: file[names[name]] for name in wanted}
        groups = file[group] if group in file.files else None
    for name, array in arrays.items():
        _check(name, array, arrays[name[0] + present["train"]], arrays["x" + name[1:]])
    examples = len(arrays["x" + present["train"]])
    if group and (groups is None or groups.shape != (examples,)):
        raise UserError(
            f"dataset.group={group} must name an array with one entry for each of the {examples:,} "
            f"examples. {path} holds {', '.join(list(names.values())[:10])}."
        )
    unused = [names[name] for name in names if name not in wanted and names[name] != group]
    notes = [f"Not used from {path.name}: {', '.join(unused)}."] if unused else []
    return {name: (arrays[f"x{s}"], arrays[f"y{s}"]) for name, s in present.items()}, groups, notes


def _check(name: str, array: np.ndarray, in_training: np.ndarray, inputs: np.ndarray) -> None:
    if array.ndim == 0 or array.size == 0 or len(array) != len(inputs):
        raise UserError(
            f"{name} has the shape {array.shape}, and its inputs {inputs.shape}. Both need one "
            "entry an example along their first axis."
        )
    if array.shape[1:] != in_training.shape[1:] or array.dtype.kind != in_training.dtype.kind:
        raise UserError(
            f"{name} holds {array.dtype} in a shape of {array.shape}, and the training split "
            f"{in_training.dtype} in {in_training.shape}. Make their examples alike."
        )
    if array.dtype.kind not in ("fiub" if name.startswith("x") else "fiubUS"):
        raise UserError(f"{name} holds {array.dtype}, and must hold real numbers.")
    if array.dtype.kind == "f" and not np.isfinite(array).all():
        first = np.argwhere(~np.isfinite(array))[0, 0]
        raise UserError(f"{name}[{first}] holds NaN or infinity. Fill or remove such examples.")
