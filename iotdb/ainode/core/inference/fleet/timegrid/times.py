"""The times of several series, side by side."""

from __future__ import annotations

import functools
from collections.abc import Iterator

import numpy as np

from ...api.ragged import Counts, Flags, Ragged
from ..limits import MAX_SERIES

NO_GAP = 2**63 - 1


class Times(Ragged):
    """The time of each row of several series, in ticks, as the only row of `values`."""

    @classmethod
    def from_ticks(cls, ticks: Counts, offsets: Counts) -> Times:
        return cls.from_offsets(ticks[None], offsets)

    @property
    def ticks(self) -> Counts:
        """The times of all the series, side by side."""
        return self.values[0]

    @property
    def begins(self) -> Counts:
        """The position of each series' first row."""
        return self.offset_array[:-1]

    @property
    def ends(self) -> Counts:
        """The position after each series' last row."""
        return self.offset_array[1:]

    @functools.cached_property
    def counts(self) -> Counts:
        """The number of rows in each series."""
        return self.ends - self.begins

    @functools.cached_property
    def owners(self) -> Counts:
        """The index of each row's series."""
        return np.arange(len(self)).repeat(self.counts)

    @functools.cached_property
    def gaps(self) -> Counts:
        """From each row to the next. A series' last row has NO_GAP."""
        gaps = np.empty_like(self.ticks)
        np.subtract(self.ticks[1:], self.ticks[:-1], out=gaps[:-1])
        gaps[self.ends[self.counts > 0] - 1] = NO_GAP
        return gaps

    @property
    def firsts(self) -> Counts:
        return self.ticks[self.begins]

    @property
    def lasts(self) -> Counts:
        return self.ticks[self.ends - 1]

    def count(self, rows: Flags) -> Counts:
        """How many of each series' rows are flagged."""
        before = np.flatnonzero(rows).searchsorted(self.offset_array)
        return before[1:] - before[:-1]

    def without_close_rows(self, least: Counts | int) -> Times:
        """Without the rows that follow the one before by less than this."""
        return self.where(np.append(True, (self.gaps >= least)[:-1])[: len(self.ticks)])

    def recent(self, count: int) -> Counts:
        """[series, count]: the last times of each. A shorter series is repeated."""
        back = np.arange(count - 1, -1, -1) % self.counts[:, None]
        return self.ticks[self.ends[:, None] - 1 - back]

    def recent_gaps(self, most: int) -> Counts:
        """[series, at most that many], with NO_GAP before those of a shorter series."""
        width = min(int(self.counts.max(initial=2)) - 1, most)
        places = self.ends[:, None] - 1 + np.arange(-max(width, 1), 0)
        inside = places >= self.begins[:, None]
        return np.where(inside, self.gaps.take(places, mode="clip"), NO_GAP)


def runs(sizes: Counts, most: int) -> Iterator[Counts]:
    """Cuts the indices into runs whose sizes add up to at most that, or that hold only one."""
    totals, begin = np.cumsum(sizes), 0
    while begin < len(sizes):
        fitting = int(totals.searchsorted(totals[begin] - sizes[begin] + most, "right"))
        end = min(max(fitting, begin + 1), begin + MAX_SERIES)
        yield np.arange(begin, end)
        begin = end
