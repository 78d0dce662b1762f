"""One model's queue, which follows each ticket's jobs from admission to the reply."""

from __future__ import annotations

import heapq
import math
from collections.abc import Iterable, Sequence

from ...api import Capacity, Footprint, InferenceError, Job, Plan, Priority, Wait
from ...api.errors import TimedOut
from ...api.events import DeadlinesMissed, Listener
from ...scheduler import find_scheduler
from ...tuning import keys
from ...tuning.settings import Settings
from ...worker.messages import Failure, Outcome
from ..tickets.intake import Intake, error_for
from ..tickets.outbox import Outbox
from ..tickets.ticket import Ticket
from .admission import Admission
from .backlog import Backlog
from .feeder import Feeder
from .guard import SchedulerGuard


class ModelQueue:
    """One model's open tickets, and their jobs. It knows its pools only by their ids.

    A ticket gets its reply as it leaves `tickets`, which it can do only once. A job that is not in
    `ticket_by_job` is no longer wanted, and its outcome is discarded.
    """

    def __init__(
        self, name: str, intake: Intake, settings: Settings, outbox: Outbox, notify: Listener
    ) -> None:
        self.name = name
        self._settings = settings
        self._outbox = outbox
        self._notify = notify
        self._deadline_s = settings.deadline_s
        self.tickets: dict[int, Ticket] = {}
        self.admission = Admission(settings)
        self.last_high_arrival_s = -math.inf
        """When the last call of high priority arrived."""
        self._expiries: list[tuple[float, int]] = []
        """A heap of (timeout, ticket id). Entries of closed tickets are dropped when reached."""
        self.reset(intake)

    def reset(self, intake: Intake) -> None:
        """Switch to this intake's strategy and a new scheduler. Every ticket starts again."""
        self.intake = intake
        self._feeder = Feeder(intake.takes_ranges)
        self.ticket_by_job: dict[Job, Ticket] = {}
        self.backlog = Backlog(self._feeder)
        policy = self._settings.policy(intake.facts.patch_points)
        self._scheduler = SchedulerGuard(
            find_scheduler(self._settings[keys.SCHEDULER]), policy, self.name
        )
        for ticket in list(self.tickets.values()):
            try:
                intake.screen(ticket)
            except Exception as error:
                self.close(ticket, error_for(self.name, error))
            else:
                self._queue_ticket(ticket)

    @property
    def next_expiry_s(self) -> float:
        """The time of the next timeout, or infinity."""
        return self._expiries[0][0] if self._expiries else math.inf

    def owes_a_late_reply(self, now_s: float) -> bool:
        """Return whether work is queued, and a call is older than the deadline, started or not."""
        if self.backlog.best_priority is None:
            return False
        oldest = next(iter(self.tickets.values()))
        return now_s >= oldest.arrival_s + self._deadline_s

    def is_overdue(self, now_s: float) -> bool:
        """Return whether some series has not started within the deadline."""
        oldest_s = self._feeder.oldest_s if self._feeder else math.inf
        if waiting := self.admission.waiting:
            oldest_s = min(oldest_s, next(iter(waiting)).arrival_s)
        return now_s >= oldest_s + self._deadline_s

    def open(self, ticket: Ticket, wait_s: float) -> None:
        """Queue a ticket that was admitted, and refuse the low-priority calls that it displaces."""
        while displaced := self.admission.displaced_by(ticket, wait_s):
            self.close(*displaced)
        self.tickets[ticket.id] = ticket
        self.admission.enter(ticket)
        began_s = ticket.arrival_s if ticket.call.began_s is None else ticket.call.began_s
        heapq.heappush(self._expiries, (began_s + ticket.options.timeout_s, ticket.id))
        if ticket.options.priority is Priority.HIGH:
            self.last_high_arrival_s = ticket.arrival_s
        self._queue_ticket(ticket)

    def close(self, ticket: Ticket, error: InferenceError | None = None) -> None:
        """Reply to the ticket with this error, or else with its answer."""
        if ticket.id in self.tickets:
            self._outbox.put(ticket, error or ticket.answer())
            del self.tickets[ticket.id]
            self.admission.leave(ticket)
            if error:
                self._withdraw_jobs(ticket)

    def close_all(self, error: InferenceError) -> None:
        """Fail every ticket. The jobs are not read, as an exception may have left them broken."""
        for ticket in self.tickets.values():
            self._outbox.put(ticket, error)
        self.tickets = {}
        self.admission = Admission(self._settings)
        self.reset(self.intake)

    def expire(self, now_s: float, has_serving_pool: bool) -> None:
        """Fail the tickets whose timeout has passed."""
        while self._expiries:
            due_s, ticket_id = self._expiries[0]
            if ticket := self.tickets.get(ticket_id):
                if due_s > now_s:
                    return
                self._time_out(ticket, has_serving_pool, now_s)
            heapq.heappop(self._expiries)

    def plan(self, capacity: Capacity, now_s: float) -> Plan | Wait | None:
        """Ask the scheduler for the pool's next step, and mark that step's jobs as started."""
        if self._feeder:
            for ticket, job in self._feeder.top_up(capacity, now_s):
                self._queue_job(ticket, job)
        if not self._scheduler.jobs:
            return None
        decision = self._scheduler.plan(capacity, now_s)
        if isinstance(decision, Plan):
            self._mark_started(decision.jobs, now_s)
        return decision

    def settle(
        self, plan: Plan, outcomes: Iterable[Outcome], pool: int, now_s: float
    ) -> dict[int, Job]:
        """Apply the outcomes of a step. Return the jobs whose state the pool still holds, by id."""
        held = {}
        continuing = []
        for job, outcome in zip(plan.jobs, outcomes, strict=True):
            ticket = self.ticket_by_job.get(job)
            if ticket is None:
                # The caller has gone, but the pool keeps an unfinished job until it is released.
                if isinstance(outcome, Footprint):
                    held[job.id] = job
            elif isinstance(outcome, Footprint):
                del self.ticket_by_job[job]
                next_job = ticket.continue_job(job, outcome, pool, now_s)
                held[job.id] = next_job
                continuing.append((ticket, next_job))
            elif isinstance(outcome, Failure):
                self._handle_failure(ticket, job, outcome)
            else:
                ticket.record_answer(job, outcome)
                self._finish_job(job)
        self._scheduler.report(plan, len(plan.jobs) - len(continuing), now_s)
        for ticket, job in continuing:
            self._queue_job(ticket, job)
        return held

    def restart(self, jobs: Sequence[Job], lost_plans: Sequence[Plan], now_s: float) -> None:
        """Queue jobs again from their first pass, because their pool has lost their state.

        They keep their place. `lost_plans` are the steps that were sent and will never be answered.
        """
        for plan in lost_plans:
            self._scheduler.report(plan, 0, now_s)
        for job in jobs:
            self._unqueue_job(job)
            self._restart_job(job)
        if jobs or lost_plans:
            self._scheduler.restore_order()

    def blame_for_crash(self, jobs: Sequence[Job], cause: str) -> None:
        """Count a crash against each job that was running.

        At its second crash, a job of several series is divided, and a job of one series fails.
        """
        for job in jobs:
            ticket = self.ticket_by_job.get(job)
            if ticket is None or ticket.count_crash(job) == 1:
                continue
            if len(ticket.batch_of(job)) > 1:
                self._restart_job(job, series_per_job=1)
            else:
                message = (
                    f"The model's process failed twice while running this request: it {cause}. "
                    "See the node's log, and do not resend the request unchanged."
                )
                self._fail_job(job, InferenceError(message))

    def refuse_series(self, ticket: Ticket, errors: dict[int, InferenceError]) -> None:
        """Fail some series of a ticket that has not started."""
        self._withdraw_jobs(ticket)
        ticket.refuse_series(errors)
        self._queue_ticket(ticket)

    def _handle_failure(self, ticket: Ticket, job: Job, failure: Failure) -> None:
        series_count = len(ticket.batch_of(job))
        if series_count > 1:
            # The job is retried in halves, so that only the series at fault fails.
            self._restart_job(job, series_per_job=math.ceil(series_count / 2))
        else:
            self._fail_job(job, InferenceError(f"Model {self.name} failed: {failure.reason}"))

    def _queue_ticket(self, ticket: Ticket) -> None:
        if not ticket.unsettled_count:
            self.close(ticket)
        elif ticket.is_bulk:
            self._feeder.add(ticket)
        else:
            self._queue_job(ticket, ticket.new_job(0, 1, ticket.arrival_s))

    def _queue_job(self, ticket: Ticket, job: Job) -> None:
        self.ticket_by_job[job] = ticket
        self._scheduler.add(job)
        self._count_job(job, +1)

    def _restart_job(self, job: Job, series_per_job: int | None = None) -> None:
        ticket = self.ticket_by_job.pop(job)
        for new_job in ticket.restart_job(job, series_per_job):
            self._queue_job(ticket, new_job)

    def _unqueue_job(self, job: Job) -> None:
        if self._scheduler.jobs.get(job.id) is job:
            self._scheduler.remove(job)
            self._count_job(job, -1)

    def _count_job(self, job: Job, sign: int) -> None:
        ticket = self.ticket_by_job[job]
        self.backlog.count(job, len(ticket.batch_of(job)), sign)
        if ticket.is_bulk:
            self._feeder.count(job, sign)

    def _mark_started(self, jobs: Sequence[Job], now_s: float) -> None:
        late_count = 0
        for job in jobs:
            self._count_job(job, -1)
            ticket = self.ticket_by_job[job]
            if self.admission.leave(ticket):
                late_count += self._is_late(ticket, now_s)
        if late_count:
            self._notify(DeadlinesMissed(self.name, late_count))

    def _is_late(self, ticket: Ticket, now_s: float) -> bool:
        """Return whether the call has missed the deadline.

        A fleet never does, since it keeps seconds of work queued on purpose.
        """
        return not ticket.call.from_fleet and now_s - ticket.arrival_s > self._deadline_s

    def _fail_job(self, job: Job, error: InferenceError) -> None:
        self.ticket_by_job[job].record_failure(job, error)
        self._finish_job(job)

    def _finish_job(self, job: Job) -> None:
        ticket = self.ticket_by_job.pop(job)
        if not ticket.unsettled_count:
            self.close(ticket)

    def _withdraw_jobs(self, ticket: Ticket) -> None:
        self._feeder.remove(ticket)
        for job in ticket.jobs.values():
            self._unqueue_job(job)
            self.ticket_by_job.pop(job, None)

    def _time_out(self, ticket: Ticket, has_serving_pool: bool, now_s: float) -> None:
        queued = self._scheduler.jobs
        if any(job.pool is not None or job.id not in queued for job in ticket.jobs.values()):
            stage = "while the model ran"
        elif has_serving_pool:
            stage = f"in a queue of {len(queued) or len(self.tickets)}"
        else:
            stage = "while the model was loading. It goes on loading, so try again"
        if ticket in self.admission.waiting and self._is_late(ticket, now_s):
            self._notify(DeadlinesMissed(self.name, 1))
        self.close(ticket, TimedOut(f"after {ticket.options.timeout_s * 1000:.0f} ms {stage}."))
