"""A DataFrame as series side by side, and their forecasts as a DataFrame."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from iotdb.ainode.core.inference.api import Series
from iotdb.ainode.core.inference.api.ragged import Counts
from iotdb.ainode.core.inference.wire.frame import Arguments, Fleet, Forecasts

from .columns import ORIGIN, STATUS, Columns, why_not_numeric
from .error import FleetError
from .grouping import group_rows, rising_order
from .timeline import NO_TIME, Timeline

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
        self._groups = group_rows(frame, columns.keys)
        firsts = self._groups.first_rows()
        self._keys = {name: frame[name].array.take(firsts) for name in columns.keys}
        if times.min(initial=0) == NO_TIME:
            self._groups = self._groups.without(times == NO_TIME)
        self.offsets = self._groups.offsets()

    def chunk(self, series: range) -> Fleet:
        """With each series' rows in order of time, which the node reads fastest."""
        offsets = self.offsets[series.start : series.stop + 1] - self.offsets[series.start]
        rows = self._groups.rows(series)
        times, columns = self._times[rows], [column[rows] for column in self._values]
        values = columns[0][None] if len(columns) == 1 else np.stack(columns)
        falls = np.flatnonzero(times[1:] < times[:-1]) + 1
        if len(falls) > len(series) or not np.isin(falls, offsets).all():
            order = _by_time(times, np.diff(offsets))
            times, values = times[order], values.take(order, axis=1)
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

        def filled_in(arrays: list[Any], fillers: Any) -> Any:
            whole = np.concatenate(arrays, axis=-1)
            return np.insert(whole, places, fillers, axis=-1) if failed else whole

        def time_column(arrays: list[Any]) -> Any:
            return timeline.column(filled_in(arrays, last_times))

        result = {name: _repeated(keys, counts) for name, keys in self._keys.items()}
        result[self._columns.time] = time_column([part.times for part in parts])
        if self._given.backtest:
            result[ORIGIN] = time_column([part.origins for part in parts])
        values = filled_in([part.values for part in parts], np.nan)
        result.update(zip(self._names, values, strict=True))
        statuses = np.array(["ok"], object).repeat(len(counts))
        statuses[failed] = [reasons[each] for each in failed]
        result[STATUS] = _repeated(pd.Series(statuses).array, counts)
        return pd.DataFrame(result, copy=False)

    def _last_time(self, series: int) -> int:
        rows = self._groups.rows(range(series, series + 1))
        return int(self._times[rows].max(initial=NO_TIME))


def _repeated(values: Any, counts: Counts) -> pd.Series:
    """With its type stated, since pandas would otherwise read every object to infer one."""
    plain = isinstance(values, pd.arrays.NumpyExtensionArray) and values.dtype.name == "object"
    values = np.asarray(values) if plain else values
    return pd.Series(values.repeat(counts), dtype=values.dtype, copy=False)


def _by_time(times: Counts, lengths: Counts) -> Counts:
    """The order that sorts the rows of each series, where series lie side by side."""
    numbers, earliest = np.arange(len(lengths)).repeat(lengths), int(times.min())
    span = int(times.max()) - earliest + 1
    if span * len(lengths) >= 2**63:
        return np.lexsort((times, numbers))
    return rising_order(numbers * span + (times - earliest))


def _numbers(column: pd.Series) -> Series:
    if column.dtype == np.float64:
        return column.to_numpy()
    if column.dtype.kind not in "biuf" and pd.api.types.infer_dtype(column) not in _NUMBERS:
        if column.notna().any():
            raise FleetError(
                f"Targets and covariates must be numeric or boolean, but {why_not_numeric(column)}."
            )
        return np.full(len(column), np.nan)
    return column.to_numpy(np.float64, na_value=np.nan)
