"""The series of a frame, as rows with a time and a value in each column."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from ...api import Series
from ...api.ragged import Counts, points_at
from ..timegrid.times import Times


@dataclass(frozen=True)
class SeriesRows:
    """All the series of a frame (a `fleet`) or some of them (a `block`), side by side."""

    ids: Counts
    """The number of each series in its frame."""
    times: Times
    """The time of each row. Its offsets also divide `values` into series."""
    values: Series
    """[targets + covariates, rows], with NaN for NULL. A category is its number."""

    @classmethod
    def from_arrays(cls, ticks: Counts, values: Series, offsets: Counts) -> SeriesRows:
        return cls(np.arange(len(offsets) - 1), Times.from_ticks(ticks, offsets), values)

    def __len__(self) -> int:
        return len(self.ids)

    def select(self, members: Counts) -> SeriesRows:
        """The series at these rising indices. It shares their memory if they are consecutive."""
        values = points_at(self.values, self.times.positions(members))
        return SeriesRows(self.ids[members], self.times.select(members), values)
