"""Sequences of unequal length that lie side by side in one array."""

from __future__ import annotations

import builtins
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from operator import sub
from pickle import PickleBuffer
from typing import Any, Self, SupportsIndex, TypeAlias

import numpy as np
import numpy.typing as npt

from .request import Series

Counts: TypeAlias = npt.NDArray[np.int64]
Flags: TypeAlias = npt.NDArray[np.bool_]
Indices: TypeAlias = Sequence[int] | Counts

# This is the first pickle protocol that takes a bare buffer.
_BUFFER_PROTOCOL = 5


@dataclass(slots=True, eq=False)
class Ragged:
    """Series of unequal length. Series `i` is `values[:, offsets[i] : offsets[i + 1]]`.

    No method changes it, and a result may share its memory.
    """

    values: npt.NDArray[Any]
    """Doubles or times, as [rows, sum of the lengths]. With no rows, only the lengths are held."""
    offsets: list[int]
    """Where each series starts, followed by the total length. The first offset is 0.

    It is a list, because an array would slow down calls of one series.
    """
    _offset_array: Counts | None = field(default=None, repr=False)

    @classmethod
    def from_offsets(cls, values: npt.NDArray[Any], offsets: Counts) -> Self:
        """Build it from an array of offsets, which is kept as `offset_array`."""
        return cls(values, offsets.tolist(), offsets)

    @classmethod
    def single(cls, values: Series) -> Ragged:
        """Wrap one series of shape [rows, points]."""
        return cls(values, [0, values.shape[1]])

    @classmethod
    def from_lengths(cls, values: Series, lengths: Indices) -> Ragged:
        """Wrap series that lie side by side in `values` and have these lengths."""
        return cls(values, _offsets(lengths))

    @classmethod
    def from_padded(cls, padded: Series, lengths: Counts) -> Ragged:
        """Copy the first `lengths[i]` points of each series out of [rows, series, points]."""
        wanted = np.arange(padded.shape[2]) < lengths[:, None]
        # numpy is far quicker with a mask that covers every axis.
        values = padded[wanted[None].repeat(len(padded), axis=0)]
        return cls.from_lengths(values.reshape(len(padded), -1), lengths)

    @classmethod
    def without_rows(cls, lengths: Indices) -> Ragged:
        """Build series that have these lengths and hold no values."""
        offsets = _offsets(lengths)
        return cls(np.empty((0, offsets[-1])), offsets)

    @classmethod
    def full(cls, rows: int, lengths: Indices, value: float) -> Ragged:
        """Build series of these lengths that are filled with one value."""
        offsets = _offsets(lengths)
        return cls(np.full((rows, offsets[-1]), value, np.float64), offsets)

    @classmethod
    def concat(cls, parts: Sequence[Ragged]) -> Ragged:
        """Join the series of all the parts, in order. The parts must have equally many rows."""
        if len(parts) == 1:
            return parts[0]
        offsets = [0]
        end = 0
        for part in parts:
            # Most parts hold one series, and that case is faster without a list.
            if len(part.offsets) == 2:
                end += part.offsets[1]
                offsets.append(end)
            else:
                offsets += [end + offset for offset in part.offsets[1:]]
                end = offsets[-1]
        if not len(parts[0].values):
            return cls(np.empty((0, end)), offsets)
        return cls(np.concatenate([part.values for part in parts], axis=1), offsets)

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __getitem__(self, index: int) -> Series:
        """Return a view of one series. The index must not be negative."""
        return self.values[:, self.offsets[index] : self.offsets[index + 1]]

    def __iter__(self) -> Iterator[Series]:
        return map(self.__getitem__, range(len(self)))

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
        if int(protocol) < _BUFFER_PROTOCOL:
            return Ragged, (self.values, self.offsets)
        # Every step is pickled, and a bare buffer pickles four times as fast as a small array.
        buffer = PickleBuffer(np.ascontiguousarray(self.values, np.float64))  # type: ignore[arg-type]
        return _from_buffer, (buffer, len(self.values), self.offsets)

    @property
    def lengths(self) -> list[int]:
        """The number of points in each series."""
        return list(map(sub, self.offsets[1:], self.offsets))

    @property
    def offset_array(self) -> Counts:
        """The offsets as an array, for arithmetic on many series at once."""
        if self._offset_array is None:
            self._offset_array = np.array(self.offsets)
        return self._offset_array

    def positions(self, indices: Counts) -> Counts | builtins.slice:
        """Return the positions in `values` of these series' points. The indices must ascend.

        The result is a slice if the series are consecutive.
        """
        offsets = self.offset_array
        if len(indices) and indices[-1] - indices[0] == len(indices) - 1:
            return builtins.slice(offsets[indices[0]], offsets[indices[-1] + 1])
        starts = offsets[indices]
        return spans(starts, offsets[indices + 1] - starts)

    def select(self, indices: Counts) -> Self:
        """Return the series at these ascending indices. Consecutive series are not copied."""
        if len(indices) == len(self):
            return self
        lengths = self.offset_array[indices + 1] - self.offset_array[indices]
        offsets = np.zeros(len(indices) + 1, np.int64)
        lengths.cumsum(out=offsets[1:])
        return self.from_offsets(points_at(self.values, self.positions(indices)), offsets)

    def where(self, kept: Flags) -> Self:
        """Return the same series with only the points for which `kept` is true."""
        if kept.all():
            return self
        positions = np.flatnonzero(kept)
        offsets = positions.searchsorted(self.offset_array)
        return self.from_offsets(self.values.take(positions, axis=1), offsets)

    def slice(self, start: int, stop: int) -> Ragged:
        """Return a view of the series from index `start` up to, but not including, `stop`."""
        offsets = self.offsets[start : stop + 1]
        first = offsets[0]
        return Ragged(self.values[:, first : offsets[-1]], [offset - first for offset in offsets])

    def take(self, indices: Indices) -> Ragged:
        """Return a copy of the series at these indices, in that order."""
        indices = np.asarray(indices, np.int64)
        offsets = self.offset_array
        lengths = np.diff(offsets).take(indices)
        columns = spans(offsets.take(indices), lengths)
        return Ragged.from_lengths(self.values.take(columns, axis=1), lengths)

    def tails(self, lengths: Indices) -> Ragged:
        """Return the last `lengths[i]` points of each series `i`."""
        if not len(lengths):
            return self
        if len(lengths) == 1:
            return Ragged.single(self.values[:, self.offsets[1] - lengths[0] :])
        ends_and_lengths = zip(self.offsets[1:], lengths, strict=True)
        if len(self.values) == 1:
            # Slicing a one-dimensional array takes half as long.
            row = self.values[0]
            parts = [row[end - length : end] for end, length in ends_and_lengths]
            values = np.concatenate(parts)[None]
        else:
            parts = [self.values[:, end - length : end] for end, length in ends_and_lengths]
            values = np.concatenate(parts, axis=1)
        return Ragged.from_lengths(values, lengths)

    def copy(self) -> Ragged:
        """Return the same series with their own copy of the values."""
        return Ragged(self.values.copy(), self.offsets)


