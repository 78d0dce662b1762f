from __future__ import annotations

import math
from collections import deque
from collections.abc import Sequence

_RECENT_STEPS = 120
_LEAST_STEPS = 6
# What is admitted must hold through the machine's slower spells, though not through one outlier.
_SLOW_QUANTILE = 0.9
_MEMORY_S = 15
# The overdue turn keeps a quarter of the batches open to the other priorities.
_LARGEST_HIGH_SHARE = 0.75
_DEVIATIONS = 3


class Backlog:
    """Predicts how long a new request could wait behind one model's queue."""

    def __init__(self) -> None:
        self.work = self.high_work = 0
        self._token_s: deque[float] = deque(maxlen=_RECENT_STEPS)
        self._slow_token_s: float | None = None
        self._served = self._high_served = self._high_squares = 0.0

    def change(self, work: int, high: bool) -> None:
        self.work += work
        self.high_work += work * high

    def observe(self, work: int, high_works: Sequence[int], seconds: float) -> None:
        """Learn from a step that left a queue behind: only those show how fast one drains."""
        self._token_s.append(seconds / work)
        if (count := len(self._token_s)) >= _LEAST_STEPS:
            self._slow_token_s = sorted(self._token_s)[int(_SLOW_QUANTILE * (count - 1))]
        fading = math.exp(-seconds / _MEMORY_S)
        self._served = fading * self._served + work
        self._high_served = fading * self._high_served + sum(high_works)
        self._high_squares = fading * self._high_squares + sum(each**2 for each in high_works)

    def wait_s(self, high: bool, calibrated_token_s: float) -> float:
        """On one pool with a device to itself."""
        token_s = self._slow_token_s or calibrated_token_s
        if high or not self._served:
            return (self.high_work if high else self.work) * token_s
        # High-priority requests that arrive meanwhile go first: their mean, and how it varies.
        left_over = 1 - min(self._high_served / self._served, _LARGEST_HIGH_SHARE)
        passing = self.work / left_over
        # The mean is itself uncertain while little has been served.
        uncertainty = 1 + passing / self._served
        deviation = math.sqrt(passing * uncertainty * self._high_squares / self._served)
        return (self.work + _DEVIATIONS * deviation) / left_over * token_s
