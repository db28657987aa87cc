"""From a dataset's config to the two standardised splits that a run uses."""

import hashlib
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch

from early_late.config.schema import DatasetConfig
from early_late.data import builtin
from early_late.data.splits import Source, Split, stratified
from early_late.errors import UserError

MAX_VALIDATION = 10_000


@dataclass
class Data:
    train: Split
    held_out: Split
    fingerprint: str
    notes: list[str]


# Runs in one process mostly share their data: a study's test and validation versions at most.
_loaded: dict[str, Data] = {}


def load_data(config: DatasetConfig) -> Data:
    key = repr(config)
    if key not in _loaded:
        if len(_loaded) == 2:
            del _loaded[next(iter(_loaded))]
        _loaded[key] = _select(_read(config), config)
    return _loaded[key]


def _read(config: DatasetConfig) -> Source:
    if config.name == "fashion14":
        return builtin.load_fashion14()
    if config.name in builtin.TORCHVISION:
        return builtin.load_torchvision(config.name, Path(config.cache).expanduser())
    # These two pull in pandas or PIL, which the others need not wait for.
    if config.name == "table":
        from early_late.data.table import load_table

        return load_table(config)
    from early_late.data.folder import load_folder

    return load_folder(config)


def _select(source: Source, config: DatasetConfig) -> Data:
    train, held_out = source.train, source.test
    available = len(train)
    size = config.train_size or available
    if size > available:
        raise UserError(f"dataset.train_size={size} is more than the {available:,} there are.")
    if size < available:
        train = train.subset(np.arange(size))
    if config.evaluate_on == "validation":
        wanted = max(1, min(MAX_VALIDATION, size // 6))
        if source.validation is not None:
            held_out = source.validation
        elif available - size >= wanted:  # unused examples cost the run nothing
            held_out = source.train.subset(np.arange(size, min(available, size + MAX_VALIDATION)))
        else:
            kept, held = stratified(train.labels, wanted, config.split_seed)
            train, held_out = train.subset(kept), train.subset(held)
    if len(train) < 2:
        raise UserError(f"Training needs 2 examples or more, and the splits leave {len(train)}.")

    if config.mean is None or config.std is None:
        mean, std = train.statistics()
    elif {len(config.mean), len(config.std)} - {1, train.shape[0]}:
        raise UserError(
            f"dataset.mean and dataset.std need {train.shape[0]} values: one a channel."
        )
    else:
        mean, std = (255 * torch.tensor(v).view(-1, 1, 1) for v in (config.mean, config.std))
    content = f"{train.fingerprint()} {held_out.fingerprint()} {type(train).__name__}"
    return Data(
        replace(train, mean=mean, std=std),
        replace(held_out, mean=mean, std=std),
        hashlib.sha256(content.encode()).hexdigest()[:16],
        source.notes,
    )
