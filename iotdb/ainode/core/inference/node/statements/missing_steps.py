"""Keeps the place of missing rows, where the others lie on an even grid.

Stock AINode closes such gaps, which shifts the seasons. Rows on a weekly or monthly schedule, and
rows with no usual step, are still read as they are.

The grid is found by the same code as a fleet's. These statements send neither their time zone nor
the precision of their times. So schedules are looked for in a few zones, and the precision is
inferred from the size of the times.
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
from ...fleet.resample.gaps import interpolate_gaps
from ...fleet.resample.irregular import calendar_grids
from ...fleet.timegrid.grid import EvenGrid
from ...fleet.timegrid.monthly import has_split_months
from ...fleet.timegrid.other_zones import ZONES_OF_CLOCK_CHANGES
from ...fleet.timegrid.step import find_earlier_steps, find_usual_gaps, infer_even_grid
from ...fleet.timegrid.times import Times
from ...fleet.timegrid.wall_clock import WallClock
from .rows import TimedRows

# No built-in model has a longer context, so a gap of more steps hides nothing that one would read.
_CONTEXT_STEPS = 16_384
# A longer input may still grow by this factor, so that all of its rows usually fit on the grid.
_STEPS_PER_ROW = 4
# The rows have a grid only if this share of them lies on it.
_MIN_SHARE_ON_GRID = 0.9
# The step is a usual one only if this share of rows follows the row before by exactly one step.
_MIN_SHARE_ADJACENT = 1 / 3
# A row is on the grid if its distance from a grid time is at most the step divided by this.
_GRID_TOLERANCE_DIVISOR = 4
# An interval is a whole number of steps if it is within this share of a step from one.
_WHOLE_STEP_TOLERANCE = 0.1
# A zone's UTC offset is compared at this many times, to see whether its clocks changed.
_CLOCK_SAMPLES = 5
# Times at least this large are read as microseconds or nanoseconds. Each threshold is a date in
# 1973 in its own unit, but would be after the year 5000 in the next coarser one.
_FIRST_MICROSECONDS = 10**14
_FIRST_NANOSECONDS = 10**17


def max_grid_steps(rows: int, columns: int) -> int:
    """Return the length of the longest grid for an input of this shape. Older rows are dropped."""
    wanted = max(_CONTEXT_STEPS, _STEPS_PER_ROW * rows)
    return min(wanted, MAX_POINTS, MAX_VALUES // columns)


def with_missing_steps(
    rows: TimedRows, facts: ModelFacts, options: Mapping[str, Any]
) -> Series | None:
    """Return the values with a place for each missing step, or None to read the rows as they are.

    A missing step is NaN, or is interpolated if the model takes no gaps. The times must be sorted
    and distinct.
    """
    with np.errstate(all="ignore"):
        steps = _step_numbers(rows.times)
        if steps is None:
            return None
        columns, row_count = rows.values.shape
        first_kept = steps.searchsorted(steps[-1] - max_grid_steps(row_count, columns), "right")
        steps = steps[first_kept:] - steps[first_kept]
        length = steps[-1:] + 1
        cells = Cells(steps, np.zeros(1, np.int64), length)
        # A rare row between two steps is averaged with its neighbour, as in a fleet.
        values = np.stack([cells.combined(column[first_kept:], "mean") for column in rows.values])
        if facts.forecasts_across_gaps(values, options):
            return values
        return interpolate_gaps(values, length)


def _step_numbers(times: Counts) -> Counts | None:
    """Return each row's step, counted from the first, or None unless they form a grid with gaps."""
    if times[0] < -MAX_TIME or times[-1] > MAX_TIME:
        return None
    clock_options = ResampleOptions(ticks_per_second=_ticks_per_second(times))
    series = Times.from_ticks(times, np.array([0, len(times)]))
    usual_interval = find_usual_gaps(series, clock_options.clock, filled=False)
    if usual_interval[0] > MAX_STEP // 2:
        return None
    grid = infer_even_grid(series, usual_interval, clock_options.clock, local_hours=True).grid
    strides = _strides(times, grid)
    if strides is None:
        return None
    has_missing_steps = strides.sum() > len(strides)
    if not has_missing_steps:
        return None
    # A stride of zero means that two rows share a step.
    if np.mean(strides == 1) < _MIN_SHARE_ADJACENT or np.mean(strides > 0) < _MIN_SHARE_ON_GRID:
        return None
    if _follows_calendar(series, grid, clock_options):
        return None
    return np.append(0, np.cumsum(strides))


