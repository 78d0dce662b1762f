"""What keeps one connection from using up the memory or the time of all."""

from __future__ import annotations

import asyncio
import time
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

Holder = TypeVar("Holder", bound=Hashable)

_REST_PER_SECOND_WORKED = 3


class LargeFrames(Generic[Holder]):
    """The bytes that large frames have really sent, up to a limit for all of them."""

    def __init__(self, limit_bytes: int) -> None:
        self._limit_bytes, self._total_bytes = limit_bytes, 0
        self._held: OrderedDict[Holder, int] = OrderedDict()
        """The longest silent first."""

    def hold(self, holder: Holder, size_bytes: int) -> None:
        self.release(holder)
        self._held[holder] = size_bytes
        self._total_bytes += size_bytes

    def release(self, holder: Holder) -> None:
        self._total_bytes -= self._held.pop(holder, 0)

    def in_excess(self) -> Holder | None:
        """Who must give way, if anyone: a sender that has stalled goes before one that has not."""
        return next(iter(self._held)) if self._total_bytes > self._limit_bytes else None


class SlowLane(Generic[Holder]):
    """Runs heavy work one piece at a time, in at most a quarter of the event loop's time."""

    def __init__(self) -> None:
        self._waiting: OrderedDict[Holder, Callable[[], None]] = OrderedDict()
        self._resting = False

    def __len__(self) -> int:
        return len(self._waiting)

    def enter(self, holder: Holder, work: Callable[[], None]) -> None:
        self._waiting[holder] = work
        if not self._resting:
            self._run_next()

    def leave(self, holder: Holder) -> bool:
        """Whether it was waiting."""
        return self._waiting.pop(holder, None) is not None

    def _run_next(self) -> None:
        self._resting = bool(self._waiting)
        if self._waiting:
            began_s = time.thread_time()
            self._waiting.popitem(last=False)[1]()
            rest_s = _REST_PER_SECOND_WORKED * (time.thread_time() - began_s)
            asyncio.get_running_loop().call_later(rest_s, self._run_next)
