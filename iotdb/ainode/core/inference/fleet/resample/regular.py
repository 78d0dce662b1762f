"""The fast path, for series whose rows already are their slots.

A series is regular if its times are exactly evenly spaced, and it has no NULL between its values.
Such series are found all at once, and stay where they lie in the frame.
"""

from __future__ import annotations

import numpy as np

from ...api.ragged import Counts, Flags
from ..limits import MAX_TIME
from ..quality.missing import known_between
from ..quality.silences import FEW_MISSING
from ..request.options import ResampleOptions
from ..request.series import SeriesRows
from ..timegrid.grid import EvenGrid, TimeGrid, follows_the_clock
from ..timegrid.other_zones import start_forecast
from .resampled import GridGroup, Resampled

# Equal steps this long or longer may be calendar months: July and August both have 31 days.
_SHORTEST_MONTH_DAYS = 26


def resample_regular(fleet: SeriesRows, options: ResampleOptions) -> GridGroup:
    """Return the regular series of the fleet, just as `resample_irregular` would give them."""
    series = np.flatnonzero((fleet.times.counts >= 2) & _allows_fast_path(options))
    begins = fleet.times.begins[series]
    ends = fleet.times.ends[series]
    grid = _even_grid(fleet.times.ticks, begins, ends, options)
    regular = grid.steps < _SHORTEST_MONTH_DAYS * options.clock.day
    if options.interval:
        regular &= grid.steps == options.interval.ticks

    # Targets from the start on are ignored.
    starts = None if options.start is None else np.full_like(begins, options.start)
    past_ends = ends if starts is None else begins + grid.ceil(starts).clip(0, ends - begins)
    targets = fleet.values[: options.columns.targets]
    known_begins, known_ends, counts = known_between(targets, begins, past_ends)
    # NULLs between the values may follow a schedule, or make a longer step.
    regular &= (counts >= 2) & (counts == known_ends - known_begins)
    regular &= _columns_are_complete(fleet, known_begins, known_ends, options)

    output_grid: TimeGrid = grid
    unread = known_ends - begins
    if starts is None:
        stops = unread
    elif options.keeps_grid:
        stops = grid.ceil(starts)
    else:
        output_grid, stops = start_forecast(grid, starts, unread, options.start_time, options.clock)

    # A series that must fail takes the other path, which has the messages.
    reach = options.extent.steps
    float_steps = grid.steps.astype(float)
    regular &= np.abs(grid.anchors + float_steps * stops) + float_steps * reach < MAX_TIME
    lengths = options.extent.window_lengths(output_grid, stops, starts)
    regular &= (lengths <= options.extent.horizon).all(axis=1)
    regular &= ~options.extent.looks_like_a_count(grid.steps)

    first_slots = options.extent.first_slots(stops, lengths)
    # Beyond `reach`, every start reads only gaps. It is capped there so that it cannot overflow.
    positions = begins + np.minimum(stops, ends - begins + reach) - (stops - first_slots)
    resampled = Resampled(
        ids=series[regular],
        values=fleet.values,
        begins=begins[regular],
        ends=ends[regular],
        starts=positions[regular],
        upsampled=np.zeros(np.count_nonzero(regular), bool),
    )
    return GridGroup(resampled, output_grid.select(regular), first_slots[regular], lengths[regular])


def _allows_fast_path(options: ResampleOptions) -> bool:
    """Return whether the options leave the rows of a regular series as they are."""
    if options.counter:
        return False
    if options.start is None:
        return not options.align_to
    # A fill adds steps between the last row and the start.
    return not options.fills_empty_steps


def _columns_are_complete(
    fleet: SeriesRows, begins: Counts, ends: Counts, options: ResampleOptions
) -> Flags:
    """Return whether no single column has NULLs in these ranges that need a fill or a check."""
    complete = np.ones(len(begins), bool)
    if options.fills_empty_steps:
        for column in fleet.values:
            _, _, counts = known_between(column[None], begins, ends)
            complete &= counts == ends - begins
    elif options.fill is None and options.columns.targets > 1:
        # One target's NULLs may stand for zeros, or for no change.
        for target in fleet.values[: options.columns.targets]:
            known_begins, known_ends, counts = known_between(target[None], begins, ends)
            complete &= counts >= (1 - FEW_MISSING) * (known_ends - known_begins)
    return complete


def _even_grid(times: Counts, begins: Counts, ends: Counts, options: ResampleOptions) -> EvenGrid:
    """Return a grid with slot 0 at each series' first row. Uneven times get a step of MAX_TIME."""
    clock = options.clock
    steps = _even_steps(times, begins, ends)
    first_times = times[begins]
    # Reading the clock for every row is slow, and only steps of over an hour can follow it.
    if not (clock.changes and (times[begins + 1] - first_times > clock.hour).any()):
        local = steps % clock.day == 0
        return EvenGrid(clock, local, np.where(local, clock.wall(first_times), first_times), steps)
    wall = clock.wall(times)
    wall_steps = _even_steps(wall, begins, ends)
    first_walls = wall[begins]
    units = np.minimum(wall_steps, clock.day)
    round_in_utc = (steps < MAX_TIME) & (first_times % units == 0) & (first_walls % units != 0)
    local = follows_the_clock(wall_steps, clock, options.calendar) & ~round_in_utc
    local &= wall_steps < MAX_TIME
    anchors = np.where(local, first_walls, first_times)
    return EvenGrid(clock, local, anchors, np.where(local, wall_steps, steps))


def _even_steps(times: Counts, begins: Counts, ends: Counts) -> Counts:
    """Return each series' gap if all its gaps are equal, or else MAX_TIME."""
    gaps = times[1:] - times[:-1]
    changes = np.flatnonzero(gaps[1:] != gaps[:-1])
    steps = gaps[begins]
    firsts = times[begins]
    lasts = times[ends - 1]
    even = changes.searchsorted(begins) == changes.searchsorted(ends - 2)
    # Gaps that overflowed can look even.
    even &= (firsts >= -MAX_TIME) & (firsts < lasts) & (lasts <= MAX_TIME)
    even &= (lasts - firsts) // (ends - begins - 1) == steps
    return np.where(even, steps, MAX_TIME)
