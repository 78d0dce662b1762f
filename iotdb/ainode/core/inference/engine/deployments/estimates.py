"""Predictions over all of a model's pools: a call's wait, whether it fits, and a fleet's end.

With a limit on the queue's length alone, an overloaded node would admit calls that then time out.
The predicted wait lets it refuse them at once. The common end keeps a slow device from taking the
last large share of a fleet.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping

from ...api import Footprint, InferenceError, InvalidRequest, Priority
from ..devices.device import Device
from ..pools.pool import Pool
from ..queue.admission import WAIT_MARGIN
from ..tickets.ticket import Ticket


def predict_wait_s(
    ticket: Ticket, pools: Mapping[Pool, Device], now_s: float, ticket_work: int = 0
) -> float:
    """Predict how long the ticket would queue. It is zero while no pool serves yet.

    If the ticket is already queued, `ticket_work` is its own part of the backlog.
    """
    priority = ticket.options.priority
    queues_per_s = 0.0
    for pool, device in pools.items():
        backlog = pool.queue.backlog
        work = backlog.work(priority, ticket.is_bulk) - ticket_work
        if work <= 0:
            return 0.0
        if priority is Priority.LOW:
            # More urgent calls may fill the queue up to `WAIT_MARGIN` by themselves. Their work is
            # discounted, so that a call of low priority can still use the rest of the longest wait.
            work -= int((1 - WAIT_MARGIN) * backlog.work(Priority.NORMAL, ticket.is_bulk))
        alone_s = _drain_s(pool, work, priority is Priority.HIGH, now_s)
        total_s = alone_s + pool.step_left_s(now_s)
        for rival in device.rivals_of(pool):
            total_s += _delay_by(rival, alone_s, priority, now_s)
        # The pools drain the queue together, so their rates add up.
        queues_per_s += 1 / total_s
    return 1 / queues_per_s if queues_per_s else 0.0


def too_large_series(ticket: Ticket, pools: Collection[Pool]) -> dict[int, InferenceError]:
    """Return an error for each series that none of the pools could run, even alone, by index."""
    if not pools or not _why_too_large(_largest_footprint(ticket), pools):
        return {}
    errors: dict[int, InferenceError] = {}
    for index, verdict in enumerate(ticket.verdicts):
        if isinstance(verdict, Footprint) and (reason := _why_too_large(verdict, pools)):
            message = f"Request too large: {reason} Send fewer rows or columns."
            errors[index] = InvalidRequest(message)
    return errors


def common_end_s(pools: Collection[Pool], work: int, now_s: float) -> float:
    """Return when the pools would finish this work if they shared it by their speeds.

    With fewer than two pools there is nothing to share, and the result is infinity.
    """
    speeds = {pool: 1 / pool.step_size.token_s for pool in pools if pool.step_size}
    if len(speeds) < 2:
        return math.inf
    work_in_flight = sum(speed * pool.busy_for_s(now_s) for pool, speed in speeds.items())
    return now_s + (work + work_in_flight) / sum(speeds.values())


def _drain_s(pool: Pool, work: int, is_high_priority: bool, now_s: float) -> float:
    assert pool.step_size
    return pool.queue.backlog.drain_s(work, is_high_priority, pool.step_size.token_s, now_s)


def _delay_by(rival: Pool, alone_s: float, priority: Priority, now_s: float) -> float:
    """Predict the delay by another model's pool on the same device.

    Its more urgent work goes first. Equal priorities share the time, so they at most double ours.
    """
    if not rival.serving:
        return 0.0
    backlog = rival.queue.backlog
    urgent_work = 0 if priority is Priority.HIGH else backlog.work(Priority(priority - 1))
    urgent_s = _drain_s(rival, urgent_work, True, now_s)
    equal_s = _drain_s(rival, backlog.work(priority) - urgent_work, True, now_s)
    return rival.step_left_s(now_s) + urgent_s + min(alone_s, equal_s)


def _largest_footprint(ticket: Ticket) -> Footprint:
    """Return a footprint that is at least as large as that of any one series."""
    if not ticket.is_bulk and isinstance(verdict := ticket.verdicts[0], Footprint):
        return verdict
    # Series of one shape share one footprint object. Finding those by `id` is faster than hashing.
    distinct = dict(zip(map(id, ticket.verdicts), ticket.verdicts, strict=True)).values()
    footprints = [verdict for verdict in distinct if isinstance(verdict, Footprint)]
    largest = max([max(footprint.passes) for footprint in footprints])
    held_bytes = max([footprint.held_bytes for footprint in footprints])
    return Footprint(key=None, rows=1, passes=(largest,), held_bytes=held_bytes)


def _why_too_large(footprint: Footprint, pools: Collection[Pool]) -> str | None:
    """Return why the last pool could not run this, or None if any pool could."""
    reason = None
    for pool in pools:
        reason = (
            pool.step_size.why_too_large(footprint, pool.working_bytes) if pool.step_size else None
        )
        if not reason:
            return None
    return reason
