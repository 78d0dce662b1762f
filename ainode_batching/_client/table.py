"""A DataFrame as series side by side, and their result as a DataFrame."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pandas as pd

from iotdb.ainode.core.inference.api.errors import printable
from iotdb.ainode.core.inference.api.ragged import Counts, spans, starts_of
from iotdb.ainode.core.inference.wire import frame
from iotdb.ainode.core.inference.wire.frame import NULL, Frame, Texts

from .columns import as_doubles
from .grouping import Groups, rising_order
from .key_checks import check_keys
from .timeline import Timeline

# Of a series that has been given up, the node needs only a sample.
_SAMPLE_ROWS = 64


class TooLarge(Exception):
    """For one frame. The message is a lone series' status."""


class Table:
    """The columns that the node's layout asks for. Series are in the order of keys, NULL last."""

    def __init__(
        self,
        columns: list[pd.Series],
        groups: Groups,
        head: Any,
        layout: Any,
        time_unit: str | None,
    ) -> None:
        self.layout, self._labels = layout, {str(column.name): column.name for column in columns}
        self._timeline = Timeline(columns[layout["time"]], time_unit)
        self._head = head | {"times": self._timeline.described}
        self._doubles = as_doubles([columns[n] for n in layout["doubles"]], layout["null_texts"])
        self._texts = [_Coded(columns[n]) for n in layout["texts"]]
        keys = [columns[n] for n in layout["keys"]]
        self._groups = groups
        self._keys = {key.name: key.array.take(self._groups.first_rows()) for key in keys}
        self.offsets = self._groups.offsets()
        self.series = len(self.offsets) - 1
        key_findings = check_keys(self._keys, groups, self._timeline.ticks)
        self._bad_keys = key_findings.statuses
        self.doubts = [*self._timeline.warnings, *key_findings.warnings]

    def block(self, series: range, abandoned_for: str | None) -> bytes:
        """With each series' rows in order of time, which the node reads fastest."""
        offsets = self.offsets[series.start : series.stop + 1] - self.offsets[series.start]
        rows, head = self._groups.rows(series), self._head
        times = self._timeline.ticks[rows]
        falls = np.flatnonzero(times[1:] < times[:-1]) + 1
        if abandoned_for or len(falls) > len(series) or not np.isin(falls, offsets).all():
            rows = np.r_[rows][_by_time(times, np.diff(offsets))]
        if abandoned_for:
            rows = np.r_[rows][-min(_SAMPLE_ROWS, self.layout["most_rows"]) :]
            offsets, head = np.array([0, len(rows)]), head | {"abandoned": {0: abandoned_for}}
        elif self._bad_keys and (failed := self._bad_keys.keys() & series):
            abandoned = {number - series.start: self._bad_keys[number] for number in failed}
            head = head | {"abandoned": abandoned}
        _check_size(offsets[-1], self.layout["most_rows"], "rows")
        columns = [column[rows] for column in self._doubles]
        doubles = columns[0][None] if len(columns) == 1 else np.array(columns)
        texts = [column.runs(rows) for column in self._texts]
        block = frame.encode(Frame(offsets, self._timeline.ticks[rows][None], doubles, texts, head))
        _check_size(len(block), self.layout["most_bytes"], "bytes")
        return block

    def about(self, series: int, text: str) -> str:
        keys = ", ".join(f"{name}={values[series]}" for name, values in self._keys.items())
        return f"The series {printable(keys)}: {text}" if keys else text

    def result(self, parts: Sequence[Frame]) -> pd.DataFrame:
        """The replies, which cover every series in order."""
        counts = np.concatenate([np.diff(part.offsets) for part in parts])
        integers = iter(np.concatenate([part.integers for part in parts], axis=1))
        doubles = iter(np.concatenate([part.doubles for part in parts], axis=1))
        texts = zip(*(part.texts for part in parts), strict=True)
        readers: dict[str, Callable[[], Any]] = {
            "timestamp": lambda: self._timeline.column(next(integers)),
            "integer": lambda: _nullable(next(integers)),
            "boolean": lambda: _nullable(next(integers)).astype("boolean"),
            "double": lambda: next(doubles),
            "text": lambda: _text_column(next(texts)),
        }
        result = {name: _repeated(keys, counts) for name, keys in self._keys.items()}
        for name, kind in self.layout["outputs"]:
            result[self._labels.get(name, name)] = readers[kind]()
        return pd.DataFrame(result, copy=False)


def _check_size(count: int, limit: int, what: str) -> None:
    if count > limit:
        raise TooLarge(
            f"The series has {count:,} {what}; with these columns the limit is {limit:,}."
        )


class _Coded:
    """A column as text, with each distinct value encoded once."""

    def __init__(self, column: pd.Series) -> None:
        try:
            self._codes, distinct = pd.factorize(column)
        except TypeError:
            self._codes, distinct = pd.factorize(column.map(str, na_action="ignore"))
        # NULL has the code -1.
        texts = Texts.from_runs([*map(str, distinct), None], [])
        self._sizes, self._data = texts.sizes, np.frombuffer(texts.data, np.uint8)
        self._starts = starts_of(texts.sizes.clip(0))

    def runs(self, rows: Counts | slice) -> Texts:
        codes = self._codes[rows]
        firsts = np.flatnonzero(np.diff(codes, prepend=-2))
        sizes = self._sizes[codes[firsts]]
        data = self._data[spans(self._starts[codes[firsts]], sizes.clip(0))]
        return Texts(np.diff(firsts, append=len(codes)), sizes, data.data)


def _nullable(integers: Counts) -> Any:
    return pd.arrays.IntegerArray(integers, integers == NULL)


def _text_column(parts: Sequence[Texts]) -> pd.Series:
    values = np.array([text for part in parts for text in part.values()], object)
    # pandas 3 has a type for text, which it cannot infer from no values.
    typed = pd.Series(values, dtype=pd.Series([""]).dtype)
    return _repeated(typed.array, np.concatenate([part.counts for part in parts]))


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
