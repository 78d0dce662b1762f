"""Finds the windows near a clock change whose series follows the local clock.

Steps of an hour or less lie evenly in UTC, so a model would carry an office's opening hour across
a change an hour off. A target follows the local clock if its daily pattern moved at an earlier
change, and UTC if it stayed. If that is unclear, it follows the local clock if its weekends differ
from its working days. Each verdict rests only on the values before its window.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from ...api import Series
from ...api.ragged import Counts, Flags
from ..quality.status import StatusReport
from ..request.options import ResampleOptions
from ..timegrid import habits
from ..timegrid.grid import EvenGrid, TimeGrid
from ..timegrid.regions import to_weekdays
from ..timegrid.wall_clock import WallClock
from .resampled import GridGroup
from .window_table import WindowTable

# After this long, a model has learnt the new hours by itself.
_DAYS_AFTER_A_CHANGE = 28
# Weekends are compared with working days over this many of the last days.
_DAYS_FOR_WEEKENDS = 28
# The daily pattern is compared over this many days on each side of a change.
_DAYS_BESIDE_A_CHANGE = 14
# The latest change may have too few values after it to tell, so the one before is tried too.
_CHANGES_TRIED = 2
# Summer time lasts up to 34 weeks, and the days on both sides of it are compared.
_DAYS_OF_HISTORY = 34 * 7 + _DAYS_AFTER_A_CHANGE + _DAYS_BESIDE_A_CHANGE
# This bounds the memory, and the work between two pauses.
_WINDOWS_AT_ONCE = 128


def may_follow_local_hours(options: ResampleOptions) -> bool:
    """Return whether any series of the call could follow the local clock across a change."""
    # Anomalies are judged from rolling windows of their own.
    return options.calendar and options.clock.changes and not options.detecting


def history_steps(
    grid: TimeGrid, firsts: Counts, stops: Counts, options: ResampleOptions
) -> Counts | int:
    """Return how many steps to keep before forecasts from `firsts` up to `stops`.

    That is the context, or near a clock change enough to reach back to the change before it.
    """
    if options.keeps_history:
        return options.extent.with_whole_history(options.columns).context
    if not may_follow_local_hours(options) or not isinstance(grid, EvenGrid):
        return options.extent.context
    near = _near_a_change(grid.steps, grid.times(firsts), grid.times(stops), options)
    return np.where(near, _steps_for_verdicts(grid.steps, options), options.extent.context)


def find_local_hours(
    group: GridGroup, table: WindowTable, options: ResampleOptions, report: StatusReport
) -> Iterator[None]:
    """Set `table.local_steps` for the windows that follow the local clock. Yields to pause."""
    if not may_follow_local_hours(options) or not isinstance(group.grid, EvenGrid):
        return
    note = (
        "Its daily pattern follows the local clock, and so does its forecast when the clock "
        f"changes. {options.format_argument('calendar', 'continuous')} keeps it to UTC."
    )
    resampled = group.resampled
    members = np.arange(len(resampled.ids)).repeat(options.extent.windows)
    numbers = table.numbers(resampled.ids).ravel()
    steps = group.grid.steps[members]
    times = table.times[table.first_rows[numbers]]
    last_times = times + (table.lengths[numbers] - 1) * steps
    starts = resampled.starts[members] + group.window_offsets.ravel()
    near = np.flatnonzero(_near_a_change(steps, times, last_times, options))
    for first in range(0, len(near), _WINDOWS_AT_ONCE):
        chosen = near[first : first + _WINDOWS_AT_ONCE]
        reach = starts[chosen] - _steps_for_verdicts(steps[chosen], options)
        begins = np.maximum(resampled.begins[members[chosen]], reach)
        ends = np.minimum(resampled.ends[members[chosen]], starts[chosen])
        for target in range(options.columns.targets):
            past = _Past(
                resampled.values[target], begins, ends, starts[chosen], times[chosen], steps[chosen]
            )
            follows = chosen[_follows_local_clock(past, options.clock)]
            table.local_steps[target, numbers[follows]] = steps[follows]
            report.note(np.unique(resampled.ids[members[follows]]), note)
            yield None


@dataclass(frozen=True)
class _Past:
    """One column's values before some windows, which lie on even steps."""

    values: Series
    begins: Counts
    ends: Counts
    """With `begins`, the positions that may be read."""
    starts: Counts
    """The position of each window."""
    times: Counts
    """The time of each window."""
    steps: Counts

    @property
    def first_times(self) -> Counts:
        return self.times - (self.starts - self.begins) * self.steps

    def select(self, windows: Counts) -> _Past:
        return _Past(
            values=self.values,
            begins=self.begins[windows],
            ends=self.ends[windows],
            starts=self.starts[windows],
            times=self.times[windows],
            steps=self.steps[windows],
        )

    def days_at(self, times: Counts) -> Series:
        """Return the values at times of the shape [windows, hours], as [windows, days, 24]."""
        positions = self.starts[:, None] + (times - self.times[:, None]) // self.steps[:, None]
        values = self.values.take(positions, mode="clip")
        values[(positions < self.begins[:, None]) | (positions >= self.ends[:, None])] = np.nan
        return values.reshape(len(times), -1, 24)


