"""Foresees the resets of a running total that starts again regularly.

`find_restarts` recognises resets at fixed times, such as each midnight or the first of each month.
`rough_reset_is_due` recognises those that are only about evenly spaced.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ...api import Series
from ...api.ragged import Counts
from ..timegrid.grid import first_day, to_months
from ..timegrid.wall_clock import WallClock

# A schedule fits if this share of its cycles end in a reset. Not all of them need to, because a
# cycle without any use ends in no fall.
_MIN_SHARE_OF_CYCLES_RESET = 0.7
# This share of all the resets must also lie on the schedule.
_MIN_SHARE_OF_RESETS_ON_TIME = 0.9

# Resets are roughly even if there are this many cycles between them, and more than this share of
# the cycles have the median length, within the tolerance and one step.
_MIN_ROUGH_CYCLES = 4
_MIN_SHARE_OF_SIMILAR_CYCLES = 0.6
_ROUGH_CYCLE_TOLERANCE = 0.15


class StepTimes(NamedTuple):
    """What is needed to tell the time of any step in some windows.

    Each array has one item for each window.
    """

    starts: Counts
    """The position of the first step to forecast."""
    start_times: Counts
    """The time of that step."""
    steps: Counts
    """The length of a step, in ticks."""
    clock: WallClock

    def wall_times(self, window: int, positions: Counts) -> Counts:
        """Return the local times of these positions in one window."""
        offsets = (positions - self.starts[window]) * self.steps[window]
        start_time = self.start_times[window : window + 1]
        # Steps longer than an hour are taken to keep their local times across a clock change.
        if self.steps[window] > self.clock.hour:
            return self.clock.wall(start_time) + offsets
        return self.clock.wall(start_time + offsets)


class Restarts(NamedTuple):
    """The resets that fall within a forecast."""

    steps_to_end: Counts
    """For each reset, how many steps the forecast has from there on."""
    reading: float
    """What the total usually reads in the step of a reset."""


def find_restarts(
    totals: Series, resets: Counts, wall_times: Counts, clock: WallClock
) -> Restarts | None:
    """Return the coming resets of one total, or None unless its resets keep to fixed times.

    `resets` has the positions of the past ones. `wall_times` has the local time of each of the
    totals, and then of each step to forecast.
    """
    known = np.flatnonzero(~np.isnan(totals))
    for cycle_numbers in _candidate_schedules(totals, resets, wall_times, clock):
        expected_resets = known[1:][np.diff(cycle_numbers[known]) != 0]
        on_time = len(np.intersect1d(expected_resets, resets))
        most_cycles_reset = on_time >= _MIN_SHARE_OF_CYCLES_RESET * len(expected_resets)
        most_resets_on_time = on_time >= _MIN_SHARE_OF_RESETS_ON_TIME * len(resets)
        if most_cycles_reset and most_resets_on_time:
            coming_resets = np.flatnonzero(np.diff(cycle_numbers[len(totals) - 1 :]))
            steps_ahead = len(wall_times) - len(totals)
            return Restarts(steps_ahead - coming_resets, float(np.median(totals[resets])))
    return None


def rough_reset_is_due(resets: Counts, history_steps: int, steps_ahead: int) -> bool:
    """Return whether a total has many cycles of about one length, and one ends in its forecast."""
    cycle_lengths = np.diff(resets)
    if len(cycle_lengths) < _MIN_ROUGH_CYCLES:
        return False
    usual_length = np.median(cycle_lengths)
    tolerance = _ROUGH_CYCLE_TOLERANCE * usual_length + 1
    similar_share = np.mean(np.abs(cycle_lengths - usual_length) <= tolerance)
    steps_since_reset = history_steps - resets[-1]
    is_overdue = steps_since_reset > usual_length + tolerance
    ends_in_forecast = steps_since_reset + steps_ahead > usual_length - tolerance
    is_regular = similar_share > _MIN_SHARE_OF_SIMILAR_CYCLES
    return bool(is_regular and ends_in_forecast and not is_overdue)


def _candidate_schedules(
    totals: Series, resets: Counts, wall_times: Counts, clock: WallClock
) -> Iterator[Counts]:
    """Yield the number of each step's cycle, for each way in which the resets may repeat.

    These are monthly, daily, weekly, and at the median distance between the resets. Each schedule
    passes through the latest reset whose time is known.
    """
    # A reset just after a gap may have happened anywhere in that gap.
    timed_resets = resets[~np.isnan(totals[resets - 1])]
    anchor = wall_times[timed_resets[-1] if len(timed_resets) else resets[-1]]
    time_into_month = anchor - first_day(to_months(anchor // clock.day)) * clock.day
    yield to_months((wall_times - time_into_month) // clock.day)
    periods = [clock.day, 7 * clock.day]
    # Any two resets fit the distance between them, so it takes a third to show a period.
    if len(resets) > 2:
        periods.append(int(np.median(np.diff(wall_times[resets]))))
    for period in periods:
        yield (wall_times - anchor) // max(period, 1)
