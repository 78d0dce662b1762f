"""Forecasts a whole fleet from a DataFrame. docs/user-guide/fleet-reference.md is the manual."""

from __future__ import annotations

import ssl
from collections.abc import Hashable, Iterable, Mapping
from datetime import date, timedelta
from os import PathLike

import pandas as pd

from ._client.arguments import duration_text, time_text
from ._client.call import call_function
from ._client.error import FleetError

__all__ = ["FleetError", "fleet_forecast"]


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
    arguments = {
        "model_id": str(model_id),
        "targets": targets,
        "covariates": covariates,
        "output_length": output_length,
        "quantiles": quantiles,
        "output_interval": duration_text("output_interval", output_interval),
        "output_start_time": time_text("output_start_time", output_start_time),
        "backtest": backtest,
        "timecol": None if timecol is None else [timecol],
        "model_options": model_options,
    }
    return call_function(
        "fleet_forecast", frame, address, keys, arguments, time_unit, tls, progress
    )