def consecutive_ranges(counts: Sequence[int]) -> Iterator[tuple[int, int]]:
    """Return the (start, stop) of adjacent runs of these sizes: [2, 3] gives (0, 2), (2, 5)."""
    return pairwise(accumulate(counts, initial=0))


def points_at(values: npt.NDArray[Any], positions: Counts | slice) -> npt.NDArray[Any]:
    """Return `values[:, positions]`. For an array of positions, `take` is faster than indexing."""
    if isinstance(positions, slice):
        return values[:, positions]
    return values.take(positions, axis=1)


def starts_of(lengths: Counts) -> Counts:
    """Return where each of these adjacent runs starts: [2, 3, 1] gives [0, 2, 5]."""
    return np.cumsum(lengths) - lengths


def owners_of(lengths: Counts) -> Counts:
    """Return the index of each point's sequence. The lengths [2, 0, 1] give [0, 0, 2]."""
    return np.arange(len(lengths)).repeat(lengths)


def spans(starts: Counts | int, lengths: Counts) -> Counts:
    """Concatenate `range(start, start + length)` for each start and length.

    For example, the starts [10, 20] and the lengths [2, 3] give [10, 11, 20, 21, 22].
    """
    indices = np.repeat(starts - starts_of(lengths), lengths)
    indices += np.arange(len(indices))
    return indices


def _from_buffer(buffer: bytes, rows: int, offsets: list[int]) -> Ragged:
    return Ragged(np.frombuffer(buffer).reshape(rows, offsets[-1]), offsets)


def _offsets(lengths: Indices) -> list[int]:
    if isinstance(lengths, np.ndarray):
        return [0, *lengths.cumsum().tolist()]
    return [0, *accumulate(lengths)]
