"""Watches over one pool's process, from its start to its exit."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto

from ...worker import messages
from ..ports import Link, StartPool

_LOAD_TIMEOUT_S = 600
# A process restarts at once after its first death. Then the pause doubles, between these limits.
_FIRST_BACK_OFF_S = 0.5
_LONGEST_BACK_OFF_S = 30
# This keeps the power of two from overflowing. It is well past the longest pause.
_MAX_DOUBLINGS = 14
_INTERRUPT_PERIOD_S = 0.25
# A step that no caller waits for may go on for at least this long before its process is replaced.
_MIN_ABANDONED_S = 5


class Phase(Enum):
    """The stage of life of a pool's process."""

    WAITING = auto()
    """The process has not been started, because it waits for room on its device."""
    LOADING = auto()
    READY = auto()
    DOWN = auto()


@dataclass(frozen=True)
class Exited:
    """The report that a pool's process has ended. `how` is, for example, "signal 9"."""

    how: str


class Supervisor:
    """Tracks what one pool's process is doing, when it counts as stuck, and when it may restart."""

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
        """When its current command began."""
        self.expected_s = 0.0
        """How long that command should take."""
        self._due_s = math.inf
        """When a running process counts as stuck, or when one that is down may restart."""
        self._interrupt_s = math.inf
        """When to interrupt an abandoned step next."""
        self.ready_s = 0.0
        """When the model last finished loading."""
        self._load_s = 0.0
        """How long that load took."""

    @property
    def running(self) -> bool:
        """Whether the process is loading or ready."""
        return self.phase is Phase.READY or self.phase is Phase.LOADING

    @property
    def loading_bytes(self) -> int:
        """The memory that the process was lent for its load, or 0 if it is not loading."""
        return self.load.memory_bytes if self.phase is Phase.LOADING else 0

    def set_memory_limit(self, memory_bytes: int) -> None:
        """Send the process a new memory limit. One that is loading keeps its first limit."""
        if self.phase is Phase.READY and memory_bytes != self._limit_bytes:
            self._limit_bytes = memory_bytes
            self.send(messages.Limit(memory_bytes))

    def is_stuck(self, now_s: float) -> bool:
        """Return whether the current command has passed its time limit."""
        return now_s >= self._due_s and self.running

    def may_restart(self, now_s: float) -> bool:
        """Return whether the old process has exited, and the pause after that is over."""
        return now_s >= self._due_s and self.phase is Phase.DOWN and self.link is None

    def next_due_s(self, now_s: float) -> float:
        """Return when the process next needs attention, or infinity."""
        return min(self._due_s if self._due_s > now_s else math.inf, self._interrupt_s)

    def start(self, load: messages.Load, now_s: float) -> None:
        """Start a process, and tell it to load the model. Raises OSError."""
        self.phase = Phase.LOADING
        self.load = load
        self._limit_bytes = load.memory_bytes
        self.link = self._start_pool(self._on_report, self._handle_exit)
        self.link.send(load)
        self.start_timer(0, _LOAD_TIMEOUT_S, now_s)

    def record_loaded(self, memory_bytes: int, now_s: float) -> None:
        """Record that the model is loaded."""
        self.phase = Phase.READY
        self.memory_bytes = memory_bytes
        self.ready_s = now_s
        self._load_s = now_s - self.began_s
        self.stop_timer()

    def send(self, command: messages.Command) -> None:
        """Send a command to the running process."""
        assert self.link
        self.link.send(command)

    def start_timer(self, expected_s: float, timeout_s: float, now_s: float) -> None:
        """Record that a command begins now. After `timeout_s`, the process counts as stuck."""
        self.began_s = now_s
        self.expected_s = expected_s
        self._due_s = now_s + timeout_s
        self._interrupt_s = math.inf

    def stop_timer(self) -> None:
        """Record that the current command has ended."""
        self._due_s = math.inf
        self._interrupt_s = math.inf

    def record_stepped(self, memory_bytes: int) -> None:
        """Record that a step has ended, which shows that the process works."""
        self.memory_bytes = memory_bytes
        self.deaths_in_a_row = 0
        self.stop_timer()

    def abandon(self, interruptible: bool, now_s: float) -> None:
        """Limit the time of a step that no caller waits for. This is called in every turn.

        The step is interrupted if it can be. Otherwise it may go on for as long as a restart would
        take. After that the process counts as stuck.
        """
        timeout_s = _MIN_ABANDONED_S if interruptible else max(_MIN_ABANDONED_S, self._load_s)
        self._due_s = min(self._due_s, now_s + timeout_s)
        if not interruptible:
            return
        if self._interrupt_s == math.inf:
            self._interrupt_s = now_s + _INTERRUPT_PERIOD_S
        elif now_s >= self._interrupt_s:
            # This is repeated, since the step may not have begun, or may swallow the exception.
            if self.link:
                self.link.interrupt()
            self._interrupt_s = now_s + _INTERRUPT_PERIOD_S

    def count_death(self) -> float:
        """Count a death, and return the pause before the next start."""
        self.deaths_in_a_row += 1
        if self.deaths_in_a_row == 1:
            return 0
        doublings = min(self.deaths_in_a_row - 2, _MAX_DOUBLINGS)
        return min(_FIRST_BACK_OFF_S * 2**doublings, _LONGEST_BACK_OFF_S)

    def kill(self, restart_s: float) -> None:
        """Kill the process. A new one may start at `restart_s`."""
        self.phase = Phase.DOWN
        self._due_s = restart_s
        self._interrupt_s = math.inf
        if self.link:
            self.link.kill()

    def _handle_exit(self, how: str) -> None:
        self.link = None
        self.memory_bytes = 0
        self._on_report(Exited(how))
