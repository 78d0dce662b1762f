"""The fleet call's request and reply as bytes. docs/fleet-format.md is the specification."""

from __future__ import annotations

import struct
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..api import InvalidRequest, Series
from ..api.ragged import Counts
from ..fleet import limits

MAGIC = b"\xffFLT"
VERSION = 1

_REQUEST = struct.Struct("<4s7I3q2I")
_REPLY = struct.Struct("<4s5I")
_COUNT = struct.Struct("<I")
_NO_START = -(2**63)
_PRECISIONS = (10**3, 10**6, 10**9)
_LONGEST_ZONE_BYTES = 128


@dataclass(frozen=True)
class Arguments:
    """What holds for every series. Raises InvalidRequest."""

    targets: int = 1
    covariates: int = 0
    quantiles: tuple[float, ...] = ()
    backtest: int = 0
    ticks_per_second: int = 1000
    interval_ticks: int = 0
    interval_months: int = 0
    start_time: int | None = None
    zone: str = ""

    def __post_init__(self) -> None:
        if self.targets < 1:
            raise InvalidRequest("A fleet call needs at least one target.")
        _within(self.columns, limits.MAX_COLUMNS, "targets and covariates")
        _within(len(self.quantiles), limits.MAX_QUANTILES, "quantiles")
        _within(self.backtest, limits.MAX_BACKTEST, "backtest windows")
        for index, level in enumerate(self.quantiles):
            if not 0 < level < 1:
                raise InvalidRequest(
                    f"Quantiles must lie between 0 and 1, as 0.1 and 0.9 do, but one is {level:g}."
                )
            if level in self.quantiles[:index]:
                raise InvalidRequest(f"The quantile {level:g} is given twice.")
        if self.ticks_per_second not in _PRECISIONS:
            raise InvalidRequest(
                f"Times must be in ms, us or ns, not in {self.ticks_per_second} ticks a second."
            )
        if self.interval_ticks and self.interval_months:
            raise InvalidRequest("output_interval is either whole months or a duration, not both.")
        month = 31 * 86_400 * self.ticks_per_second
        if not 0 <= self.interval_ticks + self.interval_months * month <= limits.MAX_STEP:
            raise InvalidRequest(
                f"output_interval must be positive, and at most {limits.MAX_STEP:.0e} ticks."
            )
        if abs(self.start_time or 0) > limits.MAX_TIME:
            raise InvalidRequest(
                f"output_start_time must lie within ±{limits.MAX_TIME:.0e} ticks of 1970."
            )

    @property
    def columns(self) -> int:
        return self.targets + self.covariates

    @property
    def windows(self) -> int:
        """Forecasts for each series."""
        return self.backtest or 1

    @property
    def columns_per_target(self) -> int:
        """In the reply: the point forecast, the quantiles, and a backtest's actual."""
        return 1 + len(self.quantiles) + (self.backtest > 0)

    def reply_values(self, horizon: int) -> int:
        """For each series."""
        return self.targets * self.columns_per_target * self.windows * horizon


@dataclass(frozen=True)
class Fleet:
    """Series side by side: series `n` has the rows from `offsets[n]` up to `offsets[n + 1]`."""

    arguments: Arguments
    times: Counts
    values: Series
    """[targets + covariates, rows], with NaN for NULL."""
    offsets: Counts

    @property
    def series(self) -> int:
        return len(self.offsets) - 1


@dataclass(frozen=True)
class Forecasts:
    """Series side by side. One that failed has no rows, and its reason in `failures`."""

    times: Counts
    origins: Counts | None
    values: Series
    """[columns, rows]"""
    row_counts: Counts
    failures: dict[int, str]


def is_fleet(block: bytes) -> bool:
    return block.startswith(MAGIC)


def encode_request(fleet: Fleet) -> bytes:
    given, zone = fleet.arguments, fleet.arguments.zone.encode()
    header = _REQUEST.pack(
        MAGIC,
        VERSION,
        fleet.series,
        len(fleet.times),
        given.targets,
        given.covariates,
        len(given.quantiles),
        given.backtest,
        given.ticks_per_second,
        given.interval_ticks,
        _NO_START if given.start_time is None else given.start_time,
        given.interval_months,
        len(zone),
    )
    arrays = [
        _stored(given.quantiles, "<f8"),
        _stored(fleet.times, "<i8"),
        _stored(fleet.values, "<f8"),
        _stored(fleet.offsets, "<i4"),
    ]
    return b"".join([header, *arrays, zone])


