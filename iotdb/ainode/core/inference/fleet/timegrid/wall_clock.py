"""A time zone's wall clock, for whole arrays of times."""

from __future__ import annotations

import bisect
import functools
import re
from datetime import UTC, datetime, timedelta, timezone, tzinfo
from typing import NamedTuple
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

import numpy as np

from ...api import InvalidRequest
from ...api.errors import printable
from ...api.ragged import Counts

_DAY_S = 86_400
_WEEK_S = 7 * _DAY_S
_MEAN_MONTH_S = 2_629_746
_UNITS_NS = {"d": 86_400 * 10**9, "h": 3_600 * 10**9, "m": 60 * 10**9, "s": 10**9}
_UNITS_NS |= {"ms": 10**6, "us": 10**3, "ns": 1}
# Outside these years the nearest offset holds.
_FIRST_S, _LAST_S = (int(datetime(year, 1, 1, tzinfo=UTC).timestamp()) for year in (1900, 2200))


class Duration(NamedTuple):
    """One of the two is 0."""

    ticks: int
    months: int = 0

    def size(self, clock: WallClock) -> int:
        """In ticks. For months, the mean."""
        return self.ticks + self.months * clock.month

    def rounded(self, clock: WallClock) -> Duration:
        """Down, to the largest unit of which it has several."""
        units = clock.day, clock.hour, 60 * clock.second, clock.second
        unit = next((unit for unit in units if self.ticks >= 3 * unit), 1)
        return Duration(self.ticks // unit * unit)

    def text(self, clock: WallClock) -> str:
        """As in SQL."""
        ns = self.ticks * (10**9 // clock.second)
        unit = next(unit for unit, size in _UNITS_NS.items() if not ns % size)
        return f"{self.months}mo" if self.months else f"{ns // _UNITS_NS[unit]}{unit}"


class WallClock:
    """A wall time is the number of ticks since this clock showed 1970-01-01 00:00."""

    def __init__(self, zone: tzinfo, ticks_per_second: int) -> None:
        self.second, self.day = ticks_per_second, _DAY_S * ticks_per_second
        self.hour, self.month = self.day // 24, _MEAN_MONTH_S * ticks_per_second
        self.monday = 4 * self.day
        """The first in 1970."""
        self.zone = zone

    @property
    def utc(self) -> WallClock:
        return clock_of("", self.second)

    @property
    def changes(self) -> bool:
        return len(self._table[0]) > 0

    @property
    def shifts(self) -> tuple[Counts, Counts]:
        """The times at which it changes, and by how much it then jumps ahead."""
        changes, _, offsets = self._table
        return changes, np.diff(offsets)

    @property
    def skipped(self) -> tuple[Counts, Counts]:
        """The beginnings and ends of the wall times that it never shows."""
        changes, ends, offsets = self._table
        forward = offsets[1:] > offsets[:-1]
        return (changes + offsets[:-1])[forward], ends[forward]

    def wall(self, times: Counts) -> Counts:
        changes, _, offsets = self._table
        return times + offsets[changes.searchsorted(times, "right") if len(changes) else 0]

    def wall_at(self, time: int) -> int:
        return int(self.wall(np.array([time]))[0])

    def times(self, wall: Counts) -> Counts:
        """A wall time that occurs twice is the first; one that is skipped moves forward."""
        _, changes, offsets = self._table
        return wall - offsets[changes.searchsorted(wall, "right") if len(changes) else 0]

    @functools.cached_property
    def _table(self) -> tuple[Counts, Counts, Counts]:
        """The changes as times and as wall times, and the offsets before, between and after."""
        changes_s, offsets_s = _changes(self.zone)
        changes = np.array(changes_s, np.int64) * self.second
        offsets = np.array(offsets_s, np.int64) * self.second
        return changes, changes + np.maximum(offsets[:-1], offsets[1:]), offsets


@functools.lru_cache(maxsize=64)
def clock_of(zone: str, ticks_per_second: int) -> WallClock:
    """Raises InvalidRequest."""
    try:
        return WallClock(_zone_named(zone), ticks_per_second)
    except (ZoneInfoNotFoundError, ValueError, OSError):
        raise InvalidRequest(
            f"The time zone '{printable(zone)}' is unknown. "
            "Use a name such as Europe/Berlin, or an offset such as +08:00."
        ) from None


def _zone_named(name: str) -> tzinfo:
    if name in ("", "Z", "UTC"):
        return UTC
    if offset := re.fullmatch(r"([+-])([0-9]{2}):([0-5][0-9])", name):
        size = timedelta(hours=int(offset[2]), minutes=int(offset[3]))
        return timezone(size if offset[1] == "+" else -size)
    return ZoneInfo(name)


def _changes(zone: tzinfo) -> tuple[list[int], list[int]]:
    """zoneinfo does not list a zone's changes, so ask it week by week."""

    def offset_s(time_s: int) -> int:
        return int(
            (datetime.fromtimestamp(time_s, zone).utcoffset() or timedelta()).total_seconds()
        )

    changes, offsets = [], [offset_s(_FIRST_S)]
    if zone.utcoffset(None) is None:
        for end in range(_FIRST_S, _LAST_S, _WEEK_S):
            if (offset := offset_s(end)) != offsets[-1]:
                week = range(end - _WEEK_S, end + 1)
                second = bisect.bisect_left(week, True, key=lambda at: offset_s(at) != offsets[-1])
                changes.append(week[second])
                offsets.append(offset)
    return changes, offsets
