"""Finds the series whose rows already are their slots, all at once and without copying them."""

from __future__ import annotations

import numpy as np

from ...api.ragged import Counts
from ..limits import MAX_TIME
from ..quality.missing import known_between
from ..request.series import Fleet, Gridded, Placed
from ..timegrid.grid import Even, Slots, follows_the_clock

# Even steps of this length may still be calendar months: July and August both have 31 days.
_SHORTEST_MONTH_DAYS = 26


def tidy_series(fleet: Fleet, horizon: int) -> Placed:
    """Gives what `untidy_series` would give for each of them."""
    given, start = fleet.arguments, fleet.arguments.start
    as_they_are = not (given.counter or (given.align_to if start is None else given.filled))
    series = np.flatnonzero((fleet.offsets[1:] - fleet.offsets[:-1] >= 2) & as_they_are)
    begins, ends = fleet.offsets[series], fleet.offsets[series + 1]
    slots = _even_slots(fleet, begins, ends)
    tidy = slots.steps < _SHORTEST_MONTH_DAYS * given.clock.day
    if given.interval:
        tidy &= slots.steps == given.interval.ticks

    targets, reach = fleet.values[: given.targets], given.context + given.windows * horizon
    labels: Slots
    if start is None:
        known = known_between(targets, begins, ends)
        stops, labels = known[1] - begins, slots
    else:
        rows_before = slots.ceil(starts := np.full_like(begins, start)).clip(0, ends - begins)
        known = known_between(targets, begins, begins + rows_before)
        if given.own_times:
            labels, stops = slots, slots.ceil(starts)
        else:
            labels, stops = slots.starting(starts, known[1] - begins)
    known_begins, known_ends, counts = known
    # NULLs between the values may follow a schedule, or make a longer step.
    tidy &= (counts >= 2) & (counts == known_ends - known_begins)
    if given.filled:
        # One column's NULL is a step without a row.
        for column in fleet.values:
            tidy &= known_between(column[None], known_begins, known_ends)[2] == counts
    tidy &= np.abs(slots.anchors + 1.0 * slots.steps * stops) + 1.0 * slots.steps * reach < MAX_TIME

    before = given.backtest * horizon
    # Further out changes nothing, and could overflow.
    places = begins + np.minimum(stops, ends - begins + reach) - before
    gridded = Gridded(
        series[tidy], fleet.values, begins[tidy], ends[tidy], places[tidy], ~tidy[tidy]
    )
    return Placed(gridded, labels.of(tidy), stops[tidy] - before)


def _even_slots(fleet: Fleet, begins: Counts, ends: Counts) -> Even:
    """Slot 0 is the first row. A series with no one step gets the longest that there is."""
    times, clock = fleet.times, fleet.arguments.clock
    steps, firsts = _even_steps(times, begins, ends), times[begins]
    if not (clock.changes and (times[begins + 1] - firsts > clock.hour).any()):
        local = steps % clock.day == 0
        return Even(clock, local, np.where(local, clock.wall(firsts), firsts), steps)
    wall = clock.wall(times)
    wall_steps, wall_firsts = _even_steps(wall, begins, ends), wall[begins]
    units = np.minimum(wall_steps, clock.day)
    round_in_utc = (steps < MAX_TIME) & (firsts % units == 0) & (wall_firsts % units != 0)
    local = follows_the_clock(wall_steps, clock, fleet.arguments.calendar) & ~round_in_utc
    local &= wall_steps < MAX_TIME
    return Even(
        clock, local, np.where(local, wall_firsts, firsts), np.where(local, wall_steps, steps)
    )


def _even_steps(times: Counts, begins: Counts, ends: Counts) -> Counts:
    gaps = times[1:] - times[:-1]
    changes = np.flatnonzero(gaps[1:] != gaps[:-1])
    steps, firsts, lasts = gaps[begins], times[begins], times[ends - 1]
    even = changes.searchsorted(begins) == changes.searchsorted(ends - 2)
    # Gaps that overflowed can look even.
    even &= (firsts >= -MAX_TIME) & (firsts < lasts) & (lasts <= MAX_TIME)
    even &= (lasts - firsts) // (ends - begins - 1) == steps
    return np.where(even, steps, MAX_TIME)
