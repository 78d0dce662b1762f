"""Encodes and decodes IoTDB's TsBlock, in which a single statement sends its rows.

A block is big-endian. It holds the number of value columns, their data types, the number of rows,
each column's encoding, and then the columns, with the times first. A column begins with a byte that
says whether a bitmap of NULLs follows, and stores only the values that are not NULL. A run-length
encoded column holds one value for all rows.
"""

from __future__ import annotations

import functools
import struct
from typing import Any

import numpy as np
import numpy.typing as npt

from ..api import InvalidRequest, Series
from ..api.limits import MAX_POINTS, MAX_TARGETS, MAX_VALUES
from ..api.ragged import Counts

# These are IoTDB's numbers for the data types.
_BOOLEAN = 0
_INT32 = 1
_INT64 = 2
_FLOAT = 3
_DOUBLE = 4
_TIMESTAMP = 8
# These are its numbers for the column encodings.
_BITS = 0
_FOUR_BYTES = 1
_EIGHT_BYTES = 2
_RUN_LENGTH = 4
# Each data type has one plain encoding, and a NumPy type for its values.
_LAYOUTS = {
    _BOOLEAN: (_BITS, "u1"),
    _INT32: (_FOUR_BYTES, ">i4"),
    _INT64: (_EIGHT_BYTES, ">i8"),
    _FLOAT: (_FOUR_BYTES, ">f4"),
    _DOUBLE: (_EIGHT_BYTES, ">f8"),
    _TIMESTAMP: (_EIGHT_BYTES, ">i8"),
}
_COUNT = struct.Struct(">i")
# Nearly every block is one DOUBLE column with no NULLs, so that has a fast path. Its head is the
# column count and the type, the row count, and both encodings with the times' NULL flag.
_USUAL_HEAD = struct.Struct(">5si3s")
_ONE_DOUBLE_COLUMN = _COUNT.pack(1) + bytes([_DOUBLE])
_PLAIN_WITHOUT_NULL_TIMES = bytes([_EIGHT_BYTES, _EIGHT_BYTES, 0])
_TIME_DTYPE = np.dtype(">i8")
_DOUBLE_DTYPE = np.dtype(">f8")


def decode(block: bytes) -> Series:
    """Return the value columns in time order, with NaN for NULL. Raises InvalidRequest."""
    return in_time_order(*decode_rows(block))[1]


def decode_rows(block: bytes) -> tuple[Counts, Series]:
    """Return the times and the value columns in the order sent. Raises InvalidRequest."""
    return _decode_one_double_column(block) or _decode_any(block)


def in_time_order(times: Counts, series: Series) -> tuple[Counts, Series]:
    """Return the rows sorted by time. Rows that are in order already are not copied."""
    if not np.count_nonzero(times[1:] < times[:-1]):
        return times, series
    order = np.argsort(times, kind="stable")
    return times[order], series[:, order]


def count_values(block: bytes) -> int:
    """Return how many values the block's header claims, or 0 if it has no header.

    The block's size is no guide, because a run of a few bytes can stand for millions of values.
    """
    try:
        (columns,) = _COUNT.unpack_from(block)
        if columns <= 0:
            return 0
        # The number of rows follows one byte for each column's type.
        (points,) = _COUNT.unpack_from(block, _COUNT.size + columns)
        return columns * points
    except struct.error:
        return 0


def encode(series: Series, times: Counts | None = None) -> bytes:
    """Return a TsBlock of DOUBLE columns.

    Without `times` every row is at time zero, since the DataNode writes a reply's times itself.
    """
    targets, points = series.shape
    columns: Any = series.astype(_DOUBLE_DTYPE, order="C")
    time_column = bytes(8 * points) if times is None else times.astype(_TIME_DTYPE).tobytes()
    # Each column opens with a byte that says it has no NULLs.
    return b"\0".join([_header(targets, points), time_column, *columns])


@functools.lru_cache(maxsize=64)
def _header(targets: int, points: int) -> bytes:
    counts = struct.pack(f">i{targets}si", targets, bytes([_DOUBLE] * targets), points)
    return counts + bytes([_EIGHT_BYTES] * (1 + targets))


def _decode_one_double_column(block: bytes) -> tuple[Counts, Series] | None:
    """Decode a block of one DOUBLE column with no NULLs, or return None for any other."""
    if len(block) <= _USUAL_HEAD.size:
        return None
    columns, points, encodings = _USUAL_HEAD.unpack_from(block)
    null_flag_offset = _USUAL_HEAD.size + 8 * points
    if (columns, encodings) != (_ONE_DOUBLE_COLUMN, _PLAIN_WITHOUT_NULL_TIMES):
        return None
    if not 0 < points <= MAX_POINTS or len(block) != null_flag_offset + 1 + 8 * points:
        return None
    if block[null_flag_offset]:
        # The value column has NULLs.
        return None
    values = np.ndarray((1, points), _DOUBLE_DTYPE, block, null_flag_offset + 1).astype(np.float64)
    return np.frombuffer(block, _TIME_DTYPE, points, _USUAL_HEAD.size).astype(np.int64), values


def _decode_any(block: bytes) -> tuple[Counts, Series]:
    reader = _BlockReader(block)
    targets = reader.count("columns", MAX_TARGETS)
    types = reader.take(targets)
    points = reader.count("rows", MAX_POINTS)
    if targets * points > MAX_VALUES:
        raise InvalidRequest(
            f"Input has {targets * points} values; the limit is {MAX_VALUES}. "
            "Send fewer rows or columns."
        )
    for index, data_type in enumerate(types, 1):
        if data_type not in _LAYOUTS:
            raise InvalidRequest(
                f"Input column {index} is not numeric (data type {data_type}). Cast it to DOUBLE."
            )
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
    """Reads a TsBlock in order. Each method takes the next bytes, or raises InvalidRequest."""

    def __init__(self, block: bytes) -> None:
        self._block = memoryview(block)
        self._offset = 0

    def take(self, size: int) -> memoryview:
        start = self._offset
        self._offset += size
        if self._offset > len(self._block):
            raise InvalidRequest("Input is not a whole TsBlock: it ends too early.")
        return self._block[start : self._offset]

    def count(self, unit: str, limit: int) -> int:
        count = int.from_bytes(self.take(4), "big", signed=True)
        if not 0 <= count <= limit:
            raise InvalidRequest(
                f"Input has {count} {unit}; the limit is {limit}. Send fewer {unit}."
            )
        return count

    def column(self, data_type: int, encoding: int, points: int) -> npt.NDArray[Any]:
        """Return a column's `points` values, or the one value of a run. NULL becomes NaN."""
        if encoding == _RUN_LENGTH:
            encoding = self.take(1)[0]
            points = 1
        plain_encoding, dtype = _LAYOUTS[data_type]
        if encoding != plain_encoding:
            raise InvalidRequest(
                f"Input has the unsupported encoding {encoding} for data type {data_type}."
            )
        has_nulls = self.take(1)[0]
        nulls = self._bits(points) == 1 if has_nulls else None
        if data_type == _BOOLEAN:
            bits = self._bits(points)
            return bits if nulls is None else np.where(nulls, np.nan, bits)
        stored = points if nulls is None else points - int(nulls.sum())
        values = np.frombuffer(self.take(stored * np.dtype(dtype).itemsize), dtype)
        if nulls is None:
            return values
        with_nulls = np.full(points, np.nan)
        with_nulls[~nulls] = values
        return with_nulls

    def _bits(self, count: int) -> Series:
        packed = np.frombuffer(self.take((count + 7) // 8), np.uint8)
        return np.unpackbits(packed, count=count).astype(np.float64)
