"""Keeps the place of missing rows, where the others lie on an even grid.

The grid is found by the code that finds a fleet's. These statements send neither the time zone nor
the precision of their times, so schedules are sought on a few clocks, and the precision is judged
by the size of the times.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from datetime import datetime
from typing import Any
from zoneinfo import ZoneInfo

import numpy as np

from ...api import ModelFacts, Series
from ...api.limits import MAX_POINTS, MAX_VALUES
from ...api.ragged import Counts
from ...fleet.limits import MAX_STEP, MAX_TIME
from ...fleet.request.options import ResampleOptions
from ...fleet.resample.aggregation import Cells
from ...fleet.resample.gaps import interpolated
from ...fleet.resample.irregular import calendar_grids
from ...fleet.timegrid.grid import EvenGrid
from ...fleet.timegrid.monthly import split_months
from ...fleet.timegrid.other_zones import ZONES_OF_CLOCK_CHANGES
from ...fleet.timegrid.step import common_gaps, first_rates, infer_even_grid
from ...fleet.timegrid.times import Times
from ...fleet.timegrid.wall_clock import WallClock
from .rows import TimedRows

# No built-in model has a longer context, so a gap of more steps hides nothing that one would read.
_CONTEXT_STEPS = 16_384
_STEPS_PER_ROW = 4
_LEAST_SHARE_ON_GRID = 0.9
# With fewer rows that follow each other directly, the step is not a usual one.
_LEAST_SHARE_ADJACENT = 1 / 3
# As milliseconds these lie after the year 5000; as the next finer unit, in 1973.
_FIRST_MICROSECONDS = 10**14
_FIRST_NANOSECONDS = 10**17


def most_steps(rows: int, columns: int) -> int:
    """The longest grid for an input of this shape. Rows before it are left out."""
    wanted = max(_CONTEXT_STEPS, _STEPS_PER_ROW * rows)
    return min(wanted, MAX_POINTS, MAX_VALUES // columns)


def with_missing_steps(
    rows: TimedRows, facts: ModelFacts, options: Mapping[str, Any]
) -> Series | None:
    """The values with a place for each missing step, or None if the rows are read as they are.

    The times must be sorted and distinct.
    """
    with np.errstate(all="ignore"):
        steps = _step_numbers(rows.times)
        if steps is None:
            return None
        columns, count = rows.values.shape
        first = steps.searchsorted(steps[-1] - most_steps(count, columns), "right")
        steps = steps[first:] - steps[first]
        length = steps[-1:] + 1
        cells = Cells(steps, np.zeros(1, np.int64), length)
        # A rare row between two steps is averaged with its neighbour, as in a fleet.
        values = np.stack([cells.combined(column[first:], "mean") for column in rows.values])
        if facts.forecasts_across_gaps(values, options):
            return values
        return interpolated(values, length)


def _step_numbers(times: Counts) -> Counts | None:
    """The step of each row, counted from the first, if they lie on an even grid with gaps."""
    if times[0] < -MAX_TIME or times[-1] > MAX_TIME:
        return None
    clock_options = ResampleOptions(ticks_per_second=_ticks_per_second(times))
    series = Times.from_ticks(times, np.array([0, len(times)]))
    usual_interval = common_gaps(series, clock_options.clock, filled=False)
    if usual_interval[0] > MAX_STEP // 2:
        return None
    grid = infer_even_grid(series, usual_interval, clock_options.clock, shifts=True).grid
    strides = _strides(times, grid)
    if strides is None or strides.sum() <= len(strides):
        return None
    if np.mean(strides == 1) < _LEAST_SHARE_ADJACENT or np.mean(strides > 0) < _LEAST_SHARE_ON_GRID:
        return None
    if _keeps_to_a_calendar(series, grid, clock_options):
        return None
    return np.append(0, np.cumsum(strides))


def _keeps_to_a_calendar(series: Times, grid: EvenGrid, in_utc: ResampleOptions) -> bool:
    """Months and weekly schedules have longer intervals by design, and nothing is missing there."""
    if split_months(series, grid, in_utc.clock)[0]:
        return True
    earlier_steps = first_rates(series, grid.steps)
    # In UTC, a local schedule moves by an hour when its clock changes, which can hide it.
    samples_s = np.linspace(series.firsts[0], series.lasts[0], 5) / in_utc.ticks_per_second
    changing_zones = [zone for zone in ZONES_OF_CLOCK_CHANGES if _clock_changes(zone, samples_s)]
    for zone in "UTC", *changing_zones:
        clock_options = replace(in_utc, zone=zone)
        for offset in _likely_offsets(series.ticks, clock_options.clock):
            moved = Times.from_ticks(series.ticks + offset, series.offset_array)
            moved_grid = EvenGrid(
                clock_options.clock, np.zeros(1, bool), grid.anchors + offset, grid.steps
            )
            if next(calendar_grids(moved, moved_grid, earlier_steps, clock_options), None):
                return True
    return False


def _likely_offsets(times: Counts, clock: WallClock) -> set[int]:
    """Of the rows' zone from this clock. Where whole days are off, the rows resume at midnight."""
    intervals = np.diff(times)
    longest = intervals.argmax()
    # One outage of about a day is no reason to think of a zone in which it is a Sunday.
    long_breaks = np.count_nonzero(intervals > clock.day)
    if long_breaks < 2 and intervals[longest] < 2 * clock.day:
        return {0}
    half_a_day = clock.day // 2
    return {0, half_a_day - (clock.wall_at(times[longest + 1]) + half_a_day) % clock.day}


def _clock_changes(zone: str, times_s: Series) -> bool:
    dates = (datetime.fromtimestamp(time_s, ZoneInfo(zone)) for time_s in times_s.clip(0, 2**32))
    return len({date.utcoffset() for date in dates}) > 1


def _strides(times: Counts, grid: EvenGrid) -> Counts | None:
    """The steps from each row to the next, or None if the rows do not keep to the grid."""
    step = grid.steps[0]
    intervals = np.diff(times) / step
    slots = grid.nearest(times)
    on_grid = np.abs(times - grid.times(slots)) <= step // 4
    if on_grid.all():
        return np.diff(slots)
    # A logger that drifts or restarts keeps its step, but not its phase. So does a local clock.
    whole = np.abs(intervals - np.rint(intervals)) <= 0.1
    if whole.mean() >= _LEAST_SHARE_ON_GRID:
        # A half rounds down, since the hour that a clock repeats is no missing step.
        return np.ceil(intervals - 0.5).astype(np.int64)
    return np.diff(slots) if on_grid.mean() >= _LEAST_SHARE_ON_GRID else None


def _ticks_per_second(times: Counts) -> int:
    middle = abs(times.item(len(times) // 2))
    if middle >= _FIRST_NANOSECONDS:
        return 10**9
    return 10**6 if middle >= _FIRST_MICROSECONDS else 10**3
