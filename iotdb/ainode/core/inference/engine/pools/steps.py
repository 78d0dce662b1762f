"""A step's way to a pool and back."""

from __future__ import annotations

import logging
from collections import defaultdict, deque
from dataclasses import dataclass

from ...api import Capacity, Footprint, Job, Plan, Priority, Trigger, Wait
from ...api.batch import Batch, Params
from ...api.events import BatchRan, Listener
from ...api.plan import padding_tokens
from ...worker import messages
from ..queue.backlog import Speed
from ..queue.queue import ModelQueue
from .step_size import StepSize
from .supervisor import Supervisor

_log = logging.getLogger(__name__)

# A second step in flight pays once the node's turn-round idles the device for this share of a step.
_IDLE_SHARE = 0.03
_ROUND_STEPS = 4
# Under light load nothing is gained, and what is sent ahead can no longer batch or move elsewhere.
_LEAST_SERIES_TO_SEND_AHEAD = 8


@dataclass(frozen=True, slots=True)
class _Sent:
    plan: Plan
    series: int
    fleet_series: int
    work: int
    full_work: int
    """The most work that the pool would have taken."""
    backlogged: bool
    """Whether it left other requests in the queue."""
    pool_was_idle: bool


class Steps:
    """One pool's steps in flight, and the jobs whose state it keeps between steps."""

    def __init__(
        self, queue: ModelQueue, process: Supervisor, device: str, notify: Listener
    ) -> None:
        self._queue = queue
        self._process = process
        self._device = device
        self._notify = notify
        self.in_flight: deque[_Sent] = deque()
        self._held: dict[int, Job] = {}
        self._turn_round_s = 0.0

    def send(
        self, capacity: Capacity, full_work: int, threads: int, now_s: float
    ) -> Plan | Wait | None:
        queue = self._queue
        if not isinstance(plan := queue.plan(capacity, now_s), Plan):
            return plan
        batches = {job: queue.owners[job].batch_of(job) for job in plan.jobs}
        self._process.send(self._command(batches, full_work, threads))
        series = sum(map(len, batches.values()))
        work = sum([job.footprint.passes[0] for job in plan.jobs])
        backlogged = queue.backlog.best_priority is not None
        fleet_series = sum([len(batches[job]) for job in plan.jobs if queue.owners[job].call.paced])
        sent = _Sent(
            plan=plan,
            series=series,
            fleet_series=fleet_series,
            work=work,
            full_work=full_work,
            backlogged=backlogged,
            pool_was_idle=not self.in_flight,
        )
        self.in_flight.append(sent)
        return plan

    def receive(self, report: messages.Stepped, pool: int, size: StepSize, now_s: float) -> None:
        sent = self.in_flight.popleft()
        owners = self._queue.owners
        self._learn(sent, report, size, now_s)
        for ticket in {owners[job] for job in sent.plan.jobs if job in owners}:
            ticket.ran(self._device, report.seconds)
        self._held |= self._queue.settle(sent.plan, report.unpack(), pool, now_s)

    def _command(self, batches: dict[Job, Batch], max_work: int, threads: int) -> messages.Step:
        """Series travel once, in one array for each set of parameters. Then a job is its id."""
        new: defaultdict[Params, dict[int, Batch]] = defaultdict(dict)
        for job, batch in batches.items():
            if not self._held.pop(job.id, None):
                new[batch.params][job.id] = batch
        joined = []
        for jobs in new.values():
            counts = {job_id: len(batch) for job_id, batch in jobs.items()}
            joined.append((Batch.concat(list(jobs.values())), counts))
        return messages.Step([job.id for job in batches], joined, max_work, threads)

    def jobs(self) -> list[Job]:
        """Return the wanted jobs that the pool runs or holds state for. Safe from any thread."""
        running = [job for sent in list(self.in_flight) for job in sent.plan.jobs]
        return [job for job in (*self._held.copy().values(), *running) if job in self._queue.owners]

    @property
    def held_bytes(self) -> int:
        running = [job for sent in self.in_flight for job in sent.plan.jobs]
        return sum([job.footprint.held_bytes for job in (*self._held.values(), *running)])

    @property
    def are_abandoned(self) -> bool:
        wanted = self._queue.owners.keys()
        if not self.in_flight:
            return False
        return all(wanted.isdisjoint(sent.plan.jobs) for sent in self.in_flight)

    def wants_second(self, size: StepSize) -> bool:
        """Whether the device would otherwise idle, and enough is queued not to thin the batches."""
        if (
            len(self.in_flight) != 1
            or (sent := self.in_flight[0]).series < _LEAST_SERIES_TO_SEND_AHEAD
        ):
            return False
        queued = self._queue.backlog.work()
        if sent.plan.trigger is Trigger.FULL and queued >= sent.work:
            return self._turn_round_s > _IDLE_SHARE * self._process.expected_s
        # A step that is not full might have been shared, so it must also repay its overhead.
        return self._turn_round_s > size.cost.overhead_s and queued >= sent.work / 2

    def release_unwanted(self) -> None:
        unwanted = [job_id for job_id, job in self._held.items() if job not in self._queue.owners]
        if unwanted:
            for job_id in unwanted:
                del self._held[job_id]
            self._process.send(messages.Release(unwanted))

    def interrupted(self, now_s: float) -> None:
        plan = self.in_flight.popleft().plan
        self._held |= {job.id: job for job in plan.jobs}
        self._queue.restart([], [plan], now_s)

    def start_over(self, now_s: float) -> None:
        """Queue its jobs again, since the process is gone with all their state."""
        jobs = self.jobs()
        plans = [sent.plan for sent in self.in_flight]
        self.in_flight.clear()
        self._held.clear()
        self._queue.restart(jobs, plans, now_s)

    def _learn(self, sent: _Sent, report: messages.Stepped, size: StepSize, now_s: float) -> None:
        jobs = sent.plan.jobs
        seconds = report.seconds
        taken_s = now_s - self._process.began_s
        done = [
            max(1, job.footprint.total_work - outcome.total_work)
            if isinstance(outcome, Footprint)
            else sum(job.footprint.passes)
            for job, outcome in zip(jobs, report.outcomes, strict=True)
        ]
        useful = sum(done)
        padded = padding_tokens([job.footprint for job in jobs])
        name = self._queue.name
        series = sent.series
        if report.out_of_memory and series > 1:
            cap = size.ran_out_of_memory(useful + padded)
            message = "%s on %s ran out of memory; its cap is now %d tokens"
            _log.warning(message, name, self._device, cap)
        elif not report.splits and not isinstance(report.outcomes[0], messages.Failure):
            size.observe(useful + padded, seconds, report.contended, now_s)
            if sent.pool_was_idle:
                self._turn_round_s += (taken_s - seconds - self._turn_round_s) / _ROUND_STEPS
            if sent.backlogged:
                high = [
                    work
                    for work, job in zip(done, jobs, strict=True)
                    if job.priority is Priority.HIGH
                ]
                taken_s = max(taken_s, seconds)
                overhead_s = taken_s - max(0.0, seconds - size.cost.overhead_s)
                speed = Speed(taken_s / useful, overhead_s / useful, series / useful)
                self._queue.backlog.observe(useful, high, speed, now_s)
        self._notify(
            BatchRan(
                name,
                self._device,
                sent.plan.trigger,
                series,
                useful,
                padded,
                seconds,
                report.splits,
                fleet_series=sent.fleet_series,
                max_tokens=sent.full_work,
            )
        )
