"""What a newcomer can expect of its model's pools, and whether that is reason to refuse it."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence

from ..api import Footprint, InferenceError, InvalidRequest, Priority
from .device import Device
from .model_queue import ModelQueue
from .pool import Pool
from .ticket import Status, Ticket


def admit(queue: ModelQueue, ticket: Ticket, devices: Sequence[Device], now_s: float) -> bool:
    """Raises Overloaded, and may fail some series. False if it is admitted only on trust.

    Nobody is refused on an old measurement: the pools measure again, and `review` then decides.
    """
    pools = _serving(queue, devices)
    wait_s = _wait_s(queue, ticket, pools, now_s)
    queue.admission.require_room(ticket, wait_s)
    too_large, overloaded = _too_large(ticket, pools), queue.admission.too_long(ticket, wait_s)
    if not (too_large or overloaded):
        return True
    if stale := [pool for pool in pools if _is_stale(pool, now_s)]:
        for pool in stale:
            pool.wants_calibration = True
        return False
    if too_large:
        ticket.refuse(too_large)
    if overloaded and ticket.unsettled:
        raise overloaded
    return True


def review(
    queue: ModelQueue, on_trust: list[Ticket], devices: Sequence[Device], now_s: float
) -> None:
    """After a pool has measured itself."""
    pools = _serving(queue, devices)
    for ticket in list(queue.admission.waiting.values()):
        if too_large := _too_large(ticket, pools):
            queue.refuse_series(ticket, too_large)
    for ticket in reversed(on_trust):
        if ticket.status is Status.WAITING:
            wait_s = _wait_s(queue, ticket, pools, now_s, own_work=ticket.work())
            if overloaded := queue.admission.too_long(ticket, wait_s):
                queue.close(ticket, overloaded)


def common_end_s(queue: ModelQueue, pools: Sequence[Pool], now_s: float) -> float:
    """If each pool took a share of the queue by its speed. Infinite with nothing to divide."""
    if len(pools) < 2 or not queue.holds_a_fleet:
        return math.inf
    speeds = {pool: 1 / pool.token_s for pool in pools if pool.serving and pool.token_s}
    if len(speeds) < 2:
        return math.inf
    flying = sum(speed * pool.busy_for_s(now_s) for pool, speed in speeds.items())
    return now_s + (queue.work_ahead(high=False, bulk=True) + flying) / sum(speeds.values())


def _serving(queue: ModelQueue, devices: Sequence[Device]) -> dict[Pool, Device]:
    return {p: each for each in devices for p in each.pools if p.queue is queue and p.serving}


def _is_stale(pool: Pool, now_s: float) -> bool:
    assert pool.pace
    return pool.pace.calibrated and pool.pace.is_stale(pool.began_s if pool.flights else now_s)


def _wait_s(
    queue: ModelQueue, ticket: Ticket, pools: Mapping[Pool, Device], now_s: float, own_work: int = 0
) -> float:
    """Zero with an empty queue, and while no pool serves: loading is not waiting."""
    high = ticket.terms.priority is Priority.HIGH
    work, queues_per_s = queue.work_ahead(high, ticket.bulk) - own_work, 0.0
    for pool, device in pools.items():
        if work <= 0 or not pool.token_s:
            continue
        wait_s = alone_s = queue.drain_s(work, high, pool.token_s, now_s)
        for other in device.pools:
            if other.flights and (other is pool or other.queue is not queue):
                wait_s += max(0.0, other.began_s + other.expected_s - now_s)
            if other.queue is not queue and other.serving:
                wait_s += _delay_by(other, alone_s, high, now_s)
        queues_per_s += 1 / wait_s
    return 1 / queues_per_s if queues_per_s else 0.0


def _delay_by(neighbour: Pool, alone_s: float, high: bool, now_s: float) -> float:
    """Among equals turns are fair, so it adds its own queue's time, or as much as ours."""
    queue = neighbour.queue
    urgent_s, all_s = (
        queue.drain_s(queue.work_ahead(only_high, True), True, neighbour.token_s, now_s)
        for only_high in (True, False)
    )
    return min(alone_s, urgent_s) if high else urgent_s + min(alone_s, all_s - urgent_s)


def _too_large(ticket: Ticket, pools: Collection[Pool]) -> dict[int, InferenceError]:
    """The series that none of the pools could run, even alone."""
    if not pools or not _reason(ticket.envelope(), pools):
        return {}
    reasons = {
        index: _reason(fate, pools)
        for index, fate in enumerate(ticket.screened.fates)
        if isinstance(fate, Footprint)
    }
    return {
        index: InvalidRequest(f"Request too large: {reason} Send fewer rows or columns.")
        for index, reason in reasons.items()
        if reason
    }


def _reason(footprint: Footprint, pools: Collection[Pool]) -> str | None:
    reason = None
    for pool in pools:
        if not (pool.pace and (reason := pool.pace.too_large(footprint, pool.working_bytes))):
            return None
    return reason
