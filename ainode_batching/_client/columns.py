"""A DataFrame's columns: how the node is told of them, and as the numbers that it asks for."""

from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd
from pandas.api import types

from iotdb.ainode.core.inference.api import Series

from .error import FleetError

_NUMBERS = {"boolean", "integer", "floating", "mixed-integer-float", "decimal", "empty"}
_SQL_TYPES = {"b": "BOOLEAN", "i": "INT64", "u": "INT64", "f": "DOUBLE", "M": "TIMESTAMP"}
_SAMPLE_ROWS = 100


def read_columns(frame: pd.DataFrame) -> tuple[list[pd.Series], list[Any]]:
    """The columns and then the levels of the index, and the description of each."""
    if not isinstance(frame, pd.DataFrame):
        raise FleetError(f"The data must be a pandas DataFrame, not {type(frame).__name__}.")
    columns = [column for _, column in frame.items()]
    described: list[Any] = [(str(column.name), _sql_type(column), False) for column in columns]
    for number, name in enumerate(frame.index.names):
        level = frame.index.get_level_values(number)
        # An unnamed level can only be the time.
        if _sql_type(level) == "TIMESTAMP" if name is None else name not in frame.columns:
            columns.append(pd.Series(level))
            described.append((None if name is None else str(name), _sql_type(level), True))
    return columns, described


def as_doubles(columns: list[pd.Series]) -> list[Series]:
    doubles = list(map(_doubles, columns))
    if wrong := [column for column, each in zip(columns, doubles, strict=True) if each is None]:
        reasons = "; ".join(map(_why_not_numeric, wrong[:5]))
        raise FleetError(f"The values must be numeric or boolean, but {reasons}.")
    return doubles


def _doubles(column: pd.Series) -> Any:
    """None if it holds anything else."""
    if column.dtype == np.float64:
        return column.to_numpy()
    if column.dtype.kind in "biuf" or types.infer_dtype(column) in _NUMBERS:
        return column.to_numpy(np.float64, na_value=np.nan)
    return None if column.notna().any() else np.full(len(column), np.nan)


def _sql_type(column: Any) -> str:
    if isinstance(column.dtype, pd.PeriodDtype):
        return "TIMESTAMP"
    if known := _SQL_TYPES.get(column.dtype.kind):
        return known
    sample = np.asarray(column.array[:_SAMPLE_ROWS], object)
    return "STRING" if types.infer_dtype(sample) == "string" else "OBJECT"


def _why_not_numeric(column: pd.Series) -> str:
    """One stray value is enough for read_csv to make a whole column text."""
    present = column.dropna().astype(str)
    strays = present[pd.to_numeric(present, errors="coerce").isna()]
    held = repr(strays.iloc[0][:40]) if len(strays) else f"the type {column.dtype}"
    return f"{column.name!r} holds {held}"
