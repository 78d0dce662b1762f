"""Arguments, as people type them."""

from __future__ import annotations

import re
import ssl
import warnings
from collections.abc import Iterable, Mapping
from decimal import Decimal
from os import PathLike
from typing import Any

import numpy as np
import pandas as pd

from .error import FleetError

_DEFAULT_PORT = 10810
_MONTHS_IN = {"mo|months?|MS": 1, "[qQ]S?|quarters?": 3, "[yY]S?|years?": 12}
_MONTHS_IN_OFFSET = {pd.offsets.MonthBegin: 1, pd.offsets.QuarterBegin: 3, pd.offsets.YearBegin: 12}


def whole_number(name: str, value: Any) -> int:
    try:
        if not isinstance(value, bool) and 0 <= int(value) == float(value) < 2**31:
            return int(value)
    except (TypeError, ValueError, OverflowError):
        pass
    raise FleetError(f"{name} must be a whole number from 0 to {2**31 - 1}, not {value!r}.")


def listed(value: Any) -> list[Any]:
    """A list, one item, or text with commas."""
    if value is None:
        return []
    if isinstance(value, str):
        return [word.strip() for word in value.split(",") if word.strip()]
    return list(value) if isinstance(value, Iterable) else [value]


def quantile_levels(value: Any) -> tuple[float, ...]:
    words = re.findall(r"[^\s,;\[\]()]+", value) if isinstance(value, str) else listed(value)
    try:
        # Through text, so that a float32 0.1 is 0.1.
        return tuple(sorted(float(str(word)) for word in words))
    except ValueError:
        raise FleetError(f"quantiles must be numbers, such as [0.1, 0.9], not {value!r}.") from None


def quantile_suffix(level: float) -> str:
    return f"_p{(Decimal(repr(level)) * 100).normalize():f}".replace(".", "_")


def options(value: Any) -> dict[str, str]:
    if isinstance(value, Mapping):
        return {str(name): ";".join(map(str, _items(each))) for name, each in value.items()}
    pairs = [str(word).partition("=") for word in listed(value)]
    if not all(name and equals for name, equals, _ in pairs):
        raise FleetError(f"model_options must be a dict or 'name=value,...', not {value!r}.")
    return {name.strip(): text.strip() for name, _, text in pairs}


def _items(value: Any) -> list[Any]:
    return [value] if isinstance(value, str) or value is None else listed(value)


def calendar_months(interval: Any) -> int | None:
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


def duration_ns(interval: Any) -> int:
    advice = (
        f"output_interval must be a duration such as '15min', '1h', '1d' or '1w', "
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


def host_and_port(address: str) -> tuple[str, int]:
    found = re.fullmatch(r"(?:\[(.+)\]|([^:/\s]+))(?::([0-9]{1,5}))?", str(address).strip())
    if not found or int(found[3] or 0) > 65535:
        raise FleetError(f"address must be the node's host:port, not {address!r}.")
    return found[1] or found[2], int(found[3] or _DEFAULT_PORT)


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
