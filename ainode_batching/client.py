"""Forecast many series in a DataFrame, score models on them, or find their anomalies.

    from ainode_batching.client import fleet_forecast

    result = fleet_forecast(readings, model_id="my_model", keys="meter", horizon="1d")

These functions talk to the node directly, so they need no IoTDB session, and IoTDB's query timeout
does not apply. They take the same arguments as the SQL functions of the same names.
"""

from __future__ import annotations

import ssl
from collections.abc import Hashable, Iterable, Mapping
from datetime import date, timedelta
from os import PathLike
from typing import Any, TypeVar

from ._client.arguments import as_text, duration_text, time_text
from ._client.call import call_function
from ._client.error import FleetError, FleetWarning
from ._client.picture import plot

__all__ = ["FleetError", "FleetWarning", "fleet_detect", "fleet_evaluate", "fleet_forecast", "plot"]

_Table = TypeVar("_Table")

# The client handles these arguments itself. It sends all others to the node as text.
_CLIENT_ARGUMENTS = "address", "keys", "time_unit", "tls", "progress", "covariate_data"
_DURATION_ARGUMENTS = {"horizon", "output_interval", "align_to", "max_staleness"}
_TIME_ARGUMENTS = {"output_start_time", "since"}


def fleet_forecast(
    frame: _Table,
    address: str = "127.0.0.1:10810",
    *,
    model_id: str | Iterable[str],
    keys: str | Iterable[Hashable] | None = None,
    targets: str | Iterable[Hashable] | None = None,
    covariates: str | Iterable[Hashable] | None = None,
    horizon: str | timedelta | int | None = None,
    output_length: int | None = None,
    quantiles: str | float | Iterable[float] | None = None,
    output_interval: str | timedelta | int | None = None,
    output_start_time: str | date | int | None = None,
    backtest: int = 0,
    timecol: Hashable | None = None,
    model_options: str | Mapping[str, object] | None = None,
    aggregate: str | None = None,
    fill: str | None = None,
    counter: bool = False,
    null_values: str | float | Iterable[str | float] | None = None,
    bounds: str | tuple[float | None, float | None] | None = None,
    point: str = "median",
    calendar: str = "auto",
    context_length: int | None = None,
    known_covariates: str | Iterable[Hashable] | None = None,
    covariate_data: Any = None,
    holidays: str | Iterable[str | date] | None = None,
    align_to: str | timedelta | int | None = None,
    max_staleness: str | timedelta | int | None = None,
    on_error: str = "row",
    details: bool = False,
    time_unit: str | None = None,
    tls: str | PathLike[str] | ssl.SSLContext | None = None,
    progress: bool = True,
) -> _Table:
    """Forecast every series in `frame`.

    Columns are named by a list, or by text such as 'site, meter'. Named levels of the index count
    as columns. A duration is a timedelta, or text such as '15min', '1h', '1d', '1w', '3mo' or '1y'.
    If the time column holds whole numbers, a duration or a time may also be a number in its unit.

    The call waits for up to ten minutes while the node is overloaded or downloads the model, and
    for two while it restarts. Ctrl-C makes the node drop the work.

    Args:
        frame: A pandas or Polars DataFrame, or an Arrow Table, with its rows in any order.
            Polars needs pyarrow.
        address: The node's RPC port, as host:port.
        model_id: A model or 'seasonal_naive', with any options in parentheses, as in
            'my_model(name=value)'. Several models, as a list or as 'a; b', are blended. Each is
            weighted by how well it forecast the series' latest values.
        keys: The columns that tell series apart. Without keys, the frame is one series.
        targets: The columns to forecast. By default, every numeric column that has no other role.
        covariates: Columns of numbers, booleans or text that help to forecast the targets. Rows
            after the last target value give their future values. Not every model takes them.
        horizon: How far to forecast, as a duration. '1d' gives an hourly series 24 steps, and a
            15-minute series 96.
        output_length: How far to forecast, in steps. Give this or `horizon`; the default is 96.
        quantiles: Levels between 0 and 1. For the target `kw`, 0.1 adds the column `kw_p10`.
        output_interval: The length of a step, as a duration. By default, each series' usual
            distance between rows.
        output_start_time: The first time to forecast, in the time column's zone unless it names
            one. By default, one step after each series' last target value.
        backtest: Forecast this many windows at the end of the data instead of the future. Each is
            as long as the horizon. The result gains the columns `origin` and `<target>_actual`.
        timecol: The column of times: datetimes, numbers or ISO 8601 text. By default the column
            `time`, or else an index of datetimes. Rows without a time are left out.
        model_options: The options of SQL's FORECAST, as a dict or as 'name=value,name=value'.
        aggregate: How several rows within one step are combined: 'mean' (the default), 'sum',
            'min', 'max' or 'last'.
        fill: What a step without a row means: 'gap' if its value is unknown, 'previous' if values
            are stored only when they change, or 'zero' if rows are events. By default it is a
            gap, but a series that looks like one of the other two kinds fails.
        counter: Whether the targets are running totals, of which the increase in each step should
            be forecast.
        null_values: Numbers or texts that stand for a missing reading, such as 85 or 'n/a'. Common
            ones such as -9999 are recognised anyway, unless the list includes 'none'.
        bounds: The lowest and highest value that a forecast may have, as (0, None) or '0,100'.
        point: Which point forecast to return: 'median', or 'mean' if forecasts will be summed.
        calendar: With 'auto', a series follows its weekly schedule, if it has one, and the local
            clock across a clock change. With 'continuous', its steps are always evenly spaced.
        context_length: The most steps of history that the model reads. The default is 2,880, or
            the model's own limit if that is lower.
        known_covariates: Covariates whose future is known in advance, such as a tariff. A backtest
            gives the model their future too, and a series that lacks a step of it fails.
        covariate_data: A second frame of covariates, such as the weather, including their future.
            Its rows are matched by time, and by the keys that it shares with `frame`. It may have
            another step.
        holidays: A region such as 'DE-BY', or the column that holds each series' region. Its
            holidays are forecast as days off. Further dates may follow, as in
            'DE-BY, 12-24, 2026-12-28'.
        align_to: Start at the next multiple of this duration. With '1d', that is midnight.
        max_staleness: Fail a series whose last value lies more than this duration before the start,
            which is `output_start_time` as `align_to` moves it. It needs `output_start_time`.
        on_error: With 'row', a series that fails has its reason in `status`. With 'fail', it
            raises FleetError.
        details: Whether to add the columns `origin` (the last step with a value), `step` (its
            length), `points` (the steps that the model read) and `note` (how the data was read).
        time_unit: The unit of times that are numbers: 's', 'ms', 'us' or 'ns'. By default 'ms',
            or 's' if they look like seconds since 1970.
        tls: The path of the node's certificate file, or an SSLContext. With a file, the host name
            is not checked.
        progress: Whether to show a progress bar once the call has run for two seconds.

    Returns:
        A table of the same kind as `frame`, sorted by keys and time. It has the keys, the time,
        each target with its quantiles, and `status`, which is 'ok' or the reason for a failure.
        A series that fails is one row without values. If only some of its targets fail, it has
        all its rows, and `status` names those targets.

    Raises:
        FleetError: An argument is wrong, or the node cannot be reached or refuses the call.

    Warns:
        FleetWarning: Some series may have been misread, for example because a key is missing.
    """
    return _call("fleet_forecast", locals())


