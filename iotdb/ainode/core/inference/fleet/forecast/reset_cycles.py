"""Foresees the resets of a total that starts again at fixed times, such as each midnight."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ...api import Series
from ...api.ragged import Counts
from ..timegrid.grid import first_day, month_of
from ..timegrid.wall_clock import WallClock

# A cycle without any use ends in no fall.
_LEAST_SHARE_SEEN = 0.7
_LEAST_SHARE_ON_TIME = 0.9
_LEAST_ROUGH_CYCLES = 4
_ROUGH_CYCLE_SLACK = 0.15


class StepTimes(NamedTuple):
    """The times of the positions in some ranges. Each array has one item for each range."""

    starts: Counts
    """The position of the first step to forecast."""
    start_times: Counts
    steps: Counts
    """In ticks."""
    clock: WallClock

    def wall_times(self, index: int, positions: Counts) -> Counts:
        offsets = (positions - self.starts[index]) * self.steps[index]
        start_time = self.start_times[index : index + 1]
        if self.steps[index] > self.clock.hour:
            return self.clock.wall(start_time) + offsets
        return self.clock.wall(start_time + offsets)


class Restarts(NamedTuple):
    """The resets that fall in a forecast."""

    steps_to_end: Counts
    """How many steps the forecast has from each of them on."""
    reading: float
    """What the total usually reads in the step of a reset."""


def find_restarts(
    totals: Series, resets: Counts, wall_times: Counts, clock: WallClock
) -> Restarts | None:
    """Returns None unless the resets keep to fixed times.

    `wall_times` has the time of each of the totals, and then of each step to forecast.
    """
    known = np.flatnonzero(~np.isnan(totals))
    for cycles in _numbered_cycles(totals, resets, wall_times, clock):
        expected = known[1:][np.diff(cycles[known]) != 0]
        seen = len(np.intersect1d(expected, resets))
        if seen >= max(_LEAST_SHARE_SEEN * len(expected), _LEAST_SHARE_ON_TIME * len(resets)):
            coming = np.flatnonzero(np.diff(cycles[len(totals) - 1 :]))
            steps_ahead = len(wall_times) - len(totals)
            return Restarts(steps_ahead - coming, float(np.median(totals[resets])))
    return None


def rough_reset_is_due(resets: Counts, length: int, steps_ahead: int) -> bool:
    """Whether a total has many cycles of about one length, and one ends in its forecast."""
    cycles = np.diff(resets)
    if len(cycles) < _LEAST_ROUGH_CYCLES:
        return False
    cycle = np.median(cycles)
    slack = _ROUGH_CYCLE_SLACK * cycle + 1
    alike = np.mean(np.abs(cycles - cycle) <= slack) > 0.6
    running = length - resets[-1]
    return bool(alike and running <= cycle + slack and running + steps_ahead > cycle - slack)


def _numbered_cycles(
    totals: Series, resets: Counts, wall_times: Counts, clock: WallClock
) -> Iterator[Counts]:
    """For each way in which the resets may repeat, yields the number of each step's cycle."""
    # A reset just after a gap may have happened anywhere in it.
    exact = resets[~np.isnan(totals[resets - 1])]
    anchor = wall_times[exact[-1] if len(exact) else resets[-1]]
    time_into_month = anchor - first_day(month_of(anchor // clock.day)) * clock.day
    yield month_of((wall_times - time_into_month) // clock.day)
    lengths = [clock.day, 7 * clock.day]
    # Any two resets lie one length apart.
    if len(resets) > 2:
        lengths.append(int(np.median(np.diff(wall_times[resets]))))
    for length in lengths:
        yield (wall_times - anchor) // max(length, 1)