def _follows_calendar(series: Times, grid: EvenGrid, utc_options: ResampleOptions) -> bool:
    """Return whether the rows follow months or a weekly schedule, whose breaks are not gaps."""
    if has_split_months(series, grid, utc_options.clock)[0]:
        return True
    earlier_steps = find_earlier_steps(series, grid.steps)
    # In UTC, a local schedule moves by an hour when its clock changes, which can hide it.
    samples_s = np.linspace(series.firsts[0], series.lasts[0], _CLOCK_SAMPLES)
    samples_s /= utc_options.ticks_per_second
    changing_zones = [zone for zone in ZONES_OF_CLOCK_CHANGES if _clock_changes(zone, samples_s)]
    for zone in "UTC", *changing_zones:
        clock_options = replace(utc_options, zone=zone)
        for offset in _likely_offsets(series.ticks, clock_options.clock):
            moved = Times.from_ticks(series.ticks + offset, series.offset_array)
            moved_grid = EvenGrid(
                clock_options.clock, np.zeros(1, bool), grid.anchors + offset, grid.steps
            )
            if next(calendar_grids(moved, moved_grid, earlier_steps, clock_options), None):
                return True
    return False


def _likely_offsets(times: Counts, clock: WallClock) -> set[int]:
    """Return guesses at how far the rows' time zone is from this clock.

    Where a schedule skips whole days, its rows resume at local midnight, which gives the offset.
    """
    intervals = np.diff(times)
    longest = intervals.argmax()
    # A single break of about a day is more likely an outage than some zone's Sunday.
    long_breaks = np.count_nonzero(intervals > clock.day)
    if long_breaks < 2 and intervals[longest] < 2 * clock.day:
        return {0}
    half_a_day = clock.day // 2
    resumes_at = clock.wall_at(times[longest + 1])
    # This is the shift of at most half a day that moves that time to midnight.
    to_midnight = half_a_day - (resumes_at + half_a_day) % clock.day
    return {0, to_midnight}


def _clock_changes(zone: str, times_s: Series) -> bool:
    """Return whether the zone's UTC offset differs between any of these times."""
    dates = (datetime.fromtimestamp(time_s, ZoneInfo(zone)) for time_s in times_s.clip(0, 2**32))
    return len({date.utcoffset() for date in dates}) > 1


def _strides(times: Counts, grid: EvenGrid) -> Counts | None:
    """Return the steps from each row to the next, or None if the rows do not fit the grid."""
    step = grid.steps[0]
    intervals = np.diff(times) / step
    slots = grid.nearest(times)
    on_grid = np.abs(times - grid.times(slots)) <= step // _GRID_TOLERANCE_DIVISOR
    if on_grid.all():
        return np.diff(slots)
    # A logger that drifts or restarts keeps its step but not its phase, and so does a local clock
    # when it changes. Then the intervals are counted instead.
    is_whole_steps = np.abs(intervals - np.rint(intervals)) <= _WHOLE_STEP_TOLERANCE
    if is_whole_steps.mean() >= _MIN_SHARE_ON_GRID:
        # A half rounds down, because the hour that a clock repeats is not a missing step.
        return np.ceil(intervals - 0.5).astype(np.int64)
    return np.diff(slots) if on_grid.mean() >= _MIN_SHARE_ON_GRID else None


def _ticks_per_second(times: Counts) -> int:
    """Infer the precision of the times from their size."""
    middle = abs(times.item(len(times) // 2))
    if middle >= _FIRST_NANOSECONDS:
        return 10**9
    return 10**6 if middle >= _FIRST_MICROSECONDS else 10**3
