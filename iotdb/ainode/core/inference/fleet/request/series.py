"""A frame's series, as they came and on their slots."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ...api import Series
from ...api.ragged import Counts, Flags, spans, starts_of
from ..timegrid.grid import Slots
from ..timegrid.times import Times
from .options import Arguments


@dataclass(frozen=True)
class Fleet:
    """Series side by side: series `n` has the rows from `offsets[n]` up to `offsets[n + 1]`."""

    arguments: Arguments
    times: Counts
    values: Series
    """[targets + covariates, rows], with NaN for NULL. A category is its number."""
    offsets: Counts

    @property
    def series(self) -> int:
        return len(self.offsets) - 1


@dataclass(frozen=True)
class Block:
    """Some of a fleet's series, with each one's rows in order of time."""

    series: Counts
    """Their numbers in the fleet."""
    times: Times
    values: Series

    def of(self, members: Counts) -> Block:
        rows = self.times.rows_of(members)
        return Block(self.series[members], self.times.of(members), self.values[:, rows])


@dataclass(frozen=True)
class Gridded:
    """Some of a fleet's series, with one position in `values` for each of their slots."""

    series: Counts
    values: Series
    begins: Counts
    ends: Counts
    starts: Counts
    """The position of the first step to forecast, which may lie outside the series' range."""
    lines: Flags
    """Whether its rows lie further apart than its slots, so that lines must join them."""

    def read(self, rows: slice, members: Counts, starts: Counts, lengths: Counts) -> Series:
        """[rows, sum(lengths)], with NaN outside each member's range."""
        positions = spans(starts, lengths)
        values = self.values[rows].take(positions, axis=1, mode="clip")
        begins, ends = self.begins[members].repeat(lengths), self.ends[members].repeat(lengths)
        values[:, (positions < begins) | (positions >= ends)] = np.nan
        return values


@dataclass(frozen=True)
class Placed:
    """Series on their slots, and what those are."""

    gridded: Gridded
    slots: Slots
    starts: Counts
    """The first slot to forecast."""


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
        np.concatenate([piece.lines for piece in pieces]),
    )
