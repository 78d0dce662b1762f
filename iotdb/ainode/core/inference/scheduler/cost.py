from __future__ import annotations

from collections import deque
from collections.abc import Sequence
from statistics import median

_RECENT_STEPS = 15
_MIN_STEPS_TO_TRUST = 3
_OVERHEAD_THAT_NO_LONGER_MATTERS = 0.02
_CLIFF = 1.15
_LEAST_S = 1e-9


class CostModel:
    """A step's time as overhead + work x time per token.

    The line comes from calibration. Live steps scale it by their median ratio to it, which
    follows a machine that slows down and ignores a lone outlier.
    """

    def __init__(self, timings: Sequence[tuple[int, float]]) -> None:
        """`timings` holds (work, seconds), for at least one step."""
        timings = sorted(timings)
        least_work, least_s = timings[0]
        best_work, best_s = min(timings, key=lambda timing: timing[1] / timing[0])
        average_s = max(best_s / best_work, _LEAST_S)
        slope_s = (best_s - least_s) / (best_work - least_work) if best_work > least_work else 0
        # Noise can make the slope negative, and a step is never free of work.
        self._token_s = slope_s if slope_s > 0 else average_s
        self._overhead_s = max(0.0, least_s - self._token_s * least_work)
        self._ratios: deque[float] = deque(maxlen=_RECENT_STEPS)
        self._scale = 1.0

        past_a_cliff = any(
            work > best_work and seconds / work > _CLIFF * average_s for work, seconds in timings
        )
        amortised = self._overhead_s / self._token_s / _OVERHEAD_THAT_NO_LONGER_MATTERS
        self.paying_work = best_work if past_a_cliff else max(timings[-1][0], int(amortised))
        """The work beyond which a larger batch is no cheaper per token."""

    @property
    def overhead_s(self) -> float:
        return self._scale * self._overhead_s

    def seconds(self, work: float) -> float:
        return self._scale * (self._overhead_s + self._token_s * work)

    def work_within(self, seconds: float) -> int:
        """The most work that a step of this length holds, and never less than repays its overhead.

        A model too slow for the deadline would otherwise never batch, and fall further behind.
        """
        spare_s = max(seconds / self._scale - self._overhead_s, self._overhead_s)
        return max(1, int(spare_s / self._token_s))

    def observe(self, work: int, seconds: float) -> None:
        self._ratios.append(max(seconds, _LEAST_S) / (self._overhead_s + self._token_s * work))
        if len(self._ratios) >= _MIN_STEPS_TO_TRUST:
            self._scale = median(self._ratios)
