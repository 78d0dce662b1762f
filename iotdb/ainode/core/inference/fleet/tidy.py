"""Finds the series whose rows already are their grid, all at once and without copying them."""

from __future__ import annotations

import numpy as np

from ..api.ragged import Counts
from .gaps import Flags, known_between
from .limits import CONTEXT_STEPS, MAX_TIME
from .series import Fleet, Gridded
from .wall_clock import WallClock

# Even steps of this length may still be calendar months: July and August both have 31 days.
_SHORTEST_MONTH_DAYS = 26


def tidy_series(fleet: Fleet, horizon: int, clock: WallClock) -> Gridded:
    """Gives what `untidy_series` would give for each of them."""
    given = fleet.arguments
    series = np.flatnonzero(fleet.offsets[1:] - fleet.offsets[:-1] >= 2)
    begins, ends = fleet.offsets[series], fleet.offsets[series + 1]
    steps, firsts, local = _steps(fleet.times, begins, ends, clock)
    tidy = (steps > 0) & (steps < _SHORTEST_MONTH_DAYS * clock.day)
    if given.interval_ticks or given.interval_months:
        tidy &= steps == given.interval_ticks
    steps = np.where(tidy, steps, 1)

    if given.start_time is None:
        _, stops, _ = known = known_between(fleet.values[: given.targets], begins, ends)
        anchors = firsts + (stops - begins) * steps
    else:
        anchors = np.where(local, clock.wall_at(given.start_time), given.start_time)
        rows_before = -((firsts - anchors + steps // 2) // steps)
        # Further out changes nothing, and could overflow.
        reach = CONTEXT_STEPS + given.windows * horizon
        stops = begins + np.clip(rows_before, 0, ends - begins + reach)
        known = known_between(fleet.values[: given.targets], begins, np.minimum(stops, ends))
    known_begins, known_ends, counts = known
    # With more NULLs than this, the values may have a longer step than the rows.
    tidy &= (counts >= 2) & (4 * counts > 3 * (known_ends - known_begins))
    tidy &= np.abs(anchors) + steps * float(given.windows * horizon + 1) < MAX_TIME

    slots = np.arange(-1, given.windows * horizon) - given.backtest * horizon
    times = anchors[tidy, None] + steps[tidy, None] * slots
    if (local := local[tidy]).any():
        times[local] = clock.times(times[local])
    starts = stops - given.backtest * horizon
    return Gridded(series[tidy], fleet.values, begins[tidy], ends[tidy], starts[tidy], times)


def _steps(
    times: Counts, begins: Counts, ends: Counts, clock: WallClock
) -> tuple[Counts, Counts, Flags]:
    """Each series' one step or 0, its first time, and whether both are by the wall clock."""
    steps, firsts = _even_steps(times, begins, ends), times[begins]
    if not ((times[begins + 1] - firsts > clock.day * 3 // 4).any() and clock.changes):
        return steps, firsts, np.zeros(len(steps), bool)
    wall = clock.wall(times)
    wall_steps, wall_firsts = _even_steps(wall, begins, ends), wall[begins]
    utc_days = (steps > 0) & (firsts % clock.day == 0) & (wall_firsts % clock.day != 0)
    local = (wall_steps > 0) & (wall_steps % clock.day == 0) & ~utc_days
    return np.where(local, wall_steps, steps), np.where(local, wall_firsts, firsts), local


def _even_steps(times: Counts, begins: Counts, ends: Counts) -> Counts:
    gaps = times[1:] - times[:-1]
    changes = np.flatnonzero(gaps[1:] != gaps[:-1])
    steps, firsts, lasts = gaps[begins], times[begins], times[ends - 1]
    even = changes.searchsorted(begins) == changes.searchsorted(ends - 2)
    # Gaps that overflowed can look even.
    even &= (firsts >= -MAX_TIME) & (firsts < lasts) & (lasts <= MAX_TIME)
    even &= (lasts - firsts) // (ends - begins - 1) == steps
    return np.where(even, steps, 0)
