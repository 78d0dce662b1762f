"""Counts one model's queued work, and predicts how long it takes to drain.

Multiplying the work by the usual time per token is too optimistic for admission. It leaves out the
machine's slow spells, and the calls of high priority that will overtake. Admitted calls would then
wait longer than the profile allows.
"""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

from ...api import Job, Priority
from .feeder import Feeder

_PRIORITIES = tuple(Priority)
# The speed comes from the steps of this many seconds, within the two limits on their number.
_SPEED_WINDOW_S = 8
_MIN_STEPS = 6
_MAX_STEPS = 120
# The prediction uses this quantile of the time per token. It must hold through the machine's slow
# spells, but one outlier should not decide it.
_SLOW_QUANTILE = 0.9
# The share of high-priority work is a moving average with this time constant.
_HIGH_SHARE_DECAY_S = 15
# The scheduler's turn for overdue jobs keeps a quarter of the batches open to other priorities.
_MAX_HIGH_SHARE = 0.75
# The prediction allows for this many standard deviations of high-priority arrivals.
_DEVIATIONS = 3


class Speed(NamedTuple):
    """How fast one step ran."""

    token_s: float
    """The step's time divided by its work."""
    overhead_token_s: float
    """The part of `token_s` that is the step's fixed overhead."""
    series_per_token: float


class Backlog:
    """Counts one model's queued work by priority, and predicts the wait behind it."""

    def __init__(self, feeder: Feeder) -> None:
        self._feeder = feeder
        self._work = [0] * len(Priority)
        self._series_steps = 0
        """The sum, over the series in the scheduler, of the steps that each still needs."""
        self._recent_steps: deque[tuple[float, Speed]] = deque(maxlen=_MAX_STEPS)
        self._slow_speed: Speed | None = None
        self._valid_until_s = -math.inf
        # These sums over recent steps decay with time. The last adds up each job's work squared.
        self._served_work = 0.0
        self._served_high_work = 0.0
        self._served_high_squares = 0.0

    @property
    def best_priority(self) -> Priority | None:
        """The highest priority that is queued, or None."""
        for priority in _PRIORITIES:
            if self._work[priority] or self._feeder.holds(priority):
                return priority
        return None

    @property
    def holds_bulk_work(self) -> bool:
        """Whether any series of a bulk call is queued."""
        return bool(self._feeder) or self._feeder.has_jobs_queued

    @property
    def holds_uncut_series(self) -> bool:
        """Whether a bulk call has series that are in no job yet."""
        return bool(self._feeder)

    def count(self, job: Job, series_count: int, sign: int) -> None:
        """Count a job that has entered the scheduler (+1) or left it (-1)."""
        self._work[job.priority] += sign * sum(job.footprint.passes)
        self._series_steps += sign * series_count * len(job.footprint.passes)

    def work(self, down_to: Priority = Priority.LOW, is_bulk: bool = True) -> int:
        """Return the tokens that are queued ahead of a new call of priority `down_to`.

        A call that has one series overtakes the series that are in no job yet, unless those have
        high priority and it does not.
        """
        work = sum(self._work[: down_to + 1])
        if self._feeder and (is_bulk or down_to is not Priority.HIGH):
            work += self._feeder.work(down_to if is_bulk else Priority.HIGH)
        return work

    def drain_s(
        self, work: int, is_high_priority: bool, full_step_token_s: float, now_s: float
    ) -> float:
        """Predict how long this much queued work takes a pool that has its device to itself.

        `full_step_token_s` is the pool's own estimate, which is used when there are no recent
        steps.
        """
        return self._work_until_done(work, is_high_priority) * self._token_s(
            full_step_token_s, now_s
        )

    def observe(self, work: int, high_works: Sequence[int], speed: Speed, now_s: float) -> None:
        """Learn from a step that left a queue behind, since only those show how fast one drains.

        `high_works` has the work of each high-priority job in the step.
        """
        steps = self._recent_steps
        seconds = work * speed.token_s
        if now_s - seconds > self._valid_until_s:
            self.forget_speed()
        steps.append((now_s, speed))
        while len(steps) > _MIN_STEPS and steps[0][0] < now_s - _SPEED_WINDOW_S:
            steps.popleft()
        if len(steps) >= _MIN_STEPS:
            speeds = sorted([step_speed for _, step_speed in steps])
            self._slow_speed = speeds[int(_SLOW_QUANTILE * (len(steps) - 1))]
        self._valid_until_s = now_s + _SPEED_WINDOW_S
        decay = math.exp(-seconds / _HIGH_SHARE_DECAY_S)
        self._served_work = decay * self._served_work + work
        self._served_high_work = decay * self._served_high_work + sum(high_works)
        self._served_high_squares = decay * self._served_high_squares + sum(
            high**2 for high in high_works
        )

    def forget_speed(self) -> None:
        """Discard the recent steps, because they no longer show the present speed."""
        self._recent_steps.clear()
        self._slow_speed = None

    def _token_s(self, full_step_token_s: float, now_s: float) -> float:
        """Return a cautious time per token for the work that is queued now."""
        slow = self._slow_speed
        if not slow or now_s > self._valid_until_s:
            return full_step_token_s
        series_steps = self._series_steps + (self._feeder.series_steps() if self._feeder else 0)
        series_per_token = series_steps / max(1, self.work())
        # The overhead counts per series. If the queued ones are longer, a token bears less of it.
        saved_share = max(0.0, 1 - series_per_token / slow.series_per_token)
        min_token_s = min(slow.token_s, full_step_token_s)
        return max(slow.token_s - saved_share * slow.overhead_token_s, min_token_s)

    def _work_until_done(self, work: int, is_high_priority: bool) -> float:
        """Return all the work that runs until this much of the queue has run."""
        if is_high_priority or not self._served_high_work:
            return work
        # High-priority requests that arrive meanwhile go first. Allow for their mean and variance.
        remaining_share = 1 - min(self._served_high_work / self._served_work, _MAX_HIGH_SHARE)
        expected_work = work / remaining_share
        # The mean is itself uncertain while little has been served.
        uncertainty = 1 + expected_work / self._served_work
        deviation = math.sqrt(
            expected_work * uncertainty * self._served_high_squares / self._served_work
        )
        cautious_work = (work + _DEVIATIONS * deviation) / remaining_share
        worst_case_work = work / (1 - _MAX_HIGH_SHARE)
        return min(cautious_work, worst_case_work)
