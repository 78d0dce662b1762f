from __future__ import annotations

from collections import deque
from statistics import median

_RECENT_GAPS = 9
_GAPS_OF_PATIENCE = 4
_LEAST_PATIENCE_S = 0.002


class Arrivals:
    """Judges from recent traffic whether another request is about to arrive.

    Two things say so: callers that were just answered and have not come back yet, and a stream of
    arrivals that overlap one another. Either counts only if such arrivals have lately been prompt.
    A lone sequential caller shows neither.
    """

    def __init__(self) -> None:
        self._due_back = 0
        self._streaming = False
        self._gaps_s: deque[float] = deque(maxlen=_RECENT_GAPS)
        self._last_event_s = self._answered_s = float("-inf")

    def arrived(self, now_s: float, others_present: bool) -> None:
        if self._due_back or others_present:
            self._gaps_s.append(max(0.0, now_s - self._last_event_s))
        self._streaming = others_present and not self._due_back
        self._due_back = max(0, self._due_back - 1)
        self._last_event_s = max(now_s, self._last_event_s)

    def answered(self, callers: int, now_s: float) -> None:
        if callers:
            self._due_back, self._last_event_s, self._answered_s = callers, now_s, now_s

    def all_back_by(self, worth_waiting_s: float) -> float:
        """How long to wait for the callers just answered, if all of them are that prompt.

        Without that, callers that once fell into two groups would take turns for ever, and pay
        each step's overhead twice.
        """
        if (
            self._due_back
            and self._gaps_s
            and median(self._gaps_s) * self._due_back < worth_waiting_s
        ):
            return self._answered_s + worth_waiting_s
        return float("-inf")

    def expected_until(self, worth_waiting_s: float) -> float:
        """The time after which no arrival is expected soon enough to pay for the wait."""
        if not self._gaps_s or not (self._due_back or self._streaming):
            return float("-inf")
        gap_s = median(self._gaps_s)
        if gap_s >= worth_waiting_s:
            return float("-inf")
        patience_s = max(_GAPS_OF_PATIENCE * gap_s, _LEAST_PATIENCE_S)
        return self._last_event_s + min(patience_s, worth_waiting_s)
