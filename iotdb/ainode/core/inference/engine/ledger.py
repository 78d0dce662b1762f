from __future__ import annotations

import logging

from ..api import InferenceError
from ..api.errors import Cancelled, TimedOut
from ..api.events import DeadlineMissed, Listener, RequestEnded
from ..tuning import keys
from ..tuning.settings import Settings
from .admission import Admission
from .budget import Budget
from .messages import Release
from .pool import Pool
from .ports import Clock
from .ticket import Result, Ticket
from .validation import validate

_log = logging.getLogger(__name__)


class Ledger:
    """Every change in a request's life. `close` is the one exit, and replies exactly once."""

    def __init__(self, settings: Settings, clock: Clock, budget: Budget, notify: Listener) -> None:
        self._settings, self._clock, self._budget, self._notify = settings, clock, budget, notify
        self._admission = Admission(settings, budget)

    def open(self, ticket: Ticket) -> None:
        """Raises InferenceError if the request is refused."""
        self._budget.require_runnable(ticket.footprint, ticket.service.pools)
        self._admission.enter(ticket)
        ticket.service.tickets[ticket.id] = ticket
        self.queue(ticket, ticket.arrival_s)

    def queue(self, ticket: Ticket, since_s: float) -> None:
        try:
            ticket.service.enqueue(ticket, since_s)
        except InferenceError as error:
            self.close(ticket, error)

    def start(self, ticket: Ticket, pool: Pool) -> None:
        if ticket.device is None:
            self._leave_queue(ticket)
        ticket.pool, ticket.device = pool, pool.device
        pool.held[ticket.id] = ticket

    def restart(self, ticket: Ticket) -> None:
        """Queue it again from its first step, under the strategy now in force."""
        service = ticket.service
        service.dequeue(ticket)
        self._leave_pool(ticket, release=False)
        try:
            max_horizon = self._settings[keys.MAX_HORIZON]
            ticket.request = validate(ticket.call, service.facts, ticket.id, max_horizon)
            ticket.footprint = service.footprint(ticket.request)
        except InferenceError as error:
            self.close(ticket, error)
        else:
            self.queue(ticket, ticket.arrival_s)

    def time_out(self, ticket: Ticket) -> None:
        service = ticket.service
        if ticket.device is not None:
            where = "while the model ran"
        elif any(pool.serving for pool in service.pools):
            where = f"in a queue of {service.queued}"
        else:
            where = "while the model was loading"
        self.close(ticket, TimedOut(f"after {ticket.terms.timeout_s * 1000:.0f} ms {where}."))

    def close(self, ticket: Ticket, result: Result, release: bool = True) -> None:
        reply, ticket.reply = ticket.reply, None
        if reply is None:
            return
        if ticket.timer:
            ticket.timer.cancel()
        if ticket.device is None:
            self._leave_queue(ticket)
        ticket.service.dequeue(ticket)
        del ticket.service.tickets[ticket.id]
        self._leave_pool(ticket, release)
        outcome = result.outcome if isinstance(result, InferenceError) else "ok"
        total_s = self._clock.time() - ticket.arrival_s
        self._notify(
            RequestEnded(ticket.call.model_id, outcome, ticket.device, total_s, ticket.compute_s)
        )
        try:
            if not isinstance(result, Cancelled):
                reply(result)
        except Exception:
            _log.exception("A reply could not be delivered")

    def _leave_queue(self, ticket: Ticket) -> None:
        self._admission.leave(ticket)
        if self._clock.time() - ticket.arrival_s > self._settings.deadline_s:
            self._notify(DeadlineMissed(ticket.call.model_id))

    def _leave_pool(self, ticket: Ticket, release: bool) -> None:
        pool, ticket.pool = ticket.pool, None
        if pool:
            del pool.held[ticket.id]
            if release and pool.link:
                pool.link.send(Release(ticket.id))
