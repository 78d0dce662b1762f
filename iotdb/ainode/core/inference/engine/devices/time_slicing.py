from __future__ import annotations

import math
from collections.abc import Sequence

from ..pools.pool import Pool, Probe
from ..pools.step_size import Pressure
from ..pools.supervisor import Phase

_OVERDUE_TURN = 4
# A pool whose turn it is keeps the device this long for the callers it has just answered, and this
# long while they gather. Otherwise models would alternate whatever the length of their steps.
_RETURN_S = 0.005
_GATHER_S = 0.05
# A step that has run this much longer than twice its expected time no longer holds the device.
_OVERRUN_S = 1.0
# For this long after a caller who needs short steps, more such callers are expected.
_RECENT_S = 10


class TimeSlicer:
    """Lets one of a device's pools compute at a time, so that they never oversubscribe it.

    The highest waiting priority goes first, and among equals the pool that has used least time.
    Every fourth turn is open to a pool of any priority whose calls are late.
    """

    def __init__(self) -> None:
        self._turns = 0
        self._used_s = 0.0
        self._unused_s: dict[Pool, float] = {}
        """A pool that was idle gets the next turn, but no credit for the time it did not use."""
        self._prompt_s: dict[Pool, float] = {}
        """When each pool last stepped for callers who were not yet late."""

    def forget(self, pool: Pool) -> None:
        self._unused_s.pop(pool, None)
        self._prompt_s.pop(pool, None)

    def dispatch(self, pools: Sequence[Pool], threads: int, now_s: float) -> float:
        """Start every step that can start. Returns when to be asked again."""
        ready = [pool for pool in pools if pool.process.phase is Phase.READY]
        holds_s = [_holds_device_until_s(pool) for pool in ready if pool.computing]
        wake_s = min([until_s for until_s in holds_s if until_s > now_s], default=math.inf)
        taken = any(until_s > now_s for until_s in holds_s)
        for pool in self._in_order(ready, now_s) if len(ready) > 1 else ready:
            if not (taken or pool.computing):
                until_s, taken = self._offer(pool, ready, threads, now_s)
                wake_s = min(wake_s, until_s)
        for pool in ready:
            if not pool.wants_second_step:
                continue
            # A second step would take the turn of anyone else who is waiting.
            if not any(other.wants_a_turn for other in ready if other is not pool):
                wait = pool.take_turn(self._pressure(pool, ready, now_s), threads, now_s)
                wake_s = min(wake_s, wait.until_s if wait else math.inf)
        return wake_s

    def _offer(
        self, pool: Pool, ready: Sequence[Pool], threads: int, now_s: float
    ) -> tuple[float, bool]:
        """Returns when to ask again, and whether the pool has the device until then."""
        wait = None
        if pool.wants_a_turn:
            pressure = self._pressure(pool, ready, now_s)
            wait = pool.take_turn(pressure, threads, now_s)
            if pressure is Pressure.NONE and not pool.probe:
                self._prompt_s[pool] = now_s
        if pool.computing:
            self._turns += 1
            self._used_s = max(self._charged_s(pool), self._used_s)
            self._unused_s[pool] = self._used_s - pool.used_s
            return _holds_device_until_s(pool) if len(ready) > 1 else math.inf, True
        until_s = wait.until_s if wait else math.inf
        keep_until_s = pool.last_used_s + (_GATHER_S if wait else _RETURN_S)
        if len(ready) > 1 and pool.used_s and now_s < keep_until_s:
            return min(until_s, keep_until_s), True
        return until_s, False

    def _charged_s(self, pool: Pool) -> float:
        return pool.used_s + self._unused_s.get(pool, 0)

    def _in_order(self, pools: Sequence[Pool], now_s: float) -> list[Pool]:
        # An empty queue ranks by the callers that it has just answered, who may be back at once.
        waiting = {pool: pool.queue.backlog.best_priority for pool in pools}
        ranks = {
            pool: pool.last_priority if priority is None else priority
            for pool, priority in waiting.items()
        }
        if self._turns % _OVERDUE_TURN == _OVERDUE_TURN - 1:
            overdue = (
                pool
                for pool in pools
                if pool.wanted_probe is Probe.CALIBRATION or pool.queue.owes_a_late_reply(now_s)
            )
            ranks |= dict.fromkeys(overdue, min(ranks.values()))
        return sorted(pools, key=lambda pool: (ranks[pool], self._charged_s(pool)))

    def _pressure(self, pool: Pool, ready: Sequence[Pool], now_s: float) -> Pressure:
        # A fleet has no deadline to keep, so it need not first miss one.
        if not (pool.queue.is_overdue(now_s) or pool.queue.backlog.holds_a_fleet):
            return Pressure.NONE
        since_s = now_s - _RECENT_S
        high = any(other.queue.high_seen_s > since_s for other in ready)
        prompt = any(at_s > since_s for other, at_s in self._prompt_s.items() if other is not pool)
        return Pressure.SHARED if high or prompt else Pressure.BACKLOG


def _holds_device_until_s(pool: Pool) -> float:
    return pool.process.began_s + 2 * pool.process.expected_s + _OVERRUN_S
