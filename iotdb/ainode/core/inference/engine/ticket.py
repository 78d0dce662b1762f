from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, TypeAlias

from ..api import Footprint, InferenceError, Job, Request, Series
from .ports import Timer
from .validation import Call, Terms

if TYPE_CHECKING:
    from .pool import Pool
    from .service import Service

Result: TypeAlias = Series | InferenceError
Reply: TypeAlias = Callable[[Result], None]


@dataclass(eq=False)
class Ticket:
    """An admitted request, from its arrival to its one reply."""

    id: int
    service: Service
    call: Call
    terms: Terms
    request: Request
    footprint: Footprint
    arrival_s: float
    reply: Reply | None
    """None once it has been used."""
    timer: Timer | None = None
    job: Job | None = None
    """Set while the scheduler holds the request."""
    pool: Pool | None = None
    """Set while a pool runs the request or holds its state."""
    device: str | None = None
    """Where it last ran."""
    compute_s: float = 0.0
    pool_deaths: int = 0

    @property
    def open(self) -> bool:
        return self.reply is not None
