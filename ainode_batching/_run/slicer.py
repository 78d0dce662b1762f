"""Which devices go into the next statement."""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Callable, Iterable

_FIRST_DEVICES, _MOST_DEVICES, _GROWTH = 16, 4096, 16
# Longer slices would gain nothing, and an interruption would lose more.
_LONGEST_S = 15.0
# About 30 MB of the DataNode's heap.
_WANTED_ROWS = 1_000_000
_LONE_TRIES = 3


class Slicer:
    def __init__(
        self, count: int, done: Iterable[range], fitting: Callable[[range], range], timeout_s: float
    ) -> None:
        """A `timeout_s` of 0 or less is none."""
        self._fitting, self._waiting, start = fitting, deque[range](), 0
        for each in [*sorted(done, key=lambda each: each.start), range(count, count)]:
            if start < each.start:
                self._waiting.append(range(start, each.start))
            start = max(start, each.stop)
        self._size, self._most = _FIRST_DEVICES, float(_MOST_DEVICES)
        self._wanted_s = min(_LONGEST_S, timeout_s / 4) if timeout_s > 0 else _LONGEST_S
        self._lone_tries: Counter[int] = Counter()

    def __len__(self) -> int:
        """The devices that wait."""
        return sum(map(len, self._waiting))

    def take(self) -> range:
        stretch = self._waiting.popleft()
        devices = self._fitting(stretch[: self._size])
        if rest := stretch[len(devices) :]:
            self._waiting.appendleft(rest)
        return devices

    def ended(self, devices: range, seconds: float, rows: int) -> None:
        count = len(devices)
        by_time = count * self._wanted_s / max(seconds, 1e-3)
        if seconds < 2 * self._wanted_s:
            # A statement has a cost of its own, which smaller ones would only pay more often.
            by_time = max(by_time, count, self._size * (seconds < self._wanted_s / 2))
        self._most = min(_MOST_DEVICES, 1.1 * self._most)
        by_rows = count * _WANTED_ROWS / max(rows, 1)
        self._size = max(
            1, int(min(by_time, by_rows, self._most, max(_GROWTH * count, self._size)))
        )

    def too_large(self, devices: range) -> bool:
        """Like `halve`, and later slices stay smaller for a while."""
        self._most = min(self._most, max(_FIRST_DEVICES, len(devices) / 2))
        return self.halve(devices)

    def try_later(self, devices: range) -> None:
        """After all others, which it then cannot hold up."""
        self._waiting.append(devices)

    def halve(self, devices: range) -> bool:
        """Whether they will be tried again."""
        half = (len(devices) + 1) // 2
        self._size = min(self._size, half)
        if len(devices) > 1:
            self._waiting.extendleft([devices[half:], devices[:half]])
            return True
        self._lone_tries[devices.start] += 1
        if again := self._lone_tries[devices.start] < _LONE_TRIES:
            self.try_later(devices)
        return again
