"""Finds the grid that a series' times were meant to lie on. Times here are sorted and distinct."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from ..api.ragged import Counts
from .clock import Clock
from .grid import MEAN_MONTH_S, MONTH_END, Grid, days_of_month

_TIMES_FOR_STEP = 512
_TIMES_FOR_PHASE = 32
_ROUND_SECONDS = (86_400, 3_600, 1_800, 900, 300, 60, 30, 10, 5)
_MONTH_SLACK_DAYS = 4


def common_gap(times: Counts) -> int:
    """The middle one of the largest set of similar gaps."""
    recent = times[-_TIMES_FOR_STEP:]
    gaps = np.sort(recent[1:] - recent[:-1])
    # Far shorter gaps are rows that were sent again, and there may be one for every row.
    gaps = gaps[gaps.searchsorted(gaps[(len(gaps) - 1) * 7 // 10] // 20) :]
    ends = gaps.searchsorted(gaps * 1.49, "right")
    begin = int((ends - np.arange(len(gaps))).argmax())
    return int(gaps[(begin + ends[begin] - 1) // 2])


def usual_grid(times: Counts, gap: int, clock: Clock) -> Grid:
    """`gap` is the common gap. Slot 0 is near the last time."""
    times = times[-_TIMES_FOR_STEP:]
    times = times[np.concatenate(([True], times[1:] - times[:-1] > gap // 4))]
    step = _step(times[1:] - times[:-1], gap, clock)

    def by_ticks(clock: Clock) -> Grid:
        return Grid(clock, _anchor(clock.wall(times[-_TIMES_FOR_PHASE:]), step, clock), step)

    fixed = by_ticks(clock.utc) if step % clock.day else _on_better_clock(by_ticks, times, clock)
    month = MEAN_MONTH_S * clock.second
    months = round(step / month)
    if not months or abs(step - months * month) > _MONTH_SLACK_DAYS * clock.day:
        return fixed
    calendar = _on_better_clock(lambda clock: _by_months(times, months, clock), times, clock)
    return fixed if 2 * _misfit(fixed, times) < _misfit(calendar, times) else calendar


def splits_months(times: Counts, grid: Grid, clock: Clock) -> bool:
    """Whether the times keep to a few days of each month, which an even step would drift from."""
    if not 7 * clock.day < grid.step < 20 * clock.day or len(times) < 6:
        return False
    wall = clock.wall(times[-_TIMES_FOR_PHASE:])
    days = (wall - _anchor(wall, clock.day, clock) % clock.day + clock.day // 2) // clock.day
    dates = np.where(days_of_month(days + 1) == 1, MONTH_END, days_of_month(days))
    return len(np.unique(dates)) <= 3 and _misfit(grid, times) > clock.day / 8


def _step(gaps: Counts, gap: int, clock: Clock) -> int:
    """Exact if most gaps agree; otherwise the roundest step that the jitter allows."""
    counts = np.rint(gaps / gap)
    short = (counts >= 1) & (counts <= 3)
    gaps, counts = gaps[short], counts[short]
    if 4 * np.count_nonzero(gaps % gap == 0) >= 3 * len(gaps):
        return gap
    mean = float(gaps.sum() / counts.sum())
    errors = gaps - counts * mean
    # Four standard errors, and more for a short series, whose spread says little.
    slack = (4 * math.sqrt(errors @ errors) + 0.1 * mean) / len(gaps)
    return next(
        step
        for unit in _round_units(clock)
        if (step := round(mean / unit) * unit) and (abs(step - mean) <= slack or unit == 1)
    )


def _anchor(wall: Counts, step: int, clock: Clock) -> int:
    """A grid time near the last: exact if most times agree, otherwise the roundest that fits."""
    last = int(wall[-1])
    phases = (wall - last) % step
    if not phases[-8:].any():
        return last
    angle = np.angle(np.exp(phases * (2j * np.pi / step)).sum())
    lowest = round(angle / (2 * np.pi) * step) - step // 2
    shifts = np.sort((phases - lowest) % step + lowest)
    middle = int(shifts[len(shifts) // 2])
    spread = np.sort(np.abs(shifts - middle))
    if not spread[(len(spread) - 1) * 3 // 4]:
        return last + middle
    slack = min(3 * int(spread[(len(spread) - 1) * 9 // 10]) + step // 100, step // 4)
    centre = last + middle
    units = (step, *(unit for unit in _round_units(clock) if unit < step))
    rounded = ((centre + unit // 2) // unit * unit for unit in units)
    return next(time for time in rounded if abs(time - centre) <= slack)


def _round_units(clock: Clock) -> Iterator[int]:
    yield from (seconds * clock.second for seconds in _ROUND_SECONDS)
    unit = clock.second
    while unit:
        yield unit
        unit //= 10


def _by_months(times: Counts, months: int, clock: Clock) -> Grid:
    wall = clock.wall(times[-_TIMES_FOR_PHASE:])
    time_of_day = _anchor(wall, clock.day, clock) % clock.day
    days = (wall - time_of_day + clock.day // 2) // clock.day
    dates, at_end = days_of_month(days), days_of_month(days + 1) == 1
    usual = int(np.bincount(dates).argmax())
    on_date = dates == usual
    if at_end.sum() >= on_date.sum():
        usual, on_date = MONTH_END, at_end
    anchor = int(days[on_date][-1]) * clock.day + time_of_day
    grid = Grid(clock, anchor, months * MEAN_MONTH_S * clock.second, months, usual)
    return replace(grid, anchor=clock.wall_at(grid.time(int(grid.nearest(times[-1:])[0]))))


def _on_better_clock(grid_on: Callable[[Clock], Grid], times: Counts, clock: Clock) -> Grid:
    """Days follow the zone, unless the times ignore its changes or lie at midnight UTC."""
    local = grid_on(clock)
    if not clock.changes:
        return local
    utc = grid_on(clock.utc)
    local_misfit, utc_misfit = _misfit(local, times), _misfit(utc, times)
    if utc.anchor % clock.day == 0 and local.anchor % clock.day:
        return local if local_misfit < 0.8 * utc_misfit else utc
    return utc if utc_misfit < 0.8 * local_misfit else local


def _misfit(grid: Grid, times: Counts) -> float:
    return float(grid.distances(times).mean())
