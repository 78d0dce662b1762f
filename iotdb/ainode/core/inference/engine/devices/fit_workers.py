"""Scales the worker processes of the classic models."""

from __future__ import annotations

import math
from collections.abc import Sequence

from ...batching.fitted import TOKEN_S
from ...store.spec import ModelSpec
from ..pools.pool import Pool, State
from ..pools.step_size import Pressure
from ..pools.supervisor import Phase
from .device import Device

# This is the size of a process that has imported the estimators' libraries.
_WORKER_BYTES = 256 * 1024**2
# A fleet gets one worker per this many seconds of queued work. That is far less than a worker takes
# to start, because a fleet's client sends only a few dozen series until it has answers.
_FLEET_S_PER_WORKER = 0.05


class FitWorkers(Device):
    """The device of the models that are fitted for each request. Its pools are called workers.

    A worker has one thread and no weights. Workers take no turns, since a fit may be long and
    cannot pause. So one model never waits for another, and its first worker is never refused.
    """

    runs_fits = True
    # With two, one slow fit does not block the rest.
    pools_per_load = 2

    def more_pools_for(self, model_pools: Sequence[Pool], now_s: float) -> int:
        """Return how many workers to add, within the cores and the memory.

        A fleet gets all that it can keep busy, at once. Single calls get a second worker behind a
        slow fit, and twice as many behind a backlog.
        """
        count = len(model_pools)
        missing = self._workers_for_fleet(model_pools) - count
        if missing > 0 and (room := self._room_beside(count)):
            return min(missing, room)
        for pool in model_pools:
            if not (pool.serving and pool.computing and pool.state is State.ACTIVE):
                return 0
        oldest = model_pools[0]
        newest = model_pools[-1]
        one_deadline_ago_s = now_s - self._settings.deadline_s
        # The work that piled up while the newest worker started may be quick, so give it a chance.
        overdue = oldest.queue.is_overdue(now_s) and newest.process.ready_s <= one_deadline_ago_s
        if count < self.pools_per_load:
            fit_is_slow = oldest.process.began_s <= one_deadline_ago_s
            return 1 if overdue or fit_is_slow else 0
        return min(count, self._room_beside(count)) if overdue else 0

    def reservation(self, spec: ModelSpec) -> int:
        return _WORKER_BYTES

    def unpinned_bytes(self) -> int:
        unpinned = sum(not pool.pinned for pool in self._active_pools())
        return (self._spare_workers() + unpinned) * _WORKER_BYTES

    def rivals_of(self, pool: Pool) -> list[Pool]:
        return []

    def dispatch(self, now_s: float) -> float:
        wake_s = math.inf
        for pool in self.pools:
            if pool.serving and not pool.computing and pool.wants_a_turn:
                wait = pool.take_turn(Pressure.NONE, 1, now_s)
                wake_s = min(wake_s, wait.until_s if wait else math.inf)
            if pool.computing:
                # Wake up during a long fit, to see whether more workers are needed.
                wake_s = min(wake_s, now_s + self._settings.deadline_s)
        return wake_s

    def busy_cores(self) -> int:
        return sum([pool.process.phase is Phase.LOADING or pool.computing for pool in self.pools])

    def threads(self) -> int:
        return 1

    def _must_give_way(self, pool: Pool) -> bool:
        return self._spare_workers() < 0 and not pool.queue.tickets

    def _workers_for_fleet(self, model_pools: Sequence[Pool]) -> int:
        """Return how many workers the queued work could keep busy, or 0 if it holds no fleet."""
        oldest = model_pools[0]
        queue = oldest.queue
        if not queue.backlog.holds_bulk_work or oldest.state is not State.ACTIVE:
            return 0
        token_s = oldest.step_size.token_s if oldest.step_size else TOKEN_S
        workers = math.ceil(queue.backlog.work() * token_s / _FLEET_S_PER_WORKER)
        series = sum(ticket.unsettled_count for ticket in queue.tickets.values())
        return min(workers, series)

    def _room_beside(self, count: int) -> int:
        """Return how many more workers fit beside this many of one model."""
        spare_cores = self._settings["threads"] - count
        if spare_cores <= 0:
            return 0
        # A worker that is still starting has not taken its memory yet.
        starting = sum(not pool.serving for pool in self._active_pools())
        fit_in_memory = self._free_bytes() // _WORKER_BYTES - starting
        return max(0, min(spare_cores, fit_in_memory, self._spare_workers()))

    def _spare_workers(self) -> int:
        """Return how many more workers the budget holds. It may be negative."""
        max_workers = max(self.limits.budget_bytes // _WORKER_BYTES, self.pools_per_load)
        return max_workers - len(self._active_pools())
