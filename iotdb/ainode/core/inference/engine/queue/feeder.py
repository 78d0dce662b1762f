from __future__ import annotations

from bisect import bisect_right
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate, groupby
from operator import attrgetter, itemgetter
from typing import cast

from ...api import Capacity, Footprint, Job, Priority
from ..tickets.ticket import Ticket

_JOBS_A_STEP = 4
_SETTLED = Footprint(object(), 0, (0,))
"""Stands for a series that needs no model. Its key equals no other."""


@dataclass(slots=True)
class _Queued:
    """The totals of the bulk jobs that the scheduler holds."""

    work: int = 0
    rows: int = 0

    def count(self, footprint: Footprint, sign: int) -> None:
        self.work += sign * footprint.work
        self.rows += sign * footprint.rows


class Feeder:
    """Cuts bulk calls into jobs only as they are needed, one step's worth at a time.

    So the jobs have the size that suits the pool now, and a single call overtakes a fleet under any
    scheduler.
    """

    def __init__(self, takes_ranges: bool) -> None:
        self._takes_ranges = takes_ranges
        # Both have an entry for each priority.
        self._uncut: list[dict[Ticket, _Uncut]] = [{} for _ in Priority]
        self._queued = [_Queued() for _ in Priority]

    def __bool__(self) -> bool:
        return any(self._uncut)

    @property
    def oldest_s(self) -> float:
        return min(next(iter(tickets)).arrival_s for tickets in self._uncut if tickets)

    @property
    def has_jobs_queued(self) -> bool:
        return any(queued.work for queued in self._queued)

    def holds(self, priority: Priority) -> bool:
        return bool(self._uncut[priority])

    def work(self, down_to: Priority) -> int:
        levels = self._uncut[: down_to + 1]
        return sum([uncut.work for tickets in levels for uncut in tickets.values()])

    def series_steps(self) -> int:
        calls = (uncut for tickets in self._uncut for uncut in tickets.values())
        return sum(round(uncut.work * uncut.series_steps_per_token) for uncut in calls)

    def add(self, ticket: Ticket) -> None:
        self._uncut[ticket.options.priority][ticket] = _Uncut(ticket, self._takes_ranges)

    def remove(self, ticket: Ticket) -> None:
        self._uncut[ticket.options.priority].pop(ticket, None)

    def count(self, job: Job, sign: int) -> None:
        """A bulk call's job has entered or left the scheduler."""
        self._queued[job.priority].count(job.footprint, sign)

    def top_up(self, capacity: Capacity, now_s: float) -> Iterator[tuple[Ticket, Job]]:
        """Each job must be queued, or failed, before the next is taken."""
        for tickets, queued in zip(self._uncut, self._queued, strict=True):
            while tickets and queued.work < capacity.max_work and queued.rows < capacity.max_rows:
                ticket, uncut = next(iter(tickets.items()))
                work = min(capacity.max_work // _JOBS_A_STEP, capacity.max_work - queued.work)
                rows = min(capacity.max_rows // _JOBS_A_STEP, capacity.max_rows - queued.rows)
                job = uncut.cut(work, rows, capacity.free_bytes // _JOBS_A_STEP, now_s)
                if not uncut.work:
                    del tickets[ticket]
                yield ticket, job


class _Uncut:
    """The series of one call that are in no job yet."""

    def __init__(self, ticket: Ticket, takes_ranges: bool) -> None:
        self._ticket = ticket
        self._takes_ranges = takes_ranges
        footprints = cast(list[Footprint], ticket.verdicts)
        if ticket.unsettled < len(footprints):
            footprints = [
                verdict if isinstance(verdict, Footprint) else _SETTLED
                for verdict in ticket.verdicts
            ]
        self._footprints = footprints
        self._runs: deque[range] = deque()
        """Each holds consecutive series with one key."""
        stop = 0
        for key, run in groupby(map(attrgetter("key"), footprints)):
            start = stop
            stop += len(list(run))
            if key is not _SETTLED.key:
                self._runs.append(range(start, stop))
        passes = [footprint.passes for footprint in footprints]
        self._running_totals = [
            list(accumulate(map(itemgetter(0), passes), initial=0)),
            list(accumulate([footprint.rows for footprint in footprints], initial=0)),
            list(accumulate([footprint.held_bytes for footprint in footprints], initial=0)),
        ]
        self.work = sum(map(sum, passes))
        self.series_steps_per_token = sum(map(len, passes)) / self.work

    def cut(self, work: int, rows: int, held_bytes: int, now_s: float) -> Job:
        """The next series that fit these amounts, and at least one."""
        run = self._runs.popleft()
        stop = run.start + 1
        if self._takes_ranges and self._footprints[run.start].may_join_range:
            stops = (
                bisect_right(totals, totals[run.start] + most) - 1
                for totals, most in zip(self._running_totals, (work, rows, held_bytes), strict=True)
            )
            stop = max(stop, min(run.stop, *stops))
        if stop < run.stop:
            self._runs.appendleft(range(stop, run.stop))
        job = self._ticket.new_job(run.start, stop, now_s)
        self.work = self.work - job.footprint.total_work if self._runs else 0
        return job
