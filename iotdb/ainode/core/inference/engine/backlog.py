from __future__ import annotations

from collections import deque
from statistics import median

_RECENT_STEPS = 15
_SMOOTHING = 0.1
# The overdue turn keeps a quarter of the batches open to the other priorities.
_LARGEST_HIGH_SHARE = 0.75


class Backlog:
    """Predicts how long a new request would wait behind one model's queue."""

    def __init__(self) -> None:
        self.work = self.high_work = 0
        self._token_s: deque[float] = deque(maxlen=_RECENT_STEPS)
        self._typical_token_s: float | None = None
        self._high_share = 0.0

    def change(self, work: int, high: bool) -> None:
        self.work += work
        self.high_work += work * high

    def observe(self, work: int, high_work: int, seconds: float) -> None:
        """Learn from a step that left a queue behind: only those show how fast one drains."""
        self._token_s.append(seconds / work)
        if len(self._token_s) > _RECENT_STEPS // 3:
            self._typical_token_s = median(self._token_s)
        self._high_share += _SMOOTHING * (high_work / work - self._high_share)

    def wait_s(self, high: bool, calibrated_token_s: float) -> float:
        """On one pool with a device to itself."""
        token_s = self._typical_token_s or calibrated_token_s
        if high:
            return self.high_work * token_s
        # High-priority requests that arrive later still go first.
        return self.work * token_s / (1 - min(self._high_share, _LARGEST_HIGH_SHARE))
