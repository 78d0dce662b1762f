"""Counts one model's queued work, and predicts how long it takes to drain.

The work times the usual cost of a token is too hopeful for admission. It leaves out the machine's
slow spells, and the calls of high priority that will overtake, so admitted calls would wait longer
than the profile allows.
"""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

from ...api import Job, Priority
from .feeder import Feeder

_PRIORITIES = tuple(Priority)
_RECENT_S = 8
_LEAST_STEPS = 6
_MOST_STEPS = 120
# What is admitted must hold through the machine's slower spells, though not through one outlier.
_SLOW_QUANTILE = 0.9
_MEMORY_S = 15
# The overdue turn keeps a quarter of the batches open to the other priorities.
_LARGEST_HIGH_SHARE = 0.75
_DEVIATIONS = 3


class Speed(NamedTuple):
    """How fast one step ran."""

    token_s: float
    overhead_token_s: float
    """The part of that which is the step's overhead."""
    series_per_token: float


class Backlog:
    """How much work one model has queued, and how long some of it takes to drain."""

    def __init__(self, feeder: Feeder) -> None:
        self._feeder = feeder
        self._work = [0] * len(Priority)
        self._series_steps = 0
        self._steps: deque[tuple[float, Speed]] = deque(maxlen=_MOST_STEPS)
        self._slow: Speed | None = None
        self._valid_until_s = -math.inf
        self._served = 0.0
        self._high_served = 0.0
        self._high_squares = 0.0

    @property
    def best_priority(self) -> Priority | None:
        """The highest priority that is queued, or None."""
        for priority in _PRIORITIES:
            if self._work[priority] or self._feeder.holds(priority):
                return priority
        return None

    @property
    def holds_a_fleet(self) -> bool:
        return bool(self._feeder) or self._feeder.has_jobs_queued

    @property
    def holds_uncut_series(self) -> bool:
        return bool(self._feeder)

    def count(self, job: Job, series: int, sign: int) -> None:
        """Count a job that has entered the scheduler (+1) or left it (-1)."""
        self._work[job.priority] += sign * sum(job.footprint.passes)
        self._series_steps += sign * series * len(job.footprint.passes)

    def work(self, down_to: Priority = Priority.LOW, bulk: bool = True) -> int:
        """Return the work ahead of a newcomer. A single call overtakes what is not yet in jobs."""
        work = sum(self._work[: down_to + 1])
        if self._feeder and (bulk or down_to is not Priority.HIGH):
            work += self._feeder.work(down_to if bulk else Priority.HIGH)
        return work

    def drain_s(self, work: int, high: bool, in_a_full_step_s: float, now_s: float) -> float:
        """Return how long this work takes a pool that has a device to itself."""
        return self._work_until_done(work, high) * self._token_s(in_a_full_step_s, now_s)

    def observe(self, work: int, high_works: Sequence[int], speed: Speed, now_s: float) -> None:
        """Learn from a step that left a queue behind: only those show how fast one drains."""
        steps = self._steps
        seconds = work * speed.token_s
        if now_s - seconds > self._valid_until_s:
            self.forget_speed()
        steps.append((now_s, speed))
        while len(steps) > _LEAST_STEPS and steps[0][0] < now_s - _RECENT_S:
            steps.popleft()
        if len(steps) >= _LEAST_STEPS:
            speeds = sorted([step_speed for _, step_speed in steps])
            self._slow = speeds[int(_SLOW_QUANTILE * (len(steps) - 1))]
        self._valid_until_s = now_s + _RECENT_S
        fading = math.exp(-seconds / _MEMORY_S)
        self._served = fading * self._served + work
        self._high_served = fading * self._high_served + sum(high_works)
        self._high_squares = fading * self._high_squares + sum(high**2 for high in high_works)

    def forget_speed(self) -> None:
        self._steps.clear()
        self._slow = None

    def _token_s(self, in_a_full_step_s: float, now_s: float) -> float:
        if not (slow := self._slow) or now_s > self._valid_until_s:
            return in_a_full_step_s
        series_steps = self._series_steps + (self._feeder.series_steps() if self._feeder else 0)
        series_per_token = series_steps / max(1, self.work())
        # Longer series than that step had spread its overhead over more tokens.
        spared = max(0.0, 1 - series_per_token / slow.series_per_token)
        least_s = min(slow.token_s, in_a_full_step_s)
        return max(slow.token_s - spared * slow.overhead_token_s, least_s)

    def _work_until_done(self, work: int, high: bool) -> float:
        """Return all the work that runs until this much of the queue has run."""
        if high or not self._high_served:
            return work
        # High-priority requests that arrive meanwhile go first: their mean, and how it varies.
        left_over = 1 - min(self._high_served / self._served, _LARGEST_HIGH_SHARE)
        passing = work / left_over
        # The mean is itself uncertain while little has been served.
        uncertainty = 1 + passing / self._served
        deviation = math.sqrt(passing * uncertainty * self._high_squares / self._served)
        return min((work + _DEVIATIONS * deviation) / left_over, work / (1 - _LARGEST_HIGH_SHARE))
