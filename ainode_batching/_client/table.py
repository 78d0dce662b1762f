"""A DataFrame as series side by side, and their forecasts as a DataFrame."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
import pandas as pd

from iotdb.ainode.core.inference.api import Series
from iotdb.ainode.core.inference.api.ragged import Counts, starts_of
from iotdb.ainode.core.inference.fleet.frame import Arguments, Fleet, Forecasts

from .columns import ORIGIN, STATUS, Columns
from .error import FleetError
from .timeline import NO_TIME, Timeline

_SAMPLE_ROWS = 1_000
_NUMBERS = {"boolean", "integer", "floating", "mixed-integer-float", "decimal", "empty"}


class Table:
    """The series are in the order of their keys, NULL last."""

    def __init__(
        self, frame: pd.DataFrame, columns: Columns, times: Counts, given: Arguments
    ) -> None:
        self._columns, self._given = columns, given
        self._names = columns.forecast_names(given)
        self._times = times
        self._values = [_numbers(frame[name]) for name in (*columns.targets, *columns.covariates)]
        series = _series_numbers(frame, columns.keys)
        counts = np.bincount(series)
        # A stable sort of 16-bit numbers is a radix sort.
        narrow = series.astype(np.min_scalar_type(len(counts)))
        self._order = np.argsort(narrow, kind="stable")
        firsts = self._order[starts_of(counts)]
        self._keys = {name: frame[name].array.take(firsts) for name in columns.keys}
        if (timeless := times == NO_TIME).any():
            self._order = self._order[~timeless[self._order]]
            counts = np.bincount(series[~timeless], minlength=len(counts))
        self.offsets = np.concatenate(([0], np.cumsum(counts)))

    def chunk(self, series: range) -> Fleet:
        """With each series' rows in order of time, which the node reads fastest."""
        offsets = self.offsets[series.start : series.stop + 1]
        rows, offsets = self._order[offsets[0] : offsets[-1]], offsets - offsets[0]
        times = self._times[rows]
        if not np.isin(np.flatnonzero(times[1:] < times[:-1]) + 1, offsets).all():
            numbers = np.repeat(np.arange(len(series), dtype=np.uint16), np.diff(offsets))
            order = np.argsort(times)
            order = order[np.argsort(numbers[order], kind="stable")]
            rows, times = rows[order], times[order]
        values = np.stack([column[rows] for column in self._values])
        return Fleet(self._given, times, values, offsets)

    def result(self, replies: Sequence[tuple[range, Forecasts]], timeline: Timeline) -> Any:
        """The replies cover every series once. A series that failed gets one row."""
        replies = sorted(replies, key=lambda reply: reply[0].start)
        parts = [forecasts for _, forecasts in replies]
        reasons = {
            series[index]: reason
            for series, forecasts in replies
            for index, reason in forecasts.failures.items()
        }
        counts = np.concatenate([part.row_counts for part in parts])
        failed = sorted(reasons)
        places, last_times = np.cumsum(counts)[failed], list(map(self._last_time, failed))
        counts[failed] = 1
        series = np.repeat(np.arange(len(counts)), counts)

        def time_column(arrays: list[Any]) -> Any:
            return timeline.column(np.insert(np.concatenate(arrays), places, last_times))

        result = {name: keys.take(series) for name, keys in self._keys.items()}
        result[self._columns.time] = time_column([part.times for part in parts])
        if self._given.backtest:
            result[ORIGIN] = time_column([part.origins for part in parts])
        values = np.concatenate([part.values for part in parts], axis=1)
        result.update(zip(self._names, np.insert(values, places, np.nan, axis=1), strict=True))
        statuses = np.full(len(counts), "ok", object)
        statuses[failed] = [reasons[each] for each in failed]
        result[STATUS] = statuses[series]
        return pd.DataFrame(result, copy=False)

    def _last_time(self, series: int) -> int:
        rows = self._order[self.offsets[series] : self.offsets[series + 1]]
        return int(self._times[rows].max(initial=NO_TIME))


def _numbers(column: pd.Series) -> Series:
    if column.dtype.kind not in "biuf" and pd.api.types.infer_dtype(column) not in _NUMBERS:
        if column.notna().any():
            raise FleetError(
                f"The column {column.name!r} must be numeric or boolean, not {column.dtype}."
            )
        return np.full(len(column), np.nan)
    return column.to_numpy(np.float64, na_value=np.nan)


def _series_numbers(frame: pd.DataFrame, keys: list[Hashable]) -> Counts:
    """Each row's series, numbered from 0 with none left out."""
    columns = [frame[name] for name in keys]
    # Hashing text is the slowest part of a call, and a series' rows are often adjacent.
    runs = _run_starts(columns, len(frame))
    series = np.zeros(len(frame) if runs is None else len(runs), np.int64)
    for index, column in enumerate(columns):
        try:
            codes, count = _scattered_codes(column) if runs is None else _codes(column.iloc[runs])
        except TypeError as error:
            raise FleetError(f"The column {column.name!r} cannot serve as a key: {error}") from None
        series = pd.factorize(series * count + codes, sort=True)[0] if index else codes
    return series if runs is None else np.repeat(series, np.diff(runs, append=len(frame)))


def _run_starts(columns: list[pd.Series], rows: int) -> Counts | None:
    """The rows whose keys differ from the row before, if the first rows suggest they are few."""
    if not all(isinstance(column.dtype, np.dtype) for column in columns):
        return None
    for length in (min(rows, _SAMPLE_ROWS), rows):
        changes = np.arange(length) == 0
        for values in (column.to_numpy()[:length] for column in columns):
            try:
                changes[1:] |= values[1:] != values[:-1]
            except (TypeError, ValueError):  # pd.NA is neither equal nor unequal.
                return None
        if changes.sum() > length // 2:
            return None
    return np.flatnonzero(changes)


def _scattered_codes(column: pd.Series) -> tuple[Counts, int]:
    """Where rows share their text objects, as pandas mostly has them do, hashes each only once."""
    if column.dtype != object:
        return _codes(column)
    addresses = np.frombuffer(column.to_numpy().tobytes(), np.intp)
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
    codes, distinct = pd.factorize(column, sort=True)
    if distinct.inferred_type == "string" and getattr(column.dtype, "storage", "") != "pyarrow":
        # Given nothing but text, pandas compares it only up to the first NUL.
        values = np.asarray(column, object)
        if (codes >= 0).all() and (np.asarray(distinct, object)[codes] != values).any():
            codes, distinct = pd.factorize(np.append(values, np.array([None])), sort=True)
            codes = codes[:-1]
    codes[codes < 0] = len(distinct)
    return codes, len(distinct) + 1
