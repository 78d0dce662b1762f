"""Decides which devices go into the next statement.

Slices start small. They grow until one takes a quarter of IoTDB's query timeout or `_LONGEST_S`,
reads `_TARGET_ROWS` rows, or has `_MAX_DEVICES` devices.
"""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Callable, Iterable

_FIRST_DEVICES = 16
_MAX_DEVICES = 4096
_GROWTH = 16
# Longer slices would gain nothing, and an interruption would lose more.
_LONGEST_S = 15.0
# This many rows take about 30 MB of the DataNode's heap.
_TARGET_ROWS = 1_000_000
# After a slice that was too large, the limit on their size recovers by this factor for each slice.
_RECOVERY = 1.1
# The model's work for a slice that fails is lost. So after a faulty device, a slice has at most
# this share of the devices that have passed since, and stays small where such devices are common.
_SHARE_AFTER_FAULT = 1 / 3


class Slicer:
    """The devices that wait, cut into slices by the time and rows that earlier ones took."""

    def __init__(
        self, count: int, done: Iterable[range], fitting: Callable[[range], range], timeout_s: float
    ) -> None:
        """Queue those of `count` devices that are not done. `timeout_s` is 0 for no timeout."""
        self._fitting = fitting
        self._waiting = deque[range]()
        start = 0
        for finished in [*sorted(done, key=lambda devices: devices.start), range(count, count)]:
            if start < finished.start:
                self._waiting.append(range(start, finished.start))
            start = max(start, finished.stop)
        self._size = _FIRST_DEVICES
        self._size_limit = float(_MAX_DEVICES)
        self._passed_since_fault = math.inf
        self._wanted_s = min(_LONGEST_S, timeout_s / 4) if timeout_s > 0 else _LONGEST_S

    def __len__(self) -> int:
        """Return the number of devices that wait."""
        return sum(map(len, self._waiting))

    def take(self) -> range:
        """Remove the next slice from the queue."""
        stretch = self._waiting.popleft()
        limit = max(_FIRST_DEVICES, _SHARE_AFTER_FAULT * self._passed_since_fault)
        devices = self._fitting(stretch[: int(min(self._size, limit))])
        if rest := stretch[len(devices) :]:
            self._waiting.appendleft(rest)
        return devices

    def ended(self, devices: range, seconds: float, rows: int) -> None:
        """Size the next slices by what this one took."""
        count = len(devices)
        self._passed_since_fault += count
        by_time = count * self._wanted_s / max(seconds, 1e-3)
        # Each statement has a fixed cost, which smaller slices would only pay more often.
        if seconds < 2 * self._wanted_s:
            by_time = max(by_time, count)
        if seconds < self._wanted_s / 2:
            by_time = max(by_time, self._size)
        by_rows = count * _TARGET_ROWS / max(rows, 1)
        by_growth = max(_GROWTH * count, self._size)
        self._size_limit = min(_MAX_DEVICES, _RECOVERY * self._size_limit)
        self._size = max(1, int(min(by_time, by_rows, by_growth, self._size_limit)))

    def halve(self, devices: range) -> None:
        """Put the two halves of a slice that failed at the front of the queue."""
        half = (len(devices) + 1) // 2
        self._size = min(self._size, half)
        self._waiting.extendleft([devices[half:], devices[:half]])

    def note_too_large(self, devices: range) -> None:
        """Keep slices smaller than this one for a while."""
        self._size_limit = min(self._size_limit, max(_FIRST_DEVICES, len(devices) / 2))

    def note_faulty_device(self) -> None:
        """Keep slices small for a while, since a device has made its statement fail."""
        self._passed_since_fault = 0

    def try_next(self, devices: range) -> None:
        """Put devices at the front of the queue."""
        self._waiting.appendleft(devices)

    def try_later(self, devices: range) -> None:
        """Put devices after all others, which they then cannot hold up."""
        self._waiting.append(devices)