def _steps_for_verdicts(steps: Counts, options: ResampleOptions) -> Counts:
    """Return the steps of history that a verdict may read."""
    limit = options.extent.with_whole_history(options.columns).context
    return (_DAYS_OF_HISTORY * options.clock.day // steps).clip(options.extent.context, limit)


def _near_a_change(
    steps: Counts, first_times: Counts, last_times: Counts, options: ResampleOptions
) -> Flags:
    """Return whether the clock changes by whole steps during a forecast, or shortly before it."""
    clock = options.clock
    changes, shifts = clock.shifts
    context = np.minimum(steps, clock.hour) * float(options.extent.context)
    lookback = np.minimum(context, _DAYS_AFTER_A_CHANGE * clock.day).astype(np.int64)
    latest = changes.searchsorted(last_times, "right") - 1
    near = (latest >= 0) & (changes[latest] > first_times - lookback)
    # Less than a day shows a model no daily pattern.
    near &= (lookback >= clock.day) & (steps <= clock.hour)
    return near & (shifts[latest] % steps == 0) & (np.abs(shifts[latest]) <= clock.hour)


def _follows_local_clock(past: _Past, clock: WallClock) -> Flags:
    """Return whether each window follows the local clock. An earlier change is the best sign."""
    changes, shifts = clock.shifts
    latest = changes.searchsorted(past.times) - 1
    verdicts = np.zeros(len(latest), np.int64)
    hours = clock.hour * np.arange(24 * _DAYS_BESIDE_A_CHANGE)
    for back in range(_CHANGES_TRIED):
        tried = np.maximum(latest - back, 0)
        windows = np.flatnonzero((verdicts == 0) & (changes[tried] > past.first_times))
        if len(windows):
            around = past.select(windows)
            change = changes[tried[windows], None]
            before = change + hours - _DAYS_BESIDE_A_CHANGE * clock.day
            same_local_hours = before + shifts[tried[windows], None]
            moved = around.days_at(same_local_hours)
            moved[(same_local_hours >= change).reshape(moved.shape)] = np.nan
            verdicts[windows] = habits.moved_with_the_clock(
                around.days_at(before), moved, around.days_at(change + hours)
            )
    windows = np.flatnonzero(verdicts == 0)
    if len(windows):
        verdicts[windows] = _weekends_differ(past.select(windows), clock)
    return verdicts > 0


def _weekends_differ(past: _Past, clock: WallClock) -> Flags:
    # The series of a fleet mostly share their last day, and reading the clock is slow.
    last_days, places = np.unique(clock.wall(past.times - 1) // clock.day, return_inverse=True)
    days_held = (past.times - past.first_times).max() // clock.day + 2
    days = last_days[:, None] + np.arange(1 - days_held.clip(1, _DAYS_FOR_WEEKENDS), 1)
    wall = days[..., None] * clock.day + clock.hour * np.arange(24)
    times = clock.times(wall.reshape(len(days), -1))
    weekdays = to_weekdays(days)
    return habits.weekends_differ(past.days_at(times[places]), weekdays[places])
