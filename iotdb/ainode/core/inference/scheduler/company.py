from __future__ import annotations

_SMOOTHING = 0.25
_GAPS_OF_PATIENCE = 3
_LONGEST_GAP_S = 1.0


class Company:
    """Judges from recent traffic whether another request is about to arrive.

    Two things say so: callers that were just answered and have not come back yet, and a stream of
    arrivals that overlap one another. A lone sequential caller shows neither.
    """

    def __init__(self) -> None:
        self._due_back = 0
        self._gap_s: float | None = None
        self._last_arrival_s = self._last_event_s = float("-inf")

    def arrived(self, now_s: float, others_present: bool) -> None:
        returning = self._due_back > 0
        self._due_back = max(0, self._due_back - 1)
        if others_present and not returning:
            gap_s = min(max(0.0, now_s - self._last_arrival_s), _LONGEST_GAP_S)
            known_s = gap_s if self._gap_s is None else self._gap_s
            self._gap_s = known_s + _SMOOTHING * (gap_s - known_s)
        else:
            self._gap_s = None
        self._last_arrival_s = self._last_event_s = max(now_s, self._last_event_s)

    def answered(self, callers: int, now_s: float) -> None:
        self._due_back = callers
        self._last_event_s = now_s

    def expected_until(self, worth_waiting_s: float) -> float:
        """The time after which no arrival is expected soon enough to pay for the wait."""
        if self._due_back:
            return self._last_event_s + worth_waiting_s
        if self._gap_s is not None and self._gap_s < worth_waiting_s:
            return self._last_arrival_s + min(worth_waiting_s, _GAPS_OF_PATIENCE * self._gap_s)
        return float("-inf")
