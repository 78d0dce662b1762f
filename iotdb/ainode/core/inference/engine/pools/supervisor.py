from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto

from ...worker import messages
from ..ports import Link, StartPool

_LOAD_PATIENCE_S = 600
_FIRST_BACK_OFF_S = 0.5
_LONGEST_BACK_OFF_S = 30
_INTERRUPT_PERIOD_S = 0.25
_LEAST_ABANDONED_S = 5


class Phase(Enum):
    WAITING = auto()
    """It waits for room on its device."""
    LOADING = auto()
    READY = auto()
    DOWN = auto()


@dataclass(frozen=True)
class Exited:
    how: str


class Supervisor:
    """One pool's process: what it is doing, when it counts as stuck, and when it may restart."""

    def __init__(
        self, start_pool: StartPool, on_report: Callable[[messages.Report | Exited], None]
    ) -> None:
        self._start_pool = start_pool
        self._on_report = on_report
        self.phase = Phase.WAITING
        self.link: Link | None = None
        """None once the process has exited."""
        self.deaths_in_a_row = 0
        self.memory_bytes = 0
        self._limit_bytes = 0
        self.began_s = -math.inf
        self.expected_s = 0.0
        """When its current command began, and how long that should take."""
        self._due_s = math.inf
        self._interrupt_s = math.inf
        self.ready_s = 0.0
        self._load_s = 0.0

    @property
    def running(self) -> bool:
        return self.phase is Phase.READY or self.phase is Phase.LOADING

    @property
    def loading_bytes(self) -> int:
        return self.load.memory_bytes if self.phase is Phase.LOADING else 0

    def limit(self, memory_bytes: int) -> None:
        """While it loads, it keeps the limit that it began with."""
        if self.phase is Phase.READY and memory_bytes != self._limit_bytes:
            self._limit_bytes = memory_bytes
            self.send(messages.Limit(memory_bytes))

    def is_stuck(self, now_s: float) -> bool:
        return now_s >= self._due_s and self.running

    def may_restart(self, now_s: float) -> bool:
        return now_s >= self._due_s and self.phase is Phase.DOWN and self.link is None

    def next_due_s(self, now_s: float) -> float:
        return min(self._due_s if self._due_s > now_s else math.inf, self._interrupt_s)

    def start(self, load: messages.Load, now_s: float) -> None:
        """Raises OSError."""
        self.phase = Phase.LOADING
        self.load = load
        self._limit_bytes = load.memory_bytes
        self.link = self._start_pool(self._on_report, self._exited)
        self.link.send(load)
        self.expect(0, _LOAD_PATIENCE_S, now_s)

    def loaded(self, memory_bytes: int, now_s: float) -> None:
        self.phase = Phase.READY
        self.memory_bytes = memory_bytes
        self.ready_s = now_s
        self._load_s = now_s - self.began_s
        self.clear_deadline()

    def send(self, command: messages.Command) -> None:
        assert self.link
        self.link.send(command)

    def expect(self, expected_s: float, patience_s: float, now_s: float) -> None:
        self.began_s = now_s
        self.expected_s = expected_s
        self._due_s = now_s + patience_s
        self._interrupt_s = math.inf

    def clear_deadline(self) -> None:
        self._due_s = math.inf
        self._interrupt_s = math.inf

    def stepped(self, memory_bytes: int) -> None:
        self.memory_bytes = memory_bytes
        self.deaths_in_a_row = 0
        self.clear_deadline()

    def abandon(self, interruptible: bool, now_s: float) -> None:
        """Nobody waits for its work. Once that has taken as long as a new start, it is stuck."""
        patience_s = _LEAST_ABANDONED_S if interruptible else max(_LEAST_ABANDONED_S, self._load_s)
        self._due_s = min(self._due_s, now_s + patience_s)
        # Again and again, since the step may not have begun, or may swallow the exception.
        if interruptible and not now_s < self._interrupt_s < math.inf:
            if self.link and now_s >= self._interrupt_s:
                self.link.interrupt()
            self._interrupt_s = now_s + _INTERRUPT_PERIOD_S

    def count_death(self) -> float:
        """Count a death, and return the pause before the next start."""
        self.deaths_in_a_row += 1
        repeats = min(self.deaths_in_a_row, 16) - 2
        return 0 if repeats < 0 else min(_FIRST_BACK_OFF_S * 2**repeats, _LONGEST_BACK_OFF_S)

    def kill(self, restart_s: float) -> None:
        self.phase = Phase.DOWN
        self._due_s = restart_s
        self._interrupt_s = math.inf
        if self.link:
            self.link.kill()

    def _exited(self, how: str) -> None:
        self.link = None
        self.memory_bytes = 0
        self._on_report(Exited(how))
