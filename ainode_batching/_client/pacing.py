"""Feeds a fleet to the node in chunks, as fast as the node takes them."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from iotdb.ainode.core.inference.api.errors import Overloaded, TimedOut
from iotdb.ainode.core.inference.api.limits import MAX_FRAME_BYTES
from iotdb.ainode.core.inference.fleet import limits
from iotdb.ainode.core.inference.wire.client import Refused
from iotdb.ainode.core.inference.wire.frame import Arguments, Forecasts

from .error import FleetError
from .link import Link
from .table import Table

# A fast device needs more, to have a step running and one sent ahead while the rest travel.
_IN_FLIGHT, _MOST_IN_FLIGHT = 3, 8
_FIRST_SERIES = 16
_CHUNK_S = 1.0
# However fast the model, so that the node holds no more for a large fleet than for a small one.
_CHUNK_VALUES = 131_072
_GROWTH = 4
_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 0.1, 2.0
_OVERLOAD_PATIENCE_S = 600
# The header, the offsets, and the RPC's own fields at their largest.
_FRAME_OVERHEAD_BYTES = 512 * 1024


@dataclass(frozen=True)
class _Sent:
    link: Link
    series: range
    at_s: float
    done_before: int


class Pacer:
    """One thread: it sends until its window is full, then waits for the oldest reply."""

    def __init__(self, table: Table, given: Arguments, horizon: int) -> None:
        self._table, self._given = table, given
        self._most_series = min(
            limits.MAX_SERIES, limits.MAX_REPLY_VALUES // max(given.reply_values(horizon), 1)
        )
        self._most_rows = min(
            limits.MAX_ROWS,
            limits.MAX_INPUT_VALUES // given.columns,
            (MAX_FRAME_BYTES - _FRAME_OVERHEAD_BYTES) // (8 * (1 + given.columns)),
        )
        self._chunk_rows = min(self._most_rows, _CHUNK_VALUES // given.columns)
        self._waiting: deque[range] = deque()
        self._size, self._done = _FIRST_SERIES, 0
        self._idle: list[Link] = []
        self._window = _IN_FLIGHT
        self._timed_out: set[int] = set()
        self._pause_s = self._paused_s = 0.0

    def run(self, connect: Callable[[], Link]) -> Iterator[tuple[range, Forecasts]]:
        """Yields each series once, in any order."""
        # A call with no series has the node check every argument before any work is sent.
        yield from self._feed(range(0), connect)
        if count := len(self._table.offsets) - 1:
            yield from self._feed(range(count), connect)

    def _feed(
        self, series: range, connect: Callable[[], Link]
    ) -> Iterator[tuple[range, Forecasts]]:
        self._waiting.append(series)
        idle, flying = self._idle, deque[_Sent]()
        while self._waiting or flying:
            if self._waiting and len(flying) < self._window:
                chunk = self._next_chunk()
                if reason := self._too_long(chunk):
                    yield chunk, self._failure(reason)
                    continue
                link = idle.pop() if idle else connect()
                link.send(self._table.chunk(chunk))
                flying.append(_Sent(link, chunk, time.monotonic(), self._done))
                continue
            sent = flying.popleft()
            if forecasts := self._receive(sent):
                yield sent.series, forecasts
            idle.append(sent.link)

    def _next_chunk(self) -> range:
        series, offsets = self._waiting.popleft(), self._table.offsets
        fitting = offsets.searchsorted(offsets[series.start] + self._chunk_rows, "right") - 1
        size = max(1, min(self._size, self._most_series, int(fitting) - series.start))
        if series[size:]:
            # Where a chunk is cut short of its second, further chunks make up for it.
            self._window = min(_IN_FLIGHT * self._size // size, _MOST_IN_FLIGHT)
            self._waiting.appendleft(series[size:])
        return series[:size]

    def _too_long(self, chunk: range) -> str | None:
        rows = self._table.offsets[chunk.stop] - self._table.offsets[chunk.start]
        if rows <= self._most_rows:
            return None
        return f"The series has {rows:,} rows; with these columns the limit is {self._most_rows:,}."

    def _receive(self, sent: _Sent) -> Forecasts | None:
        """None if the chunk will be sent again."""
        try:
            forecasts = sent.link.receive()
        except Refused as refusal:
            if refusal.code == Overloaded.code:
                self._wait_out(refusal)
                self._waiting.appendleft(sent.series)
                return None
            if refusal.code == TimedOut.code and sent.series:
                return self._after_timeout(sent.series, refusal)
            raise FleetError(refusal.message) from None
        self._pause_s = self._paused_s = 0.0
        if count := len(sent.series):
            self._done += count
            # Chunks in flight share the node, so its rate counts all that ended in the meantime.
            rate = (self._done - sent.done_before) / max(time.monotonic() - sent.at_s, 1e-6)
            self._size = max(1, min(int(rate * _CHUNK_S), _GROWTH * max(count, self._size // 2)))
        return forecasts

    def _wait_out(self, refusal: Refused) -> None:
        if self._paused_s > _OVERLOAD_PATIENCE_S:
            raise FleetError(
                f"The node has taken nothing for {_OVERLOAD_PATIENCE_S} s. {refusal.message}"
            ) from None
        self._size = max(1, self._size // 2)
        self._pause_s = min(max(2 * self._pause_s, _FIRST_PAUSE_S), _LONGEST_PAUSE_S)
        self._paused_s += self._pause_s
        time.sleep(self._pause_s)

    def _after_timeout(self, series: range, refusal: Refused) -> Forecasts | None:
        if len(series) == 1:
            if series.start in self._timed_out:
                return self._failure(refusal.message)
            self._timed_out.add(series.start)
        half = (len(series) + 1) // 2
        self._waiting.extendleft(part for part in (series[half:], series[:half]) if part)
        self._size = min(self._size, half)
        return None

    def _failure(self, reason: str) -> Forecasts:
        """The reply for one series."""
        none, columns = np.zeros(0, np.int64), self._given.targets * self._given.columns_per_target
        return Forecasts(none, none, np.zeros((columns, 0)), np.zeros(1, np.int64), {0: reason})
