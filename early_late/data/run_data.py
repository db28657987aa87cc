"""From a dataset's config to the two standardised splits that a run uses."""

import hashlib
import io
import json
import math
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from early_late.base.errors import UserError, as_user_error
from early_late.base.randomness import seeded
from early_late.config.parts import bind_part, find_target, parameters_of
from early_late.config.schema import AugmentConfig, Config, DatasetConfig
from early_late.data.datasets import KEYS_READ
from early_late.data.holding_out import LEAKING, cut_up, hold_out, leaks, split_up, without
from early_late.data.images.folder import opened_folders
from early_late.data.leaks import in_blocks, overlap_of, vetted
from early_late.data.splits import Inputs, Request, Source, Split, moments
from early_late.data.user_dataset import source_of

MAX_VALIDATION = 10_000


@dataclass(frozen=True)
class EarlierSplit:
    """A run that has begun keeps its examples, however we would choose them today."""

    # As Data.split_file wrote it. Without one, the split is made again, without leaks.py.
    file: Path | None = None
    read: Callable[[DatasetConfig, str], Source] | None = None  # in place of today's loader


def follows_todays_rules(earlier: EarlierSplit | None) -> bool:
    """False for a run of an earlier release, which stored no split."""
    return earlier is None or earlier.file is not None


@dataclass
class Data:
    train: Split
    held_out: Split
    fingerprint: str
    source: Source  # with our splits in the place of its own
    available: int  # training examples, before any were set aside
    sizes: list[int]  # of the source's own splits, as they were read

    @property
    def notes(self) -> list[str]:
        return self.source.notes

    @cached_property
    def targets(self) -> tuple[Tensor, Tensor]:
        """Of the training and held-out splits, as the task gets them. For large ones, a sample."""
        train, held_out = (s.standardised(s.known_targets()) for s in (self.train, self.held_out))
        return train, held_out

    @cached_property
    def units(self) -> np.ndarray:
        """A label for each held-out example, which it shares with those that it depends on."""
        split, config = self.held_out, self.source.splitting
        if split.groups is not None:
            return split.groups
        if self.source.task == "language" or (config and config.split == "ordered"):
            return in_blocks(len(split), overlap_of(split))
        return np.arange(len(split)) if split.copies is None else split.copies

    @cached_property
    def layout(self) -> str:
        """A hash of the class names and the shapes, which the fingerprint leaves out."""
        layout = self.train.classes, tuple(self.train.shape), tuple(self.targets[0].shape[1:])
        return hashlib.sha256(json.dumps(layout).encode()).hexdigest()[:16]

    @cached_property
    def split_file(self) -> bytes:
        """An .npz of the positions that the two splits have among all examples."""
        file = io.BytesIO()
        rows: dict[str, Any] = {"train": self.train.positions, "held_out": self.held_out.positions}
        np.savez_compressed(file, sizes_as_read=self.sizes, available=self.available, **rows)
        return file.getvalue()

    @cached_property
    def facts(self) -> dict[str, Any]:
        """What a model's or a task's signature may ask for."""
        shape, task = self.train.shape, self.source.task
        output_shape = tuple(self.targets[0].shape[1:]) or (1,)
        if task != "regression":
            output_shape = (len(self.train.classes) or self.source.vocab_size,)
        facts: dict[str, Any] = {"input_shape": shape, "output_shape": output_shape}
        facts["in_features"] = math.prod(shape)
        facts |= dict.fromkeys(("num_classes", "out_features"), math.prod(output_shape))
        facts["out_channels"] = 1 if len(output_shape) == 2 else output_shape[0]
        if len(shape) > 1:
            facts |= dict.fromkeys(("in_channels", "in_chans"), shape[0])
            facts |= dict.fromkeys(("image_size", "img_size"), shape[-1])
        elif self.source.vocab_size:
            facts |= {"vocab_size": self.source.vocab_size, "context": shape[0]}
        return facts

    @property
    def preprocessing(self) -> dict[str, Any]:
        """All that a run needs to predict without this data, as tensors and plain values."""
        kept = ("classes", "holds_pixels", "mean", "std", "target_mean", "target_std")
        return {key: getattr(self.train, key) for key in kept} | {
            "facts": self.facts,
            "encoding": self.source.encoding,
            "target_shape": tuple(self.targets[0].shape[1:]),
        }

    @cached_property
    def example(self) -> tuple[Inputs, Tensor]:
        """A batch of two, to try a model on."""
        requests = [Request(np.arange(2))]
        with closing(self.train.batches(requests, AugmentConfig(), torch.device("cpu"))) as batches:
            return next(batches)


# Runs in one process mostly share their data: a study's test and validation versions at most.
_loaded: dict[tuple[str, EarlierSplit | None, str], Data] = {}


def forget_data() -> None:
    """Between commands in one process, since a file may have changed."""
    _loaded.clear()
    opened_folders.clear()


def data_of(config: Config, earlier: EarlierSplit | None = None) -> Data:
    task = find_target("task", config.task.target_path) if config.task.name else None
    dataset = config.dataset
    # These are filled in after the first reading, and must not cause a second.
    to_read = replace(dataset, scale_targets=None)
    if dataset._target_ and "pad_id" not in parameters_of("dataset", dataset):
        to_read.pad_id = None
    data = load_data(to_read, getattr(task, "kind", ""), earlier)
    changes: dict[str, Any] = {"pad_id": dataset.pad_id} if dataset.pad_id else {}
    if dataset.scale_targets is False and data.source.task == "regression":
        changes |= {"target_mean": torch.zeros(()), "target_std": torch.ones(())}
    if not changes:
        return data
    train, held_out = replace(data.train, **changes), replace(data.held_out, **changes)
    return replace(data, train=train, held_out=held_out)


