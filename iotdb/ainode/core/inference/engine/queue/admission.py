from __future__ import annotations

import math
from collections import OrderedDict

from ...api import Priority
from ...api.errors import Overloaded
from ...api.units import size_text
from ...tuning import keys
from ...tuning.settings import Settings
from ..tickets.ticket import Ticket

_HIGH_PRIORITY_RESERVE = 10
"""One place in this many is kept for calls of high priority."""
# The prediction is noisy, and the profile's limit is a promise to what was admitted.
WAIT_MARGIN = 0.85


class Admission:
    """Bounds one model's calls that have not started: in number, in bytes and in predicted wait.

    A call of low priority holds its place only until a more urgent one needs it.
    """

    def __init__(self, settings: Settings) -> None:
        self.waiting: OrderedDict[Ticket, None] = OrderedDict()
        self._low: dict[Ticket, None] = {}
        self._bytes = 0
        self._low_bytes = 0
        whole = settings[keys.MAX_QUEUE_SIZE], settings["max_queue_bytes"]
        reduced = tuple(limit - limit // _HIGH_PRIORITY_RESERVE for limit in whole)
        self._room = [whole if priority is Priority.HIGH else reduced for priority in Priority]
        self._limit_s = settings.longest_wait_s

    def require_room(self, ticket: Ticket, wait_s: float) -> None:
        """Raises Overloaded."""
        count = len(self.waiting)
        size = self._bytes
        if self._low and ticket.options.priority is not Priority.LOW:
            count -= len(self._low)
            size -= self._low_bytes
        if reason := self._lack_of_room(ticket, count, size):
            raise self._overloaded(reason, ticket, wait_s)

    def displaced_by(self, ticket: Ticket, wait_s: float) -> tuple[Ticket, Overloaded] | None:
        """Return the latest low call, if it must go to make room for one that was admitted."""
        if self._low and (reason := self._lack_of_room(ticket, len(self.waiting), self._bytes)):
            return next(reversed(self._low)), self._overloaded(reason, ticket, wait_s)
        return None

    def too_long(self, ticket: Ticket, wait_s: float) -> Overloaded | None:
        if wait_s <= WAIT_MARGIN * self._limit_s:
            return None
        reason = f"the wait could pass the limit of {self._limit_s:g} s"
        return self._overloaded(reason, ticket, wait_s)

    def enter(self, ticket: Ticket) -> None:
        self.waiting[ticket] = None
        self._bytes += ticket.call.values.nbytes
        if ticket.options.priority is Priority.LOW:
            self._low[ticket] = None
            self._low_bytes += ticket.call.values.nbytes

    def leave(self, ticket: Ticket) -> bool:
        """Give up its place, and return whether it had one."""
        if ticket not in self.waiting:
            return False
        del self.waiting[ticket]
        self._bytes -= ticket.call.values.nbytes
        if ticket in self._low:
            del self._low[ticket]
            self._low_bytes -= ticket.call.values.nbytes
        return True

    def _lack_of_room(self, ticket: Ticket, count: int, size: int) -> str | None:
        places, room = self._room[ticket.options.priority]
        if count >= places:
            return f"the queue is full ({keys.MAX_QUEUE_SIZE})"
        if count and size + ticket.call.values.nbytes > room:
            return f"the queue holds {size_text(size)} of its {size_text(room)}"
        return None

    def _overloaded(self, reason: str, ticket: Ticket, wait_s: float) -> Overloaded:
        waiting = f"{len(self.waiting)} requests are" if self.waiting else "Started requests are"
        return Overloaded(
            f"{reason}. {waiting} waiting, up to {wait_s:.1f} s of work "
            f"for {ticket.call.model_id}. Retry in {max(1, math.ceil(wait_s / 2))} s."
        )
