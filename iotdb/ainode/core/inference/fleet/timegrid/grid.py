"""The times at which a series is read and forecast: even, monthly, or a weekly schedule.

A grid converts between times and slots. On an hourly grid whose slot 0 is 12:00, `times` of 2 is
14:00. For 13:40, `floor` is 1, and `nearest` and `ceil` are 2.
"""

from __future__ import annotations

import functools
from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import Any, Literal, Self

import numpy as np

from ...api.ragged import Counts, Flags
from .wall_clock import Duration, WallClock

# As a day of the month, this stands for the last day of every month.
MONTH_END = 31
# The days from Monday to Sunday, as numpy's business day functions take them.
WORKING_DAYS = "1111100"
# This bounds the memory that `WeeklyGrid.around_the_clock` takes for a sparse schedule.
_MAX_SLOTS_PER_PHASE = 32


class TimeGrid(ABC):
    """Converts between the times and the slots of some series.

    Each array that a method takes has one row for each series.
    """

    clock: WallClock

    @property
    @abstractmethod
    def step(self) -> Any:
        """Return the ticks that one slot stands for. For months, this is the mean."""

    @abstractmethod
    def times(self, slots: Counts) -> Counts:
        """Return the time of each slot."""

    @abstractmethod
    def _floor_wall(self, wall: Counts) -> Counts:
        """Return the last slot at or before each wall time."""

    @abstractmethod
    def seasons(self) -> list[int]:
        """Return the first series' possible seasons in slots, the most likely first."""

    def since_1970(self, slots: Counts) -> Counts:
        """Renumber slots so that they do not depend on where the data begins."""
        return slots

    def select(self, members: Counts | Flags) -> Self:
        """Return the grid of these series. A series may be chosen more than once."""
        return self

    def repeat(self, counts: Counts) -> Self:
        """Return a grid with an entry for each row, for series that have this many rows."""
        return self

    def wall(self, times: Counts) -> Counts:
        """Convert times to wall times, on the clock that each series follows."""
        return self.clock.wall(times)

    def nearest(self, times: Counts) -> Counts:
        """Return the slot nearest to each time."""
        return self._floor_wall(self.wall(times) + self.step // 2)

    def distances(self, times: Counts) -> Counts:
        """Return the ticks between each time and its nearest slot."""
        return np.abs(times - self.times(self.nearest(times)))

    def floor(self, times: Counts) -> Counts:
        """Return the last slot at or before each time."""
        slots = self._floor_wall(self.wall(times))
        return slots - (self.times(slots) > times) if self.clock.changes else slots

    def ceil(self, times: Counts) -> Counts:
        """Return the first slot at or after each time."""
        return self.floor(times - 1) + 1

    def label_from_start(self, starts: Counts, unread: Counts) -> tuple[TimeGrid, Counts]:
        """Return the grid of a forecast from `starts`, and each series' first slot to forecast.

        The slot in a start's hour, day or month is relabelled with the start's time. So December's
        total is forecast for 1 December, even if the series stores it on the 31st. A series keeps
        its times if that slot already has a value, which is so if it lies before `unread`.
        """
        return self, self.ceil(starts)

    def durations(self, count: int) -> list[Duration]:
        """Return the step of each of the grid's `count` series."""
        return [Duration(step) for step in np.broadcast_to(self.step, count).tolist()]


@dataclass(frozen=True, eq=False)
class EvenGrid(TimeGrid):
    """Equal steps, with a length and a phase for each series."""

    clock: WallClock
    local: Flags
    """Whether a series follows the zone's clock. The others follow UTC."""
    anchors: Counts
    """The wall time of slot 0."""
    steps: Counts
    """The ticks from one slot to the next."""

    @property
    def step(self) -> Counts:
        return self.steps

    def seasons(self) -> list[int]:
        day = self.clock.day
        step = int(self.steps[0])
        if step == 7 * day:
            return [52]
        periods = [day, self.clock.hour] if step < day else [7 * day]
        return [period // step for period in periods if period % step == 0]

    def since_1970(self, slots: Counts) -> Counts:
        return slots + (self.anchors + self.steps // 2) // self.steps

    def select(self, members: Counts | Flags) -> Self:
        return type(self)(
            self.clock, self.local[members], self.anchors[members], self.steps[members]
        )

    def repeat(self, counts: Counts) -> Self:
        def spread(field: Any) -> Any:
            # numpy divides by a single number several times faster than by an array.
            return field[:1] if (field == field[:1]).all() else field.repeat(counts)

        anchors = self.anchors.repeat(counts)
        return type(self)(self.clock, spread(self.local), anchors, spread(self.steps))

    def wall(self, times: Counts) -> Counts:
        return np.where(self.local, self.clock.wall(times), times) if self.local.any() else times

    def times(self, slots: Counts) -> Counts:
        wall = self.anchors + slots * self.steps
        return np.where(self.local, self.clock.times(wall), wall) if self.local.any() else wall

    def label_from_start(self, starts: Counts, unread: Counts) -> tuple[TimeGrid, Counts]:
        day = self.clock.day
        steps = self.steps
        wall = self.wall(starts)
        # A period is the hour, day or week that holds a start. Hours are those of the local clock.
        period_wall = np.where(steps < day, self.clock.wall(starts), wall)
        ticks_into_period = (period_wall - self.clock.monday) % steps
        first_in_period = self._floor_wall(wall - ticks_into_period - 1) + 1
        # A step that does not divide a week has no such periods.
        start_slots = np.where(7 * day % steps, self.nearest(starts), first_in_period)
        is_relabelled = start_slots >= unread
        anchors = np.where(is_relabelled, wall - start_slots * steps, self.anchors)
        first_slots = np.where(is_relabelled, start_slots, self.ceil(starts))
        return replace(self, anchors=anchors), first_slots

    def _floor_wall(self, wall: Counts) -> Counts:
        return (wall - self.anchors) // self.steps


@dataclass(frozen=True)
class MonthlyGrid(TimeGrid):
    """One date in every few months, by a rule that all its series share."""

    clock: WallClock
    months: int
    """The months from one slot to the next."""
    first_month: int = 0
    """The month of slot 0, counted from January 1970."""
    day: int = 1
    """The day of the month. A shorter month gives its last."""
    time_of_day: int = 0
    """In ticks since midnight."""
    weekdays: str = "1111111"
    """A flag for each day from Monday. A date on another day rolls to a flagged one."""
    roll: Literal["forward", "backward"] = "forward"

    @classmethod
    def through(cls, time: int, months: int, clock: WallClock) -> MonthlyGrid:
        """Return the grid that has a slot at this time, and one every `months` from there."""
        day, time_of_day = divmod(clock.wall_at(time), clock.day)
        today, tomorrow = day_of_month(np.array([day, day + 1])).tolist()
        first_month = int(to_months(np.array(day))) % months
        return cls(clock, months, first_month, MONTH_END if tomorrow == 1 else today, time_of_day)

    @property
    def step(self) -> int:
        return self.months * self.clock.month

    def seasons(self) -> list[int]:
        return [] if 12 % self.months else [12 // self.months]

    def times(self, slots: Counts) -> Counts:
        return self.clock.times(self._wall_times(slots))

    def label_from_start(self, starts: Counts, unread: Counts) -> tuple[TimeGrid, Counts]:
        """Return the relabelled grid and the first slots. All series must have the same start."""
        relabelled = MonthlyGrid.through(int(starts[0]), self.months, self.clock)
        start_slots = relabelled.floor(starts)
        # If the start is one of the series' dates anyway, its rule also gives the later dates.
        is_relabelled = (start_slots >= unread) & (self.times(start_slots) != starts)
        firsts = np.where(start_slots >= unread, start_slots, self.ceil(starts))
        return _RelabelledMonthlyGrid(
            **vars(self), relabelled=relabelled, is_relabelled=is_relabelled
        ), firsts

    def durations(self, count: int) -> list[Duration]:
        return [Duration(0, self.months)] * count

    def _wall_times(self, slots: Counts) -> Counts:
        months = self.first_month + slots * self.months
        days = np.minimum(first_day(months) + self.day, first_day(months + 1)) - 1
        if "0" in self.weekdays:
            days = np.busday_offset(days.view("M8[D]"), 0, self.roll, self.weekdays).view(np.int64)
        return days * self.clock.day + self.time_of_day

    def _floor_wall(self, wall: Counts) -> Counts:
        slots = (to_months(wall // self.clock.day) - self.first_month) // self.months
        return slots - (self._wall_times(slots) > wall) + (self._wall_times(slots + 1) <= wall)


@dataclass(frozen=True, eq=False, kw_only=True)
class _RelabelledMonthlyGrid(MonthlyGrid):
    """A monthly grid on which some series have the dates of a forecast's start."""

    relabelled: MonthlyGrid
    is_relabelled: Flags
    """Whether each series has the times of `relabelled`."""

    def select(self, members: Counts | Flags) -> Self:
        return replace(self, is_relabelled=self.is_relabelled[members])

    def repeat(self, counts: Counts) -> Self:
        return replace(self, is_relabelled=self.is_relabelled.repeat(counts))

    def _wall_times(self, slots: Counts) -> Counts:
        return np.where(
            self.is_relabelled, self.relabelled._wall_times(slots), super()._wall_times(slots)
        )


@dataclass(frozen=True, eq=False)
class WeeklyGrid(TimeGrid):
    """Certain times of the week, which all its series share."""

    clock: WallClock
    phases: Counts
    """The times of the week in rising order, in ticks since Monday began."""
    unit: int
    """All phases lie a whole number of these apart."""

    @property
    def step(self) -> int:
        return self.unit

    def seasons(self) -> list[int]:
        _, counts = np.unique(self.phases // self.clock.day, return_counts=True)
        slots_per_day = set(counts.tolist())
        # A day is a season only if all days have the same number of slots, and more than one.
        if len(slots_per_day) == 1 and 1 not in slots_per_day:
            return [*slots_per_day, len(self.phases)]
        return [len(self.phases)]

    def around_the_clock(self) -> WeeklyGrid:
        """Return a grid with a slot in every unit of the week, unless nearly all would be empty."""
        phases = np.arange(self.phases[0] % self.unit, 7 * self.clock.day, self.unit)
        too_sparse = len(phases) > _MAX_SLOTS_PER_PHASE * len(self.phases)
        return self if too_sparse else replace(self, phases=phases)

    def times(self, slots: Counts) -> Counts:
        _, firsts, lost = self._skipped
        slots = slots + lost[firsts.searchsorted(slots, "right")]
        weeks, places = np.divmod(slots, len(self.phases))
        return self.clock.times(
            self.clock.monday + weeks * 7 * self.clock.day + self.phases[places]
        )

    def _floor_wall(self, wall: Counts) -> Counts:
        ends, _, lost = self._skipped
        return self._count_before(wall + 1) - 1 - lost[ends.searchsorted(wall, "right")]

    def _count_before(self, wall: Counts) -> Counts:
        """Count the phases from 1970's first Monday up to each wall time, skipped ones too."""
        weeks, phases = np.divmod(wall - self.clock.monday, 7 * self.clock.day)
        return weeks * len(self.phases) + self.phases.searchsorted(phases)

    @functools.cached_property
    def _skipped(self) -> tuple[Counts, Counts, Counts]:
        """Return the end, the next slot and the slots lost so far, for each hour that is skipped.

        The slots in such an hour do not exist. The slot of a whole day moves forward instead.
        """
        begins, ends = self.clock.skipped
        slots_after = self._count_before(ends)
        lost = np.zeros_like(slots_after)
        if self.unit < self.clock.day:
            lost = np.cumsum(slots_after - self._count_before(begins))
        return ends, slots_after - lost, np.append(0, lost)


def follows_the_clock(steps: Counts, clock: WallClock, local_hours: bool) -> Flags:
    """Return whether each step is measured on the local clock, and not in UTC.

    Whole days always are, so that 06:00 stays 06:00 when the clock changes. So are steps of
    several hours that divide a day, if `local_hours` is set.
    """
    several_hours = (
        (steps > clock.hour) & (clock.day % steps == 0) & (local_hours and clock.changes)
    )
    return (steps % clock.day == 0) | several_hours


def round_grid(step: Duration, near: Counts, clock: WallClock, local_hours: bool) -> TimeGrid:
    """Return a grid of this step that counts from local midnight, Monday or January.

    `near` has a time for each series. A step that follows UTC takes the zone's offset at that time.
    """
    if step.months:
        return MonthlyGrid(clock, step.months)
    return round_even_grid(np.full_like(near, step.ticks), near, clock, local_hours)


def round_even_grid(steps: Counts, near: Counts, clock: WallClock, local_hours: bool) -> EvenGrid:
    """Return an even grid that counts from local midnight, or from Monday for whole weeks."""
    local = follows_the_clock(steps, clock, local_hours)
    mondays = np.where(steps % (7 * clock.day), 0, clock.monday)
    return EvenGrid(clock, local, np.where(local, mondays, near - clock.wall(near)), steps)


def day_of_month(days: Counts) -> Counts:
    """Convert days since 1970 to days of the month, from 1 to 31."""
    return days - first_day(to_months(days)) + 1


def to_months(days: Counts) -> Counts:
    """Convert days since 1970 to months since 1970."""
    return days.astype("M8[D]").astype("M8[M]").astype(np.int64)


def first_day(months: Counts) -> Counts:
    """Return the first day of each month. Both count from 1970."""
    return months.astype("M8[M]").astype("M8[D]").astype(np.int64)
