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
from .guard import Guard


class ModelQueue:
    """One model's open tickets, and their jobs. It knows its pools only by their numbers.

    A ticket gets its reply as it leaves `tickets`, which it can do only once. A job that is not in
    `owners` is one whose outcome nobody wants.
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
        self.high_seen_s = -math.inf
        self._expiries: list[tuple[float, int]] = []
        self.reset(intake)

    def reset(self, intake: Intake) -> None:
        """Switch to this strategy and a new scheduler. Every ticket starts from nothing."""
        self.intake = intake
        self._feeder = Feeder(intake.takes_ranges)
        self.owners: dict[Job, Ticket] = {}
        self.backlog = Backlog(self._feeder)
        policy = self._settings.policy(intake.facts.patch_points)
        self._guard = Guard(find_scheduler(self._settings[keys.SCHEDULER]), policy, self.name)
        for ticket in list(self.tickets.values()):
            try:
                intake.screen(ticket)
            except Exception as error:
                self.close(ticket, error_for(self.name, error))
            else:
                self._queue_ticket(ticket)

    @property
    def next_expiry_s(self) -> float:
        return self._expiries[0][0] if self._expiries else math.inf

    def owes_a_late_reply(self, now_s: float) -> bool:
        """Whether it has a job to run, and a call older than the deadline, started or not."""
        queued = self.backlog.best_priority is not None
        return queued and now_s >= next(iter(self.tickets.values())).arrival_s + self._deadline_s

    def is_overdue(self, now_s: float) -> bool:
        """Whether some series have not started within the deadline."""
        oldest_s = self._feeder.oldest_s if self._feeder else math.inf
        if waiting := self.admission.waiting:
            oldest_s = min(oldest_s, next(iter(waiting)).arrival_s)
        return now_s >= oldest_s + self._deadline_s

    def open(self, ticket: Ticket, wait_s: float) -> None:
        """Queue a ticket that was admitted."""
        while displaced := self.admission.displaced_by(ticket, wait_s):
            self.close(*displaced)
        self.tickets[ticket.id] = ticket
        self.admission.enter(ticket)
        began_s = ticket.arrival_s if ticket.call.began_s is None else ticket.call.began_s
        heapq.heappush(self._expiries, (began_s + ticket.options.timeout_s, ticket.id))
        if ticket.options.priority is Priority.HIGH:
            self.high_seen_s = ticket.arrival_s
        self._queue_ticket(ticket)

    def close(self, ticket: Ticket, error: InferenceError | None = None) -> None:
        """Reply to the ticket with this error, or else with its answer."""
        if ticket.id in self.tickets:
            self._outbox.put(ticket, error or ticket.answer())
            del self.tickets[ticket.id]
            self.admission.leave(ticket)
            if error:
                self._withdraw(ticket)

    def close_all(self, error: InferenceError) -> None:
        """Fail every ticket. An exception may have cut an update short, so jobs are not read."""
        for ticket in self.tickets.values():
            self._outbox.put(ticket, error)
        self.tickets = {}
        self.admission = Admission(self._settings)
        self.reset(self.intake)

    def expire(self, now_s: float, served: bool) -> None:
        while self._expiries:
            due_s, ticket_id = self._expiries[0]
            if ticket := self.tickets.get(ticket_id):
                if due_s > now_s:
                    return
                self._time_out(ticket, served, now_s)
            heapq.heappop(self._expiries)

    def plan(self, capacity: Capacity, now_s: float) -> Plan | Wait | None:
        if self._feeder:
            for ticket, job in self._feeder.top_up(capacity, now_s):
                self._queue(ticket, job)
        if not self._guard.jobs:
            return None
        decision = self._guard.plan(capacity, now_s)
        if isinstance(decision, Plan):
            self._start(decision.jobs, now_s)
        return decision

    def settle(
        self, plan: Plan, outcomes: Iterable[Outcome], pool: int, now_s: float
    ) -> dict[int, Job]:
        """Returns the jobs whose state the pool still holds, by id."""
        held = {}
        continuing = []
        for job, outcome in zip(plan.jobs, outcomes, strict=True):
            ticket = self.owners.get(job)
            if isinstance(outcome, Footprint):
                held[job.id] = job
                if ticket:
                    del self.owners[job]
                    held[job.id] = ticket.continued(job, outcome, pool, now_s)
                    continuing.append((ticket, held[job.id]))
            elif ticket and not isinstance(outcome, Failure):
                ticket.answered(job, outcome)
                self._finish(job)
            elif ticket and (series := len(ticket.batch_of(job))) > 1:
                # Only the series at fault may fail.
                self._requeue(job, -(-series // 2))
            elif ticket and isinstance(outcome, Failure):
                self._fail(job, InferenceError(f"Model {self.name} failed: {outcome.reason}"))
        self._guard.report(plan, len(plan.jobs) - len(continuing), now_s)
        for ticket, job in continuing:
            self._queue(ticket, job)
        return held

    def restart(self, jobs: Sequence[Job], lost: Sequence[Plan], now_s: float) -> None:
        """Queue jobs again whose pool has lost their state. They keep their place."""
        for plan in lost:
            self._guard.report(plan, 0, now_s)
        for job in jobs:
            self._unqueue(job)
            self._requeue(job)
        if jobs or lost:
            self._guard.restore_order()

    def blame(self, jobs: Sequence[Job], cause: str) -> None:
        """Count a crash for each job. At the second, a range is divided and a lone series fails."""
        for job in jobs:
            if (ticket := self.owners.get(job)) and ticket.count_crash(job) > 1:
                if len(ticket.batch_of(job)) > 1:
                    self._requeue(job, 1)
                else:
                    reason = "The model's process failed twice while running this request"
                    self._fail(job, InferenceError(f"{reason}: it {cause}."))

    def refuse_series(self, ticket: Ticket, errors: dict[int, InferenceError]) -> None:
        """Fail some series of a ticket that has not started."""
        self._withdraw(ticket)
        ticket.refuse(errors)
        self._queue_ticket(ticket)

    def _queue_ticket(self, ticket: Ticket) -> None:
        if not ticket.unsettled:
            self.close(ticket)
        elif ticket.bulk:
            self._feeder.add(ticket)
        else:
            self._queue(ticket, ticket.new_job(0, 1, ticket.arrival_s))

    def _queue(self, ticket: Ticket, job: Job) -> None:
        self.owners[job] = ticket
        self._guard.add(job)
        self._count(job, +1)

    def _requeue(self, job: Job, size: int | None = None) -> None:
        ticket = self.owners.pop(job)
        for new_job in ticket.again(job, size):
            self._queue(ticket, new_job)

    def _unqueue(self, job: Job) -> None:
        if self._guard.jobs.get(job.id) is job:
            self._guard.remove(job)
            self._count(job, -1)

    def _count(self, job: Job, sign: int) -> None:
        ticket = self.owners[job]
        self.backlog.count(job, len(ticket.batch_of(job)), sign)
        if ticket.bulk:
            self._feeder.count(job, sign)

    def _start(self, jobs: Sequence[Job], now_s: float) -> None:
        late = 0
        for job in jobs:
            self._count(job, -1)
            if self.admission.leave(ticket := self.owners[job]):
                late += self._is_late(ticket, now_s)
        if late:
            self._notify(DeadlinesMissed(self.name, late))

    def _is_late(self, ticket: Ticket, now_s: float) -> bool:
        """A fleet keeps seconds of work queued on purpose."""
        return not ticket.call.paced and now_s - ticket.arrival_s > self._deadline_s

    def _fail(self, job: Job, error: InferenceError) -> None:
        self.owners[job].failed(job, error)
        self._finish(job)

    def _finish(self, job: Job) -> None:
        if not (ticket := self.owners.pop(job)).unsettled:
            self.close(ticket)

    def _withdraw(self, ticket: Ticket) -> None:
        self._feeder.remove(ticket)
        for job in ticket.jobs.values():
            self._unqueue(job)
            self.owners.pop(job, None)

    def _time_out(self, ticket: Ticket, served: bool, now_s: float) -> None:
        queued = self._guard.jobs
        if any(job.pool is not None or job.id not in queued for job in ticket.jobs.values()):
            where = "while the model ran"
        elif served:
            where = f"in a queue of {len(queued) or len(self.tickets)}"
        else:
            where = "while the model was loading"
        if ticket in self.admission.waiting and self._is_late(ticket, now_s):
            self._notify(DeadlinesMissed(self.name, 1))
        self.close(ticket, TimedOut(f"after {ticket.options.timeout_s * 1000:.0f} ms {where}."))
