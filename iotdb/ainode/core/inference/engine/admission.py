from __future__ import annotations

import math

from ..api import Priority
from ..api.errors import Overloaded
from ..api.units import size_text
from ..tuning import keys
from ..tuning.settings import Settings
from .budget import Budget
from .pool import Pool
from .service import Service
from .ticket import Ticket

_HIGH_PRIORITY_RESERVE = 10
"""One place in this many."""
# The prediction is noisy, and the profile's limit is a promise to what was admitted.
_WAIT_MARGIN = 0.85


class Admission:
    """Bounds the requests that have not started: in number, in bytes and in predicted wait."""

    def __init__(self, settings: Settings, budget: Budget) -> None:
        self._settings, self._budget = settings, budget
        self._waiting: set[int] = set()
        self._bytes = 0

    def enter(self, ticket: Ticket) -> None:
        """Raises Overloaded."""
        high = ticket.terms.priority is Priority.HIGH
        places, room = self._settings[keys.MAX_QUEUE_SIZE], self._settings["max_queue_bytes"]
        if not high:
            places -= places // _HIGH_PRIORITY_RESERVE
            room -= room // _HIGH_PRIORITY_RESERVE
        wait_s = self._predicted_wait_s(ticket.service, high)
        limit_s = min(self._settings.profile.max_predicted_wait_ms / 1000, self._settings.timeout_s)
        size = ticket.call.series.nbytes
        if len(self._waiting) >= places:
            reason = f"the queue is full ({keys.MAX_QUEUE_SIZE})"
        elif self._waiting and self._bytes + size > room:
            reason = f"the queue holds {size_text(self._bytes)} of its {size_text(room)}"
        elif wait_s > _WAIT_MARGIN * limit_s:
            reason = f"the wait could pass the limit of {limit_s:g} s"
        else:
            self._waiting.add(ticket.id)
            self._bytes += size
            return
        raise Overloaded(
            f"{reason}. {len(self._waiting)} requests are waiting, up to {wait_s:.1f} s of work "
            f"for {ticket.call.model_id}. Retry in {max(1, math.ceil(wait_s / 2))} s."
        )

    def leave(self, ticket: Ticket) -> None:
        if ticket.id in self._waiting:
            self._waiting.remove(ticket.id)
            self._bytes -= ticket.call.series.nbytes

    def _predicted_wait_s(self, service: Service, high: bool) -> float:
        """Zero with an empty queue, and while no pool serves: loading is not waiting."""
        if not service.queued:
            return 0.0
        queues_per_s = 0.0
        for pool in service.pools:
            if alone_s := self._alone_s(pool, high):
                # Turns are fair, so a neighbour adds its own queue's time, or as much as ours.
                others = [] if service.shared else self._budget.on(pool.device)
                shared_s = sum(
                    min(alone_s, self._alone_s(p, False)) for p in others if p is not pool
                )
                queues_per_s += 1 / (alone_s + shared_s)
        return 1 / queues_per_s if queues_per_s else 0.0

    def _alone_s(self, pool: Pool, high: bool) -> float:
        """Its model's queue, if this pool ran it with the device to itself."""
        if not (pool.serving and pool.cost):
            return 0.0
        work = self._budget.capacity(pool).max_work
        return pool.service.backlog.wait_s(high, pool.cost.seconds(work) / work)
