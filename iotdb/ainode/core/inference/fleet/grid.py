"""Evenly spaced times, by the clock or by the calendar."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from ..api.ragged import Counts
from .wall_clock import WallClock

MEAN_MONTH_S = 2_629_746
MONTH_END = 31
_FIRST_MONDAY = 4


@dataclass(frozen=True)
class Grid:
    """Numbers its times as slots."""

    clock: WallClock
    anchor: int
    """The wall time of slot 0."""
    step: int
    """In ticks. For months, the mean."""
    months: int = 0
    day_of_month: int = 1
    """A shorter month gives its last day."""

    def times(self, slots: Counts) -> Counts:
        if not self.months:
            return self.clock.times(self.anchor + slots * self.step)
        day, time_of_day = divmod(self.anchor, self.clock.day)
        months = _month_of(np.array(day)) + slots * self.months
        days = np.minimum(_first_day(months) + self.day_of_month, _first_day(months + 1)) - 1
        return self.clock.times(days * self.clock.day + time_of_day)

    def time(self, slot: int) -> int:
        return int(self.times(np.array([slot]))[0])

    def nearest(self, times: Counts) -> Counts:
        return (self.clock.wall(times) - self.anchor + self.step // 2) // self.step

    def containing(self, times: Counts) -> Counts:
        """The last slot at or before each time."""
        slots = self.nearest(times)
        return slots - (self.times(slots) > times)

    def distances(self, times: Counts) -> Counts:
        return np.abs(times - self.times(self.nearest(times)))

    def same_step(self, other: Grid) -> bool:
        return (self.step, self.months) == (other.step, other.months)

    def through(self, time: int) -> Grid:
        """The same step, with slot 0 at this time."""
        moved = replace(self, anchor=self.clock.wall_at(time))
        if not self.months or moved.time(0) == time:
            return moved
        day = moved.anchor // self.clock.day
        today, tomorrow = days_of_month(np.array([day, day + 1])).tolist()
        return replace(moved, day_of_month=MONTH_END if tomorrow == 1 else today)


def round_grid(clock: WallClock, ticks: int, months: int, near: int) -> Grid:
    """Counts from local midnight, from Monday for weeks, and from January for months."""
    if months:
        month = _month_of(np.array(clock.wall_at(near) // clock.day)) // months * months
        step = months * MEAN_MONTH_S * clock.second
        return Grid(clock, int(_first_day(month)) * clock.day, step, months)
    if ticks % clock.day:
        return Grid(clock.utc, near - clock.wall_at(near), ticks)
    return Grid(clock, 0 if ticks % (7 * clock.day) else _FIRST_MONDAY * clock.day, ticks)


def days_of_month(days: Counts) -> Counts:
    return days - _first_day(_month_of(days)) + 1


def _month_of(days: Counts) -> Counts:
    return days.astype("M8[D]").astype("M8[M]").astype(np.int64)


def _first_day(months: Counts) -> Counts:
    return months.astype("M8[M]").astype("M8[D]").astype(np.int64)
