from __future__ import annotations

import logging
from dataclasses import replace

from ..api import (
    Capacity,
    Footprint,
    InferenceError,
    Job,
    ModelFacts,
    Plan,
    Priority,
    Request,
    Wait,
)
from ..api.errors import describe
from ..batching.models.classic import ClassicFacts
from ..batching.registry import Strategy, find_batcher, ladder
from ..scheduler import FifoScheduler, Scheduler
from ..scheduler.registry import find_scheduler
from ..tuning import keys
from ..tuning.settings import Settings
from .backlog import Backlog
from .messages import ModelSpec
from .pool import Pool
from .ticket import Ticket

_log = logging.getLogger(__name__)

SHARED = "sktime"


class SchedulerFailed(InferenceError):
    pass


def service_name(spec: ModelSpec) -> str:
    """The classic models share one queue and one set of workers."""
    return SHARED if isinstance(spec.readings[0], ClassicFacts) else spec.model_id


class Service:
    """One model's open requests, its scheduler and its pools.

    A user's scheduler is kept at arm's length: when it raises or plans nonsense, it is replaced
    by a new one that is given the queue again.
    """

    def __init__(self, spec: ModelSpec, settings: Settings) -> None:
        self.spec = spec
        self.name = service_name(spec)
        self.shared = isinstance(spec.readings[0], ClassicFacts)
        self.strategies = tuple(ladder(spec.readings, settings[keys.BATCHER]))
        """Those still in the running. The first is in force."""
        self.checked_on: set[str] = set()
        self.tickets: dict[int, Ticket] = {}
        self.pools: list[Pool] = []
        self.loaded: set[tuple[str, str]] = set()
        """(model id, device) for each LOAD MODEL in force."""
        self.load_failure: tuple[float, str] | None = None
        self.backlog = Backlog()
        self.queued = 0
        self._settings = settings
        self._scheduler = self._new_scheduler()

    @property
    def strategy(self) -> Strategy:
        return self.strategies[0]

    @property
    def facts(self) -> ModelFacts:
        return self.strategy.facts

    def footprint(self, request: Request) -> Footprint:
        try:
            footprint = find_batcher(self.strategy.batcher).footprint(self.facts, request)
            hash(footprint.key)
            if footprint.rows < 1 or min(footprint.passes) < 1:
                raise ValueError("a footprint needs at least one row and one token")
        except Exception as error:
            _log.exception("The batcher of %s failed", self.name)
            raise InferenceError(f"The batcher failed ({describe(error)}).") from error
        return footprint

    def enqueue(self, ticket: Ticket, since_s: float) -> None:
        """Raises SchedulerFailed, leaving the ticket out of the queue."""
        # After a pool's death its requests run alone, to find the one that caused it.
        footprint = replace(ticket.footprint, key=None) if ticket.pool_deaths else ticket.footprint
        pool = ticket.pool.id if ticket.pool else None
        job = Job(ticket.id, since_s, footprint, ticket.terms.priority, pool)
        try:
            self._scheduler.add(job)
        except Exception as error:
            raise self._scheduler_failed(error) from error
        ticket.job = job
        self._count(job, +1)

    def dequeue(self, ticket: Ticket) -> None:
        job, ticket.job = ticket.job, None
        if job is None:
            return
        self._count(job, -1)
        try:
            self._scheduler.remove(job)
        except Exception as error:
            self._scheduler_failed(error)

    def plan(self, capacity: Capacity, now_s: float) -> Plan | Wait | None:
        """Raises SchedulerFailed, leaving the queue as it was."""
        try:
            decision = self._scheduler.plan(capacity, now_s)
            if isinstance(decision, Wait):
                return Wait(float(decision.until_s))
            if decision is None:
                return None
            self._check(decision, capacity)
        except Exception as error:
            raise self._scheduler_failed(error) from error
        for job in decision.jobs:
            self.tickets[job.id].job = None
            self._count(job, -1)
        return decision

    def report(self, plan: Plan, answered: int, now_s: float) -> None:
        try:
            self._scheduler.report(plan, answered, now_s)
        except Exception as error:
            self._scheduler_failed(error)

    def adopt(self, strategy: int) -> list[Ticket]:
        """Fall back to a later strategy. Returns the requests that must be queued again."""
        waiting = list(self.tickets.values())
        for ticket in waiting:
            self.dequeue(ticket)
        self.strategies = self.strategies[strategy:]
        self.checked_on.clear()
        self._rebuild_scheduler()
        return waiting

    def _count(self, job: Job, sign: int) -> None:
        self.queued += sign
        self.backlog.change(sign * job.footprint.total_work, job.priority is Priority.HIGH)

    def _check(self, plan: Plan, capacity: Capacity) -> None:
        jobs = plan.jobs
        queued = all((t := self.tickets.get(job.id)) and t.job is job for job in jobs)
        if not jobs or not queued or len(set(jobs)) < len(jobs):
            raise ValueError("a plan must hold queued jobs, each once")
        if any(job.pool not in (None, capacity.pool) for job in jobs):
            raise ValueError("a plan holds a job of another pool")
        shared_keys = {job.footprint.key for job in jobs}
        if len(jobs) > 1 and (len(shared_keys) > 1 or None in shared_keys):
            raise ValueError("a plan holds jobs that may not share a batch")

    def _scheduler_failed(self, error: Exception) -> SchedulerFailed:
        _log.error("The scheduler of %s failed and is replaced", self.name, exc_info=error)
        self._rebuild_scheduler()
        return SchedulerFailed(f"The scheduler failed ({describe(error)}).")

    def _rebuild_scheduler(self) -> None:
        jobs = [ticket.job for ticket in self.tickets.values() if ticket.job]
        self._scheduler = self._new_scheduler(jobs)

    def _new_scheduler(self, jobs: list[Job] | None = None) -> Scheduler:
        policy = self._settings.policy(self.facts.patch_points)
        try:
            return _filled(find_scheduler(self._settings[keys.SCHEDULER])(policy), jobs or [])
        except Exception:
            _log.exception("The scheduler of %s cannot be built; fifo takes over", self.name)
            return _filled(FifoScheduler(policy), jobs or [])


def _filled(scheduler: Scheduler, jobs: list[Job]) -> Scheduler:
    for job in jobs:
        scheduler.add(job)
    return scheduler
