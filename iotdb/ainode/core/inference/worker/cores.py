"""Keeps torch's threads, and the lanes of `nn/lanes.py`, off cores that other processes use."""

from __future__ import annotations

import math
import os
import sys
import threading
import time
from pathlib import Path
from typing import NamedTuple

import psutil

_PERIOD_S = 0.25
# With less idle time than this, counted in cores, every core is taken to be full.
_SATURATED_IDLE_CORES = 0.03
# A DataNode works in short bursts. A thread gains even from a core that is this busy with them.
_BURSTY_SHARE = 0.7
_LANES_PER_FREE_CORE = 2
_BUSY_STATES = "user", "nice", "system", "irq", "softirq", "steal"


class CpuUsage(NamedTuple):
    """A reading of the clock, of this process's CPU time, and of each CPU's busy time."""

    wall_s: float
    process_s: float
    busy_s: dict[int, float]
    """The busy time of each CPU that this process may run on."""

    @classmethod
    def now(cls) -> CpuUsage:
        """Take a reading."""
        times = dict(enumerate(psutil.cpu_times(percpu=True)))
        allowed_cpus = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else times
        busy_s = {}
        for cpu in allowed_cpus:
            if cpu in times:
                busy_s[cpu] = sum(getattr(times[cpu], state, 0) for state in _BUSY_STATES)
        return cls(time.monotonic(), time.process_time(), busy_s)


class SpareCores(NamedTuple):
    """How many threads and lanes fit in the CPU time that other processes leave."""

    threads: float = math.inf
    """How many threads would never wait for a core, and so may share each operation."""
    lanes: float = math.inf
    """How many lanes would get about half a core each. More would evict one another's caches."""

    @classmethod
    def between(cls, before: CpuUsage, after: CpuUsage) -> SpareCores:
        """Estimate them from the load between two readings."""
        cpus = before.busy_s.keys() & after.busy_s.keys()
        cores = len(cpus)
        seconds = after.wall_s - before.wall_s
        busy_cores = sum(after.busy_s[cpu] - before.busy_s[cpu] for cpu in cpus) / seconds
        used_by_others = busy_cores - (after.process_s - before.process_s) / seconds
        if cores - busy_cores < _SATURATED_IDLE_CORES:
            # Others shared a core with us, and wanted up to twice the time that they got.
            threads = round(cores - min(busy_cores, 2 * used_by_others))
        else:
            threads = math.floor(cores - used_by_others + _BURSTY_SHARE)
        # Linux may share the time out by thread. With lanes for fewer than half of the cores, we
        # would then get too little of it.
        lanes = max(cores // 2, math.ceil(_LANES_PER_FREE_CORE * (cores - used_by_others)))
        return cls(max(1, threads), lanes)


class Cores:
    """Watches the machine's load, and sets the numbers of torch's threads and of lanes.

    torch's threads meet after every operation, so all of them wait when one loses its core.
    """

    def __init__(self) -> None:
        self._spare = SpareCores()
        self.contended = False
        """Whether other processes left fewer cores than the last call of `use` asked for."""

    def watch(self) -> None:
        """Start to measure the load in the background. Until then, all cores count as free."""
        threading.Thread(target=self._watch, daemon=True).start()

    def use(self, cores: int) -> None:
        """Use up to this many cores from now on, or fewer if other processes need them."""
        # A classic model's worker does not import torch, which takes several hundred megabytes.
        torch = sys.modules.get("torch")
        if torch is None:
            return
        from ..nn.lanes import Lanes

        spare = self._spare  # Another thread replaces it, so it is read once.
        threads = int(min(cores, spare.threads))
        lanes = spare.lanes
        if lanes < cores:
            # The measured load may have ended just now, as a DataNode's scan does before it calls.
            lanes = max(lanes, _LANES_PER_FREE_CORE * (cores - _other_running_threads()))
        Lanes.max_lanes = int(min(cores, lanes))
        self.contended = threads < cores
        if threads != torch.get_num_threads():
            torch.set_num_threads(threads)

    def _watch(self) -> None:
        after = CpuUsage.now()
        while True:
            time.sleep(_PERIOD_S)
            before = after
            after = CpuUsage.now()
            self._spare = SpareCores.between(before, after)


def _other_running_threads() -> float:
    """Return how many other threads want a core at this instant. Only Linux says so."""
    try:
        running_and_all = Path("/proc/loadavg").read_text().split()[3]
    except OSError:
        return math.inf
    return int(running_and_all.partition("/")[0]) - 1
