"""What the trainer needs of a set of examples, and the kind that lives in memory."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Generator, Iterable
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from early_late.base.randomness import seeded
from early_late.base.tensors import send
from early_late.config.schema import AugmentConfig, DatasetConfig
from early_late.data import augment as augmentations

Inputs = Tensor | dict[str, Tensor]  # a dict goes to the model as keyword arguments
Batches = Generator[tuple[Inputs, Tensor], None, None]
MAX_COORDINATES = 128


class Request(NamedTuple):
    """One batch: its examples, and the seed of its augmentation (None for none)."""

    indices: np.ndarray
    seed: int | None = None


@dataclass(kw_only=True)
class Split(ABC):
    """Examples of one kind. A subclass's name is part of stored fingerprints, and must stay."""

    per_example: ClassVar[tuple[str, ...]]  # the fields with one entry for each example

    shape: tuple[int, ...] = ()  # of one example's input
    classes: list[str] = field(default_factory=list)  # for classification
    holds_pixels: bool = False  # images from 0 to 255, which we can augment
    draws_random: bool = False  # whether reading an example needs a seed even without `augment`
    is_sampled: bool = False  # whether it is so large that the fingerprint covers only a sample
    # What to standardise with, in stored units and shaped to broadcast over an example.
    mean: Tensor | None = None
    std: Tensor | None = None
    target_mean: Tensor | None = None
    target_std: Tensor | None = None
    pad_id: int = 0  # fills up token ids of several lengths
    # For each example, a value that it shares with its copies, or with the rest of its group.
    copies: np.ndarray | None = None
    groups: np.ndarray | None = None
    positions: np.ndarray | None = None  # among all examples, as they were read

    def __len__(self) -> int:
        return len(getattr(self, self.per_example[0]))

    def subset(self, indices: np.ndarray) -> Self:
        names = (*self.per_example, "copies", "groups", "positions")
        entries = {name: getattr(self, name) for name in names}
        return replace(self, **{k: v[indices] for k, v in entries.items() if v is not None})

    @abstractmethod
    def fingerprint(self) -> str:
        """A hash that changes when the examples do, and not when their files move."""

    @abstractmethod
    def known_targets(self) -> np.ndarray:
        """All targets in their order or, where reading them would take long, a sample."""

    @abstractmethod
    def batches(
        self, requests: Iterable[Request], augment: AugmentConfig, device: torch.device
    ) -> Batches:
        """Standardised inputs and targets on the device."""

    def statistics(self) -> tuple[Tensor, Tensor] | tuple[None, None]:
        """The mean and standard deviation of the inputs, if they are to be standardised."""
        return None, None

    def points(self) -> np.ndarray | None:
        """A row of `as_points` for each example, if distances between inputs mean something."""
        return None

    def values(self, index: int) -> np.ndarray | None:
        """An example's input as a flat array, if it may be a window of a longer series."""
        return None

    def repeats(self, train: Self) -> np.ndarray:
        """Which examples repeat a part of the training data, without being copies."""
        return np.zeros(len(self), bool)

    def standardised(self, targets: np.ndarray) -> Tensor:
        tensor = torch.from_numpy(targets)
        if self.target_mean is None or self.target_std is None:
            return tensor
        mean, std = (value.to(tensor.dtype) for value in (self.target_mean, self.target_std))
        return ((tensor - mean) / std).float()


