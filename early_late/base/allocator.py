"""How glibc treats the memory of large tensors. Elsewhere, these do nothing."""

import ctypes
import platform

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3  # glibc's numbers for these settings


def keep_freed_memory() -> None:
    """Keep freed memory, to avoid page faults."""
    _set_thresholds(mmap=32 << 20, trim=1 << 30)


def return_freed_memory() -> None:
    """Return freed memory, or a loader's workers would grow with every batch."""
    _set_thresholds(mmap=1 << 20, trim=16 << 20)


def _set_thresholds(mmap: int, trim: int) -> None:
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(M_MMAP_THRESHOLD, mmap)
        libc.mallopt(M_TRIM_THRESHOLD, trim)
