from __future__ import annotations

import math
from collections.abc import Sequence
from enum import Enum, auto

from .cost import Timing

_CLIFF, _NO_DEARER = 1.15, 1.05
_STRIKES = 3
_STEPS_BETWEEN_TRIALS = 8
# Halving a step that is mostly overhead costs much, and cannot pay.
_WORTH_HALVING = 16


class _Trial(Enum):
    LARGER = auto()
    SMALLER = auto()


class Sizing:
    """Finds the work beyond which a token gets dearer, by now and then trying another size.

    A batch that is too large costs little and one that is too small costs much, so the ceiling
    comes down only after three comparisons in a row, and goes up after one.
    """

    def __init__(self, timings: Sequence[Timing]) -> None:
        best_work, best_s = min(timings, key=lambda timing: timing[1] / timing[0])
        dearer = any(w > best_work and s / w > _CLIFF * best_s / best_work for w, s in timings)
        self.ceiling = best_work if dearer else math.inf
        self._last: Timing | None = None
        self._next = _Trial.LARGER
        self._steps_to_trial = 1 if dearer else _STEPS_BETWEEN_TRIALS
        self._strikes = 0

    def cap(self, usual: int, most: int) -> int:
        """The next step's work, given what it would usually be and what a trial may reach."""
        usual = int(min(usual, self.ceiling))
        if self._steps_to_trial or not self._last:
            return usual
        if self._next is _Trial.LARGER:
            return max(usual, min(int(2 * self._last[0]), most))
        return min(usual, math.ceil(self._last[0] / 2))

    def observe(self, work: int, seconds: float, overhead_work: float) -> None:
        """A step that was full. One that ran out of requests says nothing about the cap."""
        last, self._last = self._last, (work, seconds)
        if self._steps_to_trial or not last:
            self._steps_to_trial = max(0, self._steps_to_trial - 1)
            return
        cost = (seconds / work) / (last[1] / last[0])
        self._steps_to_trial = _STEPS_BETWEEN_TRIALS
        if self._next is _Trial.LARGER:
            if work > self.ceiling and cost < _NO_DEARER:
                self.ceiling, self._steps_to_trial = work, 1
            elif last[0] > _WORTH_HALVING * overhead_work:
                self._next = _Trial.SMALLER
        elif work < last[0] and cost < 1 / _CLIFF:
            self._strikes, self._steps_to_trial = self._strikes + 1, 1
            if self._strikes == _STRIKES:
                self.ceiling, self._strikes = math.ceil(last[0] / 2), 0
        else:
            self._next, self._strikes = _Trial.LARGER, 0
