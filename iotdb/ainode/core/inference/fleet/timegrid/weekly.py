"""Finds the series that keep to certain days or hours of the week.

A shop that reports hourly from 08:00 to 18:00 on working days gets a grid with only those hours.
So its nights and weekends are neither gaps nor forecast, and a holiday is a gap.

This module chooses the clock and the unit, such as an hour, in which to look for a schedule.
`schedule_fit.py` decides which units of the week belong to it, and whether it is more than chance.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ...api.ragged import Counts, Flags
from .grid import EvenGrid, WeeklyGrid, follows_the_clock
from .other_zones import ZONES_OF_CLOCK_CHANGES
from .schedule_fit import MARGIN_BITS, fit_schedules
from .step import TIMES_FOR_PHASE, infer_anchors
from .times import Times, split_by_size
from .wall_clock import WallClock, get_clock

# A schedule is read from this many of the last weeks, since opening hours change.
_WEEKS_READ = 12
# A shorter series cannot show that anything repeats from day to day.
_MIN_DAYS = 2
# A schedule is not used if more than this share of the rows lie beside it.
_MAX_STRAY_SHARE = 0.05
# A series lies on its even grid if at most one row in this many is off its slot.
_ROWS_PER_ROW_OFF_GRID = 50
# A round unit is tried if the step is at least this share of it, and if so many rows lie near it.
_MIN_STEP_PER_UNIT = 0.75
_MIN_SHARE_NEAR_UNIT = 0.9
# These bound the memory. A unit under a minute is tried only if the series has many rows.
_MINUTES_PER_WEEK = 7 * 24 * 60
_MAX_CELLS_PER_ROW = 30
_MAX_CELLS_AT_ONCE = 500_000

_DAY_NAMES = "Mon", "Tue", "Wed", "Thu", "Fri", "Sat", "Sun"
_MAX_TIMES_NAMED = 4


class _Schedule(NamedTuple):
    """A schedule in a form that can be hashed, so that series with equal ones share a grid."""

    clock: WallClock
    unit: int
    phase: int
    """The ticks from the beginning of each unit to its slot."""
    cells: bytes
    """A flag for each unit of the week."""


class _Match(NamedTuple):
    """A schedule that fits one series."""

    member: int
    saved_bits: float
    schedule: _Schedule


def weekly_grids(times: Times, even: EvenGrid, clock: WallClock) -> dict[WeeklyGrid, list[int]]:
    """Return the weekly schedules that some series follow, each with those series' indices."""
    long_enough = times.lasts - times.firsts >= _MIN_DAYS * clock.day
    members = np.flatnonzero(long_enough & (even.steps <= 7 * clock.day))
    times = times.select(members)
    oldest = times.lasts - _WEEKS_READ * 7 * clock.day
    times = times.where(times.ticks > oldest.repeat(times.counts))

    members_by_schedule: dict[_Schedule, list[int]] = {}
    schedules = _best_schedules(times, even.select(members), clock)
    for index in sorted(schedules):
        members_by_schedule.setdefault(schedules[index], []).append(members.item(index))
    grids = {}
    for schedule, schedule_members in members_by_schedule.items():
        if grid := _grid_unless_even(schedule):
            grids[grid] = schedule_members
    return grids


