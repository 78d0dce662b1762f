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


@dataclass(slots=True, eq=False)
class Ragged:
    """Series of unequal length. Series `i` is `values[:, offsets[i] : offsets[i + 1]]`.

    No method changes it, and a result may share its memory.
    """

    values: npt.NDArray[Any]
    """[rows, the sum of the lengths], as doubles or as times. With no rows, it has only lengths."""
    offsets: list[int]
    """Begins with 0. It is a list because an array would slow down every single call."""
    _offset_array: Counts | None = field(default=None, repr=False)

    @classmethod
    def from_offsets(cls, values: npt.NDArray[Any], offsets: Counts) -> Self:
        return cls(values, offsets.tolist(), offsets)

    @classmethod
    def single(cls, values: Series) -> Ragged:
        return cls(values, [0, values.shape[1]])

    @classmethod
    def from_lengths(cls, values: Series, lengths: Indices) -> Ragged:
        return cls(values, _offsets(lengths))

    @classmethod
    def from_padded(cls, padded: Series, lengths: Counts) -> Ragged:
        """The first points of each series in an array of [rows, series, points]."""
        wanted = np.arange(padded.shape[2]) < lengths[:, None]
        # numpy is far quicker with a mask that covers every axis.
        values = padded[wanted[None].repeat(len(padded), axis=0)]
        return cls.from_lengths(values.reshape(len(padded), -1), lengths)

    @classmethod
    def without_rows(cls, lengths: Indices) -> Ragged:
        offsets = _offsets(lengths)
        return cls(np.empty((0, offsets[-1])), offsets)

    @classmethod
    def full(cls, rows: int, lengths: Indices, value: float) -> Ragged:
        offsets = _offsets(lengths)
        return cls(np.full((rows, offsets[-1]), value, np.float64), offsets)

    @classmethod
    def concat(cls, parts: Sequence[Ragged]) -> Ragged:
        """The series of all the parts, in order. The parts must have equally many rows."""
        if len(parts) == 1:
            return parts[0]
        offsets = [0]
        end = 0
        for part in parts:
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
        """A view of one series. The index counts from 0."""
        return self.values[:, self.offsets[index] : self.offsets[index + 1]]

    def __iter__(self) -> Iterator[Series]:
        return map(self.__getitem__, range(len(self)))

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
        if int(protocol) < 5:
            return Ragged, (self.values, self.offsets)
        # Every step is pickled, and a small array takes four times as long as its bare buffer.
        buffer = PickleBuffer(np.ascontiguousarray(self.values, np.float64))  # type: ignore[arg-type]
        return _from_buffer, (buffer, len(self.values), self.offsets)

    @property
    def lengths(self) -> list[int]:
        return list(map(sub, self.offsets[1:], self.offsets))

    @property
    def offset_array(self) -> Counts:
        """The offsets, for arithmetic on many series at once."""
        if self._offset_array is None:
            self._offset_array = np.array(self.offsets)
        return self._offset_array

    def positions(self, indices: Counts) -> Counts | builtins.slice:
        """Where the points of these series lie. The indices must rise."""
        offsets = self.offset_array
        if len(indices) and indices[-1] - indices[0] == len(indices) - 1:
            return builtins.slice(offsets[indices[0]], offsets[indices[-1] + 1])
        starts = offsets[indices]
        return spans(starts, offsets[indices + 1] - starts)

    def select(self, indices: Counts) -> Self:
        """Like `take` for indices that rise, but with no copy if they are consecutive."""
        if len(indices) == len(self):
            return self
        lengths = self.offset_array[indices + 1] - self.offset_array[indices]
        offsets = np.zeros(len(indices) + 1, np.int64)
        lengths.cumsum(out=offsets[1:])
        return self.from_offsets(points_at(self.values, self.positions(indices)), offsets)

    def where(self, kept: Flags) -> Self:
        """The same series, with only the points that are flagged."""
        if kept.all():
            return self
        positions = np.flatnonzero(kept)
        offsets = positions.searchsorted(self.offset_array)
        return self.from_offsets(self.values.take(positions, axis=1), offsets)

    def slice(self, start: int, stop: int) -> Ragged:
        """A view of consecutive series."""
        offsets = self.offsets[start : stop + 1]
        first = offsets[0]
        return Ragged(self.values[:, first : offsets[-1]], [offset - first for offset in offsets])

    def take(self, indices: Indices) -> Ragged:
        """A copy of these series, in this order."""
        indices = np.asarray(indices, np.int64)
        offsets = self.offset_array
        lengths = np.diff(offsets).take(indices)
        columns = spans(offsets.take(indices), lengths)
        return Ragged.from_lengths(self.values.take(columns, axis=1), lengths)

    def tails(self, lengths: Indices) -> Ragged:
        """The last points of each series, as many as `lengths` gives for it."""
        if not len(lengths):
            return self
        if len(lengths) == 1:
            return Ragged.single(self.values[:, self.offsets[1] - lengths[0] :])
        stretches = zip(self.offsets[1:], lengths, strict=True)
        if len(self.values) == 1:
            # Slices of one axis take half as long to make.
            row = self.values[0]
            values = np.concatenate([row[end - length : end] for end, length in stretches])[None]
        else:
            parts = [self.values[:, end - length : end] for end, length in stretches]
            values = np.concatenate(parts, axis=1)
        return Ragged.from_lengths(values, lengths)

    def copy(self) -> Ragged:
        return Ragged(self.values.copy(), self.offsets)


def consecutive(counts: Sequence[int]) -> Iterator[tuple[int, int]]:
    """The start and the stop of each run, for runs of these sizes that follow one another."""
    return pairwise(accumulate(counts, initial=0))


def points_at(values: npt.NDArray[Any], positions: Counts | slice) -> npt.NDArray[Any]:
    """`values[:, positions]`, by the quicker way for each kind of positions."""
    if isinstance(positions, slice):
        return values[:, positions]
    return values.take(positions, axis=1)


def starts_of(lengths: Counts) -> Counts:
    return np.cumsum(lengths) - lengths


def spans(starts: Counts | int, lengths: Counts) -> Counts:
    """The indices start, start + 1, ... of each sequence in turn."""
    indices = np.repeat(starts - starts_of(lengths), lengths)
    indices += np.arange(len(indices))
    return indices


def _from_buffer(buffer: bytes, rows: int, offsets: list[int]) -> Ragged:
    return Ragged(np.frombuffer(buffer).reshape(rows, offsets[-1]), offsets)


def _offsets(lengths: Indices) -> list[int]:
    if isinstance(lengths, np.ndarray):
        return [0, *lengths.cumsum().tolist()]
    return [0, *accumulate(lengths)]
