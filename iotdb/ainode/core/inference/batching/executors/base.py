from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Generator, Sequence
from typing import Generic, TypeVar

from ...api import Request, Series

State = TypeVar("State")


class Executor(ABC, Generic[State]):
    """States are immutable, so a pass that fails leaves every request as it was."""

    @abstractmethod
    def begin(self, request: Request) -> State: ...

    @abstractmethod
    def run_pass(self, states: Sequence[State]) -> Generator[float, None, list[State]]:
        """One forward pass. Wherever it may be paused, it yields the share that is done."""

    @abstractmethod
    def answer(self, state: State) -> Series: ...

    def finish_pass(self, states: Sequence[State]) -> list[State]:
        running = self.run_pass(states)
        while True:
            try:
                next(running)
            except StopIteration as finished:
                return finished.value
