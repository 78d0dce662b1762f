"""Series whose rows are dates of another time zone, such as Berlin's midnights read in UTC.

Such a row's date differs from zone to zone, so it must keep its own time of day.
"""

from __future__ import annotations

import numpy as np

from ...api.ragged import Counts
from .grid import TimeGrid
from .times import Times
from .wall_clock import WallClock, clock_of

# Nearly all clocks that change do so on the days of one of these.
ZONES_OF_CLOCK_CHANGES = "Europe/Berlin", "America/New_York", "Australia/Sydney"
# A zone for each set of midnights that move with the seasons, and its hours ahead of UTC in winter.
_ZONES_THAT_CHANGE = {
    "Europe/Berlin": 1,
    "Europe/London": 0,
    "Europe/Helsinki": 2,
    "Asia/Jerusalem": 2,
    "Atlantic/Azores": -1,
    "America/St_Johns": -3.5,
    "America/Halifax": -4,
    "America/Santiago": -4,
    "America/New_York": -5,
    "America/Chicago": -6,
    "America/Denver": -7,
    "America/Los_Angeles": -8,
    "America/Anchorage": -9,
    "Australia/Adelaide": 9.5,
    "Australia/Sydney": 10,
    "Pacific/Auckland": 12,
}


def group_by_clock(times: Times, usual_gaps: Counts, clock: WallClock) -> dict[WallClock, Counts]:
    """The series of each clock. Another zone's has those whose rows have moved with its changes."""
    daily = np.flatnonzero(usual_gaps >= clock.day - clock.hour)
    if not len(daily):
        return {clock: np.arange(len(times))}
    suspects = daily[_time_of_day_changes(times.select(daily), clock)]
    suspects = suspects[_time_of_day_changes(times.select(suspects), clock.utc)]
    groups = {}
    others = np.ones(len(times), bool)
    for zone, winter_hours in _ZONES_THAT_CHANGE.items():
        if not len(suspects):
            break
        # Reading a zone's changes is slow, so the last row must first be one of its two midnights.
        in_winter_time = (times.lasts[suspects] + int(winter_hours * clock.hour)) % clock.day
        likely = suspects[np.isin(in_winter_time, [0, clock.day - clock.hour])]
        if not len(likely):
            continue
        zone_clock = clock_of(zone, clock.second)
        if zone_clock is clock:
            continue
        rows = times.select(likely)
        midnights = zone_clock.times(zone_clock.wall(rows.ticks) // clock.day * clock.day)
        if len(members := likely[rows.count(rows.ticks != midnights) == 0]):
            groups[zone_clock] = members
            others[members] = False
            suspects = suspects[others[suspects]]
    if others.any():
        groups[clock] = np.flatnonzero(others)
    return groups


def start_forecast(
    grid: TimeGrid, starts: Counts, unread: Counts, earliest: int | None, clock: WallClock
) -> tuple[TimeGrid, Counts]:
    """As `TimeGrid.starting`, except that dates at another zone's midnight keep their times.

    That zone's midnight may come some hours before a start that was aligned to ours. It is then
    the first to forecast, unless it has a value, or lies before `earliest`.
    """
    whole_days = np.asarray(grid.step >= clock.day)
    if not whole_days.any():
        return grid.starting(starts, unread)
    next_slots = grid.ceil(starts)
    time_of_day = clock.wall(grid.times(next_slots)) % clock.day
    # Every zone lies a whole number of quarter hours from every other.
    foreign = whole_days & (time_of_day > 0) & (time_of_day % (clock.hour // 4) == 0)
    named, firsts = grid.starting(starts, np.where(foreign, np.iinfo(np.int64).max, unread))
    nearby = starts - clock.day // 2
    if earliest is not None:
        nearby = np.maximum(nearby, earliest)
    same_date = np.minimum(np.maximum(grid.ceil(nearby), unread), next_slots)
    return named, np.where(foreign, same_date, firsts)


def _time_of_day_changes(times: Times, clock: WallClock) -> Counts:
    """The series whose rows do not all show one time of day on this clock."""
    gaps = Times.from_ticks(clock.wall(times.ticks), times.offset_array).gaps
    # The gap after a series' last row counts as uneven too.
    return np.flatnonzero(times.count(gaps % clock.day != 0) > 1)
