"""A user's map-style Dataset, with their own splits and transforms."""

import hashlib
import pickle
import random
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from operator import itemgetter
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map
from torch.utils.data import Dataset, IterableDataset, Subset

from early_late.base.errors import UserError
from early_late.base.randomness import seeded
from early_late.base.tensors import send
from early_late.config.parts import parameters_of
from early_late.config.schema import AugmentConfig, DatasetConfig
from early_late.data import user_items
from early_late.data.holding_out import copies_among, cut_up, keys_of, mark_copies, source_from
from early_late.data.splits import Batches, Inputs, Request, Source, Split, as_points
from early_late.data.streaming import streamed
from early_late.data.targets import MAX_CLASSES, as_numbers, one_label_each, suitable_task

SPLIT_NAMES = {"train": "train", "validation": "validation", "val": "validation", "test": "test"}
MAX_READ_BYTES = 2 << 30  # of a larger split, only a sample is read before training
MAX_KEPT_BYTES = 1 << 30
EXTRA_SAMPLE = 1000


class Reading:
    """What one pass over a Dataset has shown. Of a very large one, it takes every nth item."""

    def __init__(self, dataset: Any, reader: user_items.Reader) -> None:
        size = len(dataset) * _check_repeatable(dataset, reader)
        self.stride, self.vocab_size = 1 + size // MAX_READ_BYTES, 0
        self.targets: list[np.ndarray] = []
        content, shapes, keys, points, kept = hashlib.sha256(), set(), [], [], []
        with seeded(0):
            random_state = _random_state()
            for index in range(0, len(dataset), self.stride):
                inputs, target = reader.read(dataset, index)
                arrays = list(inputs.values())
                for array in (*arrays, target):
                    content.update(array.tobytes())
                    if array.dtype.kind == "f" and not np.isfinite(array).all():
                        raise UserError(f"Item {index} holds NaN or infinity. Fill or remove it.")
                keys.append(keys_of([b"".join(array.tobytes() for array in arrays)])[0])
                if (ids := user_items.token_ids(inputs)) is None:
                    points.append(as_points(np.concatenate(arrays, axis=None)[None]))
                else:
                    highest = max(ids.max(), target.max() if reader.is_language else 0)
                    self.vocab_size = max(self.vocab_size, int(highest) + 1)
                shapes.add(arrays[0].shape if ids is None else ids.shape)
                self.targets.append(target.copy())
                if size <= MAX_KEPT_BYTES:
                    kept.append({key: array.copy() for key, array in inputs.items()})
            self.draws_random = _random_state() != random_state
        self.shape, self.is_ragged = max(shapes), len(shapes) > 1
        if self.is_ragged and not self.vocab_size:
            raise UserError(f"Items differ in shape: {min(shapes)} and {max(shapes)}. Resize them.")
        self.content_hash, self.keys = content.hexdigest(), np.array(keys)
        self.points = np.concatenate(points) if points else None  # token ids have none
        # Sequences of several lengths are padded batch by batch, to the longest in each.
        are_fixed = kept and not (self.draws_random or self.is_ragged)
        self.inputs = user_items.batch_of_inputs(kept) if are_fixed else None


@dataclass(kw_only=True)
class DatasetSplit(Split):
    per_example = ("indices",)

    dataset: Any
    indices: np.ndarray
    reading: Reading
    reader: user_items.Reader
    task: str
    workers: int | None
    _kept: dict[torch.device, tuple[Inputs, Tensor]] = field(default_factory=dict, init=False)

    def points(self) -> np.ndarray | None:
        points = self.reading.points
        return None if points is None or self.is_sampled else points[self.indices]

    def values(self, index: int) -> np.ndarray | None:
        with seeded(0):
            inputs, _ = self.reader.read(self.dataset, int(self.indices[index]))
        first = inputs.get("input_ids", next(iter(inputs.values())))
        return first.ravel() if first.ndim < 3 else None

    def fingerprint(self) -> str:
        content = self.reading.content_hash.encode()
        return hashlib.sha256(content + self.indices.tobytes()).hexdigest()

    def known_targets(self) -> np.ndarray:
        stride = self.reading.stride
        read = self.indices[self.indices % stride == 0] // stride
        targets = self.reading.targets
        return self._stacked([targets[index] for index in read] or targets)

    def batches(
        self, requests: Iterable[Request], augment: AugmentConfig, device: torch.device
    ) -> Batches:
        if self.reading.inputs is None or self.workers:
            workers = (self.workers or 0) if device.type == "cpu" else self.workers
            yield from streamed(self._batch, requests, workers, device)
            return
        if device not in self._kept:
            targets = self.standardised(self._stacked(self.reading.targets))
            self._kept[device] = send(self.reading.inputs, device), send(targets, device)
        for request in requests:
            rows = send(torch.from_numpy(self.indices[request.indices]), device)
            yield tree_map(itemgetter(rows), self._kept[device])

    def _batch(self, request: Request) -> tuple[Inputs, Tensor]:
        indices = self.indices[request.indices].tolist()
        # An evaluation has no seed, and gets the same draws every time.
        with seeded(indices[0] if request.seed is None else request.seed):
            examples = [self.reader.read(self.dataset, index) for index in indices]
        inputs = user_items.batch_of_inputs([inputs for inputs, _ in examples], self.pad_id)
        targets = self._stacked([target for _, target in examples])
        if self.classes and targets.max() >= len(self.classes):  # the sample had missed this class
            raise UserError(f"An item has the class {targets.max()}. Give the Dataset `classes`.")
        return inputs, self.standardised(targets)

    def _stacked(self, targets: list[np.ndarray]) -> np.ndarray:
        stacked = user_items.padded(targets)
        if self.task == "classification":
            return one_label_each(stacked).astype(np.int64)
        return as_numbers(stacked) if self.task == "regression" else stacked


