"""A user's map-style Dataset, with their own splits and transforms."""

import hashlib
import pickle
import random
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, IterableDataset, Subset

from early_late.base.errors import UserError
from early_late.base.randomness import seeded
from early_late.config.dataset_keys import DatasetConfig
from early_late.config.parts import parameters_of
from early_late.config.schema import AugmentConfig
from early_late.data import user_items
from early_late.data.holding_out import copies_among, keys_of, source_from, with_copies
from early_late.data.splits import Batches, Inputs, Request, Source, Split, as_points, send
from early_late.data.streaming import streamed
from early_late.data.targets import MAX_CLASSES, as_numbers, one_label_each, suitable_task

SPLIT_NAMES = {"train": "train", "validation": "validation", "val": "validation", "test": "test"}
MAX_READ_BYTES = 2 << 30  # of a larger split, only a sample is read before training
MAX_KEPT_BYTES = 1 << 30
EXTRA_SAMPLE = 1000


@dataclass
class Reading:
    """What one pass over a Dataset has shown. Of a very large one, it takes every nth item."""

    stride: int
    content_hash: str
    keys: np.ndarray  # a hash of each item's inputs
    points: np.ndarray | None  # unless the inputs are token ids
    is_ragged: bool
    targets: list[np.ndarray]
    shape: tuple[int, ...]  # of the largest first input
    vocab_size: int
    draws_random: bool
    inputs: Inputs | None  # all of them, where they fit in memory and never change


@dataclass(kw_only=True)
class DatasetSplit(Split):
    per_example = ("indices",)
    stored_name = "DatasetSplit"

    dataset: Any
    indices: np.ndarray
    reading: Reading
    reader: user_items.Reader
    workers: int | None
    _kept: dict[torch.device, tuple[Inputs, Tensor]] = field(default_factory=dict, init=False)

    def __len__(self) -> int:
        return len(self.indices)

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
            yield from streamed(self._batch, requests, self.workers or 0, device)
            return
        if device not in self._kept:
            targets = self.standardised(self._stacked(self.reading.targets))
            self._kept[device] = send(self.reading.inputs, device), send(targets, device)
        inputs, targets = self._kept[device]
        for request in requests:
            rows = send(torch.from_numpy(self.indices[request.indices]), device)
            if isinstance(inputs, dict):
                yield {key: value[rows] for key, value in inputs.items()}, targets[rows]
            else:
                yield inputs[rows], targets[rows]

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
        if self.reader.task == "classification":
            return one_label_each(stacked).astype(np.int64)
        return as_numbers(stacked) if self.reader.task == "regression" else stacked


def source_of(given: Any, config: DatasetConfig, task: str) -> Source:
    """Read the Dataset, or the dict of them, that the user's function has returned."""
    datasets = _by_split(given)
    with seeded(0):
        if not task and user_items.holds_tokens(datasets["train"]):
            task = "language"
        reader = user_items.Reader.of(datasets["train"], task)
    readings = {name: _read(dataset, reader) for name, dataset in datasets.items()}
    if task != "language":
        task = suitable_task(user_items.padded(readings["train"].targets), task)
    splits = {
        name: DatasetSplit(
            dataset=dataset,
            indices=np.arange(len(dataset)),
            reading=readings[name],
            reader=replace(reader, task=task),
            workers=config.workers,
            shape=max(reading.shape for reading in readings.values()),
            draws_random=readings[name].draws_random,
            is_sampled=readings[name].stride > 1,
        )
        for name, dataset in datasets.items()
    }
    if task == "classification":
        targets = [split.known_targets() for split in splits.values()]
        targets += [_targets_between(split) for split in splits.values() if split.is_sampled]
        classes = _classes(datasets, targets)
        splits = {name: replace(split, classes=classes) for name, split in splits.items()}
    # Many a Dataset has an argument named split, and that key is then its own.
    method = None if "split" in parameters_of("dataset", config) else config.split
    config = replace(config, split=method)
    source = source_from(with_copies(splits, _copies(datasets, readings)), config)
    source.task, source.encoding = task, {"kind": "items"}
    source.vocab_size = max(reading.vocab_size for reading in readings.values())
    source.is_ragged = any(reading.is_ragged for reading in readings.values())
    with seeded(0):
        if texts := user_items.text_entries(datasets["train"][0]):
            source.notes.append(f"The model does not get these entries, which are text: {texts}.")
    if readings["train"].stride > 1:
        source.notes.append(
            f"Identity and the search for copies cover 1 item in {readings['train'].stride:,}."
        )
    if readings["train"].draws_random:
        source.notes.append("Your random transforms also apply where training items are measured.")
    return source


def _targets_between(split: DatasetSplit) -> np.ndarray:
    """Of random items. Every nth item may miss classes that take turns."""
    with seeded(0):
        indices = np.random.randint(len(split), size=EXTRA_SAMPLE).tolist()
        return split._stacked([split.reader.read(split.dataset, index)[1] for index in indices])


