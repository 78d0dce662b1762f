from __future__ import annotations

import math
from collections import OrderedDict

from ..api import Priority
from ..api.errors import Overloaded
from ..api.units import size_text
from ..tuning import keys
from ..tuning.settings import Settings
from .ticket import Ticket

_HIGH_PRIORITY_RESERVE = 10
"""One place in this many."""
# The prediction is noisy, and the profile's limit is a promise to what was admitted.
_WAIT_MARGIN = 0.85


class Admission:
    """Bounds one model's calls that have not started: in number, in bytes and in predicted wait."""

    def __init__(self, settings: Settings) -> None:
        self.waiting: OrderedDict[int, Ticket] = OrderedDict()
        self._bytes = 0
        whole = settings[keys.MAX_QUEUE_SIZE], settings["max_queue_bytes"]
        reduced = tuple(each - each // _HIGH_PRIORITY_RESERVE for each in whole)
        self._room = [whole if each is Priority.HIGH else reduced for each in Priority]
        self._limit_s = settings.longest_wait_s

    def require_room(self, ticket: Ticket, wait_s: float) -> None:
        """Raises Overloaded."""
        places, room = self._room[ticket.terms.priority]
        if len(self.waiting) >= places:
            raise self._overloaded(f"the queue is full ({keys.MAX_QUEUE_SIZE})", ticket, wait_s)
        if self.waiting and self._bytes + ticket.call.values.nbytes > room:
            reason = f"the queue holds {size_text(self._bytes)} of its {size_text(room)}"
            raise self._overloaded(reason, ticket, wait_s)

    def too_long(self, ticket: Ticket, wait_s: float) -> Overloaded | None:
        if wait_s <= _WAIT_MARGIN * self._limit_s:
            return None
        reason = f"the wait could pass the limit of {self._limit_s:g} s"
        return self._overloaded(reason, ticket, wait_s)

    def enter(self, ticket: Ticket) -> None:
        self.waiting[ticket.id] = ticket
        self._bytes += ticket.call.values.nbytes

    def leave(self, ticket: Ticket) -> None:
        del self.waiting[ticket.id]
        self._bytes -= ticket.call.values.nbytes

    def _overloaded(self, reason: str, ticket: Ticket, wait_s: float) -> Overloaded:
        return Overloaded(
            f"{reason}. {len(self.waiting)} requests are waiting, up to {wait_s:.1f} s of work "
            f"for {ticket.call.model_id}. Retry in {max(1, math.ceil(wait_s / 2))} s."
        )
