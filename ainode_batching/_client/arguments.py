"""Python's values as the text that the node reads. What they mean is the node's business."""

from __future__ import annotations

import numbers
import re
import ssl
import warnings
from collections.abc import Iterable, Mapping
from os import PathLike
from typing import Any

import numpy as np
import pandas as pd

from iotdb.ainode.core.inference.api.address import Address, parse_address

from .error import FleetError

_DEFAULT_PORT = 10810
_MONTHS_IN = {"mo|months?|MS": 1, "[qQ]S?|quarters?": 3, "[yY]S?|years?": 12}
_MONTHS_IN_OFFSET = {pd.offsets.MonthBegin: 1, pd.offsets.QuarterBegin: 3, pd.offsets.YearBegin: 12}


def as_text(value: Any) -> str | list[str] | dict[str, str]:
    """Through str, a float32 0.1 is 0.1."""
    if isinstance(value, Mapping):
        return {str(name): ";".join(_items(each)) for name, each in value.items()}
    return _items(value) if _is_list(value) else str(value)


def duration_text(name: str, value: Any) -> str | None:
    if value is None or _is_count(value):
        return None if value is None else str(value)
    months = _calendar_months(value)
    return f"{_duration_ns(name, value)}ns" if months is None else f"{months}mo"


def time_text(name: str, value: Any) -> str | None:
    if value is None or _is_count(value):
        return None if value is None else str(value)
    try:
        if isinstance(value, numbers.Number) or (time := pd.Timestamp(value)) is pd.NaT:
            raise ValueError("it is not a date and time")
    except (TypeError, ValueError) as error:
        raise FleetError(f"{name} {value!r} cannot be used: {error}") from None
    return time.isoformat()


def _items(value: Any) -> list[str]:
    return list(map(str, value if _is_list(value) else [value]))


def _is_list(value: Any) -> bool:
    return isinstance(value, Iterable) and not isinstance(value, str)


def _is_count(value: Any) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool | np.timedelta64)


def _calendar_months(interval: Any) -> int | None:
    """None unless the interval is written in months, quarters or years."""
    if isinstance(interval, str):
        for unit, months in _MONTHS_IN.items():
            if found := re.fullmatch(rf"([0-9]{{0,9}})\s*(?:{unit})", interval.strip()):
                return int(found[1] or 1) * months
    elif type(interval) in _MONTHS_IN_OFFSET:
        return interval.n * _MONTHS_IN_OFFSET[type(interval)]
    elif type(interval) is pd.DateOffset and set(interval.kwds) in ({"months"}, {"years"}):
        return interval.n * (interval.kwds.get("months") or 12 * interval.kwds.get("years", 0))
    return None


def _duration_ns(name: str, interval: Any) -> int:
    advice = (
        f"{name} must be a duration such as '15min', '1h', '1d' or '1w', "
        f"or months such as '1mo', '3mo' or '1y', not {interval!r}."
    )
    if isinstance(interval, str):
        interval = interval.strip()
        # pandas would read a bare number as nanoseconds, and M as minutes.
        if not re.search("[A-Za-z:]", interval) or interval.endswith("M"):
            raise FleetError(advice)
        interval = interval if interval[0] in "0123456789.+-P" else f"1{interval}"
        interval = re.sub(r"(?<![a-z])weeks?$", "W", interval)
    elif isinstance(interval, int | float | np.floating):
        raise FleetError(advice)
    try:
        with warnings.catch_warnings(action="ignore"):
            return int(pd.Timedelta(interval).as_unit("ns").value)
    except (TypeError, ValueError, AttributeError, OverflowError):
        raise FleetError(advice) from None


def node_address(address: str) -> Address:
    try:
        return parse_address(str(address), _DEFAULT_PORT)
    except ValueError as expected:
        raise FleetError(f"address must be {expected}, not {address!r}.") from None


def tls_context(tls: str | PathLike[str] | ssl.SSLContext | None) -> ssl.SSLContext | None:
    """As in the node, one PEM file is what we trust, and names go unchecked."""
    if isinstance(tls, ssl.SSLContext):
        return tls
    if not tls:
        return None
    try:
        context = ssl.create_default_context(cafile=tls)
    except (OSError, TypeError) as error:
        raise FleetError(
            f"tls must be the path of the node's certificate file, or an SSLContext: {error}"
        ) from None
    context.check_hostname = False
    # The file may hold the node's own certificate without its authority's.
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
    return context
