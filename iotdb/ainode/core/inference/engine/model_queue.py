from __future__ import annotations

import heapq
import math
from collections.abc import Iterable, Sequence
from dataclasses import replace

from ..api import Capacity, Footprint, InferenceError, Job, ModelFacts, Plan, Priority, Series, Wait
from ..api.errors import TimedOut
from ..api.events import DeadlinesMissed, Listener
from ..batching.registry import Strategy, ladder
from ..scheduler.registry import find_scheduler
from ..store.spec import ModelSpec
from ..tuning import keys
from ..tuning.settings import Settings
from ..worker.messages import Failure
from .admission import Admission
from .backlog import Backlog
from .call import Call, Reply
from .feeder import Feeder
from .guard import Guard, SchedulerFailed
from .intake import Intake
from .outbox import Outbox
from .ticket import Part, Status, Ticket

_PRIORITIES = tuple(Priority)


class ModelQueue:
    """One model's tickets, admission and scheduler. It knows its pools only by their numbers.

    A ticket that was opened leaves through `close`, once.
    """

    def __init__(
        self, name: str, spec: ModelSpec, settings: Settings, outbox: Outbox, notify: Listener
    ) -> None:
        self.name, self.spec = name, spec
        self.tickets: dict[int, Ticket] = {}
        self.admission, self.backlog = Admission(settings), Backlog()
        self.checked_on: set[str] = set()
        """The devices on which the strategy in force has passed its self-check."""
        self.unusable: dict[str, tuple[float, str]] = {}
        """When and why it could not be loaded, by device."""
        self.high_seen_s = -math.inf
        self.backed_up_s = math.inf
        """Since when its pools have left work in the queue at every turn."""
        self.common_end_s = math.inf
        """When its pools would end a fleet together. No step is planned to go on for longer."""
        self.deaths = 0
        """How often one of its pools has died under a step."""
        self._settings, self._outbox, self._notify = settings, outbox, notify
        self._deadline_s = settings.deadline_s
        self._feeder = Feeder()
        self._guests: dict[str, Intake] = {}
        self._queued: dict[int, Part] = {}
        self._work = [0] * len(Priority)
        self._series_steps = 0
        self._expiries: list[tuple[float, int]] = []
        self._take_up(ladder(spec.readings, settings[keys.BATCHER]), extras=True)

    @property
    def strategy(self) -> Strategy:
        return self.strategies[0]

    @property
    def best_priority(self) -> Priority | None:
        """Of what is queued, if anything is."""
        return next((p for p in _PRIORITIES if self._work[p] or self._feeder.holds(p)), None)

    @property
    def holds_a_fleet(self) -> bool:
        return bool(self._feeder)

    def work_ahead(self, high: bool, bulk: bool) -> int:
        """Of a newcomer. A single call overtakes what bulk calls have not been cut into jobs."""
        work = self._work[Priority.HIGH] if high else sum(self._work)
        if self._feeder and (bulk or not high):
            work += self._feeder.uncut_work(Priority.LOW if bulk and not high else Priority.HIGH)
        return work

    def drain_s(self, work: int, high: bool, in_a_full_step_s: float, now_s: float) -> float:
        """How long that much of the queue takes one pool that has a device to itself."""
        series_steps, queued = self._series_steps, sum(self._work)
        if self._feeder:
            series_steps += self._feeder.uncut_series_steps()
            queued += self._feeder.uncut_work(Priority.LOW)
        token_s = self.backlog.token_s(series_steps / max(1, queued), in_a_full_step_s, now_s)
        return self.backlog.work_until_done(work, high) * token_s

    def is_overdue(self, now_s: float) -> bool:
        oldest_s = self._feeder.oldest_s if self._feeder else math.inf
        if waiting := self.admission.waiting:
            oldest_s = min(oldest_s, next(iter(waiting.values())).arrival_s)
        return now_s >= oldest_s + self._deadline_s

    def screen(self, ticket_id: int, call: Call, reply: Reply, now_s: float) -> Ticket:
        """Raises InvalidRequest."""
        screened = self._intake_for(call.model_id).screen(call, ticket_id)
        return Ticket(ticket_id, call, screened, reply, now_s)

    def share_with(self, spec: ModelSpec) -> None:
        """Serve this model too, with the same pools and strategy but by its own facts."""
        if spec.model_id not in self._guests:
            strategy = self.strategy._replace(facts=spec.readings[0])
            self._guests[spec.model_id] = Intake(strategy, self.extras, self._settings)

    def facts(self, model_id: str) -> ModelFacts:
        return self._intake_for(model_id).facts

    def open(self, ticket: Ticket) -> None:
        self.tickets[ticket.id] = ticket
        self.admission.enter(ticket)
        heapq.heappush(
            self._expiries,
            ((ticket.call.began_s or ticket.arrival_s) + ticket.terms.timeout_s, ticket.id),
        )
        if ticket.terms.priority is Priority.HIGH:
            self.high_seen_s = ticket.arrival_s
        self._queue_ticket(ticket)

    def close(self, ticket: Ticket, error: InferenceError | None = None) -> None:
        """With this error, or else with its answer."""
        if ticket.status is Status.CLOSED:
            return
        if ticket.status is Status.WAITING:
            self.admission.leave(ticket)
        ticket.status = Status.CLOSED
        del self.tickets[ticket.id]
        if error:
            self._withdraw(ticket)
        self._outbox.put(ticket, error or ticket.answer())

    def close_all(self, error: InferenceError) -> None:
        for ticket in list(self.tickets.values()):
            self.close(ticket, error)

    def expire(self, now_s: float, served: bool) -> float:
        """Time out what is due, and return when the next ticket is."""
        expiries = self._expiries
        while expiries:
            due_s, ticket_id = expiries[0]
            if ticket := self.tickets.get(ticket_id):
                if due_s > now_s:
                    return due_s
                self._time_out(ticket, served, now_s)
            heapq.heappop(expiries)
        return math.inf

    def plan(self, capacity: Capacity, now_s: float) -> tuple[Plan, list[Part]] | Wait | None:
        while True:
            if self._feeder:
                for part in self._feeder.top_up(capacity, self._intake.takes_ranges, now_s):
                    self._queue(part, now_s)
            if not self._queued:
                return None
            try:
                decision = self._guard.plan(capacity, now_s)
            except SchedulerFailed as failure:
                if failure.culprit:
                    self._fail(self._dequeue(failure.culprit), failure)
                continue
            if not isinstance(decision, Plan):
                return decision
            parts = [self._dequeue(job) for job in decision.jobs]
            self._start(parts, capacity.pool, now_s)
            return decision, parts

    def settle(
        self,
        plan: Plan,
        outcomes: Iterable[tuple[Part, Series | Footprint | Failure]],
        device: str,
        seconds: float,
        now_s: float,
    ) -> None:
        continuing, timed = [], set()
        for part, outcome in outcomes:
            if not part.live:
                continue
            ticket = part.ticket
            if ticket.id not in timed:
                timed.add(ticket.id)
                ticket.device, ticket.compute_s = device, ticket.compute_s + seconds
            if isinstance(outcome, Footprint):
                part.footprint = outcome
                continuing.append(part)
            elif not isinstance(outcome, Failure):
                ticket.answered(part, outcome)
                self._finish(part)
            elif len(part.batch) > 1:
                self._divide(part, -(-len(part.batch) // 2))
            else:
                model = ticket.call.model_id
                self._fail(part, InferenceError(f"Model {model} failed: {outcome.reason}"))
        self._guard.report(plan, len(plan.jobs) - len(continuing), now_s)
        for part in continuing:
            self._queue(part, now_s)

    def restart(self, parts: Sequence[Part], lost: Sequence[Plan], now_s: float) -> None:
        """Their pool has lost their state. They begin again, and keep their place."""
        for plan in lost:
            self._guard.report(plan, 0, now_s)
        for part in parts:
            self._unqueue(part)
            part.pool, part.footprint = None, part.whole
            self._queue(part, part.arrival_s)
        if parts or lost:
            self._guard.restore_order()

    def blame(self, parts: Sequence[Part], cause: str) -> None:
        """Their pool died under them. Each runs alone from now on, so that the culprit shows."""
        self.deaths += 1
        for part in parts:
            part.pool_deaths += 1
            if not part.live or part.pool_deaths < 2:
                continue
            if len(part.batch) > 1:
                self._divide(part, 1, pool_deaths=1)
            else:
                reason = f"The model's process failed twice while running this request: it {cause}."
                self._fail(part, InferenceError(reason))

    def would_lose(self, strategy: Strategy, extras: bool, device: str) -> bool:
        """Whether adopting this device's result would set back others that did better."""
        return not self._is_matched_by(strategy, extras) and bool(self.checked_on - {device})

    def adopt(self, strategy: Strategy, extras: bool) -> None:
        """Fall back to what passed a pool's self-check. Every ticket begins again under it."""
        if self._is_matched_by(strategy, extras):
            return
        for ticket in self.tickets.values():
            self._withdraw(ticket)
        self.checked_on.clear()
        self._take_up(self.strategies[self.strategies.index(strategy) :], extras)
        for ticket in list(self.tickets.values()):
            try:
                ticket.begin(self._intake_for(ticket.call.model_id).screen(ticket.call, ticket.id))
            except InferenceError as error:
                self.close(ticket, error)
            else:
                self._queue_ticket(ticket)

    def refuse_series(self, ticket: Ticket, errors: dict[int, InferenceError]) -> None:
        """Of a ticket that has not started."""
        self._withdraw(ticket)
        ticket.refuse(errors)
        self._queue_ticket(ticket)

    def _is_matched_by(self, strategy: Strategy, extras: bool) -> bool:
        return strategy == self.strategy and (extras or not self.extras)

    def _intake_for(self, model_id: str) -> Intake:
        return self._guests.get(model_id, self._intake)

    def _take_up(self, strategies: Sequence[Strategy], extras: bool) -> None:
        settings = self._settings
        self.strategies = tuple(strategies)
        """Those still in the running. The first is in force."""
        self.extras = extras
        self._intake = Intake(self.strategy, extras, settings)
        policy = settings.policy(self.strategy.facts.patch_points)
        self._guard = Guard(find_scheduler(settings[keys.SCHEDULER]), policy, self.name)

    def _queue_ticket(self, ticket: Ticket) -> None:
        if not ticket.unsettled:
            self.close(ticket)
        elif ticket.bulk:
            self._feeder.add(ticket)
        else:
            self._queue(ticket.part(0, 1, ticket.arrival_s), ticket.arrival_s)

    def _queue(self, part: Part, since_s: float) -> None:
        footprint = replace(part.footprint, key=None) if part.pool_deaths else part.footprint
        job = Job(part.id, since_s, footprint, part.ticket.terms.priority, part.pool)
        try:
            self._guard.add(job)
        except SchedulerFailed as failure:
            self._fail(part, failure)
            return
        part.job, self._queued[part.id] = job, part
        self._work[job.priority] += sum(footprint.passes)
        self._series_steps += len(part.batch.points) * len(footprint.passes)
        if part.ticket.bulk:
            self._feeder.count(part, +1)

    def _dequeue(self, job: Job) -> Part:
        part = self._queued.pop(job.id)
        part.job = None
        self._work[job.priority] -= sum(job.footprint.passes)
        self._series_steps -= len(part.batch.points) * len(job.footprint.passes)
        if part.ticket.bulk:
            self._feeder.count(part, -1)
        return part

    def _unqueue(self, part: Part) -> None:
        if job := part.job:
            self._guard.remove(job)
            self._dequeue(job)

    def _start(self, parts: Sequence[Part], pool: int, now_s: float) -> None:
        late = []
        for part in parts:
            part.pool, ticket = pool, part.ticket
            if ticket.status is Status.WAITING:
                ticket.status = Status.STARTED
                self.admission.leave(ticket)
                if now_s - ticket.arrival_s > self._deadline_s:
                    late.append(ticket)
        if late:
            self._notify(DeadlinesMissed(late[0].call.model_id, len(late)))

    def _divide(self, part: Part, size: int, pool_deaths: int = 0) -> None:
        """A range has failed, and only the series at fault may."""
        ticket, stop = part.ticket, part.start + len(part.batch)
        part.live = False
        for start in range(part.start, stop, size):
            smaller = ticket.part(start, min(start + size, stop), part.arrival_s)
            smaller.pool_deaths = pool_deaths
            self._queue(smaller, part.arrival_s)

    def _fail(self, part: Part, error: InferenceError) -> None:
        part.ticket.failed(part, error)
        self._finish(part)

    def _finish(self, part: Part) -> None:
        part.live, ticket = False, part.ticket
        del ticket.parts[part.id]
        if not ticket.unsettled:
            self.close(ticket)

    def _withdraw(self, ticket: Ticket) -> None:
        self._feeder.remove(ticket)
        for part in ticket.parts.values():
            part.live = False
            self._unqueue(part)
        ticket.parts.clear()

    def _time_out(self, ticket: Ticket, served: bool, now_s: float) -> None:
        if any(part.pool is not None for part in ticket.parts.values()):
            where = "while the model ran"
        elif served:
            where = f"in a queue of {len(self._queued) or len(self.tickets)}"
        else:
            where = "while the model was loading"
        if ticket.status is Status.WAITING and now_s - ticket.arrival_s > self._deadline_s:
            self._notify(DeadlinesMissed(ticket.call.model_id, 1))
        self.close(ticket, TimedOut(f"after {ticket.terms.timeout_s * 1000:.0f} ms {where}."))
