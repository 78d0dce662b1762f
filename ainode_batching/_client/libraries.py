"""Polars and Arrow tables as pandas, and a result as the kind that came in."""

from __future__ import annotations

import sys
from typing import Any

import pandas as pd

from .error import FleetError


def to_pandas(data: Any) -> pd.DataFrame:
    if isinstance(data, pd.DataFrame):
        return data
    if not (_is(data, "polars", "DataFrame") or _is(data, "pyarrow", "Table")):
        kind = f"{type(data).__module__.partition('.')[0]}.{type(data).__name__}"
        raise FleetError(
            "The data must be a DataFrame of pandas or Polars, or an Arrow Table, "
            f"not {kind.removeprefix('builtins.')}."
        )
    try:
        table = data.to_arrow() if _is(data, "polars", "DataFrame") else data
    except ImportError:
        raise FleetError("A Polars frame needs pyarrow: pip install pyarrow") from None
    return table.to_pandas(date_as_object=False, integer_object_nulls=True, ignore_metadata=True)


def like(data: Any, result: pd.DataFrame, keys: int) -> Any:
    """The keys get their types back, and so do dates, unless that would lose the hour."""
    if isinstance(data, pd.DataFrame):
        return result
    arrow, polars = sys.modules["pyarrow"], _is(data, "polars", "DataFrame")
    schema = (data.head(0).to_arrow() if polars else data).schema
    table = arrow.Table.from_pandas(result, preserve_index=False).replace_schema_metadata()
    for number, name in enumerate(table.column_names):
        kind = schema.field(name).type if name in schema.names else None
        dates = kind is not None and arrow.types.is_date(kind)
        if number < keys or (dates and result[name].dt.normalize().equals(result[name])):
            table = table.set_column(number, name, table[name].cast(kind))
    if not polars:
        return table
    own = {name: data.schema[name] for name in table.column_names[:keys]}
    return sys.modules["polars"].from_arrow(table).cast(own)


def _is(data: Any, library: str, name: str) -> bool:
    """Whoever has such a table has imported its library."""
    return isinstance(data, getattr(sys.modules.get(library), name, ()))
