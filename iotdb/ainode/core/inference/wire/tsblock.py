"""IoTDB's TsBlock: big-endian columns, with NULL bitmaps and run-length encoding."""

from __future__ import annotations

import functools
import struct
from typing import Any

import numpy as np
import numpy.typing as npt

from ..api import InvalidRequest, Series
from ..api.limits import MAX_POINTS, MAX_TARGETS, MAX_VALUES
from ..api.ragged import Counts

_BOOLEAN, _INT32, _INT64, _FLOAT, _DOUBLE, _TIMESTAMP = 0, 1, 2, 3, 4, 8
_BITS, _FOUR_BYTES, _EIGHT_BYTES, _RUN = 0, 1, 2, 4
_LAYOUTS = {
    _BOOLEAN: (_BITS, "u1"),
    _INT32: (_FOUR_BYTES, ">i4"),
    _INT64: (_EIGHT_BYTES, ">i8"),
    _FLOAT: (_FOUR_BYTES, ">f4"),
    _DOUBLE: (_EIGHT_BYTES, ">f8"),
    _TIMESTAMP: (_EIGHT_BYTES, ">i8"),
}
_COUNT = struct.Struct(">i")
# One DOUBLE column, and the flag of its times: what IoTDB sends but for a few odd callers.
_USUAL_HEAD = struct.Struct(">5si3s")
_ONE_DOUBLE_COLUMN = _COUNT.pack(1) + bytes([_DOUBLE])
_PLAIN_AND_WHOLE = bytes([_EIGHT_BYTES, _EIGHT_BYTES, 0])
_TIMES, _DOUBLES = np.dtype(">i8"), np.dtype(">f8")


def decode(block: bytes) -> Series:
    """The value columns in time order, with NaN for NULL. Raises InvalidRequest."""
    return in_time_order(*decode_rows(block))[1]


def decode_rows(block: bytes) -> tuple[Counts, Series]:
    """The times and the value columns, in the order that they were sent. Raises InvalidRequest."""
    return _decode_usual(block) or _decode_any(block)


def in_time_order(times: Counts, series: Series) -> tuple[Counts, Series]:
    if not np.count_nonzero(times[1:] < times[:-1]):
        return times, series
    order = np.argsort(times, kind="stable")
    return times[order], series[:, order]


def values_in(block: bytes) -> int:
    """As its header claims. A few bytes can stand for millions of values."""
    try:
        (columns,) = _COUNT.unpack_from(block)
        return columns * _COUNT.unpack_from(block, 4 + columns)[0] if columns > 0 else 0
    except struct.error:
        return 0


def encode(series: Series, times: Counts | None = None) -> bytes:
    """Plain DOUBLE columns, by default at time zero. The DataNode writes a reply's times itself."""
    targets, points = series.shape
    columns: Any = series.astype(_DOUBLES, order="C")
    time_column = bytes(8 * points) if times is None else times.astype(_TIMES).tobytes()
    # Each column opens with a byte that says it has no NULLs.
    return b"\0".join([_header(targets, points), time_column, *columns])


@functools.lru_cache(maxsize=64)
def _header(targets: int, points: int) -> bytes:
    counts = struct.pack(f">i{targets}si", targets, bytes([_DOUBLE] * targets), points)
    return counts + bytes([_EIGHT_BYTES] * (1 + targets))


def _decode_usual(block: bytes) -> tuple[Counts, Series] | None:
    if len(block) <= _USUAL_HEAD.size:
        return None
    columns, points, encodings = _USUAL_HEAD.unpack_from(block)
    flag = _USUAL_HEAD.size + 8 * points
    if (columns, encodings) != (_ONE_DOUBLE_COLUMN, _PLAIN_AND_WHOLE):
        return None
    if not 0 < points <= MAX_POINTS or len(block) != flag + 1 + 8 * points or block[flag]:
        return None
    values = np.ndarray((1, points), _DOUBLES, block, flag + 1).astype(np.float64)
    return np.frombuffer(block, _TIMES, points, _USUAL_HEAD.size).astype(np.int64), values


def _decode_any(block: bytes) -> tuple[Counts, Series]:
    reader = _BlockReader(block)
    targets = reader.count("columns", MAX_TARGETS)
    types = reader.take(targets)
    points = reader.count("rows", MAX_POINTS)
    if targets * points > MAX_VALUES:
        raise InvalidRequest(f"Input has {targets * points} values; the limit is {MAX_VALUES}.")
    for index, data_type in enumerate(types, 1):
        if data_type not in _LAYOUTS:
            raise InvalidRequest(f"Input column {index} is not numeric (data type {data_type}).")
    time_encoding, *encodings = reader.take(targets + 1)
    times = np.zeros(points, np.int64)
    sent_times = reader.column(_INT64, time_encoding, points)
    # With a NULL among them, the rows count as having no times.
    if not np.isnan(sent_times).any():
        times[:] = sent_times
    series = np.empty((targets, points))
    for column, data_type, encoding in zip(series, types, encodings, strict=True):
        with np.errstate(invalid="ignore"):
            column[:] = reader.column(data_type, encoding, points)
    return times, series


class _BlockReader:
    def __init__(self, block: bytes) -> None:
        self._block, self._offset = memoryview(block), 0

    def take(self, size: int) -> memoryview:
        start, self._offset = self._offset, self._offset + size
        if self._offset > len(self._block):
            raise InvalidRequest("Input is not a whole TsBlock: it ends too early.")
        return self._block[start : self._offset]

    def count(self, what: str, limit: int) -> int:
        count = int.from_bytes(self.take(4), "big", signed=True)
        if not 0 <= count <= limit:
            raise InvalidRequest(f"Input has {count} {what}; the limit is {limit}.")
        return count

    def column(self, data_type: int, encoding: int, points: int) -> npt.NDArray[Any]:
        """`points` values, or the one value that stands for all of them."""
        if encoding == _RUN:
            encoding, points = self.take(1)[0], 1
        plain, layout = _LAYOUTS[data_type]
        if encoding != plain:
            raise InvalidRequest(
                f"Input has the unsupported encoding {encoding} for data type {data_type}."
            )
        nulls = self._bits(points) == 1 if self.take(1)[0] else None
        if data_type == _BOOLEAN:
            return np.where(False if nulls is None else nulls, np.nan, self._bits(points))
        stored = points if nulls is None else points - int(nulls.sum())
        values = np.frombuffer(self.take(stored * int(layout[-1])), layout)
        if nulls is None:
            return values
        spread = np.full(points, np.nan)
        spread[~nulls] = values
        return spread

    def _bits(self, count: int) -> Series:
        packed = np.frombuffer(self.take(-(-count // 8)), np.uint8)
        return np.unpackbits(packed, count=count).astype(np.float64)
