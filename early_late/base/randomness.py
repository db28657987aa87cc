"""Every random stream comes from the seed and a position alone.

So arms of one seed stay paired, the probe disturbs nothing, and a resume needs no saved state.
"""

import hashlib
import random
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from enum import IntEnum

import numpy as np
import torch


class Stream(IntEnum):
    WEIGHTS = 1
    ORDER = 2
    AUGMENT = 3
    MASKS = 4
    PROBE = 5
    SUBSET = 6
    SPLIT = 7
    EVALUATION = 8


def derive(seed: int, stream: Stream, *position: int) -> int:
    # Called at every step, where a hash is far cheaper than a SeedSequence.
    key = ",".join(str(int(number)) for number in (seed, stream, *position))
    return int.from_bytes(hashlib.blake2b(key.encode(), digest_size=4).digest())


def generator(seed: int, stream: Stream, *position: int) -> np.random.Generator:
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=(stream, *position)))


def seed_all(seed: int, device: torch.device | None = None) -> None:
    """Seed the global generators, which other people's layers and transforms draw from."""
    random.seed(seed)
    np.random.seed(seed)
    seed_torch(seed, device)


def seed_torch(seed: int, device: torch.device | None = None) -> None:
    torch.default_generator.manual_seed(seed)  # torch.manual_seed is too slow for every step
    if device is not None and device.type != "cpu":
        torch.get_device_module(device).manual_seed(seed)


@contextmanager
def python_and_numpy_kept() -> Iterator[None]:
    """Afterwards, put back the global generators of Python and NumPy."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


def torch_generators_kept(device: torch.device | None) -> AbstractContextManager:
    """Afterwards, put back the CPU's generator and the device's."""
    if device is None or device.type == "cpu":
        return torch.random.fork_rng([])
    return torch.random.fork_rng([device], device_type=device.type)


@contextmanager
def seeded(seed: int, device: torch.device | None = None) -> Iterator[None]:
    """Seed the global generators, and afterwards put torch's back for the masks."""
    with torch_generators_kept(device):
        seed_all(seed, device)
        yield
