"""Batches that are made on the fly, in a DataLoader's workers or in this process."""

import signal
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from early_late.base.allocator import return_freed_memory
from early_late.base.errors import UserError
from early_late.base.tensors import send
from early_late.data.splits import Batches, Inputs, Request

MakeBatch = Callable[[Request], tuple[Inputs, Tensor]]
MAX_WORKERS = 16  # by default. Each holds two batches, and more rarely keep a GPU busier.
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR2)


def streamed(
    make_batch: MakeBatch, requests: Iterable[Request], workers: int | None, device: torch.device
) -> Batches:
    """Make each batch whole from its request, so that the number of workers changes nothing."""
    if workers is None:
        workers = min(torch.get_num_threads(), MAX_WORKERS)
        if workers == 1 and device.type == "cpu":  # it would only take turns with training
            workers = 0
    loader = DataLoader(
        _ByRequest(make_batch),
        batch_size=None,
        sampler=requests,
        num_workers=workers,
        pin_memory=device.type == "cuda",
        worker_init_fn=_start_worker,
        generator=torch.Generator(),  # or starting the loader would draw from the masks' stream
        # Any other start method fails inside a joblib worker.
        multiprocessing_context="fork" if workers else None,
    )
    # A new worker inherits the block. Without it, a signal before _start_worker would kill it.
    blocked_before = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        batches = iter(loader)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, blocked_before)
    for batch in batches:
        if isinstance(batch, UserError):
            raise batch
        yield send(batch[0], device), send(batch[1], device)


@dataclass
class _ByRequest(Dataset):
    make_batch: MakeBatch

    def __getitem__(self, request: Request) -> tuple[Inputs, Tensor] | UserError:
        try:
            return self.make_batch(request)
        except UserError as error:
            return error  # raising it here would bury the message in a worker's traceback


def _start_worker(number: int) -> None:
    return_freed_memory()
    # Signals reach the whole process group, and the trainer needs a moment to save.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGUSR2, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, lambda *_: signal.alarm(30))
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
