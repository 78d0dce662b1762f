from __future__ import annotations

import logging
import math
from bisect import bisect_left
from collections.abc import Iterable, Mapping
from operator import attrgetter

from ...api import Capacity, InferenceError, Job, Plan, Policy, Wait
from ...api.errors import describe
from ...scheduler import FifoScheduler, Scheduler

_log = logging.getLogger(__name__)

_FAILURES_IN_A_ROW = 3
_LEAST_WAIT_S = 0.001
_by_age = attrgetter("arrival_s", "id")


class SchedulerFailed(InferenceError):
    def __init__(self, error: Exception, culprit: Job | None) -> None:
        super().__init__(f"The scheduler failed ({describe(error)}).")
        self.culprit = culprit
        """No longer queued. None if the failure could not be traced to a job."""


class Guard:
    """Keeps a user's scheduler at arm's length.

    When it raises or plans nonsense, the job that makes it do so is taken out and a new scheduler
    is given the rest. If it keeps failing, fifo takes over until the queue is empty.
    """

    def __init__(self, kind: type[Scheduler], policy: Policy, model: str) -> None:
        self._kind, self._policy, self._model = kind, policy, model
        self.jobs: dict[int, Job] = {}
        self._failures = 0
        self._rebuild()

    def add(self, job: Job) -> None:
        """Raises SchedulerFailed, leaving the job out."""
        if self._standing_in and not self.jobs:
            self._failures = 0
            self._rebuild()
        try:
            self._scheduler.add(job)
        except Exception as error:
            raise self._failed(error, job) from error
        self.jobs[job.id] = job

    def remove(self, job: Job) -> None:
        if self.jobs.pop(job.id, None):
            try:
                self._scheduler.remove(job)
            except Exception as error:
                self._failed(error, None)

    def plan(self, capacity: Capacity, now_s: float) -> Plan | Wait | None:
        """Raises SchedulerFailed."""
        try:
            decision = _checked(self._scheduler.plan(capacity, now_s), self.jobs, capacity, now_s)
        except Exception as error:
            if culprit := self._culprit(capacity, now_s):
                del self.jobs[culprit.id]
            raise self._failed(error, culprit) from error
        if isinstance(decision, Plan):
            self._failures = 0
            for job in decision.jobs:
                del self.jobs[job.id]
        return decision

    def report(self, plan: Plan, answered: int, now_s: float) -> None:
        try:
            self._scheduler.report(plan, answered, now_s)
        except Exception as error:
            self._failed(error, None)

    def restore_order(self) -> None:
        """After old jobs have come back. A scheduler may know age only by the order of `add`."""
        try:
            for job in self.jobs.values():
                self._scheduler.remove(job)
            _fill(self._scheduler, sorted(self.jobs.values(), key=_by_age))
        except Exception as error:
            self._failed(error, None)

    def _culprit(self, capacity: Capacity, now_s: float) -> Job | None:
        """The oldest job that a new scheduler fails on, when given it and all before it."""
        jobs = sorted(self.jobs.values(), key=_by_age)

        def fails_with(last: int) -> bool:
            try:
                trial = _fill(self._kind(self._policy), jobs[: last + 1])
                _checked(trial.plan(capacity, now_s), self.jobs, capacity, now_s)
            except Exception:
                return True
            return False

        index = bisect_left(range(len(jobs)), True, key=fails_with)
        return jobs[index] if index < len(jobs) else None

    def _failed(self, error: Exception, culprit: Job | None) -> SchedulerFailed:
        _log.error("The scheduler of %s failed and is replaced", self._model, exc_info=error)
        self._failures += 1
        self._rebuild()
        return SchedulerFailed(error, culprit)

    def _rebuild(self) -> None:
        jobs, self._standing_in = sorted(self.jobs.values(), key=_by_age), False
        if self._failures < _FAILURES_IN_A_ROW:
            try:
                self._scheduler = _fill(self._kind(self._policy), jobs)
                return
            except Exception:
                _log.exception("The scheduler of %s cannot be built", self._model)
        _log.error("fifo schedules %s until its queue is empty", self._model)
        self._scheduler, self._standing_in = _fill(FifoScheduler(self._policy), jobs), True


def _fill(scheduler: Scheduler, jobs: Iterable[Job]) -> Scheduler:
    for job in jobs:
        scheduler.add(job)
    return scheduler


def _checked(
    decision: Plan | Wait | None, queued: Mapping[int, Job], capacity: Capacity, now_s: float
) -> Plan | Wait | None:
    if decision is None:
        return None
    if isinstance(decision, Wait):
        if math.isnan(until_s := float(decision.until_s)):
            raise ValueError("a wait must end at a time")
        return Wait(until_s if until_s > now_s else now_s + _LEAST_WAIT_S)
    jobs = decision.jobs
    if not jobs or len(set(jobs)) < len(jobs) or any(queued.get(j.id) is not j for j in jobs):
        raise ValueError("a plan must hold queued jobs, each once")
    if not {job.pool for job in jobs} <= {None, capacity.pool}:
        raise ValueError("a plan holds a job of another pool")
    shared_keys = {job.footprint.key for job in jobs}
    if len(jobs) > 1 and (len(shared_keys) > 1 or None in shared_keys):
        raise ValueError("a plan holds jobs that may not share a batch")
    return decision
