"""Which of a DataFrame's columns plays which part, and what the result's are called."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import pandas as pd
from pandas.api import types

from iotdb.ainode.core.inference.wire.frame import Arguments

from .arguments import listed, quantile_suffix
from .error import FleetError

ORIGIN, STATUS = "origin", "status"
# What read_csv calls a saved index, or the empty column after a trailing comma.
_NO_HEADER = re.compile(r"Unnamed: \d+")


@dataclass(frozen=True)
class Columns:
    keys: list[Hashable]
    time: Hashable
    targets: list[Hashable]
    covariates: list[Hashable]

    def forecast_names(self, given: Arguments) -> list[Hashable]:
        """In the order of the reply's columns. Refuses a result with two columns of one name."""
        suffixes = [*map(quantile_suffix, given.quantiles), *["_actual"] * (given.backtest > 0)]
        names = [
            name
            for target in self.targets
            for name in (target, *(f"{target}{suffix}" for suffix in suffixes))
        ]
        everything = [*self.keys, self.time, *[ORIGIN] * (given.backtest > 0), *names, STATUS]
        if clash := _repeated(everything):
            raise FleetError(
                f"The result would have two columns named {clash[0]!r}. Rename that input column."
            )
        return names


def choose_columns(
    frame: pd.DataFrame, keys: Any, timecol: Any, targets: Any, covariates: Any
) -> tuple[pd.DataFrame, Columns]:
    """Also returns the frame, with the levels of its index that play a part as columns."""
    if not isinstance(frame, pd.DataFrame):
        raise FleetError(f"The data must be a pandas DataFrame, not {type(frame).__name__}.")
    own = list(frame.columns)
    if repeated := _repeated(own):
        raise FleetError(f"The frame has two columns named {repeated[0]!r}.")
    frame = _with_index(frame, timecol)
    time = _find(frame, "timecol", _time_name(frame, own, timecol))
    keys, covariates = _find_all(frame, "keys", keys), _find_all(frame, "covariates", covariates)
    if targets is None:
        taken = {time, *keys, *covariates}
        targets = _usual_targets(frame, [name for name in own if name not in taken])
    else:
        targets = _find_all(frame, "targets", targets)
    if not targets:
        raise FleetError("There is nothing to forecast. Name a numeric column in targets.")
    if repeated := _repeated([time, *keys, *targets, *covariates]):
        raise FleetError(
            f"The column {repeated[0]!r} is named twice in timecol, keys, targets and covariates."
        )
    return frame, Columns(keys, time, targets, covariates)


def why_not_numeric(column: pd.Series) -> str:
    """One stray value is enough for read_csv to make a whole column text."""
    present = column.dropna().astype(str)
    strays = present[pd.to_numeric(present, errors="coerce").isna()]
    held = repr(strays.iloc[0][:40]) if len(strays) else f"the type {column.dtype}"
    return f"{column.name!r} holds {held}"


def _usual_targets(frame: pd.DataFrame, free: list[Hashable]) -> list[Hashable]:
    named = [name for name in free if not _NO_HEADER.fullmatch(str(name))]
    targets = [name for name in named if _is_quantity(frame[name])]
    if named and not targets:
        reasons = "; ".join(why_not_numeric(frame[name]) for name in named[:5])
        raise FleetError(f"There is nothing to forecast, as no other column is numeric: {reasons}.")
    return targets


def _with_index(frame: pd.DataFrame, timecol: Any) -> pd.DataFrame:
    frame = frame.copy(deep=False)
    for level, name in enumerate(frame.index.names):
        values = frame.index.get_level_values(level)
        if name is None and _is_time(values) and not _matches(frame, timecol or "time"):
            name = timecol or "time"
        if name is not None and name not in frame.columns:
            frame[name] = values
    return frame


def _time_name(frame: pd.DataFrame, own: list[Hashable], timecol: Any) -> Any:
    """With no column called time, the index's one level of datetimes serves."""
    if timecol is not None:
        return timecol
    levels = [name for name in frame.columns[len(own) :] if _is_time(frame[name])]
    return levels[0] if len(levels) == 1 and not _matches(frame, "time") else "time"


def _find_all(frame: pd.DataFrame, argument: str, names: Any) -> list[Hashable]:
    whole = isinstance(names, str) and names in frame.columns
    return [_find(frame, argument, name) for name in ([names] if whole else listed(names))]


def _find(frame: pd.DataFrame, argument: str, name: Any) -> Hashable:
    if len(matches := _matches(frame, name)) != 1:
        known = ", ".join(map(repr, frame.columns[:30]))
        raise FleetError(f"{argument} names {name!r}, but the frame's columns are {known}.")
    return matches[0]


def _matches(frame: pd.DataFrame, name: Any) -> list[Hashable]:
    """As in SQL, case does not matter unless it has to."""
    exact = [column for column in frame.columns if column == name]
    return exact or [column for column in frame.columns if str(column).lower() == str(name).lower()]


def _is_time(values: Any) -> bool:
    return types.is_datetime64_any_dtype(values) or isinstance(values.dtype, pd.PeriodDtype)


def _is_quantity(column: pd.Series) -> bool:
    return types.is_integer_dtype(column) or types.is_float_dtype(column)


def _repeated(names: list[Hashable]) -> list[Hashable]:
    return [name for name, count in Counter(names).items() if count > 1]
