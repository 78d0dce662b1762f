"""What the engine needs from the outside. Tests supply a fake clock and fake pools."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Protocol

from ..worker.messages import Command, Report


class Timer(Protocol):
    def cancel(self) -> None: ...


class Clock(Protocol):
    """The part of an asyncio loop that the engine uses."""

    def time(self) -> float: ...

    def call_at(self, when: float, callback: Callable[..., object], *args: Any) -> Timer: ...

    def call_soon(self, callback: Callable[..., object], *args: Any) -> Timer: ...


class Link(Protocol):
    """The node's end of one pool process."""

    def send(self, command: Command) -> None: ...

    def interrupt(self) -> None:
        """Ask it to give up the step that it is running. It may miss the request."""

    def kill(self) -> None:
        """End the process. No report follows, only the notice of its exit."""


class StartPool(Protocol):
    def __call__(self, on_report: Callable[[Report], None], on_exit: Callable[[str], None]) -> Link:
        """Start a pool process."""