@dataclass(kw_only=True)
class TensorSplit(Split):
    per_example = ("inputs", "targets")

    inputs: Tensor
    targets: np.ndarray
    one_hot: Tensor | None = None  # which of a table's columns are left unstandardised
    _on_device: dict[torch.device, list] = field(default_factory=dict, init=False)

    def __post_init__(self) -> None:
        self.shape = tuple(self.inputs.shape[1:])
        self.holds_pixels = self.inputs.dtype == torch.uint8 and len(self.shape) == 3

    def points(self) -> np.ndarray | None:
        return None if self.inputs.dtype == torch.int64 else as_points(self.inputs.numpy())

    def values(self, index: int) -> np.ndarray | None:
        return None if self.holds_pixels else self.inputs[index].flatten().numpy()

    def fingerprint(self) -> str:
        digest = hashlib.sha256(self.inputs.contiguous().numpy().data)
        digest.update(self.targets.tobytes())
        return digest.hexdigest()

    def known_targets(self) -> np.ndarray:
        return self.targets

    def statistics(self) -> tuple[Tensor, Tensor] | tuple[None, None]:
        if self.inputs.dtype == torch.int64:
            return None, None
        mean, std = moments(self.inputs.split(1024))
        if self.one_hot is not None:
            mean[self.one_hot], std[self.one_hot] = 0, 1
        return mean, std

    def batches(
        self, requests: Iterable[Request], augment: AugmentConfig, device: torch.device
    ) -> Batches:
        if device not in self._on_device:
            self._on_device[device] = [None if t is None else t.to(device) for t in self._tensors()]
        inputs, targets, mean, scale = self._on_device[device]

        def standardise(x: Tensor) -> Tensor:
            return x if mean is None else x.float().sub_(mean).mul_(scale)

        for indices, seed in requests:
            index = send(torch.from_numpy(indices), device)
            x, y = inputs.index_select(0, index), targets.index_select(0, index)
            if seed is None:
                yield standardise(x), y
                continue
            with seeded(seed, device):
                x = standardise(augmentations.distort(x, augment, mean))
                x = augmentations.erase(x, augment.erase)
                batch = augmentations.mix(x, y, augment, len(self.classes))
            yield batch

    def _tensors(self) -> list[Tensor | None]:
        """The inputs, the targets, and what each batch is shifted and scaled by."""
        targets = self.standardised(self.targets)
        if self.mean is None or self.std is None:
            return [self.inputs, targets, None, None]
        if self.inputs.dtype == torch.float64:  # a large offset would use up float32's digits
            return [((self.inputs - self.mean) / self.std).float(), targets, None, None]
        return [self.inputs, targets, self.mean.float(), 1 / self.std.float()]


@dataclass
class Source:
    """A dataset as it comes, before any choice of subset or validation data."""

    train: Split
    test: Split | None
    validation: Split | None = None
    splitting: DatasetConfig | None = None  # the keys by which we split it further, if we do
    notes: list[str] = field(default_factory=list)  # what the user should know about the reading
    task: str = "classification"  # that its targets are for
    vocab_size: int = 0  # where the inputs are token ids
    is_ragged: bool = False  # whether those differ in length
    leaves_gap: bool = False  # before examples held out in order, if neighbours overlap
    objections: list[str] = field(default_factory=list)  # why no new run should begin on it
    # What finished/trained_run.py needs to read further inputs in the same way.
    encoding: dict[str, Any] = field(default_factory=lambda: {"kind": "arrays"})

    @property
    def splits(self) -> dict[str, Split]:
        named = {"train": self.train, "validation": self.validation, "test": self.test}
        return {name: split for name, split in named.items() if split is not None}


def as_points(examples: np.ndarray) -> np.ndarray:
    """Up to MAX_COORDINATES values of each example, from the same places in all."""
    rows = examples.reshape(len(examples), -1)
    return rows[:, _places(rows.shape[1])].astype(float)


@cache
def _places(count: int) -> np.ndarray:
    return np.sort(np.random.default_rng(0).permutation(count)[:MAX_COORDINATES])


def moments(chunks: Iterable[Tensor]) -> tuple[Tensor, Tensor]:
    """Mean and standard deviation in one pass, in float64. A constant gets a deviation of 1.

    They are taken by column for rows, and by channel for examples with three axes or more. An
    example with two axes may be a field without a channel axis, and gets one value for all.
    """
    count, sums, origin = 0, torch.zeros((), dtype=torch.float64), None
    for chunk in chunks:
        has_channels = chunk.ndim not in (1, 3)
        rows = chunk.transpose(0, 1).flatten(1) if has_channels else chunk.reshape(1, -1)
        values = rows.double()
        origin = values[:, :1] if origin is None else origin  # keeps huge offsets from cancelling
        values = values - origin
        sums = sums + torch.stack([values.sum(1), values.square().sum(1)])
        count += values.shape[1]
    assert origin is not None
    mean, square = sums / count
    std = (square - mean**2).clamp(min=0).sqrt()
    shape = (-1,) + (1,) * (chunk.ndim - 2)
    return (mean + origin[:, 0]).view(shape), std.where(std > 0, 1).view(shape)
