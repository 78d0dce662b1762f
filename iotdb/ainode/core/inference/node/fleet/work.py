"""The work on a fleet frame, which for a lone series may outlast its request.

A pipe cannot divide one series. So the node gives the model a few of its windows at a time, asks
for the frame again before the timeout, and goes on where it was.
"""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from dataclasses import replace
from typing import TypeAlias

from ...api.call import Answer, Call
from ...fleet.dispatch import Accepted
from ...store.spec import ModelSpec
from ..rpc.memory import CallMemory

Key: TypeAlias = tuple[bytes, list[ModelSpec]]

_FIRST_WINDOWS = 4
_GROWTH = 4


class FleetWork:
    def __init__(self, key: Key, accepted: Accepted, release: Callable[[], None]) -> None:
        self.key = key
        self.steps = accepted.steps
        self._release = release
        self.resumable = accepted.resumable
        self.answers = 0
        """From a model, so far."""
        self._size = _FIRST_WINDOWS if self.resumable and accepted.calls_per_series > 1 else 2**31
        self._call: Call | None = None
        self._parts: list[Answer] = []
        self._done = 0

    def ask(self, call: Call | None) -> None:
        self._call = call
        self._parts = []
        self._done = 0

    def next_call(self) -> Call | None:
        """The next part of what was asked, until all of it is answered."""
        call = self._call
        if not call or (self._parts and self._done >= len(call.batch)):
            return None
        if not self._done and self._size >= len(call.batch):
            return call
        return replace(call, batch=call.batch.slice(self._done, self._done + self._size))

    def answered(self, part: Call, answer: Answer, pace: float) -> None:
        """`pace` is how long it took, as a share of the time that a part should take."""
        windows = len(part.batch)
        self._parts.append(answer)
        self._done += windows
        self.answers += 1
        if self.resumable and (pace > 1 or windows == self._size):
            self._size = max(1, int(windows / max(pace, 1 / _GROWTH)))

    def shrink(self) -> bool:
        """After a part timed out. Whether a smaller one can be tried."""
        windows = len(part.batch) if self.resumable and (part := self.next_call()) else 0
        self._size = max(1, windows // _GROWTH)
        return windows > 1

    def answer(self) -> Answer | None:
        """The answer to all that was asked."""
        parts = self._parts
        self.ask(None)
        return Answer.concat(parts) if parts else None

    def close(self) -> None:
        self.steps.close()
        self.ask(None)
        self._release()


class UnfinishedWork:
    def __init__(self, memory: CallMemory) -> None:
        self._memory = memory
        self._kept: dict[FleetWork, asyncio.TimerHandle] = {}

    def resume_or_begin(self, key: Key, accepted: Accepted) -> FleetWork:
        """Raises InferenceError."""
        for work in self._kept:
            if work.key == key:
                self._kept.pop(work).cancel()
                return work
        return FleetWork(key, accepted, self._memory.reserve(accepted.held_bytes))

    def keep(self, work: FleetWork, seconds: float) -> None:
        def forget() -> None:
            del self._kept[work]
            work.close()

        self._kept[work] = asyncio.get_running_loop().call_later(seconds, forget)
