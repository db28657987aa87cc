"""Holding examples out, so that nothing in them was seen in training."""

import hashlib
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from early_late.base.errors import UserError
from early_late.base.randomness import Stream, generator
from early_late.config.schema import DatasetConfig
from early_late.data.leaks import overlap_of
from early_late.data.splits import Source, Split

METHODS = ("random", "ordered", "group")
LEAKING = "examples have a copy, or their group, in training or validation"
FEW_VALUES = 10  # in a column: these are levels, and there are no others between them
FEW_ROWS = 100  # different ones
COMMON = 5  # how often chance must give a row for it to count as common
MORE_THAN_CHANCE = 3  # times as many repeats as independent columns give, before they are copies


def cut_up(values: np.ndarray, splits: Mapping[str, Split]) -> dict[str, np.ndarray]:
    """Values for the examples of all splits, one after the other, by split."""
    ends = np.cumsum([len(split) for split in splits.values()])
    return dict(zip(splits, np.split(values, ends[:-1]), strict=True))


def mark_copies(splits: Mapping[str, Split], copies: np.ndarray) -> None:
    for name, part in cut_up(copies, splits).items():
        splits[name].copies = part


def source_from(splits: Mapping[str, Split], config: DatasetConfig, **details: Any) -> Source:
    """A source that we split further, from "train" and any of "validation" and "test"."""
    if config.split not in (None, *METHODS):
        raise UserError(f"dataset.split must be one of {', '.join(METHODS)}, not {config.split}.")
    if (config.split == "group") != (splits["train"].groups is not None):
        raise UserError(
            "dataset.split=group and dataset.group=NAME go together: give both. A Dataset has no "
            "groups, so give it splits of its own."
        )
    return Source(splits["train"], splits.get("test"), splits.get("validation"), config, **details)


def split_up(source: Source) -> Source:
    """Hold out a test split where there is none, and keep what training has out of the others."""
    splits, config, notes = source.splits, source.splitting, source.notes
    if config is None:
        return source
    if config.allow_copies:
        splits = {name: replace(split, copies=None) for name, split in splits.items()}
    train, held_out = splits.pop("train"), splits
    if train.copies is not None and (repeats := len(train) - len(np.unique(train.copies))):
        notes.append(f"{repeats:,} examples are copies of others. No copy is on both sides.")
    if not held_out:
        size = max(1, int(len(train) * config.test_fraction + 1e-9))
        train, held_out["test"] = hold_out(train, size, config.split_seed, source)
        notes.append(f"There is no test split, so {len(held_out['test']):,} examples are held out.")
    elif config.split != "ordered":  # so that dataset.train_size takes from every class
        train = train.subset(generator(config.split_seed, Stream.SPLIT).permutation(len(train)))
    seen, clean = [train], []
    for name, split in held_out.items():
        clean.append(without(split, leaks(split, seen), f"{name} {LEAKING}", notes))
        seen.append(split)
    # The last is the test split. As in ImageNet, a validation split alone plays that part.
    validation = clean[0] if len(clean) == 2 else None
    return replace(source, train=train, test=clean[-1], validation=validation)