def source_of(given: Any, config: DatasetConfig, task: str) -> Source:
    """Read the Dataset, or the dict of them, that the user's function has returned."""
    datasets = _by_split(given)
    with seeded(0):
        reader = user_items.Reader(datasets["train"], task)
    readings = {name: Reading(dataset, reader) for name, dataset in datasets.items()}
    task = "language" if reader.is_language else task
    task = task or suitable_task(user_items.padded(readings["train"].targets))
    splits = {
        name: DatasetSplit(
            dataset=dataset,
            indices=np.arange(len(dataset)),
            reading=readings[name],
            reader=reader,
            task=task,
            workers=config.workers,
            shape=max(reading.shape for reading in readings.values()),
            draws_random=readings[name].draws_random,
            is_sampled=readings[name].stride > 1,
        )
        for name, dataset in datasets.items()
    }
    if task == "classification":
        classes = _classes(splits)
        splits = {name: replace(split, classes=classes) for name, split in splits.items()}
    if "split" in parameters_of("dataset", config):  # that key is then the function's own
        config = replace(config, split=None)
    mark_copies(splits, _copies(splits))
    source = source_from(splits, config, task=task, encoding={"kind": "items"})
    source.vocab_size = max(reading.vocab_size for reading in readings.values())
    source.is_ragged = any(reading.is_ragged for reading in readings.values())
    return source


def _copies(splits: dict[str, DatasetSplit]) -> np.ndarray:
    readings = [split.reading for split in splits.values()]
    kept = [reading.inputs.numpy() for reading in readings if isinstance(reading.inputs, Tensor)]
    if len(kept) == len(splits) and len({inputs.shape[1:] for inputs in kept}) == 1:
        return copies_among(kept)
    keys = np.arange(sum(map(len, splits.values())), dtype=np.uint64)  # for the items not read
    for part, reading in zip(cut_up(keys, splits).values(), readings, strict=True):
        part[:: reading.stride] = reading.keys
    return keys


def _by_split(given: Any) -> dict[str, Any]:
    named = given if isinstance(given, Mapping) else {"train": given}
    is_list = isinstance(given, list | tuple) and any(isinstance(x, Dataset) for x in given[:1])
    if is_list or "train" not in named or not named.keys() <= SPLIT_NAMES.keys():
        raise UserError(
            "dataset._target_ must give a Dataset, or a dict of them under train, val and test."
        )
    for name, dataset in named.items():
        has_index = hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")
        if isinstance(dataset, IterableDataset) or not has_index or len(dataset) == 0:
            raise UserError(
                f"The {name} split is empty, or can only be iterated. We pick examples by index, "
                "so give a Dataset with __len__ and __getitem__; of a DataLoader, its .dataset."
            )
    return {SPLIT_NAMES[name]: dataset for name, dataset in named.items()}


def _check_repeatable(dataset: Any, reader: user_items.Reader) -> int:
    """Read some items twice, under one seed. Returns an item's size in bytes."""
    indices = range(0, len(dataset), 1 + len(dataset) // 32)
    readings = []
    for _ in range(2):
        with seeded(0):
            examples = (reader.read(dataset, index) for index in indices)
            readings.append([a.tobytes() for x, y in examples for a in (*x.values(), y)])
    if readings[0] != readings[1]:
        raise UserError(
            "The dataset gives other items each time, even under one seed, so arms could not be "
            "paired. Draw from the global generator of torch, NumPy or Python, or seed your own "
            "from it for each item."
        )
    return sum(map(len, readings[0])) // len(indices)


def _random_state() -> tuple:
    return torch.get_rng_state().tolist(), pickle.dumps(np.random.get_state()), random.getstate()


def _classes(splits: dict[str, DatasetSplit]) -> list[str]:
    targets = [split.known_targets() for split in splits.values()]
    for split in splits.values():
        if split.is_sampled:  # every nth item may miss classes that take turns
            indices = np.random.default_rng(0).integers(len(split), size=EXTRA_SAMPLE)
            targets += [split._batch(Request(index))[1].numpy() for index in indices[:, None]]
    lowest, highest = min(t.min() for t in targets), max(t.max() for t in targets)
    if lowest < 0 or highest >= MAX_CLASSES:
        raise UserError(
            f"The targets run from {lowest} to {highest}. Number the classes from 0, or use "
            "task=regression."
        )
    names = _class_names(splits["train"].dataset)
    if names and any(_class_names(split.dataset) not in ([], names) for split in splits.values()):
        raise UserError("The splits' `classes` differ. Give all the same ones, in the same order.")
    return names if len(names) > highest else [str(number) for number in range(highest + 1)]


def _class_names(dataset: Any) -> list[str]:
    if isinstance(dataset, Subset):
        return _class_names(dataset.dataset)
    return [str(name) for name in getattr(dataset, "classes", [])]
