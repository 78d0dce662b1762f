"""Finds a series' profile: its usual value at each time, from comparable days and weeks before."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ....api import Series
from ....api.ragged import Counts, Flags
from ...timegrid.regions import HolidayCalendar, to_weekdays
from .running import running_reduce

# A profile rests on this many earlier days and weeks.
_DAYS = 7
_WEEKS = 3
_MAX_WEEKS_BACK = 26
# `long_ago` avoids a series' first days, whose profile rests on too few earlier ones.
_SETTLING_DAYS = 4
# It takes this many days to be sure of finding seven days off.
_DAYS_SEARCHED = 28
_WEDNESDAY = 2
_SATURDAY = 5
_NO_STEP = -1


class Expectation(NamedTuple):
    """The value that is expected at each step, and the range of those that are as likely."""

    expected: Series
    low: Series
    high: Series


@dataclass(frozen=True)
class References:
    """For each step, the earlier steps that are comparable.

    The first three fields are [steps, references]. The series of a stack share them, since a step
    before a series' first holds no value. The fields that depend on a series' age are
    [series, steps], or one row for them all.
    """

    recent_days: Counts
    """The same time on the last days."""
    like_days: Counts
    """The same time on the last working days, or on the last days off."""
    weeks: Counts
    """The same time in the last weeks. For a holiday, on the last Sundays."""
    long_ago: Counts
    """The same time of the week, about half the history back."""
    first_of_its_kind: Flags
    """Whether each step lies on the series' first day off, or on its first working day."""
    is_young: Flags
    """Whether each step has earlier days, but fewer than two that are like its own."""
    holidays: Flags
    """Whether each step lies on a holiday, or on a weekend day that is worked for one."""

    @classmethod
    def on_clock(
        cls, wall: Counts, step: int, day: int, calendar: HolidayCalendar | None, begins: Counts
    ) -> References:
        """Find the references of steps of a day or less.

        `wall` has the local time of each step. `step` and `day` are lengths in the same unit.
        `begins` has each series' first step.
        """
        # An hour that the clock repeats must not break the order.
        wall = np.maximum.accumulate(wall)
        days = np.arange(wall[0] // day - _DAYS_SEARCHED, wall[-1] // day + 1)
        weekdays, stand_ins, is_day_off = _kinds_of_days(days, calendar)
        is_holiday = stand_ins != weekdays
        places = np.arange(_DAYS_SEARCHED, len(days))[:, None]
        day_of_step = wall // day - wall[0] // day

        def steps_back(days_back: Counts) -> Counts:
            """Return the steps at the same time on earlier days.

            `days_back` is [days, references], with 0 where there is no such day.
            """
            wanted = wall - (days_back * day).T.take(day_of_step, axis=1)
            nearest_steps = wall.searchsorted(wanted - step // 2)
            is_near = wall.take(nearest_steps) <= wanted + step // 2
            is_earlier = nearest_steps < np.arange(len(wall))
            return np.where(is_near & is_earlier, nearest_steps, _NO_STEP).T

        searched = np.arange(1, _DAYS_SEARCHED + 1)
        alike = is_day_off[places - searched] == is_day_off[places]
        nearest = np.argsort(~alike, axis=1, kind="stable")[:, :_DAYS]
        like_days = steps_back(searched[nearest] * np.take_along_axis(alike, nearest, axis=1))
        recent_days = steps_back(np.tile(searched[:_DAYS], (len(places), 1)))
        weeks_back = (weekdays - stand_ins - 1)[places] % 7 + 1 + 7 * np.arange(_WEEKS)
        weeks = steps_back(weeks_back * ~is_holiday[places - weeks_back])
        holidays = is_holiday[_DAYS_SEARCHED + day_of_step]

        has_yesterday = recent_days[:, 0] >= begins[:, None]
        first_of_its_kind = has_yesterday & (like_days[:, 0] < begins[:, None])
        is_young = has_yesterday & (like_days[:, 1] < begins[:, None])
        long_ago = np.empty(is_young.shape, np.int64)
        first_days = day_of_step[begins]
        for first_day in set(first_days.tolist()):
            settled_days = np.arange(len(places))[:, None] - first_day - _SETTLING_DAYS
            half_in_weeks = (settled_days // 2 // 7 + 1).clip(1, _MAX_WEEKS_BACK)
            long_ago[first_days == first_day] = steps_back(7 * half_in_weeks)[:, 0]
        long_ago[holidays | holidays[long_ago] | (long_ago < begins[:, None])] = _NO_STEP
        return cls(recent_days, like_days, weeks, long_ago, first_of_its_kind, is_young, holidays)

    @classmethod
    def by_season(cls, steps: int, season: int | None) -> References:
        """Find the references of steps longer than a day. A season takes the place of a week."""
        positions = np.arange(steps)[:, None]
        recent = np.maximum(positions - np.arange(1, _DAYS + 1), _NO_STEP)
        seasons = np.maximum(positions - (season or steps) * np.arange(1, _WEEKS + 1), _NO_STEP)
        long_ago = seasons[:, :1] if season else positions // 2
        never = np.zeros((1, steps), bool)
        is_young = positions.T == 1
        return cls(recent, recent, seasons, long_ago.T, never, is_young, never[0])

    def value_long_ago(self, values: Series) -> Series:
        """Return the value at each step's reference of long ago, or NaN where it has none."""
        if len(self.long_ago) == 1:
            return gather(values, self.long_ago.T)[0]
        row_starts = values.shape[1] * np.arange(len(values))[:, None]
        return np.where(self.long_ago == _NO_STEP, np.nan, values.take(row_starts + self.long_ago))

    def profile(self, values: Series, steps_in_a_day: int) -> Expectation:
        """Return what the references lead one to expect at each step.

        That is a median, in which the median of like days has one vote, and so has each week. An
        even number of votes gives a range.
        """
        like_days = Ranking(gather(values, self.like_days)).median()
        low, high = Ranking([like_days, *gather(values, self.weeks)]).middle_pair()
        expected = (low + high) / 2
        # A first weekend may be like the days before it, or like their quietest hours.
        steps = np.flatnonzero(self.is_young.any(axis=0))
        if len(steps):
            any_day = Ranking(gather(values, self.recent_days[steps])).median()
            is_young = self.is_young[:, steps]
            any_day = np.where(is_young, any_day, np.nan)
            is_first = is_young & self.first_of_its_kind[:, steps]
            # This is a power of two that covers two days or more.
            width = 2 << steps_in_a_day.bit_length()
            lowest = running_reduce(np.fmin, expected[:, : steps[-1] + 1], width)[:, steps]
            lowest = np.where(is_first, lowest, np.nan)
            low[:, steps] = np.fmin(low[:, steps], np.fmin(any_day, lowest))
            high[:, steps] = np.fmax(high[:, steps], any_day)
            expected[:, steps] = np.where(is_first, any_day, expected[:, steps])
        return Expectation(expected, low, high)


def _kinds_of_days(days: Counts, calendar: HolidayCalendar | None) -> tuple[Counts, Counts, Flags]:
    """Return each day's weekday, the weekday that it should resemble, and whether it is off."""
    if calendar is None:
        weekdays = to_weekdays(days)
        return weekdays, weekdays, weekdays >= _SATURDAY
    kinds = calendar.kinds(days)
    is_day_off = np.where(kinds.unusual, kinds.stand_ins != _WEDNESDAY, kinds.weekends)
    return kinds.weekdays, kinds.stand_ins, is_day_off


def gather(values: Series, references: Counts) -> Series:
    """Return [references, series, steps], with NaN where there is no such reference."""
    padded = np.concatenate([values, np.full((len(values), 1), np.nan, values.dtype)], axis=1)
    gathered = np.empty((references.shape[1], len(values), len(references)), values.dtype)
    for column, steps in zip(gathered, references.T, strict=True):
        # An absent reference is -1, which wraps around to the NaN at the end.
        padded.take(steps, axis=1, out=column, mode="wrap")
    return gathered


class Ranking:
    """The known values of a few references, in order, for each series and step.

    It reuses the memory of the arrays that it is given.
    """

    def __init__(self, references: Iterable[Series]) -> None:
        ordered = list(references)
        self._ordered = ordered
        self.counts: NDArray[np.int8] = np.full(ordered[0].shape, len(ordered), np.int8)
        for values in ordered:
            self.counts -= np.isnan(values).view(np.int8)
        # For so few, an insertion sort of whole arrays is several times as fast as `np.sort`.
        # `fmin` skips NaN and `maximum` keeps it, so NaN ends up last.
        spare = np.empty_like(ordered[0])
        for last in range(1, len(ordered)):
            for rank in range(last, 0, -1):
                lower = ordered[rank - 1]
                ordered[rank - 1] = np.fmin(lower, ordered[rank], out=spare)
                np.maximum(lower, ordered[rank], out=ordered[rank])
                spare = lower

    def at(self, ranks: NDArray[np.int8]) -> Series:
        """Return the value of each rank. Where none is known, any rank gives NaN."""
        highest = int(ranks.max())
        picked = self._ordered[highest].copy()
        for rank in range(highest):
            np.copyto(picked, self._ordered[rank], where=ranks == rank)
        return picked

    def middle_pair(self) -> tuple[Series, Series]:
        """Return the lower and the upper median."""
        return self.at((self.counts - 1) // 2), self.at(self.counts // 2)

    def median(self) -> Series:
        """Return the median of the known values, or NaN where there is none."""
        lower, upper = self.middle_pair()
        return (lower + upper) / 2
