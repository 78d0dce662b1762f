"""One memory limit for open calls and for replies that their callers have not read yet."""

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

READER_PATIENCE_S = 10
"""How far a caller may fall behind the slowest allowed reading speed."""
_SLOWEST_READER_BYTES_PER_S = 1024**2
# A caller that reads nothing for this long loses its reply, even if memory is plentiful.
_SILENT_READER_S = 60
# An idle node keeps this much freed memory. It is more than an ordinary fleet call needs, so the
# next one finds its pages still mapped.
_GROWTH_KEPT_BYTES = 80 * 1024**2
SLICE_BYTES = 256 * 1024
"""A reply up to this size is written at once, and does not count against the limit."""


class UnreadReply:
    """A large reply that is being sent in slices.

    It is not written at once because a transport copies all that it is given, and TLS copies it
    several times.
    """

    def __init__(self, parts: Sequence[bytes], hang_up: Callable[[], None]) -> None:
        self.size_bytes = sum(map(len, parts))
        self.hang_up = hang_up
        self.slices = deque(
            memoryview(part)[start : start + SLICE_BYTES]
            for part in parts
            for start in range(0, len(part), SLICE_BYTES)
        )
        self.last_read_s = time.monotonic()
        self.due_s = self.last_read_s + READER_PATIENCE_S
        """When the caller counts as too slow. Reading moves it up to READER_PATIENCE_S ahead."""

    def take(self) -> memoryview:
        """Remove and return the next slice, and credit the caller for having read the last."""
        self.last_read_s = time.monotonic()
        next_slice = self.slices.popleft()
        earned_s = len(next_slice) / _SLOWEST_READER_BYTES_PER_S
        self.due_s = min(self.due_s + earned_s, self.last_read_s + READER_PATIENCE_S)
        return next_slice


class CallMemory:
    """Accounts for the memory of large calls, their replies and the window cache.

    A large call reserves room before it runs, so its reply never has to wait for memory.
    """

    def __init__(self) -> None:
        self.held_bytes = 0
        self.cache = WindowCache()
        """The cache uses the room that calls leave free."""
        self._replies: set[UnreadReply] = set()
        self._used = False
        self._process = psutil.Process()
        self._initial_rss_bytes = self._process.memory_info().rss

    def reserve(self, size_bytes: int) -> Callable[[], None]:
        """Reserve memory for a call, and return a function that releases it.

        Replies whose callers read too slowly are dropped to make room. Raises InvalidRequest if the
        call could never fit, and Overloaded if it does not fit now.
        """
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
            self._drop_reply(slowest, "reads too slowly, and another call needs the memory")
        self.cache.shrink_to(MAX_OPEN_BYTES - self.held_bytes - size_bytes)
        # The allocator keeps freed arrays for reuse, and they must not take us past the limit.
        if self._growth_bytes() + size_bytes > MAX_OPEN_BYTES:
            libc.trim()
        self.held_bytes += size_bytes
        self._used = True

        def release() -> None:
            nonlocal size_bytes
            self.held_bytes -= size_bytes
            # A second release then changes nothing.
            size_bytes = 0

        return release

    def add(self, reply: UnreadReply) -> None:
        """Count a reply until it is removed."""
        self._replies.add(reply)
        self.held_bytes += reply.size_bytes

    def remove(self, reply: UnreadReply) -> None:
        """Stop counting a reply, if it is still counted."""
        if reply in self._replies:
            self._replies.remove(reply)
            self.held_bytes -= reply.size_bytes

    def drop_silent_readers(self) -> None:
        """Disconnect the callers that have stopped reading their replies."""
        for reply in [*self._replies]:
            if time.monotonic() > reply.last_read_s + _SILENT_READER_S:
                self._drop_reply(reply, f"has read nothing for {_SILENT_READER_S} s")

    def was_used(self) -> bool:
        """Return whether any memory was held since this method was last called."""
        used = self._used or self.held_bytes > 0
        self._used = False
        return used

    def trim_heap(self, everything: bool) -> None:
        """Return freed memory to the system if much is held, or if `everything` is set.

        By itself the allocator returns only what lies at the end of its heap.
        """
        if everything or self._growth_bytes() > _GROWTH_KEPT_BYTES:
            libc.trim()

    def _growth_bytes(self) -> int:
        return self._process.memory_info().rss - self._initial_rss_bytes

    def _drop_reply(self, reply: UnreadReply, reason: str) -> None:
        _log.warning("A reply of %s is dropped: its caller %s", size_text(reply.size_bytes), reason)
        self.remove(reply)
        reply.hang_up()
