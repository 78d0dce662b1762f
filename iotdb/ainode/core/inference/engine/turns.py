from __future__ import annotations

import math
from collections.abc import Sequence

from .pace import Pressure
from .pool import Pool, State

_OVERDUE_TURN = 4
# A pool whose turn it is keeps the device this long for the callers it has just answered, and this
# long while they gather. Otherwise models would alternate whatever the length of their steps.
_RETURN_S, _GATHER_S = 0.005, 0.05
# A step that has run this much longer than twice its expected time no longer holds the device.
_LAPSE_S = 1.0
_STILL_ABOUT_S = 10


class Turns:
    """Decides which of a device's pools computes next, so that they never oversubscribe it.

    The highest waiting priority goes first, and among equals the pool that has used least time.
    Every fourth turn is open to a pool of any priority whose queue is overdue.
    """

    def __init__(self, slots: int) -> None:
        self._slots = slots
        self._count = 0
        self._used_s = 0.0
        self._prompt_s: dict[int, float] = {}
        """When each pool last stepped for callers who were not yet late."""

    def dispatch(self, pools: Sequence[Pool], threads: int, now_s: float) -> float:
        """Start every step that can start. Returns when to be asked again."""
        ready = [pool for pool in pools if pool.state is State.READY]
        lapses = [pool.began_s + 2 * pool.expected_s + _LAPSE_S for pool in ready if pool.computing]
        wake_s = min([lapse_s for lapse_s in lapses if lapse_s > now_s], default=math.inf)
        free = self._slots - sum([lapse_s > now_s for lapse_s in lapses])
        if len(ready) > 1:
            ready = self._in_order(ready, now_s)
        for pool in ready:
            if free <= 0:
                break
            if not pool.computing:
                until_s, keeps = self._offer(pool, ready, threads, now_s)
                wake_s, free = min(wake_s, until_s), free - keeps
        for pool in ready:
            # A second step would take the turn of anyone else who is waiting.
            if pool.wants_second_step() and not any(
                _needs_a_turn(p) for p in ready if p is not pool
            ):
                wait = pool.step(self._pressure(pool, ready, now_s), threads, now_s)
                wake_s = min(wake_s, wait.until_s if wait else math.inf)
        return wake_s

    def _offer(
        self, pool: Pool, ready: Sequence[Pool], threads: int, now_s: float
    ) -> tuple[float, bool]:
        """Returns when to ask again, and whether the pool has the device until then."""
        wait = None
        if pool.wants_calibration:
            pool.calibrate(threads, now_s)
        elif pool.queue.best_priority is not None:
            wait = pool.step(pressure := self._pressure(pool, ready, now_s), threads, now_s)
            if pressure is Pressure.NONE:
                self._prompt_s[pool.id] = now_s
        if pool.computing:
            self._count += 1
            # A pool that was idle gets the next turn, but no credit for the time it did not use.
            pool.used_s = self._used_s = max(pool.used_s, self._used_s)
            return (now_s + 2 * pool.expected_s + _LAPSE_S if len(ready) > 1 else math.inf), True
        until_s = wait.until_s if wait else math.inf
        keep_until_s = pool.stepped_s + (_GATHER_S if wait else _RETURN_S)
        if len(ready) > self._slots and now_s < keep_until_s:
            return min(until_s, keep_until_s), True
        return until_s, False

    def _in_order(self, pools: Sequence[Pool], now_s: float) -> list[Pool]:
        # An empty queue ranks by the callers that it has just answered, who may be back at once.
        waiting = {pool: pool.queue.best_priority for pool in pools}
        ranks = {pool: pool.last_priority if p is None else p for pool, p in waiting.items()}
        if self._count % _OVERDUE_TURN == _OVERDUE_TURN - 1:
            overdue = (p for p in pools if p.wants_calibration or p.queue.is_overdue(now_s))
            ranks |= dict.fromkeys(overdue, min(ranks.values()))
        return sorted(pools, key=lambda pool: (ranks[pool], pool.used_s))

    def _pressure(self, pool: Pool, ready: Sequence[Pool], now_s: float) -> Pressure:
        if not pool.queue.is_overdue(now_s):
            return Pressure.NONE
        self._prompt_s = {n: s for n, s in self._prompt_s.items() if s > now_s - _STILL_ABOUT_S}
        high = any(other.queue.high_seen_s > now_s - _STILL_ABOUT_S for other in ready)
        neighbours = any(other.id in self._prompt_s for other in ready if other is not pool)
        return Pressure.SHARED if high or neighbours else Pressure.BACKLOG


def _needs_a_turn(pool: Pool) -> bool:
    return pool.wants_calibration or pool.queue.best_priority is not None
