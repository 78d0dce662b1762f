"""Finds each series' rows in a DataFrame, with as few passes over them as their order allows."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from iotdb.ainode.core.inference.api.ragged import Counts, Flags, spans

from .error import FleetError

_SAMPLE_ROWS = 1_000


@dataclass(frozen=True)
class Groups:
    """Series in the order of their keys, NULL last. Each is some runs of adjacent rows."""

    starts: Counts
    """Of the runs, series after series."""
    lengths: Counts | None
    """None if every run is one row."""
    bounds: Counts
    """Each series' first run, and the number of runs."""

    def first_rows(self) -> Counts:
        return self.starts[self.bounds[:-1]]

    def offsets(self) -> Counts:
        """As `bounds`, but counted in rows."""
        return self.bounds if self.lengths is None else _bounds(self.lengths)[self.bounds]

    def changes(self, column: pd.Series) -> int:
        """How often its value changes within a series."""
        codes = pd.factorize(column)[0][self.rows(range(len(self.bounds) - 1))]
        return int((~np.isin(np.flatnonzero(codes[1:] != codes[:-1]) + 1, self.offsets())).sum())

    def rows(self, series: range) -> Counts | slice:
        runs = slice(self.bounds[series.start], self.bounds[series.stop])
        if self.lengths is None:
            return self.starts[runs]
        starts, lengths = self.starts[runs], self.lengths[runs]
        if len(starts) and (starts[1:] == (starts + lengths)[:-1]).all():
            return slice(starts[0], starts[-1] + lengths[-1])
        return spans(starts, lengths)


def group_rows(columns: list[pd.Series], rows: int) -> Groups:
    """By these key columns."""
    try:
        # Hashing text is the slowest part of a call, and a series' rows are often adjacent.
        runs = _run_starts(columns, rows)
    except (TypeError, ValueError):  # pd.NA is neither equal nor unequal.
        runs = None
    series = np.zeros(rows if runs is None else len(runs), np.int64)
    for index, column in enumerate(columns):
        try:
            codes, count = _scattered_codes(column) if runs is None else _codes(column.iloc[runs])
        except TypeError as error:
            raise FleetError(f"The column {column.name!r} cannot serve as a key: {error}") from None
        series = pd.factorize(series * count + codes, sort=True)[0] if index else codes
    bounds, order = _bounds(np.bincount(series)), rising_order(series)
    if runs is None:
        return Groups(order, None, bounds)
    return Groups(runs[order], np.diff(runs, append=rows)[order], bounds)


def rising_order(numbers: Counts) -> Counts:
    """Of numbers from 0 up. Where their places can be packed in, it is far quicker, and stable."""
    bits = len(numbers).bit_length()
    if int(numbers.max(initial=0)).bit_length() + bits > 63:
        return np.argsort(numbers)
    packed = numbers << bits
    packed |= np.arange(len(numbers))
    packed.sort()
    packed &= (1 << bits) - 1
    return packed


def _bounds(lengths: NDArray[Any]) -> Counts:
    return np.concatenate(([0], np.cumsum(lengths)))


def _run_starts(columns: list[pd.Series], rows: int) -> Counts | None:
    """The rows whose keys differ from the row before, if the first rows suggest they are few."""
    for length in (min(rows, _SAMPLE_ROWS), rows):
        changes = np.zeros(length, bool)
        changes[:1] = True
        for column in columns:
            changes[1:] |= _changes(column.iloc[:length])
        if np.count_nonzero(changes) > length // 2:
            return None
    return np.flatnonzero(changes)


def _changes(column: pd.Series) -> Flags:
    """Whether each row but the first may differ from the one before."""
    if isinstance(column.dtype, pd.CategoricalDtype):
        values = column.array.codes
    elif isinstance(column.dtype, np.dtype) or getattr(column.dtype, "storage", "") == "python":
        values = np.asarray(column)
    else:
        unequal = pd.array(column.array[1:] != column.array[:-1], "boolean")
        return unequal.to_numpy(bool, na_value=True)
    if values.dtype != object:
        return values[1:] != values[:-1]
    addresses = _addresses(values)
    moved = addresses[1:] != addresses[:-1]
    return np.not_equal(values[1:], values[:-1], out=moved.copy(), where=moved)


def _addresses(objects: NDArray[np.object_]) -> NDArray[np.intp]:
    """Rows mostly share their text objects, and these compare far faster than the text."""
    return np.frombuffer(np.ascontiguousarray(objects).data.toreadonly(), np.intp)


def _scattered_codes(column: pd.Series) -> tuple[Counts, int]:
    """Where rows share their text objects, hashes each only once."""
    if column.dtype != object:
        return _codes(column)
    addresses = _addresses(column.to_numpy())
    if np.count_nonzero(addresses == addresses[:1]) < 2:
        return _codes(column)
    # With no hint, the hash table is sized for the rows, and falls out of the cache.
    objects, distinct = pd.factorize(addresses, size_hint=1)
    rows = np.empty(len(distinct), np.int64)
    rows[objects] = np.arange(len(objects))
    codes, count = _codes(column.iloc[rows])
    return codes[objects], count


def _codes(column: pd.Series) -> tuple[Counts, int]:
    """Numbers the values in order, NULL last, and says how many numbers there may be."""
    if column.dtype == object and _rises(column.to_numpy()):
        return np.arange(len(column)), len(column)
    codes, distinct = pd.factorize(column, sort=True)
    if distinct.inferred_type == "string" and getattr(column.dtype, "storage", "") != "pyarrow":
        # Given nothing but text, pandas compares it only up to the first NUL.
        values = np.asarray(column, object)
        if (codes >= 0).all() and (np.asarray(distinct, object)[codes] != values).any():
            codes, distinct = pd.factorize(np.append(values, np.array([None])), sort=True)
            codes = codes[:-1]
    codes[codes < 0] = len(distinct)
    return codes, len(distinct) + 1


def _rises(values: NDArray[np.object_]) -> bool:
    """Whether it is text in which every value follows the one before, and so needs no sorting."""
    if pd.api.types.infer_dtype(values, skipna=False) != "string":
        return False
    return all((part[1:] > part[:-1]).all() for part in (values[:_SAMPLE_ROWS], values))
