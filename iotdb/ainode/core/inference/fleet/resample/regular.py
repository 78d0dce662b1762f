"""Finds the series whose rows already are their slots, all at once and without copying them."""

from __future__ import annotations

import numpy as np

from ...api.ragged import Counts
from ..limits import MAX_TIME
from ..quality.missing import known_between
from ..quality.silences import FEW_MISSING
from ..request.options import ResampleOptions
from ..request.series import SeriesRows
from ..timegrid.grid import EvenGrid, TimeGrid, follows_the_clock
from ..timegrid.other_zones import start_forecast
from .resampled import GridGroup, Resampled

# Even steps of this length may still be calendar months: July and August both have 31 days.
_SHORTEST_MONTH_DAYS = 26


def resample_regular(fleet: SeriesRows, options: ResampleOptions) -> GridGroup:
    """The regular series of the fleet, just as `resample_irregular` would give them."""
    start = options.start
    as_they_are = not (options.counter or (options.align_to if start is None else options.filled))
    series = np.flatnonzero((fleet.times.counts >= 2) & as_they_are)
    begins, ends = fleet.times.begins[series], fleet.times.ends[series]
    grid = _even_grid(fleet.times.ticks, begins, ends, options)
    regular = grid.steps < _SHORTEST_MONTH_DAYS * options.clock.day
    if options.interval:
        regular &= grid.steps == options.interval.ticks

    targets = fleet.values[: options.columns.targets]
    reach = options.extent.steps
    output_grid: TimeGrid
    starts = None if start is None else np.full_like(begins, start)
    if starts is None:
        known = known_between(targets, begins, ends)
        stops, output_grid = known[1] - begins, grid
    else:
        rows_before = grid.ceil(starts).clip(0, ends - begins)
        known = known_between(targets, begins, begins + rows_before)
        if options.keeps_grid:
            output_grid, stops = grid, grid.ceil(starts)
        else:
            output_grid, stops = start_forecast(
                grid, starts, known[1] - begins, options.start_time, options.clock
            )
    known_begins, known_ends, counts = known
    # NULLs between the values may follow a schedule, or make a longer step.
    regular &= (counts >= 2) & (counts == known_ends - known_begins)
    if options.filled:
        # One column's NULL is a step without a row.
        for column in fleet.values:
            regular &= known_between(column[None], known_begins, known_ends)[2] == counts
    elif options.fill is None and len(targets) > 1:
        # One target's NULLs may stand for zeros, or for no change.
        for target in targets:
            firsts, lasts, target_counts = known_between(target[None], known_begins, known_ends)
            regular &= target_counts >= (1 - FEW_MISSING) * (lasts - firsts)
    regular &= np.abs(grid.anchors + 1.0 * grid.steps * stops) + 1.0 * grid.steps * reach < MAX_TIME
    lengths = options.extent.window_lengths(output_grid, stops, starts)
    regular &= (lengths <= options.extent.horizon).all(axis=1)
    regular &= ~options.extent.looks_like_a_count(grid.steps)

    firsts = options.extent.first_slots(stops, lengths)
    # Further out changes nothing, and could overflow.
    places = begins + np.minimum(stops, ends - begins + reach) - (stops - firsts)
    upsampled = np.zeros(np.count_nonzero(regular), bool)
    resampled = Resampled(
        series[regular], fleet.values, begins[regular], ends[regular], places[regular], upsampled
    )
    return GridGroup(resampled, output_grid.select(regular), firsts[regular], lengths[regular])


def _even_grid(times: Counts, begins: Counts, ends: Counts, options: ResampleOptions) -> EvenGrid:
    """Slot 0 is the first row. A series with no one step gets the longest that there is."""
    clock = options.clock
    steps, firsts = _even_steps(times, begins, ends), times[begins]
    if not (clock.changes and (times[begins + 1] - firsts > clock.hour).any()):
        local = steps % clock.day == 0
        return EvenGrid(clock, local, np.where(local, clock.wall(firsts), firsts), steps)
    wall = clock.wall(times)
    wall_steps, wall_firsts = _even_steps(wall, begins, ends), wall[begins]
    units = np.minimum(wall_steps, clock.day)
    round_in_utc = (steps < MAX_TIME) & (firsts % units == 0) & (wall_firsts % units != 0)
    local = follows_the_clock(wall_steps, clock, options.calendar) & ~round_in_utc
    local &= wall_steps < MAX_TIME
    return EvenGrid(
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
