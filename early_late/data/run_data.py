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
from early_late.config.dataset_keys import DatasetConfig
from early_late.config.parts import bind_part, find_target, parameters_of
from early_late.config.schema import AugmentConfig, Config
from early_late.data.arrays import with_channels_first
from early_late.data.datasets import KEYS_READ
from early_late.data.holding_out import cut_up, hold_out, leaks, split_up, without, without_leaks
from early_late.data.leaks import independent_units, overlap_of, vetted
from early_late.data.splits import Inputs, Request, Source, Split, moments
from early_late.data.user_dataset import source_of

MAX_VALIDATION = 10_000


@dataclass(frozen=True)
class EarlierSplit:
    """A run that has begun keeps its examples, however we would choose them today."""

    # As Data.split_file wrote it. Without one, the split is made again, without leaks.py.
    file: Path | None = None
    read: Callable[[DatasetConfig], Source] | None = None  # takes the place of today's reading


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
    sizes_as_read: list[int]  # of the source's own splits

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
        config = self.source.splitting
        is_ordered = self.source.task == "language" or bool(config and config.split == "ordered")
        return independent_units(self.held_out, is_ordered)

    @cached_property
    def layout(self) -> str:
        """A hash of the class names and the shapes, which the fingerprint leaves out."""
        layout = self.train.classes, tuple(self.train.shape), tuple(self.targets[0].shape[1:])
        return hashlib.sha256(json.dumps(layout).encode()).hexdigest()[:16]

    @cached_property
    def split_file(self) -> bytes:
        """An .npz of the positions that the two splits have among all examples."""
        file = io.BytesIO()
        np.savez_compressed(
            file,
            train=cast(np.ndarray, self.train.positions),
            held_out=cast(np.ndarray, self.held_out.positions),
            sizes_as_read=self.sizes_as_read,
            available=self.available,
        )
        return file.getvalue()

    @cached_property
    def facts(self) -> dict[str, Any]:
        """What a model's or a task's signature may ask for."""
        shape, task = self.train.shape, self.source.task
        output_shape = tuple(self.targets[0].shape[1:]) or (1,)
        if task != "regression":
            output_shape = (len(self.train.classes) or self.source.vocab_size,)
        facts = {
            "input_shape": shape,
            "in_features": math.prod(shape),
            "output_shape": output_shape,
        }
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


def data_of(config: Config, earlier: EarlierSplit | None = None) -> Data:
    task = find_target("task", config.task.target_path) if config.task.name else None
    dataset = config.dataset
    # These are filled in after the first reading, and must not cause a second.
    to_read = replace(dataset, scale_targets=None)
    if dataset._target_ and "pad_id" not in parameters_of("dataset", dataset):
        to_read.pad_id = None
    data = load_data(to_read, getattr(task, "kind", ""), earlier)
    changes: dict[str, Any] = {"pad_id": dataset.pad_id} if dataset.pad_id else {}
    if dataset.scale_targets is False:
        changes |= {"target_mean": torch.zeros(()), "target_std": torch.ones(())}
    if not changes:
        return data
    return replace(
        data, train=replace(data.train, **changes), held_out=replace(data.held_out, **changes)
    )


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
        given = earlier.read(config) if earlier and earlier.read else load()
    source = given if isinstance(given, Source) else source_of(given, config, task)
    if task not in ("", source.task):
        raise UserError(
            f"dataset={config.name} has targets for {source.task} only. Remove task=..."
        )
    if source.task == "classification" and len(source.train.classes) < 2:
        raise UserError(f"dataset={config.name} has one class only, so there is nothing to learn.")
    return source


def _select(source: Source, config: DatasetConfig, earlier: EarlierSplit | None) -> Data:
    is_new = follows_todays_rules(earlier)
    if is_new and config.name == "arrays":
        source = with_channels_first(source)
    sizes = [len(split) for split in source.splits.values()]
    positions = cut_up(np.arange(sum(sizes), dtype=np.int32), source.splits)
    numbered: dict[str, Any] = {
        name: replace(split, positions=positions[name]) for name, split in source.splits.items()
    }
    source = replace(source, **numbered)
    stored = _read_split_file(earlier.file) if earlier and earlier.file else None
    if stored and stored["sizes_as_read"].tolist() == sizes:  # or else it is other data
        train, held_out = (_at(stored[name], source) for name in ("train", "held_out"))
        available = int(stored["available"])
    else:
        source = split_up(vetted(source) if is_new else source, is_new)
        train, held_out = _splits(source, config, is_new)
        available = len(source.train)
        if is_new and not config.allow_copies:
            reason = "held-out examples repeat a passage of the training data"
            held_out = without(held_out, held_out.repeats(train), reason, source.notes)
    if len(train) < 2:
        raise UserError(f"Training needs 2 examples or more, and the splits leave {len(train)}.")
    if source.task == "language" and any((s.known_targets() < 0).all() for s in (train, held_out)):
        raise UserError("All labels of a split are -100, so no token counts. Label some.")
    if train.classes:
        _note_unseen_classes(train, held_out, source)
    scaling: dict[str, Any] = {}
    scaling["mean"], scaling["std"] = _input_statistics(train, config)
    if source.task == "regression":
        targets = torch.from_numpy(train.known_targets())
        scaling["target_mean"], scaling["target_std"] = moments(targets.split(1024))
    content = f"{train.fingerprint()} {held_out.fingerprint()} {train.stored_name}"
    train, held_out = replace(train, **scaling), replace(held_out, **scaling)
    fingerprint = hashlib.sha256(content.encode()).hexdigest()[:16]
    selected = replace(source, train=train, test=held_out, validation=None)
    return Data(train, held_out, fingerprint, selected, available, sizes)


def _read_split_file(path: Path) -> dict[str, np.ndarray]:
    with as_user_error(f"{path} is damaged", "\nRestore it, or delete it."), np.load(path) as file:
        return dict(file)


def _at(positions: np.ndarray, source: Source) -> Split:
    """These examples, which all lie in one of the source's splits."""
    for split in source.splits.values():
        if positions[0] < len(split):
            break
        positions = positions - len(split)
    return split.subset(positions)


def _splits(source: Source, config: DatasetConfig, is_new: bool) -> tuple[Split, Split]:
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
    if len(unseen) >= wanted and not (is_new and overlap_of(train)):  # they cost the run nothing
        return train, unused.subset(unseen)
    train, validation = hold_out(train, wanted, config.split_seed, source, is_new)
    return train, without_leaks(validation, "validation", [train], source.notes)


def _note_unseen_classes(train: Split, held_out: Split, source: Source) -> None:
    """Note held-out classes that training lacks, as after an ordered split of sorted data."""
    known, targets = train.known_targets(), held_out.known_targets()
    is_new = ~np.isin(targets, known)
    if len(known) == len(train) and is_new.any():
        source.notes.append(
            f"{is_new.sum():,} of {len(targets):,} held-out examples are of classes that training "
            f"lacks, such as {train.classes[targets[is_new][0]]!r}."
        )


def _input_statistics(train: Split, config: DatasetConfig) -> tuple[Tensor | None, Tensor | None]:
    if config.mean is None or config.std is None:
        return train.statistics()
    if not train.holds_pixels:
        raise UserError(
            "dataset.mean and dataset.std are for 8-bit images that we load. Remove them."
        )
    if {len(config.mean), len(config.std)} - {1, train.shape[0]}:
        raise UserError(
            f"dataset.mean and dataset.std need {train.shape[0]} values: one a channel."
        )
    mean, std = (255 * torch.tensor(values).view(-1, 1, 1) for values in (config.mean, config.std))
    return mean, std