def decode_request(block: bytes) -> Fleet:
    """The arrays are read-only views of the block. Raises InvalidRequest."""
    reader = _Reader(block)
    series, rows, targets, covariates, quantiles, backtest, *rest = reader.header(_REQUEST)
    ticks_per_second, interval_ticks, start_time, interval_months, zone_bytes = rest
    columns = targets + covariates
    _within(series, limits.MAX_SERIES, "series in one frame")
    _within(rows, limits.MAX_ROWS, "rows in one frame")
    _within(rows * columns, limits.MAX_INPUT_VALUES, "input values in one frame")
    _within(quantiles, limits.MAX_QUANTILES, "quantiles")
    _within(zone_bytes, _LONGEST_ZONE_BYTES, "bytes in its time zone's name")
    levels = reader.array("<f8", quantiles)
    times = reader.array("<i8", rows)
    values = reader.array("<f8", columns * rows).reshape(columns, rows)
    offsets = reader.array("<i4", series + 1).astype(np.int64)
    zone = reader.text(zone_bytes)
    reader.finish()
    if offsets[0] != 0 or offsets[-1] != rows or (offsets[1:] < offsets[:-1]).any():
        raise _damaged("its offsets do not rise from 0 to the number of rows")
    arguments = Arguments(
        targets,
        covariates,
        tuple(levels.tolist()),
        backtest,
        ticks_per_second,
        interval_ticks,
        interval_months,
        None if start_time == _NO_START else start_time,
        zone,
    )
    return Fleet(arguments, times, values, offsets)


def encode_reply(forecasts: Forecasts) -> bytes:
    numbers: dict[str, int] = {}
    statuses = np.zeros(len(forecasts.row_counts), "<i4")
    for series, reason in forecasts.failures.items():
        statuses[series] = numbers.setdefault(reason, len(numbers) + 1)
    columns, rows = forecasts.values.shape
    header = _REPLY.pack(MAGIC, VERSION, len(statuses), rows, columns, len(numbers))
    arrays = [
        _stored(forecasts.times, "<i8"),
        _stored(() if forecasts.origins is None else forecasts.origins, "<i8"),
        _stored(forecasts.values, "<f8"),
        _stored(forecasts.row_counts, "<i4"),
        statuses.data,
    ]
    messages = (reason.encode(errors="replace") for reason in numbers)
    return b"".join([header, *arrays, *(_COUNT.pack(len(text)) + text for text in messages)])


def decode_reply(block: bytes, with_origins: bool) -> Forecasts:
    """Raises InvalidRequest."""
    reader = _Reader(block)
    series, rows, columns, message_count = reader.header(_REPLY)
    times = reader.array("<i8", rows)
    origins = reader.array("<i8", rows) if with_origins else None
    values = reader.array("<f8", columns * rows).reshape(columns, rows)
    row_counts = reader.array("<i4", series).astype(np.int64)
    statuses = reader.array("<i4", series)
    messages = [reader.text(reader.count()) for _ in range(message_count)]
    reader.finish()
    if (row_counts < 0).any() or row_counts.sum() != rows:
        raise _damaged("its row counts do not add up")
    if ((statuses < 0) | (statuses > message_count)).any() or row_counts[statuses > 0].any():
        raise _damaged("its statuses do not match its messages and rows")
    failures = {int(index): messages[statuses[index] - 1] for index in np.flatnonzero(statuses)}
    return Forecasts(times, origins, values, row_counts, failures)


def _stored(values: Any, layout: str) -> memoryview:
    return np.ascontiguousarray(values, layout).ravel().data


def _within(count: int, limit: int, what: str) -> None:
    if not 0 <= count <= limit:
        raise InvalidRequest(f"The fleet call has {count:,} {what}; the limit is {limit:,}.")


def _damaged(how: str) -> InvalidRequest:
    return InvalidRequest(f"The fleet frame is damaged: {how}.")


class _Reader:
    def __init__(self, block: bytes) -> None:
        self._block, self._offset = memoryview(block), 0

    def header(self, layout: struct.Struct) -> tuple[int, ...]:
        """The fields after the version, which is read first: another may have another header."""
        if self._take(len(MAGIC)) != MAGIC:
            raise _damaged("it does not begin as one")
        if (version := self.count()) != VERSION:
            raise InvalidRequest(
                f"The fleet frame has version {version}, but this side reads version {VERSION}. "
                "Use one release of ainode-batching on both sides, and run "
                "`ainode-batching install-sql` again."
            )
        self._offset = 0
        return layout.unpack(self._take(layout.size))[2:]

    def count(self) -> int:
        return _COUNT.unpack(self._take(_COUNT.size))[0]

    def array(self, layout: str, length: int) -> NDArray[Any]:
        return np.frombuffer(self._take(length * int(layout[-1])), layout)

    def text(self, size: int) -> str:
        return str(self._take(size), "utf-8", "replace")

    def finish(self) -> None:
        if extra := len(self._block) - self._offset:
            raise _damaged(f"{extra:,} bytes follow its end")

    def _take(self, size: int) -> memoryview:
        start, self._offset = self._offset, self._offset + size
        if self._offset > len(self._block):
            raise _damaged("it ends too early")
        return self._block[start : self._offset]
