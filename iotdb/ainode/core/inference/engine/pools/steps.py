"""Sends steps to a pool, and handles their results."""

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

# Send a second step ahead if the round trip to the node exceeds this share of a step's time.
_IDLE_SHARE = 0.03
# The round trip's time is a moving average over about this many steps.
_ROUND_TRIP_SMOOTHING = 4
# Send a step ahead only behind one of at least this many series. Under light load, sending ahead
# gains nothing, and what is sent can no longer join a batch or move to another pool.
_MIN_SERIES_TO_SEND_AHEAD = 8


@dataclass(frozen=True, slots=True)
class _SentStep:
    """A step that a pool has been sent, and has not yet answered."""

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
        self.in_flight: deque[_SentStep] = deque()
        self._held_jobs: dict[int, Job] = {}
        self._round_trip_s = 0.0

    def send(
        self, capacity: Capacity, full_work: int, threads: int, now_s: float
    ) -> Plan | Wait | None:
        """Ask the queue for a plan, and send it to the pool. Return the scheduler's decision.

        `full_work` is the pool's own limit, which `capacity` may lower to divide a fleet among
        pools.
        """
        queue = self._queue
        plan = queue.plan(capacity, now_s)
        if not isinstance(plan, Plan):
            return plan
        batches = {job: queue.ticket_by_job[job].batch_of(job) for job in plan.jobs}
        self._process.send(self._build_command(batches, full_work, threads))
        series = sum(map(len, batches.values()))
        work = sum([job.footprint.passes[0] for job in plan.jobs])
        backlogged = queue.backlog.best_priority is not None
        fleet_series = sum(
            [len(batches[job]) for job in plan.jobs if queue.ticket_by_job[job].call.from_fleet]
        )
        sent = _SentStep(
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
        """Handle the result of the oldest step in flight, and pass its outcomes to the queue."""
        sent = self.in_flight.popleft()
        self._record(sent, report, size, now_s)
        ticket_by_job = self._queue.ticket_by_job
        for ticket in {ticket_by_job[job] for job in sent.plan.jobs if job in ticket_by_job}:
            ticket.record_step(self._device, report.seconds)
        self._held_jobs |= self._queue.settle(sent.plan, report.unpack(), pool, now_s)

    def _build_command(
        self, batches: dict[Job, Batch], max_work: int, threads: int
    ) -> messages.Step:
        """Build the message for a step.

        A job's series are sent only for its first step, in one array for each set of parameters.
        After that, its id is enough.
        """
        new_by_params: defaultdict[Params, dict[int, Batch]] = defaultdict(dict)
        for job, batch in batches.items():
            if not self._held_jobs.pop(job.id, None):
                new_by_params[batch.params][job.id] = batch
        joined = []
        for batches_by_id in new_by_params.values():
            counts = {job_id: len(batch) for job_id, batch in batches_by_id.items()}
            joined.append((Batch.concat(list(batches_by_id.values())), counts))
        return messages.Step([job.id for job in batches], joined, max_work, threads)

    def jobs(self) -> list[Job]:
        """Return the wanted jobs that the pool runs or holds state for. Safe from any thread."""
        running = [job for sent in list(self.in_flight) for job in sent.plan.jobs]
        return [
            job
            for job in (*self._held_jobs.copy().values(), *running)
            if job in self._queue.ticket_by_job
        ]

    @property
    def held_bytes(self) -> int:
        """The memory that the pool keeps, or is about to keep, for its jobs between steps."""
        running = [job for sent in self.in_flight for job in sent.plan.jobs]
        return sum([job.footprint.held_bytes for job in (*self._held_jobs.values(), *running)])

    @property
    def are_abandoned(self) -> bool:
        """Whether steps are in flight, and no caller waits for any of them."""
        if not self.in_flight:
            return False
        wanted_jobs = self._queue.ticket_by_job.keys()
        return all(wanted_jobs.isdisjoint(sent.plan.jobs) for sent in self.in_flight)

    def wants_second_step(self, size: StepSize) -> bool:
        """Return whether to send a second step while one is running.

        That pays if the device would otherwise idle, and enough is queued to keep batches large.
        """
        if len(self.in_flight) != 1:
            return False
        running = self.in_flight[0]
        if running.series < _MIN_SERIES_TO_SEND_AHEAD:
            return False
        queued_work = self._queue.backlog.work()
        if running.plan.trigger is Trigger.FULL and queued_work >= running.work:
            return self._round_trip_s > _IDLE_SHARE * self._process.expected_s
        # A step that is not full could have grown by waiting, so it must also repay its overhead.
        return self._round_trip_s > size.cost.overhead_s and queued_work >= running.work / 2

    def release_unwanted(self) -> None:
        """Tell the pool to drop the state of the jobs whose callers have gone."""
        unwanted = [
            job_id
            for job_id, job in self._held_jobs.items()
            if job not in self._queue.ticket_by_job
        ]
        if unwanted:
            for job_id in unwanted:
                del self._held_jobs[job_id]
            self._process.send(messages.Release(unwanted))

    def handle_interrupted(self, now_s: float) -> None:
        """Handle a step that the pool gave up. Its jobs count as held until they are released."""
        plan = self.in_flight.popleft().plan
        self._held_jobs |= {job.id: job for job in plan.jobs}
        self._queue.restart([], [plan], now_s)

    def start_over(self, now_s: float) -> None:
        """Queue the pool's jobs again, since its process is gone with all their state."""
        jobs = self.jobs()
        plans = [sent.plan for sent in self.in_flight]
        self.in_flight.clear()
        self._held_jobs.clear()
        self._queue.restart(jobs, plans, now_s)

    def _record(
        self, sent: _SentStep, report: messages.Stepped, size: StepSize, now_s: float
    ) -> None:
        """Update the estimates of speed and memory from a step, and report it to the metrics."""
        jobs = sent.plan.jobs
        work_by_job = [
            max(1, job.footprint.total_work - outcome.total_work)
            if isinstance(outcome, Footprint)
            else sum(job.footprint.passes)
            for job, outcome in zip(jobs, report.outcomes, strict=True)
        ]
        useful_work = sum(work_by_job)
        padding = padding_tokens([job.footprint for job in jobs])
        if report.out_of_memory and sent.series > 1:
            cap = size.ran_out_of_memory(useful_work + padding)
            message = "%s on %s ran out of memory; its cap is now %d tokens"
            _log.warning(message, self._queue.name, self._device, cap)
        elif not report.splits and not isinstance(report.outcomes[0], messages.Failure):
            # Only a step that ran once and succeeded shows the true speed.
            size.observe(useful_work + padding, report.seconds, report.contended, now_s)
            elapsed_s = now_s - self._process.began_s
            if sent.pool_was_idle:
                round_trip_s = elapsed_s - report.seconds
                self._round_trip_s += (round_trip_s - self._round_trip_s) / _ROUND_TRIP_SMOOTHING
            if sent.backlogged:
                variable_s = max(0.0, report.seconds - size.cost.overhead_s)
                total_s = max(elapsed_s, report.seconds)
                self._record_drain_speed(sent, work_by_job, total_s, variable_s, now_s)
        self._notify(
            BatchRan(
                self._queue.name,
                self._device,
                sent.plan.trigger,
                sent.series,
                useful_work,
                padding,
                report.seconds,
                report.splits,
                fleet_series=sent.fleet_series,
                max_tokens=sent.full_work,
            )
        )

    def _record_drain_speed(
        self,
        sent: _SentStep,
        work_by_job: list[int],
        total_s: float,
        variable_s: float,
        now_s: float,
    ) -> None:
        """Tell the backlog how fast a step ran. `variable_s` is the time that grows with work."""
        work = sum(work_by_job)
        high_works = [
            job_work
            for job_work, job in zip(work_by_job, sent.plan.jobs, strict=True)
            if job.priority is Priority.HIGH
        ]
        overhead_s = total_s - variable_s
        speed = Speed(total_s / work, overhead_s / work, sent.series / work)
        self._queue.backlog.observe(work, high_works, speed, now_s)
