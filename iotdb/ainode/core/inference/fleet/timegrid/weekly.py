"""Finds the series that keep to certain days or hours of the week.

A schedule counts only if it describes which rows exist in clearly fewer bits than random gaps or
outages would. Each bit saved halves the chance that it is an accident.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from ...api.ragged import Counts, Flags
from .grid import WORKING_DAYS, EvenGrid, WeeklyGrid, follows_the_clock
from .other_zones import ZONES_OF_CLOCK_CHANGES
from .step import TIMES_FOR_PHASE, anchors_of
from .times import Times, runs
from .wall_clock import WallClock, clock_of

Bits: TypeAlias = NDArray[np.float64]

_WEEKS_READ = 12
_MARGIN_BITS = 10
_MOST_STRAYS = 0.05
_MINUTES_A_WEEK = 7 * 24 * 60
_MOST_CELLS_A_ROW = 30
_MOST_CELLS = 500_000
_USUAL_WEEKS = np.array([[*days] for days in (WORKING_DAYS, "1111110", "1111001")]) == "1"
_WORKING_WEEK_BITS, _HOLIDAY_BITS = 8, 5
_DAY_NAMES = "Mon", "Tue", "Wed", "Thu", "Fri", "Sat", "Sun"


class _Found(NamedTuple):
    clock: WallClock
    unit: int
    phase: int
    cells: bytes
    """A flag for each unit of the week."""


def weekly_grids(times: Times, even: EvenGrid, clock: WallClock) -> dict[WeeklyGrid, list[int]]:
    """With the series that keep to each."""
    long = times.lasts - times.firsts >= 2 * clock.day
    members = np.flatnonzero(long & (even.steps <= 7 * clock.day))
    times, even = times.select(members), even.select(members)
    times = times.where(
        times.ticks > (times.lasts - _WEEKS_READ * 7 * clock.day).repeat(times.counts)
    )
    rows = even.repeat(times.counts)
    slack = np.minimum(rows.steps // 4, clock.hour // 6)
    off = rows.distances(times.ticks) > slack
    tight = 50 * times.count(off) <= times.counts
    # Long steps have shown which clock they follow. Others may follow UTC, if the two differ.
    settled = tight & follows_the_clock(even.steps, clock, shifts=True)
    changed = clock.wall(times.firsts) - times.firsts != clock.wall(times.lasts) - times.lasts
    best: dict[int, tuple[float, _Found]] = {}
    in_zone, in_utc = ~settled | even.local, np.where(settled, ~even.local, changed)

    def try_clock(tried_clock: WallClock, indices: Counts, margin: float = 0) -> None:
        tried_members = members[indices].tolist()
        for index, saved, found in _schedules(
            times.select(indices), even.select(indices), tight[indices], tried_clock
        ):
            member = tried_members[index]
            if saved - margin > best.get(member, (0,))[0]:
                best[member] = saved - margin, found

    try_clock(clock, np.flatnonzero(in_zone))
    try_clock(clock.utc, np.flatnonzero(in_utc))
    # A schedule that follows another zone's clock moves by an hour on this one, which blurs it.
    scheduled = members.searchsorted(sorted(best))
    for zone in ZONES_OF_CLOCK_CHANGES if best else ():
        other = clock_of(zone, clock.second)
        ends = np.array([times.firsts[scheduled], times.lasts[scheduled]])
        changes = np.diff(other.wall(ends) - ends, axis=0)[0] != 0
        if other is not clock:
            try_clock(other, scheduled[changes], _MARGIN_BITS)
    groups: dict[_Found, list[int]] = {}
    for member, (_, found) in sorted(best.items()):
        groups.setdefault(found, []).append(member)
    return {grid: indices for found, indices in groups.items() if (grid := _uneven(found))}


def schedule_text(grid: WeeklyGrid) -> str:
    days, phases = np.divmod(grid.phases, grid.clock.day)
    names = [_DAY_NAMES[day] for day in np.unique(days)]
    text = "every day" if len(names) == 7 else ", ".join(names)
    minutes = np.unique(phases // (60 * grid.clock.second)).tolist()
    hours = [f"{minute // 60:02}:{minute % 60:02}" for minute in minutes]
    if grid.unit == grid.clock.day or len(grid.phases) * grid.unit == len(names) * grid.clock.day:
        return text
    return f"{text} at {', '.join(hours if len(hours) <= 4 else [*hours[:2], '...', hours[-1]])}"


def _uneven(found: _Found) -> WeeklyGrid | None:
    phases = found.phase + found.unit * np.flatnonzero(np.frombuffer(found.cells, bool))
    gaps = np.diff(phases, append=phases[0] + 7 * found.clock.day)
    return WeeklyGrid(found.clock, phases, found.unit) if np.ptp(gaps) else None


def _schedules(
    times: Times, even: EvenGrid, tight: Flags, clock: WallClock
) -> Iterator[tuple[int, float, _Found]]:
    """Tries the units that the times may be whole multiples of, the likeliest first.

    `tight`: a series lies on its even slots, so their step is the only one to try.
    """
    if not len(times):
        return
    wall, day, minute = (
        Times.from_ticks(clock.wall(times.ticks), times.offset_array),
        clock.day,
        clock.hour // 60,
    )
    slots = even.times(even.nearest(times.lasts))
    even_anchors = slots + wall.lasts - times.lasts
    left = ~tight

    def fitting(members: Counts, units: Counts, anchors: Counts, slack: Counts) -> Bits:
        rows = wall.select(members)
        units, anchors, slack = (array[rows.owners] for array in (units, anchors, slack))
        return 1 - rows.count((rows.ticks - anchors + slack) % units > 2 * slack) / rows.counts

    def attempt(
        members: Counts, units: Counts, anchors: Counts, strays: float = _MOST_STRAYS
    ) -> Iterator[tuple[int, float, _Found]]:
        most_cells = np.maximum(_MINUTES_A_WEEK, _MOST_CELLS_A_ROW * wall.counts[members])
        usable = (day % units == 0) & (7 * day // units <= most_cells)
        for unit in np.unique(units[usable]).tolist():
            alike = np.flatnonzero(usable & (units == unit))
            for run in runs(np.full(len(alike), 7 * day // unit), _MOST_CELLS):
                chosen, phases = members[alike[run]], anchors[alike[run]] % unit
                saved, on = _best_cells(wall.select(chosen), phases, unit, clock, strays)
                left[chosen[saved > 0]] = False
                found = np.flatnonzero(saved > 0)
                columns = (column[found].tolist() for column in (chosen, saved, phases))
                for member, bits, phase, cells in zip(*columns, on[found], strict=True):
                    yield member, bits, _Found(clock, unit, phase, cells.tobytes())

    if len(loose := np.flatnonzero(left)):
        rows = wall.select(loose)
        exact = np.gcd.reduceat(rows.ticks - rows.lasts[rows.owners], rows.begins)
        yield from attempt(loose, np.gcd(exact, day), rows.lasts, strays=0)
    for unit in day, clock.hour, 30 * minute, 15 * minute:
        if len(loose := np.flatnonzero(left & (even.steps >= 0.75 * unit))):
            units, anchors = np.full(len(loose), unit), np.zeros(len(loose), np.int64)
            if unit == day:
                anchors = anchors_of(wall.select(loose).recent(TIMES_FOR_PHASE), units, clock)
            fits = fitting(loose, units, anchors, np.minimum(units // 5, 2 * clock.hour)) >= 0.9
            yield from attempt(loose[fits], units[fits], anchors[fits])
    rest = np.flatnonzero(left | tight)
    yield from attempt(rest, even.steps[rest], even_anchors[rest])


def _best_cells(
    wall: Times, phases: Counts, unit: int, clock: WallClock, most_strays: float
) -> tuple[Bits, Flags]:
    """For each series: the bits that its schedule saves, and the units of the week that it has."""
    count, week = len(wall), 7 * clock.day // unit
    since = wall.ticks - (clock.monday + phases - unit // 2).repeat(wall.counts)
    units = Times.from_ticks(since // unit, wall.offset_array).without_close_rows(1)
    cells = units.ticks - units.ticks // week * week + week * units.owners
    seen = np.bincount(cells, minlength=count * week).reshape(count, 7, -1)
    # A time that is seen rarely, or only once, is a stray.
    free = 4 * seen > seen.max(axis=(1, 2), keepdims=True)
    # Opening hours change.
    lately = cells[units.ticks > (units.lasts - 2 * week).repeat(units.counts)]
    free |= np.bincount(lately, minlength=count * week).reshape(seen.shape) == 2
    free &= seen.sum(axis=1, keepdims=True) > 1
    hours, days = free.any(axis=1), free.any(axis=2)
    first_day, last_day = (
        unit_numbers // (week // 7) for unit_numbers in (units.firsts, units.lasts)
    )
    days |= (np.arange(7) - first_day[:, None]) % 7 > (last_day - first_day)[:, None]
    daily = np.tile(hours, 7)
    product = daily & days.repeat(week // 7, axis=1)
    working = (days == _USUAL_WEEKS[0]).all(axis=1)
    usual, off = (days[:, None] == _USUAL_WEEKS).all(axis=2).any(axis=1), 7 - days.sum(axis=1)
    day_bits = (_MARGIN_BITS + ~usual * (np.log2(7) + _choices(np.full(count, 7), off))) * (off > 0)
    free = free.reshape(count, week)
    free_bits = _pattern_bits(free, product)
    # In two weeks, two outages can easily fall on the same hours.
    free_bits += _MARGIN_BITS * ((free_bits > 0) & (units.lasts - units.firsts < 2.5 * week))
    # Each narrows the one before it.
    levels = (
        (daily, _pattern_bits(hours, np.ones_like(hours))),
        (product, day_bits),
        (free, free_bits),
    )
    chosen = np.ones((count, week), bool)
    least = plain = _gap_bits(units)[0]
    described = np.zeros(count)
    for on, bits in levels:
        described = described + bits
        if len(
            some := np.flatnonzero(
                (bits > 0) & (described - _WORKING_WEEK_BITS < least) & on.any(axis=1)
            )
        ):
            errors = _error_bits(units.select(some), on[some], most_strays)
            # Two working weeks are enough, even with a holiday.
            likely = working[some] & (errors <= _HOLIDAY_BITS)
            total = described[some] + errors - _WORKING_WEEK_BITS * likely
            better = total < least[some]
            least = least.copy()
            least[some[better]], chosen[some[better]] = total[better], on[some[better]]
    return plain - least, chosen


def _error_bits(units: Times, on: Flags, most_strays: float) -> Bits:
    """What it takes to say which rows a schedule misses, and which lie beside it."""
    weeks, cells = np.divmod(units.ticks, on.shape[1])
    cells += on.shape[1] * units.owners
    ranks = np.cumsum(on, axis=1)
    numbers = weeks * ranks[:, -1][units.owners] + ranks.ravel()[cells]
    kept = Times.from_ticks(numbers, units.offset_array).where(on.ravel()[cells])
    bits, breaks = _gap_bits(kept)
    strays = units.counts - kept.counts
    beside = np.maximum(units.lasts - units.firsts - (kept.lasts - kept.firsts), strays)
    sound = (strays <= most_strays * units.counts) & (2 * breaks <= kept.counts)
    return np.where(sound, bits + _bits(beside, strays, strays), np.inf)


def _gap_bits(numbers: Times) -> tuple[Bits, Counts]:
    """What it takes to say which whole numbers are missing, and in how many runs they lie."""
    between, breaks = numbers.lasts - numbers.firsts - 1, numbers.count(numbers.gaps > 1) - 1
    missing = (between + 2 - numbers.counts).clip(0)
    return _bits(np.maximum(between, missing), missing, breaks), breaks


def _pattern_bits(on: Flags, among: Flags) -> Bits:
    off = among & ~on
    counts, breaks = off.sum(axis=1), (off > np.roll(off, 1, axis=1)).sum(axis=1)
    return (_MARGIN_BITS + _bits(among.sum(axis=1), counts, breaks)) * (counts > 0)


def _bits(places: Counts, missing: Counts, breaks: Counts) -> Bits:
    """By naming each missing place or each run's two ends, whichever is shorter."""
    singly = _choices(places, missing) + np.log2(1 + missing)
    by_runs = _choices(np.maximum(places + 1, 2 * breaks), 2 * breaks) + np.log2(1 + breaks)
    return np.where(missing > 0, np.minimum(singly, by_runs), 0)


def _choices(count: Counts, chosen: Counts) -> Bits:
    """log2 of the binomial coefficient, by Stirling's series."""
    n = np.array([count, chosen, count - chosen]) + 1.0
    factorials = (n - 0.5) * np.log(n) - n + np.log(2 * np.pi) / 2 + 1 / (12 * n)
    return (factorials[0] - factorials[1] - factorials[2]) / np.log(2)
