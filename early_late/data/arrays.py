"""An .npz file of NumPy arrays."""

from pathlib import Path

import numpy as np
import torch

from early_late.base.errors import UserError, as_user_error
from early_late.config.schema import DatasetConfig
from early_late.data import targets as forms
from early_late.data.datasets import path_of
from early_late.data.holding_out import copies_among, mark_copies, source_from
from early_late.data.splits import Source, TensorSplit

SUFFIXES = {"train": "_train", "validation": "_val", "test": "_test"}
BySplit = dict[str, np.ndarray]


def load(config: DatasetConfig, task: str, floats_are_images: bool = True) -> Source:
    xs, ys, groups, notes = _read(path_of(config.path), config.group)
    x, y = xs["train"], ys["train"]
    may_be_images = x.dtype == np.uint8 or (x.dtype.kind in "fb" and floats_are_images)
    if may_be_images and x.ndim == 4 and x.shape[3] in (1, 3) and x.shape[1] > 3:
        xs = {name: np.moveaxis(images, 3, 1) for name, images in xs.items()}
        if y.ndim == 4 and y.shape[1:3] == x.shape[1:3]:  # fields have their channels last too
            ys = {name: np.moveaxis(fields, 3, 1).copy() for name, fields in ys.items()}
    are_tokens = x.ndim == 2 and x.shape == y.shape and {x.dtype.kind, y.dtype.kind} <= {"i", "u"}
    if not task:
        task = "language" if are_tokens and not forms.is_one_hot(y) else forms.suitable_task(y)
    classes: list[str] = []
    vocab_size = max(int(ids.max()) + 1 for ids in xs.values()) if x.dtype.kind in "iu" else 0
    if task == "language":
        if not are_tokens:
            raise UserError("task=language needs x and y to be token ids of one shape (n, length).")
        ys = {name: np.where(y < 0, forms.PADDING, y.astype(np.int64)) for name, y in ys.items()}
        if ((y == x) | (y < 0)).all():  # labels as Transformers takes them
            ys = {name: forms.next_tokens(labels) for name, labels in ys.items()}
        vocab_size = max(vocab_size, *(int(targets.max()) + 1 for targets in ys.values()))
    elif task == "regression":
        ys = {name: forms.as_numbers(targets) for name, targets in ys.items()}
    else:
        ys = {name: forms.one_label_each(labels) for name, labels in ys.items()}
        values = np.unique(np.concatenate(list(ys.values())))
        ys = {name: values.searchsorted(labels).astype(np.int64) for name, labels in ys.items()}
        classes = [str(value) for value in values.tolist()]

    splits = {n: TensorSplit(inputs=as_inputs(xs[n]), targets=ys[n], classes=classes) for n in xs}
    splits["train"].groups = groups
    mark_copies(splits, copies_among([split.inputs.numpy() for split in splits.values()]))
    return source_from(splits, config, task=task, vocab_size=vocab_size, notes=notes)


def as_inputs(x: np.ndarray) -> torch.Tensor:
    """Inputs as a tensor. Examples of uint8 with two axes or more are images."""
    if x.dtype == np.uint8 and x.ndim > 2:
        x = x[:, None] if x.ndim == 3 else x
    elif x.dtype.kind in "iu":
        x = x.astype(np.int64)
    elif x.dtype != np.float64:
        x = x.astype(np.float32)
    return torch.from_numpy(np.ascontiguousarray(x[:, None] if x.ndim == 1 else x))


def _read(path: Path, group: str | None) -> tuple[BySplit, BySplit, np.ndarray | None, list[str]]:
    """The inputs, the targets, the training examples' groups, and notes."""
    hint = "\nIt must be a whole .npz file of plain arrays, not objects. Save it with numpy.savez."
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
        xs, ys = ({n: file[names[axis + s]] for n, s in present.items()} for axis in "xy")
        groups = file.get(group or "")
    for split, suffix in present.items():
        _check(f"x{suffix}", xs[split], xs[split], xs["train"], kinds="fiub")
        _check(f"y{suffix}", ys[split], xs[split], ys["train"], kinds="fiubUS")
    if group and np.shape(groups) != (len(xs["train"]),):
        raise UserError(f"dataset.group={group} must name an array with one entry an example.")
    unused = [names[name] for name in names if name not in wanted and names[name] != group]
    return xs, ys, groups, [f"Not used from {path.name}: {', '.join(unused)}."] if unused else []


def _check(name: str, array: np.ndarray, x: np.ndarray, in_train: np.ndarray, kinds: str) -> None:
    holds = f"{name} holds {array.dtype} in a shape of {array.shape}"
    if not (array.ndim and array.size and len(array) == len(x) and array.dtype.kind in kinds):
        raise UserError(f"{holds}. It needs real numbers, and one entry an example of {x.shape}.")
    if array.shape[1:] != in_train.shape[1:] or array.dtype.kind != in_train.dtype.kind:
        raise UserError(f"{holds}, unlike the training split. Make their examples alike.")
    if array.dtype.kind == "f" and not np.isfinite(array).all():
        first = np.argwhere(~np.isfinite(array))[0, 0]
        raise UserError(f"{name}[{first}] holds NaN or infinity. Fill or remove such examples.")
