"""The times of several series, side by side."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from ...api.ragged import Counts, Flags, spans
from ..limits import MAX_SERIES

NO_GAP = 2**63 - 1


@dataclass(frozen=True)
class Times:
    """Series `n` has the rows from `offsets[n]` up to `offsets[n + 1]`."""

    all: Counts
    offsets: Counts

    def __len__(self) -> int:
        return len(self.offsets) - 1

    @functools.cached_property
    def counts(self) -> Counts:
        return self.offsets[1:] - self.offsets[:-1]

    @functools.cached_property
    def owners(self) -> Counts:
        """Each row's series."""
        return np.arange(len(self)).repeat(self.counts)

    @functools.cached_property
    def gaps(self) -> Counts:
        """From each row to the next. A series' last row has NO_GAP."""
        gaps = np.empty_like(self.all)
        np.subtract(self.all[1:], self.all[:-1], out=gaps[:-1])
        gaps[self.offsets[1:][self.counts > 0] - 1] = NO_GAP
        return gaps

    @property
    def firsts(self) -> Counts:
        return self.all[self.offsets[:-1]]

    @property
    def lasts(self) -> Counts:
        return self.all[self.offsets[1:] - 1]

    def count(self, rows: Flags) -> Counts:
        """For each series."""
        before = np.flatnonzero(rows).searchsorted(self.offsets)
        return before[1:] - before[:-1]

    def where(self, rows: Flags) -> Times:
        if rows.all():
            return self
        kept = np.flatnonzero(rows)
        return Times(self.all[kept], kept.searchsorted(self.offsets))

    def apart(self, least: Counts | int) -> Times:
        """Without the rows that follow the one before by less than this."""
        return self.where(np.append(True, (self.gaps >= least)[:-1])[: len(self.all)])

    def rows_of(self, members: Counts) -> Counts | slice:
        """They must be in rising order."""
        if len(members) and members[-1] - members[0] == len(members) - 1:
            return slice(self.offsets[members[0]], self.offsets[members[-1] + 1])
        return spans(self.offsets[members], self.counts[members])

    def of(self, members: Counts) -> Times:
        if len(members) == len(self):
            return self
        return Times(self.all[self.rows_of(members)], np.append(0, np.cumsum(self.counts[members])))

    def recent(self, count: int) -> Counts:
        """[series, count]: the last times of each. A shorter series is repeated."""
        back = np.arange(count - 1, -1, -1) % self.counts[:, None]
        return self.all[self.offsets[1:, None] - 1 - back]

    def recent_gaps(self, most: int) -> Counts:
        """[series, at most that many], with NO_GAP before those of a shorter series."""
        width = min(int(self.counts.max(initial=2)) - 1, most)
        places = self.offsets[1:, None] - 1 + np.arange(-max(width, 1), 0)
        inside = places >= self.offsets[:-1, None]
        return np.where(inside, self.gaps.take(places, mode="clip"), NO_GAP)


def runs(sizes: Counts, most: int) -> Iterator[Counts]:
    """Cuts the indices into runs whose sizes add up to at most that, or that hold only one."""
    totals, begin = np.cumsum(sizes), 0
    while begin < len(sizes):
        fitting = int(totals.searchsorted(totals[begin] - sizes[begin] + most, "right"))
        end = min(max(fitting, begin + 1), begin + MAX_SERIES)
        yield np.arange(begin, end)
        begin = end
