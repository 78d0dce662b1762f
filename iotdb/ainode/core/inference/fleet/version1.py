"""Turns version 1 of the frame, which released pipes send, into today's, and the reply back."""

from __future__ import annotations

import functools
import struct
from collections.abc import Callable

import numpy as np

from ..api import InvalidRequest
from ..wire.frame import MAGIC, NULL, Frame, FrameReader, stored
from ..wire.structs import ForecastRequest
from . import limits
from .request.function import OK

_REQUEST = struct.Struct("<4s7I3q2I")
_REPLY = struct.Struct("<4s5I")
_UNITS = {10**3: "ms", 10**6: "us", 10**9: "ns"}


def decode(request: ForecastRequest) -> tuple[Frame, Callable[[Frame], bytes]]:
    """The request, and what encodes its reply. Raises InvalidRequest."""
    reader = FrameReader(request.block)
    _, _, series, rows, targets, covariates, quantiles, backtest, *rest = reader.fields(_REQUEST)
    ticks_per_second, ticks, start_time, months, zone_bytes = rest
    limits.check(targets + covariates, limits.MAX_COLUMNS, "targets and covariates")
    limits.check(quantiles, limits.MAX_QUANTILES, "quantiles")
    if ticks_per_second not in _UNITS:
        raise InvalidRequest(
            f"Times must be in ms, us or ns, not in {ticks_per_second} ticks a second."
        )
    if ticks and months:
        raise InvalidRequest("output_interval is either whole months or a duration, not both.")
    (levels,) = reader.columns("<f8", 1, quantiles)
    times, values = (
        reader.columns("<i8", 1, rows),
        reader.columns("<f8", targets + covariates, rows),
    )
    offsets, names = reader.offsets(series, rows), [f"column{n}" for n in range(len(values))]
    head = {
        "function": "fleet_forecast",
        "arguments": {
            "model_id": request.model_id,
            "targets": names[:targets],
            "covariates": names[targets:],
            "output_length": str(request.horizon),
            "quantiles": list(map(repr, levels.tolist())),
            "output_interval": f"{months}mo" if months else str(ticks),
            "output_start_time": "" if start_time == NULL else str(start_time),
            "backtest": str(backtest),
            "model_options": request.options or {},
        },
        "columns": [("time", "TIMESTAMP"), *((name, "DOUBLE") for name in names)],
        "times": {"unit": _UNITS[ticks_per_second], "zone": reader.last_text(zone_bytes)},
    }
    # Today's reply has the quantiles in rising order, and version 1's as they were asked.
    own = [0, *(1 + levels.argsort().argsort()), *[1 + quantiles] * (backtest > 0)]
    order = [len(own) * target + column for target in range(targets) for column in own]
    return Frame(offsets, times, values, (), head), functools.partial(_encode, order)


def _encode(order: list[int], reply: Frame) -> bytes:
    """A series that failed has no row here, but the number of its message."""
    (texts,), numbers = reply.texts, dict[str | None, int]({OK: 0})
    runs = np.array([numbers.setdefault(text, len(numbers)) for text in texts.values()], np.int64)
    statuses = runs[np.cumsum(texts.counts).searchsorted(reply.offsets[:-1], "right")]
    times, values, counts = reply.integers, reply.doubles[order], np.diff(reply.offsets)
    if statuses.any():
        kept = np.repeat(statuses == 0, counts)
        times, values, counts = times[:, kept], values[:, kept], counts * (statuses == 0)
    messages = [str(text).encode() for text in numbers][1:]
    return b"".join(
        [
            _REPLY.pack(MAGIC, 1, reply.series, counts.sum(), len(values), len(messages)),
            stored(times, "<i8"),
            stored(values, "<f8"),
            stored([counts, statuses], "<i4"),
            *(struct.pack("<I", len(text)) + text for text in messages),
        ]
    )
