"""Where and how a run computes: its device and processes, threads, precision, DDP, compiling."""

import os
import time
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor, distributed, nn

from early_late.base.allocator import keep_freed_memory
from early_late.base.errors import UserError
from early_late.base.tensors import send
from early_late.config.schema import Config
from early_late.models.build import call


def pick_device(name: str, slot: int = 0) -> torch.device:
    """Processes with different slots go to different GPUs, as far as there are any."""
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    device = torch.device(name)
    count = torch.get_device_module(device).device_count()
    if (device.index or 0) >= count:
        raise UserError(f"device={name} is absent: this machine has {count}. Use device=cpu.")
    return torch.device("cuda", slot % count) if name == "cuda" else device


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
        return self.sum(send(torch.as_tensor(number).float(), self.device)) / self.size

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
    """Above 1 only under torchrun."""
    return int(os.environ.get("WORLD_SIZE", "1")) if "LOCAL_RANK" in os.environ else 1


@contextmanager
def join_ranks(device_name: str) -> Iterator[Ranks]:
    if process_count() == 1:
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
        # Gloo's threads need the GIL to free their last tensors, and abort if Python is exiting.
        time.sleep(0.5)


@contextmanager
def process_settings(device: torch.device, precision: str, threads: int | None) -> Iterator[None]:
    keep_freed_memory()
    torch.backends.cudnn.deterministic = True
    if device.type == "cuda":
        # Seeding, and the thread that pins memory, act on the current device only.
        torch.cuda.set_device(device)
    with ExitStack() as settings:
        if precision == "tf32" and device.type == "cuda":
            matmul = torch.backends.cuda.matmul
            settings.callback(setattr, matmul, "allow_tf32", matmul.allow_tf32)
            matmul.allow_tf32 = True
        settings.enter_context(using_threads(threads or torch.get_num_threads()))
        yield


@contextmanager
def using_threads(threads: int) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        yield
    finally:
        torch.set_num_threads(before)


class Calling(nn.Module):
    """Calls a model in the run's precision, and with a dict of inputs too."""

    def __init__(self, model: nn.Module, bf16: bool, device: torch.device) -> None:
        super().__init__()
        self.model, self.bf16, self.device_type = model, bf16, device.type

    def forward(self, inputs: Any) -> Any:
        with torch.autocast(self.device_type, torch.bfloat16) if self.bf16 else nullcontext():
            return call(self.model, inputs)


def for_training(model: nn.Module, config: Config, ranks: Ranks) -> nn.Module:
    if ranks.size > 1:
        ours = config.model["_target_"].startswith("early_late.")
        model = nn.parallel.DistributedDataParallel(model, find_unused_parameters=not ours)
    return cast(nn.Module, torch.compile(model)) if config.compile else model


def syncing_gradients(model: Any, sync: bool) -> AbstractContextManager:
    """DDP need only average the gradients after the last micro-batch."""
    return nullcontext() if sync or not hasattr(model, "no_sync") else model.no_sync()
