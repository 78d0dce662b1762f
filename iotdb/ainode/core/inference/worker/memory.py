from __future__ import annotations

import contextlib
import importlib
import re
from collections.abc import Callable
from pathlib import Path

import psutil

from . import libc


class MemoryMeter:
    """The memory that this process has taken on its device since the meter was made."""

    def __init__(self, device: str) -> None:
        self._device = None if device == "cpu" else device
        if self._device:
            self._cuda = importlib.import_module("torch.cuda")
        self._process = psutil.Process()
        self._baseline = 0 if self._device else self._process.memory_info().rss

    def used_bytes(self) -> int:
        if self._device:
            return self._cuda.memory_reserved(self._device)
        return max(0, self._process.memory_info().rss - self._baseline)

    def limit(self, most_bytes: int) -> None:
        """On a GPU, torch then empties its cache or raises, and never takes more. 0 is no limit."""
        if self._device and most_bytes:
            total = self._cuda.get_device_properties(self._device).total_memory
            self._cuda.set_per_process_memory_fraction(min(1.0, most_bytes / total), self._device)
            if self.used_bytes() > most_bytes:
                self._cuda.empty_cache()

    def give_back(self) -> None:
        libc.trim()
        if self._device:
            self._cuda.empty_cache()

    def peak_bytes_of(self, run: Callable[[], object]) -> int:
        """What `run` needs at its peak, or 0 where the system cannot tell."""
        if self._device:
            self._cuda.reset_peak_memory_stats(self._device)
            before = self._cuda.memory_allocated(self._device)
            run()
            return self._cuda.max_memory_allocated(self._device) - before
        libc.trim()
        before, resettable = self._process.memory_info().rss, False
        with contextlib.suppress(OSError):
            resettable = Path("/proc/self/clear_refs").write_text("5") > 0
        run()
        peak = resettable and re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
        return max(0, int(peak[1]) * 1024 - before) if peak else 0