def fleet_evaluate(
    frame: _Table,
    address: str = "127.0.0.1:10810",
    *,
    models: str | Iterable[str],
    backtest: int = 3,
    season: int | None = None,
    keys: str | Iterable[Hashable] | None = None,
    targets: str | Iterable[Hashable] | None = None,
    covariates: str | Iterable[Hashable] | None = None,
    horizon: str | timedelta | int | None = None,
    output_length: int | None = None,
    quantiles: str | float | Iterable[float] | None = None,
    output_interval: str | timedelta | int | None = None,
    output_start_time: str | date | int | None = None,
    timecol: Hashable | None = None,
    model_options: str | Mapping[str, object] | None = None,
    aggregate: str | None = None,
    fill: str | None = None,
    counter: bool = False,
    null_values: str | float | Iterable[str | float] | None = None,
    bounds: str | tuple[float | None, float | None] | None = None,
    point: str = "median",
    calendar: str = "auto",
    context_length: int | None = None,
    known_covariates: str | Iterable[Hashable] | None = None,
    covariate_data: Any = None,
    holidays: str | Iterable[str | date] | None = None,
    align_to: str | timedelta | int | None = None,
    max_staleness: str | timedelta | int | None = None,
    on_error: str = "row",
    details: bool = False,
    time_unit: str | None = None,
    tls: str | PathLike[str] | ssl.SSLContext | None = None,
    progress: bool = True,
) -> _Table:
    """Score models on the last windows of every series in `frame`.

    Each model forecasts each window from the data before it. Seasonal naive, which repeats the
    last season, is always scored too. `fleet_forecast` describes the other arguments, and the
    errors and warnings.

    Args:
        models: The models, as a list or as 'a; b(name=value)', with any options in parentheses.
            'a + b' scores the blend of a and b.
        backtest: How many windows to score. Each is as long as `horizon` or `output_length`.
        season: The steps in a season, for seasonal naive and `mase`. By default a season is a day
            for steps shorter than that, a week for daily steps, and a year for longer ones.
        quantiles: The levels for `pinball` and `coverage`, by default 0.1 and 0.9.
        details: Whether to add the columns `step`, `season` and `note`.

    Returns:
        A row for each series, target and model. After the keys, `model` and `target`, it has:

        - `mae`, `rmse`: The mean absolute error, and the root of the mean squared error.
        - `mase`: The absolute error divided by the mean change from one season to the next.
        - `bias`: The mean of the forecast minus the actual value.
        - `pinball`: The quantile loss. Like `coverage`, it is NULL for a model without quantiles.
        - `coverage`: The share of actual values between the lowest and the highest quantile.
        - `rank`: The model's place by `mae`, from 1.
        - `status`: 'ok', or why the model has no scores.
    """
    return _call("fleet_evaluate", locals())