def load_data(config: DatasetConfig, task: str = "", earlier: EarlierSplit | None = None) -> Data:
    """Read, split and standardise a dataset. If `task` is empty, the targets decide it."""
    decided_by_data = _loaded.get((repr(config), earlier, ""))
    if decided_by_data and decided_by_data.source.task == task:
        return decided_by_data
    key = repr(config), earlier, task
    if key not in _loaded:
        if len(_loaded) == 2:
            del _loaded[next(iter(_loaded))]
        _loaded[key] = _select(_read(config, task, earlier), config, earlier)
    return _loaded[key]


def _read(config: DatasetConfig, task: str, earlier: EarlierSplit | None) -> Source:
    offered = {}
    if not config._target_:
        nulls = [key for key in KEYS_READ.get(config.name, ()) if getattr(config, key) is None]
        config = replace(config, **{key: getattr(DatasetConfig, key) for key in nulls})
        offered = {"config": config, "task": task}
    load = bind_part("dataset", config, offered)
    # The seed is for a user's random_split, say.
    with as_user_error(f"Cannot load dataset={config.name}"), seeded(config.split_seed):
        given = earlier.read(config, task) if earlier and earlier.read else load()
    source = given if isinstance(given, Source) else source_of(given, config, task)
    if task not in ("", source.task):
        raise UserError(f"dataset={config.name} has targets for task={source.task} only. Use that.")
    if source.task == "classification" and len(source.train.classes) < 2:
        raise UserError(f"dataset={config.name} has one class only, so there is nothing to learn.")
    return source


def _select(source: Source, config: DatasetConfig, earlier: EarlierSplit | None) -> Data:
    sizes = [len(split) for split in source.splits.values()]
    rows = cut_up(np.arange(sum(sizes), dtype=np.int32), source.splits)
    numbered: dict = {name: replace(source.splits[name], positions=rows[name]) for name in rows}
    source = replace(source, **numbered)
    stored = {}
    if earlier and earlier.file:
        with as_user_error(f"{earlier.file} is damaged", "\nRestore it, or delete it."):
            stored = dict(np.load(earlier.file))
    if stored and stored["sizes_as_read"].tolist() == sizes:  # or else it is other data
        train, held_out = _at(stored["train"], source), _at(stored["held_out"], source)
        available = int(stored["available"])
    else:
        is_new = follows_todays_rules(earlier)
        source = split_up(vetted(source) if is_new else source)
        train, held_out = _splits(source, config)
        available = len(source.train)
        if is_new and not config.allow_copies:
            reason = "held-out examples repeat a passage of the training data"
            held_out = without(held_out, held_out.repeats(train), reason, source.notes)
    if len(train) < 2:
        raise UserError(f"Training needs 2 examples or more, and the splits leave {len(train)}.")
    if source.task == "language" and any((s.known_targets() < 0).all() for s in (train, held_out)):
        raise UserError("All labels of a split are -100, so no token counts. Label some.")
    scaling: dict[str, Any] = {}
    scaling["mean"], scaling["std"] = _input_statistics(train, config)
    if source.task == "regression":
        targets = torch.from_numpy(train.known_targets())
        scaling["target_mean"], scaling["target_std"] = moments(targets.split(1024))
    content = f"{train.fingerprint()} {held_out.fingerprint()} {type(train).__name__}"
    train, held_out = replace(train, **scaling), replace(held_out, **scaling)
    fingerprint = hashlib.sha256(content.encode()).hexdigest()[:16]
    selected = replace(source, train=train, test=held_out, validation=None)
    return Data(train, held_out, fingerprint, selected, available, sizes)


def _at(positions: np.ndarray, source: Source) -> Split:
    """These examples, which all lie in one of the source's splits."""
    for split in source.splits.values():
        if positions[0] < len(split):
            break
        positions = positions - len(split)
    return split.subset(positions)


def _splits(source: Source, config: DatasetConfig) -> tuple[Split, Split]:
    train, available = source.train, len(source.train)
    size = config.train_size or available
    if size > available:
        raise UserError(f"dataset.train_size={size} is more than the {available:,} there are.")
    if size < available:
        train = train.subset(np.arange(size))
    if config.evaluate_on == "test":
        return train, cast(Split, source.test)
    if source.validation is not None:
        return train, source.validation
    wanted = max(1, min(MAX_VALIDATION, size // 6))
    unused = source.train.subset(np.arange(size, min(available, size + MAX_VALIDATION)))
    unseen = np.flatnonzero(~leaks(unused, [train]))
    if len(unseen) >= wanted and not (source.leaves_gap and overlap_of(train)):
        return train, unused.subset(unseen)  # they cost the run nothing
    train, validation = hold_out(train, wanted, config.split_seed, source)
    return train, without(validation, leaks(validation, [train]), LEAKING, source.notes)


def _input_statistics(train: Split, config: DatasetConfig) -> tuple[Tensor | None, Tensor | None]:
    if config.mean is None or config.std is None:
        return train.statistics()
    if not train.holds_pixels or {len(config.mean), len(config.std)} - {1, train.shape[0]}:
        raise UserError(
            "dataset.mean and dataset.std are for 8-bit images that we load, and need one value a "
            "channel. Correct or remove them."
        )
    mean, std = (255 * torch.tensor(values).view(-1, 1, 1) for values in (config.mean, config.std))
    return mean, std
