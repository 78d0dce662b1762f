"""Finds the grid that a series' times were meant to lie on. Times here are sorted and distinct."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from ..api.ragged import Counts
from .gaps import Flags
from .grid import MEAN_MONTH_S, MONTH_END, Grid, days_of_month
from .limits import MAX_TIME
from .wall_clock import WallClock

TIMES_FOR_STEP = 512
TIMES_FOR_PHASE = 32
SIMILAR_GAPS = 1.49
_ROUND_SECONDS = (86_400, 3_600, 1_800, 900, 300, 60, 30, 10, 5)
_MONTH_SLACK_DAYS = 4


def common_gap(times: Counts) -> int:
    """The middle one of the largest set of similar gaps."""
    recent = times[-TIMES_FOR_STEP:]
    gaps = np.sort(recent[1:] - recent[:-1])
    gaps = gaps[gaps.searchsorted(shortest_true_gap(gaps[None], len(gaps))[0]) :]
    ends = gaps.searchsorted(gaps * SIMILAR_GAPS, "right")
    begin = int((ends - np.arange(len(gaps))).argmax())
    return int(gaps[(begin + ends[begin] - 1) // 2])


def shortest_true_gap(gaps: Counts, counts: Counts | int) -> Counts:
    """For each sorted row. Shorter ones are rows sent again, and there may be one for every row."""
    return gaps[np.arange(len(gaps)), (counts - 1) * 7 // 10] // 20


def usual_grid(times: Counts, gap: int, clock: WallClock) -> Grid:
    """`gap` is the common gap. Slot 0 is near the last time."""
    times = times[-TIMES_FOR_STEP:]
    times = times[np.concatenate(([True], times[1:] - times[:-1] > gap // 4))]
    step = int(steps_of(np.diff(times)[None], np.array([gap]), clock)[0])

    def by_ticks(clock: WallClock) -> Grid:
        return Grid(clock, _anchor(clock.wall(times[-TIMES_FOR_PHASE:]), step, clock), step)

    fixed = by_ticks(clock.utc) if step % clock.day else _on_better_clock(by_ticks, times, clock)
    month = MEAN_MONTH_S * clock.second
    months = round(step / month)
    if not months or abs(step - months * month) > _MONTH_SLACK_DAYS * clock.day:
        return fixed
    calendar = _on_better_clock(lambda clock: _by_months(times, months, clock), times, clock)
    return fixed if 2 * _misfit(fixed, times) < _misfit(calendar, times) else calendar


def splits_months(times: Counts, grid: Grid, clock: WallClock) -> bool:
    """Whether the times keep to a few days of each month, which an even step would drift from."""
    if not 7 * clock.day < grid.step < 20 * clock.day or len(times) < 6:
        return False
    wall = clock.wall(times[-TIMES_FOR_PHASE:])
    days = (wall - _anchor(wall, clock.day, clock) % clock.day + clock.day // 2) // clock.day
    dates = np.where(days_of_month(days + 1) == 1, MONTH_END, days_of_month(days))
    return len(np.unique(dates)) <= 3 and _misfit(grid, times) > clock.day / 8


def steps_of(gaps: Counts, common: Counts, clock: WallClock) -> Counts:
    """For each row: exact if most gaps agree, else the roundest step that the jitter allows."""
    counts = np.rint(gaps / common[:, None])
    short = (counts >= 1) & (counts <= 3)
    gaps, counts, sizes = gaps * short, counts * short, short.sum(axis=1)
    inexact = np.count_nonzero(gaps != counts.astype(np.int64) * common[:, None], axis=1)
    if (exact := 4 * inexact <= sizes).all():
        return common
    means = (gaps.sum(axis=1) / counts.sum(axis=1))[:, None]
    errors = gaps - counts * means
    # Four standard errors, and more for a short series, whose spread says little.
    slack = (4 * np.linalg.norm(errors, axis=1, keepdims=True) + 0.1 * means) / sizes[:, None]
    units = _round_units(clock.second)
    steps = np.rint(means / units).astype(np.int64) * units
    fits = (steps > 0) & ((np.abs(steps - means) <= slack) | (units == 1))
    return np.where(exact, common, _first(steps, fits))


def anchors_of(wall: Counts, steps: Counts, clock: WallClock) -> Counts:
    """For each row, a grid time near its last: exact if most agree, else the roundest that fits."""
    last, step, count = wall[:, -1:], steps[:, None], wall.shape[1]
    phases = (wall - last) % step
    if not (uneven := phases[:, -8:].any(axis=1)).any():
        return last[:, 0]
    angles = np.angle(np.exp(phases * (2j * np.pi / step)).sum(axis=1, keepdims=True))
    lowest = np.rint(angles / (2 * np.pi) * step).astype(np.int64) - step // 2
    shifts = np.sort((phases - lowest) % step + lowest)
    middle = shifts[:, count // 2, None]
    spread, centre = np.sort(np.abs(shifts - middle)), last + middle
    slack = np.minimum(3 * spread[:, (count - 1) * 9 // 10, None] + step // 100, step // 4)
    slack[spread[:, (count - 1) * 3 // 4] == 0] = 0
    units = np.minimum(np.append(MAX_TIME, _round_units(clock.second)), step)
    rounded = (centre + units // 2) // units * units
    return np.where(uneven, _first(rounded, np.abs(rounded - centre) <= slack), last[:, 0])


def _anchor(wall: Counts, step: int, clock: WallClock) -> int:
    return int(anchors_of(wall[None], np.array([step]), clock)[0])


def _first(candidates: Counts, fits: Flags) -> Counts:
    return candidates[np.arange(len(fits)), fits.argmax(axis=1)]


@functools.cache
def _round_units(second: int) -> Counts:
    """In ticks, from a day down to one."""
    fractions = (second // 10**digits for digits in range(len(str(second))))
    return np.array([*(seconds * second for seconds in _ROUND_SECONDS), *fractions])


def _by_months(times: Counts, months: int, clock: WallClock) -> Grid:
    wall = clock.wall(times[-TIMES_FOR_PHASE:])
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


def _on_better_clock(grid_on: Callable[[WallClock], Grid], times: Counts, clock: WallClock) -> Grid:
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
