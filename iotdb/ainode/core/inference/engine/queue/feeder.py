from __future__ import annotations

from bisect import bisect_right
from collections import deque
from collections.abc import Iterator
from itertools import accumulate, groupby
from operator import itemgetter
from typing import cast

from ...api import Capacity, Footprint, Job, Priority
from ..tickets.ticket import Ticket

_JOBS_A_STEP = 4
_NOTHING = Footprint(None, 0, (0,))


class Feeder:
    """Cuts bulk calls into jobs only as they are needed, one step's worth at a time.

    So the jobs have the size that suits the pool now, and a single call overtakes a fleet under any
    scheduler.
    """

    def __init__(self, takes_ranges: bool) -> None:
        self._takes_ranges = takes_ranges
        self._uncut: list[dict[Ticket, _Uncut]] = [{} for _ in Priority]
        self._queued = [[0, 0] for _ in Priority]
        """The work and the rows of the bulk jobs that the scheduler holds."""

    def __bool__(self) -> bool:
        return any(self._uncut)

    @property
    def oldest_s(self) -> float:
        return min(next(iter(tickets)).arrival_s for tickets in self._uncut if tickets)

    @property
    def has_jobs_queued(self) -> bool:
        return any(work for work, _ in self._queued)

    def holds(self, priority: Priority) -> bool:
        return bool(self._uncut[priority])

    def work(self, down_to: Priority) -> int:
        return sum([each.work for own in self._uncut[: down_to + 1] for each in own.values()])

    def series_steps(self) -> int:
        uncut = (each for own in self._uncut for each in own.values())
        return sum(round(each.work * each.series_steps_per_token) for each in uncut)

    def add(self, ticket: Ticket) -> None:
        self._uncut[ticket.options.priority][ticket] = _Uncut(ticket)

    def remove(self, ticket: Ticket) -> None:
        self._uncut[ticket.options.priority].pop(ticket, None)

    def count(self, job: Job, sign: int) -> None:
        """A bulk call's job has entered or left the scheduler."""
        queued = self._queued[job.priority]
        queued[0] += sign * job.footprint.work
        queued[1] += sign * job.footprint.rows

    def top_up(self, capacity: Capacity, now_s: float) -> Iterator[tuple[Ticket, Job]]:
        """Each job must be queued, or failed, before the next is taken."""
        for own, queued in zip(self._uncut, self._queued, strict=True):
            while own and queued[0] < capacity.max_work and queued[1] < capacity.max_rows:
                ticket, uncut = next(iter(own.items()))
                work = min(capacity.max_work // _JOBS_A_STEP, capacity.max_work - queued[0])
                rows = min(capacity.max_rows // _JOBS_A_STEP, capacity.max_rows - queued[1])
                held_bytes = capacity.free_bytes // _JOBS_A_STEP
                job = uncut.cut(work, rows if self._takes_ranges else 0, held_bytes, now_s)
                if not uncut.work:
                    del own[ticket]
                yield ticket, job


class _Uncut:
    """The series of one call that are in no job yet."""

    def __init__(self, ticket: Ticket) -> None:
        self._ticket, self._runs = ticket, deque[range]()
        sized, stop = cast(list[Footprint], ticket.verdicts.copy()), 0
        for kind, run in groupby(map(type, ticket.verdicts)):
            start, stop = stop, stop + len(list(run))
            if issubclass(kind, Footprint):
                self._runs.append(range(start, stop))
            else:
                sized[start:stop] = [_NOTHING] * (stop - start)
        passes = [each.passes for each in sized]
        self._totals = [
            list(accumulate(map(itemgetter(0), passes), initial=0)),
            list(accumulate([each.rows for each in sized], initial=0)),
            list(accumulate([each.held_bytes for each in sized], initial=0)),
        ]
        self.work = sum(map(sum, passes))
        self.series_steps_per_token = sum(map(len, passes)) / self.work

    def cut(self, work: int, rows: int, held_bytes: int, now_s: float) -> Job:
        """The next series that fit these amounts, and at least one."""
        run = self._runs.popleft()
        stops = (
            bisect_right(totals, totals[run.start] + most) - 1
            for totals, most in zip(self._totals, (work, rows, held_bytes), strict=True)
        )
        stop = max(run.start + 1, min(run.stop, *stops))
        if stop < run.stop:
            self._runs.appendleft(range(stop, run.stop))
        job = self._ticket.new_job(run.start, stop, now_s)
        self.work = self.work - job.footprint.total_work if self._runs else 0
        return job
