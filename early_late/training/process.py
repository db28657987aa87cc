"""Process-wide settings for the time that a run trains."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from early_late.base.allocator import keep_freed_memory


@contextmanager
def process_settings(device: torch.device, threads: int | None) -> Iterator[None]:
    keep_freed_memory()
    torch.backends.cudnn.deterministic = True
    if device.type == "cuda":
        # Seeding, and the thread that pins memory, act on the current device only.
        torch.cuda.set_device(device)
    with using_threads(threads or torch.get_num_threads()):
        yield


@contextmanager
def using_threads(threads: int) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        yield
    finally:
        torch.set_num_threads(before)
