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
    """Replies that wait until the devices have their next steps."""

    def __init__(self, notify: Listener) -> None:
        self._notify = notify
        self._closed: list[tuple[Ticket, Result]] = []

    def put(self, ticket: Ticket, result: Result) -> None:
        self._closed.append((ticket, result))

    def send(self, now_s: float) -> None:
        if not self._closed:
            return
        closed, self._closed = self._closed, []
        alike: defaultdict[tuple[str, str, str | None, bool], list[Ticket]] = defaultdict(list)
        for ticket, result in closed:
            call = ticket.call
            alike[call.model_id, _outcome(ticket, result), ticket.device, call.paced].append(ticket)
        # Counted first, so that a caller who has its reply finds it in the metrics.
        for (model, outcome, device, paced), tickets in alike.items():
            totals_s = [now_s - ticket.arrival_s for ticket in tickets]
            computes_s = [ticket.compute_s for ticket in tickets]
            self._notify(RequestsEnded(model, outcome, device, totals_s, computes_s, fleet=paced))
        for ticket, result in closed:
            try:
                if not isinstance(result, Cancelled):
                    ticket.reply(result)
            except Exception:
                _log.exception("A reply could not be delivered")


def _outcome(ticket: Ticket, result: Result) -> str:
    """A call is ok if any of its series is."""
    if isinstance(result, InferenceError):
        return ticket.call.outcome_of(result)
    if result.failures and len(result.failures) == len(ticket.call.batch):
        return result.failures[0].outcome
    return "ok"
