from __future__ import annotations

from collections import OrderedDict, defaultdict
from collections.abc import Iterable, Iterator
from itertools import accumulate
from operator import attrgetter

from ..api import Capacity, Job, Plan, Policy, Priority, Trigger, Wait
from .arrivals import Arrivals
from .base import Scheduler
from .draft import Draft
from .waiting import WaitingRoom

_OVERDUE_TURN = 4
# A job that has used this share of its promised wait leads more often.
_PRESSING_SHARE, _PRESSING_TURN = 0.75, 2
_arrival = attrgetter("arrival_s")


class DynamicScheduler(Scheduler):
    """Batches similar requests within a work budget, and waits only when waiting pays.

    A batch is led by the oldest job of the highest waiting priority; every fourth is led by the
    oldest overdue job of any priority, so nothing starves. Within a priority and a length group,
    order is first in, first out. Started requests join every batch they fit in, and one that does
    not fit takes turns with the newcomers. A free pool waits no longer than the window.
    """

    def __init__(self, policy: Policy) -> None:
        super().__init__(policy)
        self._rooms = [WaitingRoom(priority, policy) for priority in Priority]
        self._started: defaultdict[int, OrderedDict[int, Job]] = defaultdict(OrderedDict)
        self._passed_over: set[int] = set()
        self._arrivals = Arrivals()
        self._batches = 0
        self._running = 0

    def add(self, job: Job) -> None:
        if job.pool is not None:
            self._started[job.pool][job.id] = job
            return
        present = self._running > 0 or any(room.rows for room in self._rooms)
        self._arrivals.arrived(job.arrival_s, present)
        self._rooms[job.priority].add(job)

    def remove(self, job: Job) -> None:
        if job.pool is None:
            self._rooms[job.priority].remove(job)
            return
        del self._started[job.pool][job.id]
        if not self._started[job.pool]:
            del self._started[job.pool]
            self._passed_over.discard(job.pool)

    def plan(self, capacity: Capacity, now_s: float) -> Plan | Wait | None:
        started = list(self._started.get(capacity.pool, {}).values())
        heads = [
            job
            for room in self._rooms
            if (job := room.oldest)
            and (not started or job.footprint.held_bytes <= capacity.free_bytes)
        ]
        if not heads and not started:
            return None
        overdue = self._overdue_leader([*heads, *started], now_s)
        leader = overdue or self._leader(heads, started, capacity.pool)
        draft = Draft(leader, capacity, self.policy.padding_limit)
        for group in self._groups(leader, started, now_s, oldest_first=overdue is not None):
            for job in group:
                if job is not leader and not draft.offer(job):
                    break
        decision = self._decide(draft, heads, started, capacity, now_s)
        if isinstance(decision, Plan):
            self._commit(decision, leader, capacity.pool)
        return decision

    def report(self, plan: Plan, answered: int, now_s: float) -> None:
        self._running = max(0, self._running - len(plan.jobs))
        self._arrivals.answered(answered, now_s)

    def _is_overdue(self, job: Job, now_s: float) -> bool:
        return now_s >= job.arrival_s + self.policy.deadline_s

    def _overdue_leader(self, candidates: list[Job], now_s: float) -> Job | None:
        oldest = min(candidates, key=_arrival)
        pressing = now_s - oldest.arrival_s > _PRESSING_SHARE * self.policy.longest_wait_s
        turn = _PRESSING_TURN if pressing else _OVERDUE_TURN
        its_turn = self._batches % turn == turn - 1
        return oldest if its_turn and self._is_overdue(oldest, now_s) else None

    def _leader(self, heads: list[Job], started: list[Job], pool: int) -> Job:
        newcomers_yield = pool in self._passed_over
        return min(
            [*heads, *started],
            key=lambda job: (job.priority, newcomers_yield and job.pool is None, job.arrival_s),
        )

    def _groups(
        self, leader: Job, started: list[Job], now_s: float, oldest_first: bool
    ) -> Iterator[Iterable[Job]]:
        """Who is offered a place, in order. A group's first refusal ends that group."""
        high, *others = self._rooms
        if oldest_first:
            others.sort(key=lambda room: room.priority != leader.priority)
        for room in high, *others:
            yield from ([job] for job in started if job.priority == room.priority)
            yield from room.groups_for(leader, now_s)

    def _decide(
        self, draft: Draft, heads: list[Job], started: list[Job], capacity: Capacity, now_s: float
    ) -> Plan | Wait:
        policy, jobs = self.policy, draft.jobs
        window_end_s = min(map(_arrival, [*heads, *started])) + policy.window_s
        window_spent = policy.window_s > 0 and now_s >= window_end_s
        if not started and not window_spent and (preferred := self._preferred(jobs)):
            return Plan(tuple(preferred), Trigger.FULL)
        if draft.full:
            return Plan(tuple(jobs), Trigger.FULL)
        if self._is_overdue(jobs[0], now_s):
            return Plan(tuple(jobs), Trigger.DEADLINE)
        if (started and policy.fixed_window) or self._holds_a_full_batch(capacity):
            return Plan(tuple(jobs), Trigger.IDLE)
        patience_s = window_end_s
        if not policy.fixed_window:
            worth_waiting_s = min(policy.window_s, capacity.step_overhead_s)
            patience_s = max(patience_s, self._arrivals.all_back_by(worth_waiting_s))
            patience_s = min(patience_s, self._arrivals.expected_until(worth_waiting_s))
        if now_s < patience_s:
            return Wait(patience_s)
        return Plan(tuple(jobs), Trigger.WINDOW if window_spent else Trigger.IDLE)

    def _holds_a_full_batch(self, capacity: Capacity) -> bool:
        """An idle pool must not wait for one group while other groups have work for it."""
        return (
            sum(room.rows for room in self._rooms) >= capacity.max_rows
            or sum(room.work for room in self._rooms) >= capacity.max_work
        )

    def _preferred(self, jobs: list[Job]) -> list[Job]:
        """The longest prefix of a preferred size, or else one that cannot grow into any."""
        sizes = self.policy.preferred_sizes
        if not sizes:
            return []
        totals = list(accumulate(job.footprint.rows for job in jobs))
        if hits := [count for count, rows in enumerate(totals, 1) if rows in sizes]:
            return jobs[: hits[-1]]
        if totals[-1] > max(sizes):
            return jobs[: max(1, sum(rows < max(sizes) for rows in totals))]
        return []

    def _commit(self, plan: Plan, leader: Job, pool: int) -> None:
        for job in plan.jobs:
            self.remove(job)
        self._batches += 1
        self._running += len(plan.jobs)
        if leader.pool is None and pool in self._started:
            self._passed_over.add(pool)
        else:
            self._passed_over.discard(pool)
