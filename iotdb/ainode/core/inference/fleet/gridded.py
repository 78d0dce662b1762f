from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ..api import Series
from ..api.ragged import Counts, starts_of


@dataclass(frozen=True)
class Gridded:
    """Some of a fleet's series, with one position in `values` for each step of their grids."""

    series: Counts
    """Their numbers in the fleet."""
    values: Series
    begins: Counts
    ends: Counts
    starts: Counts
    """The position of the first step to forecast, which may lie outside the series' range."""
    times: Counts
    """[series, 1 + windows * horizon]: the step before the start, then each step to forecast."""

    def read(self, rows: slice, members: Counts, starts: Counts, length: int) -> Series:
        """[rows, members, length], with NaN outside each member's range."""
        positions = starts[:, None] + np.arange(length)
        values = self.values[rows].take(positions, axis=1, mode="clip")
        begins, ends = self.begins[members, None], self.ends[members, None]
        values[:, (positions < begins) | (positions >= ends)] = np.nan
        return values


def joined(pieces: Sequence[Gridded]) -> Gridded:
    if len(pieces) == 1:
        return pieces[0]
    widths = np.array([piece.values.shape[1] for piece in pieces])
    shifts = np.repeat(starts_of(widths), [len(piece.series) for piece in pieces])
    return Gridded(
        np.concatenate([piece.series for piece in pieces]),
        np.concatenate([piece.values for piece in pieces], axis=1),
        np.concatenate([piece.begins for piece in pieces]) + shifts,
        np.concatenate([piece.ends for piece in pieces]) + shifts,
        np.concatenate([piece.starts for piece in pieces]) + shifts,
        np.concatenate([piece.times for piece in pieces]),
    )
