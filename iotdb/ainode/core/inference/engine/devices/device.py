"""One CPU or GPU, and the pools on it."""

from __future__ import annotations

import logging
from collections.abc import Callable, Sequence

from ...api.errors import LoadRefused
from ...store.spec import ModelSpec
from ...tuning.settings import DeviceBudget, Settings
from ..pools.pool import Pool, State
from ..pools.supervisor import Phase
from ..ports import StartPool
from .budget import MemoryBudget
from .time_slicing import TimeSlicer

_log = logging.getLogger(__name__)

# A model may have this many processes for each active pool: one that is leaving, and its successor.
_PROCESSES_PER_POOL = 2


class Device:
    """One processor, whose memory budget, threads and time its pools share."""

    runs_fits = False
    """Whether this is the device of the classic models, which are fitted for each request."""
    pools_per_load = 1
    """The number of pools that LOAD MODEL starts here."""

    def __init__(
        self,
        limits: DeviceBudget,
        settings: Settings,
        start_pool: StartPool,
        free_bytes: Callable[[], int],
        spare_cores: Callable[[], int],
    ) -> None:
        self.id = limits.device.id
        self.limits = limits
        self.start_pool = start_pool
        self.remote_location = limits.device.remote_location
        """Where a remote device is, or None for one of the node's own devices."""
        self.pools: list[Pool] = []
        """A stopped pool stays listed until its process has exited."""
        self._settings = settings
        self._free_bytes = free_bytes
        self._spare_cores = spare_cores
        self._budget = MemoryBudget(limits, settings, free_bytes)
        self._slicer = TimeSlicer()

    @property
    def preference(self) -> tuple[bool, bool]:
        """A sort key: the node's own GPUs come first, then its CPU, then remote devices."""
        return bool(self.remote_location), self.id == "cpu"

    def reservation(self, spec: ModelSpec) -> int:
        """Return the bytes of the budget that a pool of this model would take."""
        return self._budget.reservation(spec)

    def pinned_models(self) -> list[str]:
        """Return the ids of the models that LOAD MODEL placed here."""
        return sorted({pool.spec.model_id for pool in self._pinned_pools()})

    def unpinned_bytes(self) -> int:
        """Return the part of the budget that models may take on first use."""
        return self._budget.spare_bytes(self._pinned_pools())

    def could_take(self, spec: ModelSpec) -> bool:
        """Return whether the model could be loaded here, if others gave way."""
        try:
            self._budget.require_room(spec, self.pools)
        except LoadRefused:
            return False
        return True

    def room_bytes(self) -> int:
        """Return the room for another pool, within both the budget and the free memory."""
        return self._budget.room_bytes(self.pools)

    def has_spare_room(self, spec: ModelSpec) -> bool:
        """Return whether the model fits without evicting another."""
        return self._budget.reservation(spec) <= self.room_bytes()

    def require_room(self, spec: ModelSpec) -> None:
        """Raise LoadRefused unless the model fits, with other models evicted if need be."""
        if warning := self._budget.require_room(spec, self.pools):
            _log.warning("%s", warning)

    def add(self, pool: Pool) -> None:
        """Place a pool here, and make room for it."""
        self.pools.append(pool)
        self.make_room_for(pool)

    def make_room_for(self, pool: Pool) -> None:
        """Drain other models' unpinned pools until the budget holds, the longest idle first."""
        evictable = [
            other
            for other in self._active_pools()
            if other.queue is not pool.queue and not other.pinned
        ]
        evictable.sort(key=lambda other: (bool(other.queue.tickets), other.last_used_s))
        for other in evictable:
            if self._must_give_way(other):
                other.drain(other.queue.tickets)
        self._share_memory()

    def may_start(self, pool: Pool) -> bool:
        """Return whether the pool fits now, without taking the room of one that came earlier."""
        earlier = self.pools[: self.pools.index(pool)]
        started = [other for other in self.pools if other.process.phase is not Phase.WAITING]
        ahead = {*earlier, *started}
        has_room = not ahead or self._budget.unclaimed_bytes([*ahead, pool]) >= 0
        process_count = sum(other.spec.model_id == pool.spec.model_id for other in started)
        active_count = sum(other.queue is pool.queue for other in self._active_pools())
        return has_room and process_count < _PROCESSES_PER_POOL * max(1, active_count)

    def loading_bytes(self, pool: Pool) -> int:
        """Return the pool's memory limit while it loads."""
        return self._budget.loading_bytes(pool, self.pools)

    def more_pools_for(self, model_pools: Sequence[Pool], now_s: float) -> int:
        """Return how many pools a model that already has these should add."""
        return 0

    def rivals_of(self, pool: Pool) -> list[Pool]:
        """Return the other models' pools with which this pool takes turns."""
        return [other for other in self.pools if other.queue is not pool.queue]

    def forget_exited(self) -> None:
        """Remove the stopped pools whose processes have exited, and share out their memory."""
        exited = [
            pool for pool in self.pools if pool.state is State.STOPPED and not pool.process.link
        ]
        for pool in exited:
            self.pools.remove(pool)
            self._slicer.forget(pool)
            self._share_memory()

    def dispatch(self, now_s: float) -> float:
        """Start every step that can start. Return the time at which to call this again."""
        return self._slicer.dispatch(self.pools, self.threads(), now_s)

    def busy_cores(self) -> int:
        """Return how many cores it takes from its machine's CPU pools.

        A pool takes one while it loads, and while it drives a GPU.
        """
        is_gpu = self.limits.device.is_gpu
        return sum(
            [
                pool.process.phase is Phase.LOADING or (is_gpu and pool.computing)
                for pool in self.pools
            ]
        )

    def threads(self) -> int:
        """Return the number of threads that a step may use now."""
        if self.limits.device.is_gpu:
            return 1
        if self.remote_location:
            return max(1, self.remote_location.cores - self.busy_cores())
        return max(1, self._spare_cores())

    def _must_give_way(self, pool: Pool) -> bool:
        return self._budget.spare_bytes(self._active_pools()) < 0

    def _active_pools(self) -> list[Pool]:
        return [pool for pool in self.pools if pool.state is State.ACTIVE]

    def _pinned_pools(self) -> list[Pool]:
        return [pool for pool in self._active_pools() if pool.pinned]

    def _share_memory(self) -> None:
        for pool in self.pools:
            working_bytes = self._budget.working_bytes(pool, self.pools)
            pool.set_memory(working_bytes, self._budget.limit_bytes(pool, self.pools))
