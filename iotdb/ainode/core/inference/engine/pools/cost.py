"""Predicts how long a step takes, from the pool's calibration and its live steps.

Step sizes, admission and the time limit of a step all rest on it. Calibration alone would not do:
on a machine that has since become slower, steps and the waits behind them grow by as much.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence
from itertools import accumulate
from statistics import median_low

_RECENT_STEPS = 5
_RECENT_PAIRS = 12
_PAIR_FADING = 0.8
_UNLIKE_SIZES = 1.4
_DISTURBED = 1.5
_LARGEST_OVERHEAD_SHARE = 20
_LEAST_S = 1e-9

Timing = tuple[float, float]
"""(work, seconds)"""


class CostModel:
    """A step's time as (overhead + work) x time per token, with the overhead counted in tokens.

    The two are learnt apart, because the machine's speed drifts and its shape does not. The time
    per token is the median of the last few steps. The overhead comes from steps of unlike size that
    ran one after the other, and so at the same speed. Live steps push out what calibration said.
    """

    def __init__(self, timings: Sequence[Timing]) -> None:
        """It needs at least one timing."""
        least = min(timings)
        best = min(timings, key=lambda timing: timing[1] / timing[0])
        self._pairs: deque[tuple[float, float, float]] = deque(maxlen=_RECENT_PAIRS)
        self._steps = deque([best], maxlen=_RECENT_STEPS)
        self._previous: Timing | None = None
        self._overhead = 0.0
        if best[0] > least[0]:
            self._pairs.append((_overhead_between(least, best), least[0], best[0]))
        self._refit()

    @property
    def overhead_s(self) -> float:
        return self._overhead * self._token_s

    @property
    def overhead_work(self) -> float:
        return self._overhead

    def seconds(self, work: float) -> float:
        return (self._overhead + work) * self._token_s

    def work_within(self, seconds: float) -> int:
        """Return the most work that a step of this length holds.

        It is at least the overhead. A model too slow for the deadline would otherwise never
        batch, and fall further behind.
        """
        return max(1, int(max(seconds / self._token_s - self._overhead, self._overhead)))

    def observe(self, work: float, seconds: float) -> None:
        timing = work, max(seconds, _LEAST_S)
        self._steps.append(timing)
        previous = self._previous
        self._previous = timing
        if previous:
            small, large = sorted((previous, timing))
            growth = large[0] / small[0]
            slowdown = large[1] / small[1]
            # No overhead explains a larger step that is much quicker, or slower than its size.
            if growth >= _UNLIKE_SIZES and 1 / _DISTURBED < slowdown < _DISTURBED * growth:
                self._pairs.append((_overhead_between(small, large), small[0], large[0]))
                self._refit()
                return
        self._refit_speed()

    def discount_history(self) -> None:
        """Count all that is known as one step, since the speed may have changed in a pause."""
        work = self._steps[-1][0]
        self._steps = deque([(work, self.seconds(work))], maxlen=_RECENT_STEPS)
        self._previous = None

    def _refit(self) -> None:
        # A median in which a pair counts by its age and by how much it can tell.
        known = self._overhead
        votes = sorted(
            (overhead, _PAIR_FADING**age * (1 / (known + small) - 1 / (known + large)))
            for age, (overhead, small, large) in enumerate(reversed(self._pairs))
        )
        totals = list(accumulate(weight for _, weight in votes))
        for (overhead, _), total in zip(votes, totals, strict=True):
            if 2 * total >= totals[-1]:
                self._overhead = overhead
                break
        self._refit_speed()

    def _refit_speed(self) -> None:
        speeds = [seconds / (self._overhead + work) for work, seconds in self._steps]
        self._token_s = max(median_low(speeds), _LEAST_S)


def _overhead_between(small: Timing, large: Timing) -> float:
    slope_s = (large[1] - small[1]) / (large[0] - small[0])
    most = _LARGEST_OVERHEAD_SHARE * large[0]
    # Noise can make the slope negative, and a step is never free of work.
    return min(max(0.0, small[1] / slope_s - small[0]), most) if slope_s > 0 else large[0]
