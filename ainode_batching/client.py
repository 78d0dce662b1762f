"""Forecasts a whole fleet from a DataFrame. docs/user-guide/fleet-reference.md is the manual."""

from __future__ import annotations

import contextlib
import ssl
from collections.abc import Hashable, Iterable, Mapping
from datetime import date, timedelta
from os import PathLike

import pandas as pd
from tqdm import tqdm

from iotdb.ainode.core.inference.api import InvalidRequest
from iotdb.ainode.core.inference.wire.frame import Arguments

from ._client import arguments
from ._client.columns import choose_columns
from ._client.error import FleetError
from ._client.link import Link, Route
from ._client.pacing import Pacer
from ._client.table import Table
from ._client.timeline import read_times

__all__ = ["FleetError", "fleet_forecast"]

_BAR_AFTER_S = 2


def fleet_forecast(
    frame: pd.DataFrame,
    address: str = "127.0.0.1:10810",
    *,
    model_id: str,
    keys: str | Iterable[Hashable] | None = None,
    targets: str | Iterable[Hashable] | None = None,
    covariates: str | Iterable[Hashable] | None = None,
    output_length: int = 96,
    quantiles: str | float | Iterable[float] | None = None,
    output_interval: str | timedelta | int | None = None,
    output_start_time: str | date | int | None = None,
    backtest: int = 0,
    timecol: Hashable | None = None,
    model_options: str | Mapping[str, object] | None = None,
    time_unit: str = "ms",
    tls: str | PathLike[str] | ssl.SSLContext | None = None,
    progress: bool = True,
) -> pd.DataFrame:
    """Forecast every series in `frame`, whose rows may be in any order.

    Args:
        address: The node's RPC port, as host:port.
        keys: The columns that tell series apart. With none, the frame is one series.
        targets: The columns to forecast. By default, every other numeric column.
        covariates: Numeric or boolean columns. Rows after the last target value are their future.
        output_length: Steps to forecast.
        quantiles: Levels between 0 and 1. For the target kw, 0.1 adds the column kw_p10.
        output_interval: The step, such as '1h' or '1mo'. By default, each series' usual one.
        output_start_time: The first time to forecast. By default, the step after the last value.
        backtest: Forecast the last N windows of `output_length` instead of the future.
        timecol: By default the column `time`, or else an index of datetimes.
        model_options: As in FORECAST, or as a dict.
        time_unit: Of a time column of whole numbers: s, ms, us or ns.
        tls: The node's certificate file, or an SSLContext.
        progress: Whether a job that runs for over two seconds shows a bar.

    Returns:
        The keys, the time, each target with its quantiles, and `status`, ordered by keys and time.
        A series that fails is one row, with the reason in `status`; every other row has 'ok'.

    Raises:
        FleetError: An argument is wrong, or the node cannot be reached or refuses the call.
    """
    route = Route(
        *arguments.host_and_port(address),
        arguments.tls_context(tls),
        str(model_id).strip(),
        arguments.whole_number("output_length", output_length),
        arguments.options(model_options),
    )
    frame, columns = choose_columns(frame, keys, timecol, targets, covariates)
    timeline, times = read_times(frame[columns.time], time_unit)
    try:
        given = Arguments(
            len(columns.targets),
            len(columns.covariates),
            arguments.quantile_levels(quantiles),
            arguments.whole_number("backtest", backtest),
            timeline.ticks_per_second,
            *timeline.interval(output_interval),
            timeline.start(output_start_time),
            timeline.zone,
        )
    except InvalidRequest as error:
        raise FleetError(str(error)) from None
    table = Table(frame, columns, times, given)

    replies = []
    with contextlib.ExitStack() as stack:

        def connect() -> Link:
            return stack.enter_context(contextlib.closing(Link(route)))

        total = len(table.offsets) - 1
        bar = tqdm(total=total, unit=" series", delay=_BAR_AFTER_S, disable=not progress)
        stack.enter_context(bar)
        for series, forecasts in Pacer(table, given, route.horizon).run(connect):
            replies.append((series, forecasts))
            bar.update(len(series))
    return table.result(replies, timeline)
