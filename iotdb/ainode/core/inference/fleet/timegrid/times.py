"""The times of several series, side by side in one array.

Two series with the times [10, 20, 40] and [5, 6] have the `ticks` [10, 20, 40, 5, 6], the `owners`
[0, 0, 0, 1, 1] and the `gaps` [10, 20, NO_GAP, 1, NO_GAP].
"""

from __future__ import annotations

import functools
from collections.abc import Iterator

import numpy as np

from ...api import Series
from ...api.ragged import Counts, Flags, Ragged, owners_of
from ..limits import MAX_SERIES

# This stands for the gap after a series' last row. It sorts after every real gap.
NO_GAP = 2**63 - 1


class Times(Ragged):
    """The time of each row of several series, in ticks, as the only row of `values`."""

    @classmethod
    def from_ticks(cls, ticks: Counts, offsets: Counts) -> Times:
        """Wrap the times of all series, which these offsets divide."""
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
        return owners_of(self.counts)

    @functools.cached_property
    def gaps(self) -> Counts:
        """The ticks from each row to the next. A series' last row has NO_GAP."""
        gaps = np.empty_like(self.ticks)
        np.subtract(self.ticks[1:], self.ticks[:-1], out=gaps[:-1])
        gaps[self.ends[self.counts > 0] - 1] = NO_GAP
        return gaps

    @property
    def firsts(self) -> Counts:
        """The first time of each series."""
        return self.ticks[self.begins]

    @property
    def lasts(self) -> Counts:
        """The last time of each series."""
        return self.ticks[self.ends - 1]

    def count(self, rows: Flags) -> Counts:
        """Count the flagged rows of each series."""
        before = np.flatnonzero(rows).searchsorted(self.offset_array)
        return before[1:] - before[:-1]

    def mean(self, per_row: Series, rows: Flags) -> Series:
        """Return each series' mean over its flagged rows, or NaN. No series may be empty."""
        return np.add.reduceat(np.where(rows, per_row, 0), self.begins) / self.count(rows)

    def without_close_rows(self, min_gaps: Counts | int) -> Times:
        """Return the times without the rows that follow the row before by less than `min_gaps`."""
        kept = np.append(True, (self.gaps >= min_gaps)[:-1])
        # The slice matters only if there are no rows at all.
        return self.where(kept[: len(self.ticks)])

    def recent(self, count: int) -> Counts:
        """Return the last times as [series, count]. A shorter series repeats its times."""
        back = np.arange(count - 1, -1, -1) % self.counts[:, None]
        return self.ticks[self.ends[:, None] - 1 - back]

    def recent_gaps(self, limit: int) -> Counts:
        """Return the last gaps as [series, up to `limit`], padded in front with NO_GAP."""
        width = min(int(self.counts.max(initial=2)) - 1, limit)
        positions = self.ends[:, None] - 1 + np.arange(-max(width, 1), 0)
        inside = positions >= self.begins[:, None]
        return np.where(inside, self.gaps.take(positions, mode="clip"), NO_GAP)


def split_by_size(sizes: Counts, limit: int) -> Iterator[Counts]:
    """Split the indices of `sizes` into consecutive groups whose sizes add up to at most `limit`.

    An item that is larger than the limit gets a group to itself. No group exceeds MAX_SERIES items.
    """
    totals = np.cumsum(sizes)
    begin = 0
    while begin < len(sizes):
        fitting = int(totals.searchsorted(totals[begin] - sizes[begin] + limit, "right"))
        end = min(max(fitting, begin + 1), begin + MAX_SERIES)
        yield np.arange(begin, end)
        begin = end
