"""The processes that share one run: just this one, or all that torchrun started."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, distributed

from early_late.base.errors import UserError


def pick_device(name: str, slot: int = 0) -> torch.device:
    """Processes with different slots go to different GPUs, as far as there are any."""
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    device = torch.device(name)
    count = torch.get_device_module(device).device_count()
    if (device.index or 0) >= count:
        raise UserError(f"device={name} is absent: this machine has {count}. Use device=cpu.")
    return torch.device("cuda", slot % count) if name == "cuda" else device


def has_fast_bf16(device_name: str) -> bool:
    on_gpu = pick_device(device_name).type == "cuda"
    return on_gpu and torch.cuda.is_bf16_supported(including_emulation=False)


@dataclass(frozen=True)
class Ranks:
    device: torch.device
    rank: int = 0
    size: int = 1
    control: Any = None  # a CPU group, so that agreeing to stop never waits for the GPU

    def share(self, indices: np.ndarray) -> np.ndarray:
        return indices if self.size == 1 else indices[self.rank :: self.size].copy()

    def sum(self, tensor: Tensor) -> Tensor:
        if self.size > 1:
            distributed.all_reduce(tensor)
        return tensor

    def mean(self, number: Tensor | int) -> Tensor | int:
        if self.size == 1:
            return number
        return self.sum(torch.as_tensor(number, device=self.device).float()) / self.size

    def gather(self, value: Any) -> list[Any]:
        """Every rank's value, on every rank."""
        values = [None] * self.size
        distributed.all_gather_object(values, value, group=self.control)
        return values

    def copy_from_first(self, tensors: Iterable[Tensor]) -> None:
        if self.size > 1:
            for tensor in tensors:
                distributed.broadcast(tensor, src=0)

    def any(self, flag: bool) -> bool:
        if self.size == 1:
            return flag
        votes = torch.tensor(int(flag))
        distributed.all_reduce(votes, group=self.control)
        return bool(votes)

    def from_first(self, value: Any) -> Any:
        """Rank 0's value, on every rank."""
        box = [value]
        if self.size > 1:
            distributed.broadcast_object_list(box, src=0, group=self.control)
        return box[0]


def process_count() -> int:
    return int(os.environ.get("WORLD_SIZE", "1")) if "LOCAL_RANK" in os.environ else 1


def started_by_torchrun() -> bool:
    return process_count() > 1


@contextmanager
def join_ranks(device_name: str) -> Iterator[Ranks]:
    if not started_by_torchrun():
        yield Ranks(pick_device(device_name))
        return
    device = pick_device(device_name, int(os.environ["LOCAL_RANK"]))
    if device.type == "cuda":
        torch.cuda.set_device(device)
    distributed.init_process_group("nccl" if device.type == "cuda" else "gloo")
    try:
        control = distributed.new_group(backend="gloo")
        yield Ranks(device, distributed.get_rank(), distributed.get_world_size(), control)
    finally:
        distributed.destroy_process_group()
