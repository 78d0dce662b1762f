"""A DataFrame's times as the node's ticks, and back."""

from __future__ import annotations

import numbers
import warnings
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import numpy as np
import pandas as pd

from iotdb.ainode.core.inference.api.ragged import Counts

from . import arguments
from .error import FleetError

NO_TIME = -(2**63)
"""What pandas stores for NaT."""

_PER_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}


@dataclass(frozen=True)
class Timeline:
    unit: str
    integers: bool
    tz: Any = None

    @property
    def ticks_per_second(self) -> int:
        """The node counts in nothing coarser than milliseconds."""
        return max(_PER_SECOND[self.unit], 10**3)

    @property
    def _ticks_per_unit(self) -> int:
        return self.ticks_per_second // _PER_SECOND[self.unit]

    @property
    def _tick(self) -> str:
        return "ms" if self.unit == "s" else self.unit

    @property
    def zone(self) -> str:
        if self.tz is None:
            return ""
        if name := getattr(self.tz, "key", None) or getattr(self.tz, "zone", None):
            return name
        if (offset := self.tz.utcoffset(None)) is None:
            raise FleetError(
                f"The time zone {self.tz!r} has no name. "
                "Give it one, as in .dt.tz_convert('Europe/Berlin')."
            )
        hours, minutes = divmod(abs(offset) // timedelta(minutes=1), 60)
        return f"{'-' if offset < timedelta() else '+'}{hours:02}:{minutes:02}"

    def ticks(self, column: pd.Series) -> Counts:
        if column.dtype == np.int64:
            units = column.to_numpy()
        else:
            units = (
                column.to_numpy(np.int64, na_value=NO_TIME) if self.integers else column.array.asi8
            )
        if self._ticks_per_unit == 1:
            return units
        most = (2**63 - 1) // self._ticks_per_unit
        return np.where(units == NO_TIME, NO_TIME, units.clip(-most, most) * self._ticks_per_unit)

    def column(self, ticks: Counts) -> Any:
        if self.integers:
            units, missing = ticks // self._ticks_per_unit, ticks == NO_TIME
            return pd.arrays.IntegerArray(units, missing) if missing.any() else units
        times = pd.DatetimeIndex(ticks.view(f"M8[{self._tick}]"))
        if self.unit == "s" and not (ticks[ticks != NO_TIME] % self._ticks_per_unit).any():
            times = times.as_unit("s")
        return (times if self.tz is None else times.tz_localize("UTC").tz_convert(self.tz)).array

    def interval(self, value: Any) -> tuple[int, int]:
        """As ticks and months, of which at least one is 0."""
        if value is None:
            return 0, 0
        ticks, months = 0, arguments.calendar_months(value)
        if months is None and _is_count(value):
            if not self.integers:
                raise FleetError(f"output_interval needs a unit, as in '{value}s' or '{value}h'.")
            ticks = int(value) * self._ticks_per_unit
        elif months is None:
            finest = _PER_SECOND[self.unit if self.integers else self._tick]
            nanoseconds = arguments.duration_ns(value)
            if nanoseconds > 0 and nanoseconds % (10**9 // finest):
                raise FleetError(f"output_interval {value!r} is finer than the times' {self.unit}.")
            ticks = nanoseconds * self.ticks_per_second // 10**9
        if ticks <= 0 and (months or 0) <= 0:
            raise FleetError(f"output_interval must be positive, not {value!r}.")
        return ticks, months or 0

    def start(self, value: Any) -> int | None:
        if value is None:
            return None
        if self.integers and _is_count(value):
            return int(value) * self._ticks_per_unit
        try:
            if isinstance(value, numbers.Number) or (time := pd.Timestamp(value)) is pd.NaT:
                raise ValueError("it is not a date and time")
            if time.tz is None and self.tz is not None:
                time = time.tz_localize(self.tz)
            elif time.tz is not None and self.tz is None and not self.integers:
                raise ValueError("it has a time zone, and the frame's times have none")
            return int(time.as_unit(self._tick).asm8.view(np.int64))
        except Exception as error:  # A skipped or repeated hour raises the zone library's own type.
            raise FleetError(f"output_start_time {value!r} cannot be used: {error}") from None


def read_times(column: pd.Series, integer_unit: str) -> tuple[Timeline, Counts]:
    if integer_unit not in _PER_SECOND:
        raise FleetError(
            f"time_unit must be one of {', '.join(_PER_SECOND)}, not {integer_unit!r}."
        )
    try:
        if pd.api.types.is_float_dtype(column):
            column = column.astype("Int64")
        elif isinstance(column.dtype, pd.PeriodDtype):
            column = column.dt.to_timestamp()
        if pd.api.types.is_integer_dtype(column):
            timeline = Timeline(integer_unit, integers=True)
        else:
            if not isinstance(column.array, pd.arrays.DatetimeArray):
                column = _parsed(column)
            timeline = Timeline(column.dt.unit, integers=False, tz=column.dt.tz)
    except (TypeError, ValueError):
        raise FleetError(
            f"The time column {column.name!r} must hold datetimes, whole numbers or ISO 8601 text. "
            "Convert it with pandas.to_datetime."
        ) from None
    return timeline, timeline.ticks(column)


def _parsed(column: pd.Series) -> pd.Series:
    try:
        # pandas 2 warns of the mixed offsets that pandas 3 refuses.
        with warnings.catch_warnings(action="ignore", category=FutureWarning):
            return pd.Series(pd.DatetimeIndex(pd.to_datetime(column, format="ISO8601")))
    except (TypeError, ValueError):
        pd.to_datetime(column, format="ISO8601", utc=True)
    # Only the offsets were at fault. Days follow a zone's clock, so UTC would be a guess.
    raise FleetError(
        f"The time column {column.name!r} has several UTC offsets, which do not say what its time "
        f"zone is. Convert it, with your own zone: pandas.to_datetime(frame[{column.name!r}], "
        "format='ISO8601', utc=True).dt.tz_convert('Europe/Berlin')"
    )


def _is_count(value: Any) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool | np.timedelta64)
