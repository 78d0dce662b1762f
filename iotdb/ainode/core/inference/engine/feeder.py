from __future__ import annotations

from collections.abc import Iterator

from ..api import Capacity, Priority
from .ticket import Part, Ticket

_JOBS_A_STEP = 4


class Feeder:
    """Cuts bulk calls into jobs only as they are needed, one step's worth at a time.

    So the jobs have the size that suits the pool now, and a single call overtakes a fleet under any
    scheduler.
    """

    def __init__(self) -> None:
        self._tickets: list[dict[int, Ticket]] = [{} for _ in Priority]
        self._queued = [[0, 0] for _ in Priority]
        """The work and the rows of the bulk jobs that the scheduler holds."""

    def __bool__(self) -> bool:
        return any(self._tickets)

    @property
    def oldest_s(self) -> float:
        heads = (next(iter(tickets.values())) for tickets in self._tickets if tickets)
        return min((ticket.arrival_s for ticket in heads), default=float("inf"))

    def holds(self, priority: Priority) -> bool:
        return bool(self._tickets[priority])

    def uncut_work(self, down_to: Priority) -> int:
        return sum(t.uncut_work for each in self._tickets[: down_to + 1] for t in each.values())

    def uncut_series_steps(self) -> int:
        tickets = (ticket for each in self._tickets for ticket in each.values())
        return sum(round(t.uncut_work * t.series_steps_per_token) for t in tickets)

    def add(self, ticket: Ticket) -> None:
        self._tickets[ticket.terms.priority][ticket.id] = ticket

    def remove(self, ticket: Ticket) -> None:
        self._tickets[ticket.terms.priority].pop(ticket.id, None)

    def count(self, part: Part, sign: int) -> None:
        """A bulk part has entered or left the scheduler."""
        queued = self._queued[part.ticket.terms.priority]
        queued[0] += sign * part.footprint.work
        queued[1] += sign * part.footprint.rows

    def top_up(self, capacity: Capacity, ranges: bool, now_s: float) -> Iterator[Part]:
        """Each part must be queued, or failed, before the next is taken."""
        for tickets, queued in zip(self._tickets, self._queued, strict=True):
            while tickets and queued[0] < capacity.max_work and queued[1] < capacity.max_rows:
                ticket = next(iter(tickets.values()))
                work = min(capacity.max_work // _JOBS_A_STEP, capacity.max_work - queued[0])
                rows = min(capacity.max_rows // _JOBS_A_STEP, capacity.max_rows - queued[1])
                part = ticket.cut(work, rows * ranges, capacity.free_bytes // _JOBS_A_STEP, now_s)
                if not ticket.uncut:
                    del tickets[ticket.id]
                yield part
