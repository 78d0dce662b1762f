"""One limit for the memory of open calls, and of replies that their callers have yet to read."""

from __future__ import annotations

import logging
import time
from collections import deque
from collections.abc import Callable, Sequence

import psutil

from ...api.errors import InvalidRequest, Overloaded
from ...api.units import size_text
from ...fleet.limits import MAX_OPEN_BYTES
from ...worker import libc
from ..fleet.window_cache import WindowCache

_log = logging.getLogger(__name__)

READER_PATIENCE_S, _SILENT_READER_S = 10, 60
_SLOWEST_READER_BYTES_PER_S = 1024**2
# More than an ordinary fleet needs, so that one that follows soon finds its pages still mapped.
_GROWTH_KEPT_BYTES = 80 * 1024**2
SLICE_BYTES = 256 * 1024
"""A reply that is no larger is written at once, and is not counted."""


class UnreadReply:
    """Goes out in slices, since a transport copies all that it is given, and TLS several times."""

    def __init__(self, parts: Sequence[bytes], hang_up: Callable[[], None]) -> None:
        self.size_bytes, self.hang_up = sum(map(len, parts)), hang_up
        self.slices = deque(
            memoryview(part)[start : start + SLICE_BYTES]
            for part in parts
            for start in range(0, len(part), SLICE_BYTES)
        )
        self.read_s = time.monotonic()
        self.due_s = self.read_s + READER_PATIENCE_S
        """From then on its caller is behind. Reading earns time, but none can be saved up."""

    def take(self) -> memoryview:
        self.read_s, taken = time.monotonic(), self.slices.popleft()
        earned_s = len(taken) / _SLOWEST_READER_BYTES_PER_S
        self.due_s = min(self.due_s + earned_s, self.read_s + READER_PATIENCE_S)
        return taken


class CallMemory:
    """A large call reserves room before it runs, so its reply never has to wait for any."""

    def __init__(self) -> None:
        self.held_bytes = 0
        self.cache = WindowCache()
        """It has what calls leave free."""
        self._replies: set[UnreadReply] = set()
        self._used = False
        self._process = psutil.Process()
        self._at_start_bytes = self._process.memory_info().rss

    def reserve(self, size_bytes: int) -> Callable[[], None]:
        """Returns how to give it back. Readers that are behind give way. Raises InferenceError."""
        if size_bytes > MAX_OPEN_BYTES:
            raise InvalidRequest(
                f"Request too large: its reply needs {size_text(size_bytes)}, and all calls "
                f"together have {size_text(MAX_OPEN_BYTES)}. Send fewer columns or a lower horizon."
            )
        while self.held_bytes + size_bytes > MAX_OPEN_BYTES:
            slowest = min(self._replies, key=lambda reply: reply.due_s, default=None)
            if not slowest or time.monotonic() < slowest.due_s:
                limit = size_text(MAX_OPEN_BYTES)
                raise Overloaded(f"open calls and unread replies fill their {limit}. Retry in 1 s.")
            self._give_up(slowest, "reads too slowly, and another call needs the memory")
        self.cache.shrink_to(MAX_OPEN_BYTES - self.held_bytes - size_bytes)
        # The allocator keeps freed arrays for reuse, and they must not take us past the limit.
        if self._growth_bytes() + size_bytes > MAX_OPEN_BYTES:
            libc.trim()
        self.held_bytes += size_bytes
        self._used = True

        def release() -> None:
            nonlocal size_bytes
            self.held_bytes, size_bytes = self.held_bytes - size_bytes, 0

        return release

    def add(self, reply: UnreadReply) -> None:
        self._replies.add(reply)
        self.held_bytes += reply.size_bytes

    def remove(self, reply: UnreadReply) -> None:
        if reply in self._replies:
            self._replies.remove(reply)
            self.held_bytes -= reply.size_bytes

    def drop_silent_readers(self) -> None:
        for reply in [*self._replies]:
            if time.monotonic() > reply.read_s + _SILENT_READER_S:
                self._give_up(reply, f"has read nothing for {_SILENT_READER_S} s")

    def was_used(self) -> bool:
        """Since the last time that this was asked."""
        used, self._used = self._used or self.held_bytes > 0, False
        return used

    def give_back(self, everything: bool) -> None:
        """By itself the allocator returns only what lies at the end of its heap."""
        if everything or self._growth_bytes() > _GROWTH_KEPT_BYTES:
            libc.trim()

    def _growth_bytes(self) -> int:
        return self._process.memory_info().rss - self._at_start_bytes

    def _give_up(self, reply: UnreadReply, why: str) -> None:
        _log.warning("A reply of %s is dropped: its caller %s", size_text(reply.size_bytes), why)
        self.remove(reply)
        reply.hang_up()