def fleet_detect(
    frame: _Table,
    address: str = "127.0.0.1:10810",
    *,
    model_id: str | None = None,
    since: str | date | int | None = None,
    sensitivity: str = "medium",
    keys: str | Iterable[Hashable] | None = None,
    targets: str | Iterable[Hashable] | None = None,
    covariates: str | Iterable[Hashable] | None = None,
    output_interval: str | timedelta | int | None = None,
    output_start_time: str | date | int | None = None,
    timecol: Hashable | None = None,
    model_options: str | Mapping[str, object] | None = None,
    aggregate: str | None = None,
    fill: str | None = None,
    counter: bool = False,
    null_values: str | float | Iterable[str | float] | None = None,
    bounds: str | tuple[float | None, float | None] | None = None,
    point: str = "median",
    calendar: str = "auto",
    context_length: int | None = None,
    known_covariates: str | Iterable[Hashable] | None = None,
    covariate_data: Any = None,
    holidays: str | Iterable[str | date] | None = None,
    max_staleness: str | timedelta | int | None = None,
    on_error: str = "row",
    details: bool = False,
    time_unit: str | None = None,
    tls: str | PathLike[str] | ssl.SSLContext | None = None,
    progress: bool = True,
) -> _Table:
    """Find anomalies in every series in `frame`.

    Each row is judged only from the rows before it. `fleet_forecast` describes the other
    arguments, and the errors and warnings.

    Args:
        model_id: A forecasting model that helps to judge the rows, and can use covariates.
            Without one, each series is compared only with a seasonal baseline of its own past.
        since: Return only the rows from this time on. Earlier rows still show what is normal.
        sensitivity: 'low', 'medium' or 'high'. A higher one finds more, with more false alarms.
        output_start_time: Judge up to this time. Give the current time, so that a series which
            has gone silent is noticed.
        context_length: The steps of history that the model reads, 320 by default. Like
            `model_options`, it needs a `model_id`.
        details: Whether to add the columns `step`, `note` and `kind`, which says what was odd.

    Returns:
        A row for each step that was judged. A series' first values only show what is normal, and
        have no rows. After the keys and the time, a row has:

        - `<target>`, `<target>_expected`: The value, and the value that was expected.
        - `score`: How unusual the step is.
        - `is_anomaly`: True at the one row of each event at which to alert.
        - `event_start`: For each row of an event, the time of that event's alarm.
        - `status`: 'ok', or why the row or the series could not be judged.
    """
    return _call("fleet_detect", locals())


def _call(function: str, parameters: dict[str, Any]) -> Any:
    """Call a fleet function with `parameters`, which are the `locals()` of its public function."""
    arguments = dict(parameters)
    data = arguments.pop("frame")
    client_arguments = {name: arguments.pop(name) for name in _CLIENT_ARGUMENTS}
    for name in arguments.keys() & _DURATION_ARGUMENTS:
        arguments[name] = duration_text(name, arguments[name])
    for name in arguments.keys() & _TIME_ARGUMENTS:
        arguments[name] = time_text(name, arguments[name])
    if arguments.get("model_id") is not None:
        models = as_text(arguments["model_id"])
        arguments["model_id"] = "; ".join(models) if isinstance(models, list) else str(models)
    if arguments["timecol"] is not None:
        # In a list, the name is taken as it is, even if it holds a comma.
        arguments["timecol"] = [arguments["timecol"]]
    return call_function(function, data, arguments=arguments, **client_arguments)
