"""Process tuning that only Linux with glibc offers. Elsewhere each call does nothing."""

from __future__ import annotations

import ctypes
import signal

_PR_SET_PDEATHSIG = 1
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_LARGEST_MMAP_THRESHOLD = 32 * 1024**2
_LARGEST_TRIM_THRESHOLD = 256 * 1024**2


def die_with_parent() -> None:
    _call("prctl", _PR_SET_PDEATHSIG, signal.SIGKILL)


def return_freed_memory_at_once() -> None:
    """For loading, whose temporary copies would otherwise leave holes between the weights."""
    _call("mallopt", _M_MMAP_THRESHOLD, 256 * 1024)


def reuse_freed_memory(up_to_bytes: int = _LARGEST_TRIM_THRESHOLD) -> None:
    """For serving, where a fresh mapping for each large array costs a page fault per 4 KiB."""
    _call("mallopt", _M_MMAP_THRESHOLD, _LARGEST_MMAP_THRESHOLD)
    _call("mallopt", _M_TRIM_THRESHOLD, min(up_to_bytes, _LARGEST_TRIM_THRESHOLD))


def trim() -> None:
    _call("malloc_trim", 0)


def _call(name: str, *arguments: int) -> None:
    if function := getattr(ctypes.CDLL(None), name, None):
        function(*arguments)
