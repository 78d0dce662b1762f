from __future__ import annotations

import itertools
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import TYPE_CHECKING

from ..api import Plan
from ..batching.registry import Strategy
from ..scheduler.cost import CostModel
from .ports import Link, Timer
from .ticket import Ticket

if TYPE_CHECKING:
    from .service import Service

_ids = itertools.count(1)


class State(Enum):
    WAITING = auto()
    """For room on its device."""
    BACKING_OFF = auto()
    LOADING = auto()
    LOADED = auto()
    """Waiting for the device to be free, to calibrate."""
    CALIBRATING = auto()
    IDLE = auto()
    STEPPING = auto()
    STOPPING = auto()


@dataclass(frozen=True)
class RunningStep:
    plan: Plan
    tickets: tuple[Ticket, ...]
    began_s: float
    backlogged: bool
    """Whether it left other requests in the queue."""


@dataclass(eq=False)
class Pool:
    """One model on one device. It outlives the processes that serve it."""

    service: Service
    device: str
    reserved_bytes: int
    id: int = field(default_factory=lambda: next(_ids))
    state: State = State.WAITING
    link: Link | None = None
    timer: Timer | None = None
    """The back-off, or the time after which the process counts as stuck."""
    step: RunningStep | None = None
    held: dict[int, Ticket] = field(default_factory=dict)
    """The requests that it runs or holds state for."""
    owed: set[int] | None = None
    """Set when it is to retire: the requests that it answers first."""
    offered: tuple[Strategy, ...] = ()
    """What its process was asked to choose from."""
    cost: CostModel | None = None
    calibrated: bool = False
    """False if the cost is only a guess, because the model refused our probes."""
    token_bytes: int = 1
    least_work: int = 0
    """A step of this size has run, so none this small is refused, whatever is predicted."""
    memory_bytes: int = 0
    work_ceiling: float = float("inf")
    """Lowered by running out of memory, and raised again by good steps."""
    turn_s: float = 0.0
    """Device time used, for fair turns."""
    ready_s: float = 0.0
    stepped_s: float = float("-inf")
    """When its last step ended."""
    deaths_in_a_row: int = 0
    stuck: bool = False

    @property
    def last_used_s(self) -> float:
        return max(self.ready_s, self.stepped_s)

    @property
    def serving(self) -> bool:
        return self.state in (State.IDLE, State.STEPPING)

    @property
    def computing(self) -> bool:
        return self.state in (State.CALIBRATING, State.STEPPING)

    @property
    def staying(self) -> bool:
        return self.owed is None and self.state is not State.STOPPING

    def set_timer(self, timer: Timer | None) -> None:
        if self.timer:
            self.timer.cancel()
        self.timer = timer

    def kill_as_stuck(self) -> None:
        if self.link:
            self.stuck = True
            self.link.kill()

    def __str__(self) -> str:
        return f"{self.service.name} on {self.device}"