def schedule_text(grid: WeeklyGrid) -> str:
    """Describe a schedule for a note, as in "Mon, Tue at 08:00, 09:00, ..., 17:00"."""
    days, times_of_day = np.divmod(grid.phases, grid.clock.day)
    day_names = [_DAY_NAMES[day] for day in np.unique(days)]
    days_text = "every day" if len(day_names) == 7 else ", ".join(day_names)
    fills_its_days = len(grid.phases) * grid.unit == len(day_names) * grid.clock.day
    if grid.unit == grid.clock.day or fills_its_days:
        return days_text
    minutes = np.unique(times_of_day // (60 * grid.clock.second)).tolist()
    hours = [f"{minute // 60:02}:{minute % 60:02}" for minute in minutes]
    if len(hours) > _MAX_TIMES_NAMED:
        hours = [*hours[:2], "...", hours[-1]]
    return f"{days_text} at {', '.join(hours)}"


def _best_schedules(times: Times, even: EvenGrid, clock: WallClock) -> dict[int, _Schedule]:
    """Return the best schedule on any clock, for the index of each series that has one."""
    row_grid = even.repeat(times.counts)
    # A row is off its slot if it lies over a quarter of a step away, or over ten minutes.
    slack = np.minimum(row_grid.steps // 4, clock.hour // 6)
    off_grid = row_grid.distances(times.ticks) > slack
    on_even_grid = _ROWS_PER_ROW_OFF_GRID * times.count(off_grid) <= times.counts
    best_bits: dict[int, float] = {}
    schedules: dict[int, _Schedule] = {}

    def try_clock(tried: WallClock, indices: Counts, margin_bits: float = 0) -> None:
        if not len(indices):
            return
        search = _UnitSearch(times.select(indices), tried)
        for match in search.matches(even.select(indices), on_even_grid[indices]):
            index = indices.item(match.member)
            if match.saved_bits - margin_bits > best_bits.get(index, 0):
                best_bits[index] = match.saved_bits - margin_bits
                schedules[index] = match.schedule

    # An even grid with long steps already says which clock its series follows. Any other series is
    # tried in UTC too, if the zone's offset changed during it.
    settled = on_even_grid & follows_the_clock(even.steps, clock, local_hours=True)
    try_clock(clock, np.flatnonzero(~settled | even.local))
    may_follow_utc = np.where(settled, ~even.local, _offset_changed(times, clock))
    try_clock(clock.utc, np.flatnonzero(may_follow_utc))
    if not schedules:
        return schedules

    # A schedule that follows another zone's clock moves by an hour on this one, which blurs it.
    scheduled = np.array(sorted(schedules))
    for zone in ZONES_OF_CLOCK_CHANGES:
        other = get_clock(zone, clock.second)
        if other is not clock:
            try_clock(other, scheduled[_offset_changed(times, other)[scheduled]], MARGIN_BITS)
    return schedules


def _offset_changed(times: Times, clock: WallClock) -> Flags:
    """Return whether the clock's offset from UTC differs between each series' two ends."""
    return clock.wall(times.firsts) - times.firsts != clock.wall(times.lasts) - times.lasts


def _grid_unless_even(schedule: _Schedule) -> WeeklyGrid | None:
    """Return the schedule's grid, or None if its slots are evenly spaced after all."""
    phases = schedule.phase + schedule.unit * np.flatnonzero(np.frombuffer(schedule.cells, bool))
    gaps = np.diff(phases, append=phases[0] + 7 * schedule.clock.day)
    return WeeklyGrid(schedule.clock, phases, schedule.unit) if np.ptp(gaps) else None


class _UnitSearch:
    """Tries the units that some series' times may be multiples of, on one clock."""

    def __init__(self, times: Times, clock: WallClock) -> None:
        self._times = times
        self._clock = clock
        self._wall = Times.from_ticks(clock.wall(times.ticks), times.offset_array)
        self._unmatched = np.ones(len(times), bool)

    def matches(self, even: EvenGrid, on_even_grid: Flags) -> Iterator[_Match]:
        """Yield the schedule of each series that has one, in the first unit that gives one.

        For a series that lies on its even grid, the step is the only unit to try.
        """
        clock = self._clock
        wall = self._wall

        # The likeliest unit is the largest of which all times are exact multiples.
        members = np.flatnonzero(~on_even_grid)
        if len(members):
            rows = wall.select(members)
            divisors = np.gcd.reduceat(rows.ticks - rows.lasts[rows.owners], rows.begins)
            units = np.gcd(divisors, clock.day)
            yield from self._try_units(members, units, rows.lasts, max_stray_share=0)

        # Times with jitter may lie near a round unit.
        for unit in clock.day, clock.hour, clock.hour // 2, clock.hour // 4:
            suitable = even.steps >= _MIN_STEP_PER_UNIT * unit
            members = np.flatnonzero(self._unmatched & ~on_even_grid & suitable)
            if len(members):
                yield from self._try_round_unit(members, unit)

        last_slot_times = even.times(even.nearest(self._times.lasts))
        anchors = last_slot_times + wall.lasts - self._times.lasts
        members = np.flatnonzero(self._unmatched)
        yield from self._try_units(members, even.steps[members], anchors[members])

    def _try_round_unit(self, members: Counts, unit: int) -> Iterator[_Match]:
        """Try one unit, for those of the members whose times lie near its multiples."""
        clock = self._clock
        rows = self._wall.select(members)
        units = np.full(len(members), unit)
        anchors = np.zeros(len(members), np.int64)
        if unit == clock.day:
            anchors = infer_anchors(rows.recent(TIMES_FOR_PHASE), units, clock)
        slack = min(unit // 5, 2 * clock.hour)
        far = (rows.ticks - anchors[rows.owners] + slack) % unit > 2 * slack
        fits = 1 - rows.count(far) / rows.counts >= _MIN_SHARE_NEAR_UNIT
        yield from self._try_units(members[fits], units[fits], anchors[fits])

    def _try_units(
        self,
        members: Counts,
        units: Counts,
        anchors: Counts,
        max_stray_share: float = _MAX_STRAY_SHARE,
    ) -> Iterator[_Match]:
        """Try a unit for each member. Its anchor is the wall time of any one slot."""
        clock = self._clock
        week = 7 * clock.day
        max_cells = np.maximum(_MINUTES_PER_WEEK, _MAX_CELLS_PER_ROW * self._wall.counts[members])
        usable = (clock.day % units == 0) & (week // units <= max_cells)
        for unit in np.unique(units[usable]).tolist():
            with_unit = np.flatnonzero(usable & (units == unit))
            for group in split_by_size(np.full(len(with_unit), week // unit), _MAX_CELLS_AT_ONCE):
                chosen = members[with_unit[group]]
                phases = anchors[with_unit[group]] % unit
                saved_bits, cells = fit_schedules(
                    self._wall.select(chosen), phases, unit, clock, max_stray_share
                )
                matched = np.flatnonzero(saved_bits > 0)
                self._unmatched[chosen[matched]] = False
                for index in matched.tolist():
                    schedule = _Schedule(clock, unit, phases.item(index), cells[index].tobytes())
                    yield _Match(chosen.item(index), saved_bits.item(index), schedule)
