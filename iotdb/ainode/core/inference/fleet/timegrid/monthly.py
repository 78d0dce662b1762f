"""Finds the rule of a series that has one time in each month, quarter or year."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from ...api.ragged import Counts, Flags
from .grid import MONTH_END, WORKING_DAYS, EvenGrid, MonthlyGrid, TimeGrid, days_of_month, month_of
from .step import TIMES_FOR_PHASE, anchors_of, prefers_utc
from .times import Times
from .wall_clock import WallClock

_SLACK_DAYS = 4


def monthly_grids(
    times: Times, even: EvenGrid, clock: WallClock, rolls: bool
) -> dict[MonthlyGrid, list[int]]:
    """With the series that keep to each. `rolls`: dates may depend on the day of the week."""
    months = np.rint(even.steps / clock.month).astype(np.int64)
    near = (months > 0) & (np.abs(even.steps - months * clock.month) <= _SLACK_DAYS * clock.day)
    members, found = np.flatnonzero(near), dict[MonthlyGrid, list[int]]()
    recent = times.select(members).recent(TIMES_FOR_PHASE)
    misfits = _misfit(even.select(members[:, None]), recent).tolist()
    for member, series_times, even_misfit in zip(members.tolist(), recent, misfits, strict=True):
        grid, misfit = _rule(
            series_times.tobytes(), int(months[member]), clock, rolls and even_misfit > 0
        )
        if 2 * even_misfit >= misfit:
            found.setdefault(grid, []).append(member)
    return found


def split_months(times: Times, even: EvenGrid, clock: WallClock) -> Flags:
    """Whether the times keep to a few days of each month, which an even step would drift from."""
    split = (even.steps > 7 * clock.day) & (even.steps < 20 * clock.day) & (times.counts >= 6)
    if len(members := np.flatnonzero(split)):
        recent = times.select(members).recent(TIMES_FOR_PHASE)
        days, _ = _days(recent, clock)
        dates = np.sort(np.where(days_of_month(days + 1) == 1, MONTH_END, days_of_month(days)))
        few = np.count_nonzero(np.diff(dates), axis=1) < 3
        split[members] = few & (_misfit(even.select(members[:, None]), recent) > clock.day / 8)
    return split


# The series of a fleet mostly share their dates.
@functools.lru_cache(maxsize=1024)
def _rule(recent: bytes, months: int, clock: WallClock, rolls: bool) -> tuple[MonthlyGrid, float]:
    times = np.frombuffer(recent, np.int64)
    grid = _rule_on(clock, times, months, rolls)
    if clock.changes:
        utc = _rule_on(clock.utc, times, months, rolls)
        round_in_utc = np.array(utc.time_of_day == 0 and grid.time_of_day != 0)
        if prefers_utc(_misfit(grid, times), _misfit(utc, times), round_in_utc):
            grid = utc
    return grid, float(_misfit(grid, times))


def _rule_on(clock: WallClock, times: Counts, months: int, rolls: bool) -> MonthlyGrid:
    (days,), (time_of_day,) = _days(times[None], clock)
    dates, at_end = days_of_month(days), days_of_month(days + 1) == 1
    usual = int(np.bincount(dates).argmax())
    day, on_date = usual, dates == usual
    if at_end.sum() >= on_date.sum():
        day, on_date = MONTH_END, at_end
    last = days[on_date][-1]
    plain = MonthlyGrid(clock, months, int(month_of(last)) % months, day, int(time_of_day))

    def hits(grid: MonthlyGrid) -> float:
        return float(np.mean(grid.distances(times) < clock.day // 2))

    if not rolls or hits(plain) == 1:
        return plain
    best = max(_rolled(plain, days), key=hits)
    return best if hits(best) > max(hits(plain), 0.75) else plain


def _rolled(plain: MonthlyGrid, days: Counts) -> Iterator[MonthlyGrid]:
    """Such as the last working day of the month, or its third Friday."""
    weekday = int(np.bincount((days + 3) % 7).argmax())
    one_day = "".join("01"[day_of_week == weekday] for day_of_week in range(7))
    for day in MONTH_END, plain.day:
        yield replace(plain, day=day, weekdays=WORKING_DAYS, roll="backward")
    for day in 1, plain.day:
        yield replace(plain, day=day, weekdays=WORKING_DAYS)
    for day in 1, 8, 15, 22:
        yield replace(plain, day=day, weekdays=one_day)
    yield replace(plain, day=MONTH_END, weekdays=one_day, roll="backward")


def _days(times: Counts, clock: WallClock) -> tuple[Counts, Counts]:
    """For each row of times: their days, and their usual time of day."""
    wall = clock.wall(times)
    time_of_day = anchors_of(wall, np.full(len(wall), clock.day), clock) % clock.day
    return (wall - time_of_day[:, None] + clock.day // 2) // clock.day, time_of_day


def _misfit(grid: TimeGrid, times: Counts) -> Counts:
    return grid.distances(times).mean(axis=-1)
