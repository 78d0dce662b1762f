"""Measures how the rows of one target are spaced, and how its values move between them.

An *interval* runs from a row to the next, and a *silence* is an interval that skips a step. Hourly
rows at 01:00, 02:00 and 05:00 have the `durations` [1, 3, 0], and have `skipped` [0, 2, 0] steps.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...api import Series
from ...api.ragged import Counts, Flags
from ..timegrid.grid import EvenGrid, TimeGrid, WeeklyGrid
from ..timegrid.times import NO_GAP, Times

MIN_ROWS = 5
"""Fewer rows show no pattern."""

# No single silence counts for more than this share of the rows, so that outages make no pattern.
_OUTAGE_SHARE = 0.02
# A series is seasonal if its changes since a season ago are under this share of its changes from
# row to row. This many rows, and a third of all rows, must have a row one season before them.
_SEASONAL_SHARE = 0.6
_MIN_SEASONAL_PAIRS = 5


@dataclass(frozen=True)
class RowPattern:
    """The rows of several series. Each has at least MIN_ROWS, at rising times and without NULL.

    An array of intervals has an item for each row, which is 0 at a series' last row. The measures
    are computed on first use.
    """

    times: Times
    values: Series
    grid: TimeGrid
    strides: Counts
    """For each series, the steps of the grid from one row to the next if none is missing."""

    def select(self, members: Counts) -> RowPattern:
        """Return the pattern of the series at these rising indices."""
        if len(members) == len(self.times):
            return self
        return RowPattern(
            self.times.select(members),
            self.values[self.times.positions(members)],
            self.grid.select(members),
            self.strides[members],
        )

    def test_among(self, candidates: Flags, test: Callable[[RowPattern], Flags]) -> Flags:
        """Return which of the candidates pass a test. It is not run on the other series."""
        passed = np.zeros(len(candidates), bool)
        members = np.flatnonzero(candidates)
        if len(members):
            passed[members] = test(self.select(members))
        return passed

    def total(self, per_row: Series) -> Series:
        """Return each series' sum."""
        return np.add.reduceat(per_row, self.times.begins)

    def minimum(self, per_row: Series, rows: Flags) -> Series:
        """Return each series' minimum over its flagged rows, or infinity if it has none."""
        return np.minimum.reduceat(np.where(rows, per_row, np.inf), self.times.begins)

    def share(self, rows: Flags) -> Series:
        """Return the flagged rows of each series, as a share of its intervals."""
        return self.times.count(rows) / self.interval_counts

    def for_rows(self, per_series: NDArray[Any]) -> NDArray[Any]:
        """Repeat each series' item for all its rows."""
        return per_series.repeat(self.times.counts)

    def differences(self, per_row: Series | Counts) -> Series:
        """Return the absolute change over each interval."""
        sizes = np.empty(len(per_row))
        np.subtract(per_row[1:], per_row[:-1], out=sizes[:-1])
        sizes[self.times.ends - 1] = 0
        return np.abs(sizes, out=sizes)

    @functools.cached_property
    def interval_counts(self) -> Counts:
        """The number of intervals in each series."""
        return self.times.counts - 1

    @functools.cached_property
    def steps(self) -> Counts:
        """The ticks from one row to the next if none is missing."""
        return self.grid.step * self.strides

    @functools.cached_property
    def lowest(self) -> Series:
        """The lowest value of each series."""
        return np.minimum.reduceat(self.values, self.times.begins)

    @functools.cached_property
    def has_next(self) -> Flags:
        """Whether another row of its series follows each row."""
        return self.times.gaps != NO_GAP

    @functools.cached_property
    def changes(self) -> Series:
        """The absolute change of the value over each interval."""
        return self.differences(self.values)

    @functools.cached_property
    def durations(self) -> Series:
        """The length of each interval, in steps."""
        durations = self.times.gaps / self.for_rows(self.steps)
        durations[self.times.ends - 1] = 0
        return durations

    @functools.cached_property
    def slots(self) -> Counts:
        """The slot nearest to each row."""
        return self.grid.repeat(self.times.counts).nearest(self.times.ticks)

    @functools.cached_property
    def skipped(self) -> Series:
        """The steps without a row in each interval. Those outside a schedule do not count."""
        if isinstance(self.grid, WeeklyGrid):
            lengths = self.differences(self.slots) / self.for_rows(self.strides)
        else:
            lengths = self.durations
        return np.maximum(np.rint(lengths) - 1, 0)

    @functools.cached_property
    def silences(self) -> Flags:
        """Whether each interval skips a step."""
        return self.skipped > 0

    @functools.cached_property
    def silence_counts(self) -> Counts:
        """The number of silences in each series."""
        return self.times.count(self.silences)

    @functools.cached_property
    def missing_share(self) -> Series:
        """The share of steps without a row, with each long outage cut short."""
        longest = np.maximum(_OUTAGE_SHARE * self.times.counts, 2)
        missing = self.total(np.minimum(self.skipped, self.for_rows(longest)))
        return missing / (missing + self.times.counts)

    def noise(self, per_row: Series) -> Series:
        """Return the mean change since the last row, or since a season ago if that is far less."""
        from_row = self.total(self.differences(per_row)) / self.interval_counts
        earlier, paired = self._season_before
        from_season = self.times.mean(np.abs(per_row - per_row[earlier]), paired)
        enough = self.times.count(paired) >= np.maximum(self.times.counts / 3, _MIN_SEASONAL_PAIRS)
        is_seasonal = enough & (from_season < _SEASONAL_SHARE * from_row)
        return np.where(is_seasonal, from_season, from_row)

    @functools.cached_property
    def roughness(self) -> Series:
        """The noise over the spread: near 0 for a smooth curve, and 1.4 for independent values."""
        means = self.total(self.values) / self.times.counts
        spread = self.total(np.abs(self.values - self.for_rows(means))) / self.times.counts
        constant = self.total(self.changes) == 0
        return np.where(constant, np.inf, self.noise(self.values) / spread)

    @functools.cached_property
    def _season_before(self) -> tuple[Counts, Flags]:
        """For each row, the one that lies a season earlier, and whether there is one."""
        # A key has its series' index in the high bits, so one search serves all series.
        age = (self.for_rows(self.slots[self.times.ends - 1]) - self.slots).clip(0, 2**40)
        keys = (self.times.owners << 42) - age
        wanted = keys - self.for_rows(self._seasons)
        earlier = keys.searchsorted(wanted)
        return earlier, keys[earlier] == wanted

    @property
    def _seasons(self) -> Counts:
        """The slots in a day of shorter steps, in a week of days, or else in a year."""
        if not isinstance(self.grid, EvenGrid):
            return np.full(len(self.times), max(self.grid.seasons(), default=1))
        day = self.grid.clock.day
        steps = self.grid.steps
        days = np.select([steps < day, steps < 7 * day], [1, 7], 364)
        return (days * day // steps).clip(1, 2**40)
