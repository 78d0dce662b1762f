"""Counts finished calls in the metrics, and sends their replies."""

from __future__ import annotations

import logging
from collections import defaultdict

from ...api import InferenceError
from ...api.call import Result
from ...api.errors import Cancelled
from ...api.events import Listener, RequestsEnded
from .ticket import Ticket

_log = logging.getLogger(__name__)


class Outbox:
    """Holds replies until the devices have been sent their next steps."""

    def __init__(self, notify: Listener) -> None:
        self._notify = notify
        self._pending: list[tuple[Ticket, Result]] = []

    def put(self, ticket: Ticket, result: Result) -> None:
        """Keep the ticket's result for the next `send`."""
        self._pending.append((ticket, result))

    def send(self, now_s: float) -> None:
        """Send every reply that is waiting. A cancelled call is only counted."""
        if not self._pending:
            return
        replies = self._pending
        self._pending = []
        # They are counted first, so that a caller who has its reply finds it in the metrics.
        self._count(replies, now_s)
        for ticket, result in replies:
            try:
                if not isinstance(result, Cancelled):
                    ticket.reply(result)
            except Exception:
                _log.exception("A reply could not be delivered")

    def _count(self, replies: list[tuple[Ticket, Result]], now_s: float) -> None:
        """Report one event for each group of calls that have the same metric labels."""
        by_labels: defaultdict[tuple[str, str, str | None, bool], list[Ticket]] = defaultdict(list)
        for ticket, result in replies:
            call = ticket.call
            labels = (call.model_id, _outcome(ticket, result), ticket.device, call.from_fleet)
            by_labels[labels].append(ticket)
        for (model, outcome, device, from_fleet), tickets in by_labels.items():
            totals_s = [now_s - ticket.arrival_s for ticket in tickets]
            computes_s = [ticket.compute_s for ticket in tickets]
            self._notify(
                RequestsEnded(model, outcome, device, totals_s, computes_s, fleet=from_fleet)
            )


def _outcome(ticket: Ticket, result: Result) -> str:
    """Return the call's `outcome` label. A call is ok if any of its series is."""
    if isinstance(result, InferenceError):
        return ticket.call.outcome_label(result)
    if result.failures and len(result.failures) == len(ticket.call.batch):
        return result.failures[0].outcome
    return "ok"
