"""Counts the steps of a time grid that cover a duration.

Whole days and months go by the wall clock, so a day has 25 hours when the clocks go back. A count
is at least 1, since even the shortest duration needs a step to cover it.
"""

from __future__ import annotations

import numpy as np

from ...api.ragged import Counts
from .grid import EvenGrid, MonthlyGrid, TimeGrid, first_day, to_months
from .wall_clock import Duration, WallClock

# SQL has no months, so 31d must be one month and 366d twelve.
_SLACK_MONTHS = 0.1


def steps_ahead(
    grid: TimeGrid, first_slots: Counts, starts: Counts | None, duration: Duration
) -> Counts:
    """Count the steps of a forecast that begins at `first_slots` and covers the duration.

    `starts` has the start times that the caller asked for, if any.
    """
    if isinstance(grid, EvenGrid | MonthlyGrid):
        return _even_steps(grid, first_slots, duration, direction=1)
    first_times = grid.times(first_slots)
    from_first = (
        grid.ceil(_add_duration(first_times, duration, grid.clock, direction=1)) - first_slots
    )
    if starts is None:
        return np.maximum(from_first, 1)
    # A schedule's day begins at midnight, and not at the opening hour.
    ends = _add_duration(np.minimum(starts, first_times), duration, grid.clock, direction=1)
    from_start = grid.ceil(ends) - first_slots
    return np.maximum(np.where(from_start > 0, from_start, from_first), 1)


def steps_back(grid: TimeGrid, stops: Counts, duration: Duration) -> Counts:
    """Count the steps of a window that covers the duration and ends just before `stops`."""
    if isinstance(grid, EvenGrid | MonthlyGrid):
        return _even_steps(grid, stops, duration, direction=-1)
    # The next slot of a schedule may lie a weekend away.
    ends = grid.times(stops - 1) + grid.step
    return np.maximum(stops - grid.ceil(_add_duration(ends, duration, grid.clock, direction=-1)), 1)


def longest_ticks(duration: Duration, clock: WallClock) -> int:
    """Return the most ticks that the duration can last, wherever it begins."""
    repeated_hour = clock.hour if clock.changes else 0
    return duration.ticks + duration.months * 31 * clock.day + repeated_hour


def _even_steps(
    grid: EvenGrid | MonthlyGrid, slots: Counts, duration: Duration, direction: int
) -> Counts:
    """Count the steps that cover the duration, after the slots (1) or before them (-1)."""
    clock = grid.clock
    if isinstance(grid, MonthlyGrid):
        months = duration.size(clock) / clock.month - _SLACK_MONTHS
        return np.full_like(slots, max(np.ceil(months / grid.months), 1))
    times = grid.times(slots)
    wall = np.where(grid.steps < clock.day, clock.wall(times), grid.wall(times))
    ticks = _wall_ticks(wall, duration, clock, direction)
    if clock.changes and not duration.ticks % clock.day:
        elapsed = np.abs(_add_duration(times, duration, clock, direction) - times)
        # A clock change alters the count only for steps that follow UTC and are under a day.
        ticks = np.where(grid.local | (grid.steps >= clock.day), ticks, elapsed)
    return np.maximum(-(-ticks // grid.steps), 1)


def _add_duration(times: Counts, duration: Duration, clock: WallClock, direction: int) -> Counts:
    """Return the times that lie one duration later (1) or earlier (-1) on the wall clock."""
    wall = clock.wall(times)
    # Where the clock skips midnight, the day begins at one o'clock.
    midnights = wall - wall % clock.day
    wall = np.where(clock.times(midnights) == times, midnights, wall)
    return clock.times(wall + direction * _wall_ticks(wall, duration, clock, direction))


def _wall_ticks(wall: Counts, duration: Duration, clock: WallClock, direction: int) -> Counts:
    """Return the duration's length on the wall clock. A shorter month ends it on its last day."""
    if not duration.months:
        return np.full_like(wall, duration.ticks)
    days = wall // clock.day
    months = to_months(days)
    other_months = months + direction * duration.months
    same_dates = first_day(other_months) + days - first_day(months)
    return np.abs(np.minimum(same_dates, first_day(other_months + 1) - 1) - days) * clock.day
