"""What a newcomer can expect of its model's pools."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping

from ...api import Footprint, InferenceError, InvalidRequest, Priority
from ..devices.device import Device
from ..pools.pool import Pool
from ..queue.admission import WAIT_MARGIN
from ..tickets.ticket import Ticket


def wait_s(ticket: Ticket, pools: Mapping[Pool, Device], now_s: float, own_work: int = 0) -> float:
    """Zero with an empty queue, and while no pool serves: loading is not waiting."""
    priority, queues_per_s = ticket.options.priority, 0.0
    for pool, device in pools.items():
        backlog = pool.queue.backlog
        if (work := backlog.work(priority, ticket.bulk) - own_work) <= 0:
            return 0.0
        if priority is Priority.LOW:
            # Other calls fill the queue without regard to low ones, so these may use the margin.
            work -= int((1 - WAIT_MARGIN) * backlog.work(Priority.NORMAL, ticket.bulk))
        alone_s = _drain_s(pool, work, priority is Priority.HIGH, now_s)
        total_s = alone_s + pool.step_left_s(now_s)
        for rival in device.rivals_of(pool):
            total_s += _delay_by(rival, alone_s, priority, now_s)
        queues_per_s += 1 / total_s
    return 1 / queues_per_s if queues_per_s else 0.0


def too_large(ticket: Ticket, pools: Collection[Pool]) -> dict[int, InferenceError]:
    """The series that none of the pools could run, even alone."""
    if not pools or not _why_too_large(_envelope(ticket), pools):
        return {}
    return {
        index: InvalidRequest(f"Request too large: {reason} Send fewer rows or columns.")
        for index, verdict in enumerate(ticket.verdicts)
        if isinstance(verdict, Footprint) and (reason := _why_too_large(verdict, pools))
    }


def common_end_s(pools: Collection[Pool], work: int, now_s: float) -> float:
    """If each pool took a share of this work by its speed. Infinite with nothing to divide."""
    speeds = {pool: 1 / pool.size.token_s for pool in pools if pool.size}
    if len(speeds) < 2:
        return math.inf
    in_flight = sum(speed * pool.busy_for_s(now_s) for pool, speed in speeds.items())
    return now_s + (work + in_flight) / sum(speeds.values())


def _drain_s(pool: Pool, work: int, high: bool, now_s: float) -> float:
    assert pool.size
    return pool.queue.backlog.drain_s(work, high, pool.size.token_s, now_s)


def _delay_by(rival: Pool, alone_s: float, priority: Priority, now_s: float) -> float:
    """Its more urgent work goes first. Among equals time is shared, so it adds at most ours."""
    if not rival.serving:
        return 0.0
    backlog = rival.queue.backlog
    urgent = 0 if priority is Priority.HIGH else backlog.work(Priority(priority - 1))
    urgent_s, equal_s = (
        _drain_s(rival, work, True, now_s) for work in (urgent, backlog.work(priority) - urgent)
    )
    return rival.step_left_s(now_s) + urgent_s + min(alone_s, equal_s)


def _envelope(ticket: Ticket) -> Footprint:
    """At least as large as any one series."""
    if not ticket.bulk and isinstance(verdict := ticket.verdicts[0], Footprint):
        return verdict
    footprints = [each for each in ticket.verdicts if isinstance(each, Footprint)]
    largest = max(map(max, {each.passes for each in footprints}))
    return Footprint(None, 1, (largest,), None, max([each.held_bytes for each in footprints]))


def _why_too_large(footprint: Footprint, pools: Collection[Pool]) -> str | None:
    reason = None
    for pool in pools:
        if not (pool.size and (reason := pool.size.too_large(footprint, pool.working_bytes))):
            return None
    return reason
