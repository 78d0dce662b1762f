"""Keeps torch's threads off the cores that other processes are using."""

from __future__ import annotations

import math
import os
import sys
import threading
import time
from typing import NamedTuple

import psutil

_PERIOD_S = 0.25
_LEAST_IDLE_CORES = 0.03
# A DataNode works in short bursts. A thread gains even from a core that is this busy with them.
_BURSTY_SHARE = 0.7
_BUSY_STATES = "user", "nice", "system", "irq", "softirq", "steal"


class Usage(NamedTuple):
    """Running totals."""

    wall_s: float
    own_s: float
    busy_s: dict[int, float]
    """By each CPU that this process may run on."""

    @classmethod
    def now(cls) -> Usage:
        times = dict(enumerate(psutil.cpu_times(percpu=True)))
        allowed = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else times
        busy = {
            cpu: sum(getattr(times[cpu], state, 0) for state in _BUSY_STATES)
            for cpu in allowed
            if cpu in times
        }
        return cls(time.monotonic(), time.process_time(), busy)


class Room(NamedTuple):
    """What other processes leave of the cores."""

    threads: float = math.inf
    """How many would not have to wait for a core, and so may share each operation."""
    lanes: float = math.inf
    """How many would get about half a core each. More would only empty one another's caches."""

    @classmethod
    def between(cls, before: Usage, after: Usage) -> Room:
        cpus, seconds = before.busy_s.keys() & after.busy_s.keys(), after.wall_s - before.wall_s
        busy = sum(after.busy_s[cpu] - before.busy_s[cpu] for cpu in cpus) / seconds
        others = busy - (after.own_s - before.own_s) / seconds
        if len(cpus) - busy < _LEAST_IDLE_CORES:
            # Others shared a core with us, and wanted up to twice the time that they got.
            threads = round(len(cpus) - min(busy, 2 * others))
        else:
            threads = math.floor(len(cpus) - others + _BURSTY_SHARE)
        # Where Linux shares the time out by thread, too few lanes would be left too little.
        return cls(max(1, threads), max(len(cpus) // 2, math.ceil(2 * (len(cpus) - others))))


class Cores:
    """Threads that meet after every operation all wait when one of them is descheduled."""

    def __init__(self) -> None:
        self._room = Room()
        self.contended = False

    def watch(self) -> None:
        threading.Thread(target=self._watch, daemon=True).start()

    def use(self, cores: int) -> None:
        # A classic model's worker does without torch, and its several hundred megabytes.
        if not (torch := sys.modules.get("torch")):
            return
        from ..nn.lanes import Lanes

        threads, Lanes.most = (int(min(cores, each)) for each in self._room)
        self.contended = threads < cores
        if threads != torch.get_num_threads():
            torch.set_num_threads(threads)

    def _watch(self) -> None:
        after = Usage.now()
        while True:
            time.sleep(_PERIOD_S)
            before, after = after, Usage.now()
            self._room = Room.between(before, after)