def hold_out(examples: Split, size: int, seed: int, source: Source) -> tuple[Split, Split]:
    """The examples to keep, and about `size` others. Groups and copies go as a whole."""
    if source.splitting and source.splitting.split == "ordered":
        kept, held = np.split(np.arange(len(examples)), [len(examples) - size])
        gap = min(overlap_of(examples.subset(kept)), len(kept) // 2) if source.leaves_gap else 0
        return examples.subset(kept[: len(kept) - gap]), examples.subset(held)
    labels = examples.known_targets() if examples.classes else np.empty(0)
    if len(labels) < len(examples):  # there are no classes, or only a sample of them is known
        labels = np.zeros(len(examples), np.int64)
    units = examples.copies if examples.groups is None else examples.groups
    if units is None or len(np.unique(units)) == len(units):
        kept, held = stratified(labels, size, seed)
    else:
        firsts = np.sort(np.unique(units, return_index=True)[1])
        if len(firsts) < 2:
            raise UserError("All examples are copies or of one group, so none can be held out.")
        wanted = min(max(1, round(size * len(firsts) / len(examples))), len(firsts) - 1)
        _, chosen = stratified(labels[firsts], wanted, seed)
        is_held = np.isin(units, units[firsts[chosen]])
        kept = generator(seed, Stream.SPLIT).permutation(np.flatnonzero(~is_held))
        held = np.flatnonzero(is_held)
    return examples.subset(kept), examples.subset(held)


def stratified(labels: np.ndarray, size: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Shuffled indices to keep, and `size` to hold out, with every class in proportion."""
    rng = generator(seed, Stream.SPLIT)
    order = rng.permutation(len(labels))
    by_class = order[np.argsort(labels[order], kind="stable")]
    _, starts, counts = np.unique(labels[by_class], return_index=True, return_counts=True)
    # Each class is spread evenly over 0..1, so any lower end holds the classes in proportion.
    position = (np.arange(len(labels)) - starts.repeat(counts) + 0.5) / counts.repeat(counts)
    position[starts + counts - 1] = np.inf  # training keeps one of every class
    spread = by_class[np.lexsort((rng.random(len(labels)), position))]
    return rng.permutation(spread[size:]), np.sort(spread[:size])


def leaks(examples: Split, seen: list[Split]) -> np.ndarray:
    """Which of the examples have a copy, or a member of their group, among those seen."""
    found = np.zeros(len(examples), bool)
    for other in seen:
        for ours, theirs in ((examples.copies, other.copies), (examples.groups, other.groups)):
            if ours is not None and theirs is not None:
                found |= np.isin(ours, theirs)
    return found


def without(examples: Split, found: np.ndarray, reason: str, notes: list[str]) -> Split:
    """Leave out the examples that were found to leak, and add their number to `notes`."""
    if not found.any():
        return examples
    count = f"{found.sum():,} of {len(examples):,} {reason}"
    if found.mean() > 0.5:
        raise UserError(
            f"{count}, so the result would say nothing about new data.\nHold out other examples. "
            "If new data repeats old data in the same way, add dataset.allow_copies=true."
        )
    notes.append(f"{count}, and are left out.")
    return examples.subset(np.flatnonzero(~found))


def keys_of(contents: Iterable[bytes]) -> np.ndarray:
    """Eight bytes of a hash for each."""
    return np.frombuffer(b"".join(hashlib.sha256(c).digest()[:8] for c in contents), np.uint64)


def copies_among(parts: list[np.ndarray]) -> np.ndarray:
    """A number for each input of each part, which only its copies share."""
    dtype = np.result_type(*parts)
    chunks = (chunk.astype(dtype) + 0 for part in parts for chunk in np.array_split(part, 100))
    keys = keys_of(x.tobytes() for chunk in chunks for x in chunk)  # + 0 has turned -0.0 into 0.0
    _, copies, counts = np.unique(keys, return_inverse=True, return_counts=True)
    if parts[0].ndim != 2 or counts.max() == 1:
        return copies
    by_chance = _repeats_by_chance(np.concatenate(parts), counts[copies], len(counts))
    return np.where(by_chance, len(keys) + np.arange(len(keys)), copies)


def _repeats_by_chance(rows: np.ndarray, counts: np.ndarray, different: int) -> np.ndarray:
    """Where columns allow few different rows, new data repeats the training rows as well."""
    is_few = different <= min(FEW_ROWS, len(rows) / 10)
    if is_few and all(len(np.unique(column)) <= FEW_VALUES for column in rows.T):
        return np.ones(len(rows), bool)
    # How often each row would occur if the columns were drawn independently.
    expected = np.full(len(rows), float(len(rows)))
    for column in rows.T:
        values, which, occurrences = np.unique(column, return_inverse=True, return_counts=True)
        expected *= occurrences[which] / len(rows)
        if len(values) > FEW_VALUES:  # a measurement also allows the values that it has missed
            step = np.diff(values.astype(float)).min()
            expected *= len(values) * step / (float(values[-1]) - float(values[0]) + step)
        if expected.sum() < 0.01:
            break
    is_rare = expected < COMMON
    rare_fit_chance = (counts - 1)[is_rare].sum() <= MORE_THAN_CHANCE * expected[is_rare].sum()
    return ~is_rare | rare_fit_chance
