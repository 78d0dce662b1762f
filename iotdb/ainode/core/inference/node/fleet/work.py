"""The work on a fleet frame, which for a lone series may outlast its request.

A pipe cannot divide one series. So the node gives the model a few of its windows at a time, asks
for the frame again before the timeout, and goes on where it was.
"""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from dataclasses import replace
from typing import TypeAlias

import numpy as np

from ...api.call import Answer, Call
from ...fleet.dispatch import Accepted
from ...store.spec import ModelSpec
from ..rpc.memory import CallMemory

Key: TypeAlias = tuple[bytes, list[ModelSpec]]

_FIRST_WINDOWS = 4
_GROWTH = 4


class FleetWork:
    def __init__(self, key: Key, accepted: Accepted, release: Callable[[], None]) -> None:
        self.key, self.steps, self._release = key, accepted.steps, release
        self.resumable = accepted.resumable
        self.answers = 0
        """From a model, so far."""
        self._size = _FIRST_WINDOWS if self.resumable and accepted.calls_per_series > 1 else 2**31
        self._call: Call | None = None
        self._parts: list[tuple[int, Answer]] = []
        self._done = 0

    def ask(self, call: Call | None) -> None:
        self._call, self._parts, self._done = call, [], 0

    def next_call(self) -> Call | None:
        """The next part of what was asked, until all of it is answered."""
        call, start, stop = self._call, self._done, self._done + self._size
        if not call or (self._parts and start >= len(call.points)):
            return None
        if not start and stop >= len(call.points):
            return call
        inputs, outputs = (
            slice(sum(n[:start]), sum(n[:stop])) for n in (call.points, call.horizons)
        )
        return replace(
            call,
            values=call.values[:, inputs],
            points=call.points[start:stop],
            horizons=call.horizons[start:stop],
            future=None if call.future is None else call.future[:, outputs],
        )

    def answered(self, part: Call, answer: Answer, pace: float) -> None:
        """`pace` is how long it took, as a share of the time that a part should take."""
        self._parts.append((self._done, answer))
        self._done, self.answers = self._done + len(part.points), self.answers + 1
        if self.resumable and (pace > 1 or len(part.points) == self._size):
            self._size = max(1, int(len(part.points) / max(pace, 1 / _GROWTH)))

    def shrink(self) -> bool:
        """After a part timed out. Whether a smaller one can be tried."""
        windows = len(part.points) if self.resumable and (part := self.next_call()) else 0
        self._size = max(1, windows // _GROWTH)
        return windows > 1

    def answer(self) -> Answer | None:
        """To what was asked."""
        parts = self._parts
        self.ask(None)
        if len(parts) <= 1:
            return parts[0][1] if parts else None
        failures = {start + n: why for start, each in parts for n, why in each.failures.items()}
        return Answer(np.hstack([each.values for _, each in parts]), failures)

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