def _copies(datasets: dict[str, Any], readings: dict[str, Reading]) -> np.ndarray:
    kept = [r.inputs.numpy() for r in readings.values() if isinstance(r.inputs, Tensor)]
    if len(kept) == len(readings) and len({inputs.shape[1:] for inputs in kept}) == 1:
        return copies_among(kept)
    keys = np.arange(sum(map(len, datasets.values())), dtype=np.uint64)  # for the items not read
    start = 0
    for name, reading in readings.items():
        keys[start : start + len(datasets[name]) : reading.stride] = reading.keys
        start += len(datasets[name])
    return keys


def _by_split(given: Any) -> dict[str, Any]:
    named = given if isinstance(given, Mapping) else {"train": given}
    is_list = isinstance(given, list | tuple) and any(isinstance(x, Dataset) for x in given[:1])
    if is_list or "train" not in named or not named.keys() <= SPLIT_NAMES.keys():
        raise UserError(
            "dataset._target_ must give a Dataset, or a dict of them under train, validation "
            "and test."
        )
    for dataset in named.values():
        if isinstance(dataset, DataLoader):
            raise UserError("dataset._target_ gives a DataLoader. Return its .dataset instead.")
        has_index = hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")
        if isinstance(dataset, IterableDataset) or not has_index:
            raise UserError(
                f"A {type(dataset).__name__} can only be iterated. Paired arms, exact resuming and "
                "GDE pick examples by index, so give a Dataset with __len__ and __getitem__."
            )
        if len(dataset) == 0:
            raise UserError("One of the dataset's splits is empty. Fill it, or leave it out.")
    return {SPLIT_NAMES[name]: dataset for name, dataset in named.items()}


def _read(dataset: Any, reader: user_items.Reader) -> Reading:
    item_bytes = _check_repeatable(dataset, reader)
    stride = 1 + len(dataset) * item_bytes // MAX_READ_BYTES
    keeping = len(dataset) * item_bytes <= MAX_KEPT_BYTES
    content, shapes, highest_id = hashlib.sha256(), set(), -1
    keys, points, targets, kept = [], [], [], []
    with seeded(0):
        random_state = _random_state()
        for index in range(0, len(dataset), stride):
            inputs, target = reader.read(dataset, index)
            for array in (*inputs.values(), target):
                content.update(array.tobytes())
                if array.dtype.kind == "f" and not np.isfinite(array).all():
                    raise UserError(f"Item {index} holds NaN or infinity. Fill or remove it.")
            keys.append(keys_of([b"".join(array.tobytes() for array in inputs.values())])[0])
            ids = user_items.token_ids(inputs)
            if ids is not None:
                highest_target = target.max() if reader.task == "language" else 0
                highest_id = max(highest_id, ids.max(), highest_target)
            else:
                points.append(as_points(np.concatenate([x.ravel() for x in inputs.values()])[None]))
            shapes.add(next(iter(inputs.values())).shape if ids is None else ids.shape)
            targets.append(target.copy())
            if keeping:
                kept.append({key: array.copy() for key, array in inputs.items()})
        draws_random = _random_state() != random_state
    if len(shapes) > 1 and highest_id < 0:
        raise UserError(
            f"The dataset's items differ in shape: {min(shapes)} and {max(shapes)}. Resize them."
        )
    # Sequences of several lengths are padded batch by batch, to the longest in each.
    is_kept = keeping and not draws_random and len(shapes) == 1
    return Reading(
        stride=stride,
        content_hash=content.hexdigest(),
        keys=np.array(keys),
        points=np.concatenate(points) if points else None,
        is_ragged=len(shapes) > 1,
        targets=targets,
        shape=max(shapes),
        vocab_size=int(highest_id) + 1,
        draws_random=draws_random,
        inputs=user_items.batch_of_inputs(kept) if is_kept else None,
    )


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


def _classes(datasets: dict[str, Any], targets: list[np.ndarray]) -> list[str]:
    lowest, highest = min(t.min() for t in targets), max(t.max() for t in targets)
    if lowest < 0 or highest >= MAX_CLASSES:
        raise UserError(
            f"The targets run from {lowest} to {highest}. Number the classes from 0, or use "
            "task=regression."
        )
    names = _class_names(datasets["train"])
    for split, dataset in datasets.items():
        if names and _class_names(dataset) not in ([], names):
            raise UserError(
                f"The {split} split has other `classes` than the training split, so one number "
                "would stand for two classes. Give every split the same ones, in the same order."
            )
    return names if len(names) > highest else [str(number) for number in range(highest + 1)]


def _class_names(dataset: Any) -> list[str]:
    if isinstance(dataset, Subset):
        return _class_names(dataset.dataset)
    return [str(name) for name in getattr(dataset, "classes", [])]
