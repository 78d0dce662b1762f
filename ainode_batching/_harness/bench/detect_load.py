"""`fleet_detect` on meters with two weeks at five minutes, as an alert job calls it."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from iotdb.ainode.core.inference.api.address import Address

from ..._errors import CommandError
from ..._sql.query import query
from ..local.cluster import LocalCluster
from ..local.runs import install_sql, require_success, run_statement
from ..local.tables import store
from .meters import cpu_costs, metered
from .samples import Measured, Runs
from .sides import Side

_STEP = pd.Timedelta(minutes=5)
_ROWS_A_DAY = 288
_ROWS = 14 * _ROWS_A_DAY
_FORECAST_ROWS = 320
_FORECAST_STEPS = 16
# The hour before this time lies in two of the model's windows, which is the more costly case.
_END = pd.Timestamp("2026-01-19 00:30")
_METERS_STORED_AT_ONCE = 100
# An earlier release gets few series. It may take seconds for one, and 0.1 s even when all of the
# series' windows are cached.
_COLD_SERIES_OF_A_CHECKOUT = 2
_CACHED_SERIES_OF_A_CHECKOUT = 16
_ALERT_JOB = """
INSERT INTO {table} SELECT time, id, kw, kw_expected, score, status FROM fleet_detect(
  data => (SELECT time, id, kw FROM meters WHERE {{slice}} AND time > {{now}} - 14d)
          ORDER BY (id, time),
  {model}since => {{now}} - 6h, output_start_time => {{now}})
WHERE is_anomaly OR status <> 'ok'
"""

_Load = Callable[[], None]
_Case = tuple[str, int, Callable[[], _Load]]
"""A label, a number of series, and a function that prepares the load outside the timed part."""

_seeds = itertools.count()


def detect_runs(sides: Sequence[Side], series: int, gpu_uuid: str | None) -> Runs:
    """Return the runs of each side: the alert job if it has a cluster, or else Python calls."""

    def measure(side: Side, count: int, prepare: Callable[[], _Load]) -> Measured:
        load = prepare()
        with metered(side.node, gpu_uuid) as usage:
            load()
        usage["per_second"] = count / usage["seconds"]
        return usage | cpu_costs(usage), []

    runs: Runs = {}
    for side in sides:
        cases = _alert_jobs(side, side.cluster, series) if side.cluster else _calls(side, series)
        for label, count, prepare in cases:
            runs[side.name, label] = partial(measure, side, count, prepare)
    return runs


def meters(count: int, rows: int = _ROWS, end: pd.Timestamp = _END) -> pd.DataFrame:
    """Return noisy daily waves that no node has seen. Every 20th has a fault in its last hour."""
    rng = np.random.default_rng(next(_seeds))
    days = np.arange(rows) / _ROWS_A_DAY + rng.random((count, 1))
    values = 50 + 10 * np.sin(2 * np.pi * days) + rng.normal(size=days.shape)
    values[::20, -3:] += 30
    times = pd.date_range(end=end - _STEP, periods=rows, freq=_STEP)
    ids = np.array([f"{number:07}" for number in range(count)], object)
    return pd.DataFrame(
        {"id": ids.repeat(rows), "time": np.tile(times, count), "kw": values.ravel()}
    )


def _calls(side: Side, series: int) -> Iterator[_Case]:
    """Yield the Python calls.

    An earlier release cannot detect without a model. Its "no model" cases therefore send series
    whose windows are all in its cache, so that the model costs it nothing.
    """
    address = str(Address(side.target.host, side.target.port))
    model = {"model_id": side.target.model}
    last_hour = {"since": _END - pd.Timedelta(hours=1)}

    def call(function: str, data: pd.DataFrame, **arguments: Any) -> None:
        result = side.call(function, data, address=address, keys="id", progress=False, **arguments)
        if result["id"].nunique() != data["id"].nunique() or (result["status"] != "ok").any():
            raise CommandError(f"{function} on {side.name} did not answer every series.")

    def on_new_meters(function: str, count: int, rows: int, **arguments: Any) -> Callable[[], Any]:
        return lambda: partial(call, function, meters(count, rows), **arguments)

    def on_cached_meters(count: int, **arguments: Any) -> Callable[[], Any]:
        meter = meters(1)
        call("fleet_detect", meter, **model)
        copies = pd.concat(meter.assign(id=f"{number:07}") for number in range(count))
        return lambda: partial(call, "fleet_detect", copies, **model, **arguments)

    forecast = {"output_length": _FORECAST_STEPS, **model}
    call("fleet_forecast", meters(8, _FORECAST_ROWS), **forecast)
    cold_series = _COLD_SERIES_OF_A_CHECKOUT if side.checkout else series
    cached_series = _CACHED_SERIES_OF_A_CHECKOUT
    for label, arguments in ("last hour, no model", last_hour), ("all rows, no model", {}):
        if side.checkout:
            yield label, cached_series, on_cached_meters(cached_series, **arguments)
        else:
            yield label, series, on_new_meters("fleet_detect", series, _ROWS, **arguments)
    yield (
        "last hour, model",
        cold_series,
        on_new_meters("fleet_detect", cold_series, _ROWS, **model, **last_hour),
    )
    label = f"fleet_forecast, {_FORECAST_ROWS} rows"
    yield label, series, on_new_meters("fleet_forecast", series, _FORECAST_ROWS, **forecast)


def _alert_jobs(side: Side, cluster: LocalCluster, series: int) -> Iterator[_Case]:
    """Yield the manual's alert job, from table to table. Its time includes the command's start."""
    require_success(install_sql(cluster, side.target.model, side.checkout))
    end = pd.Timestamp.now("UTC").tz_localize(None).ceil(_STEP)
    with contextlib.closing(cluster.table_session("fleet")) as session:
        for first in range(0, series, _METERS_STORED_AT_ONCE):
            part = meters(min(_METERS_STORED_AT_ONCE, series - first), end=end)
            store(session, "meters", part.assign(id=f"{first}-" + part["id"]), ["id"])
        session.execute_non_query_statement("FLUSH")
    tables = (f"alarms{number}" for number in itertools.count())

    def run_job(model: str) -> None:
        table = next(tables)
        fields = ", ".join(f"{name} DOUBLE FIELD" for name in ("kw", "kw_expected", "score"))
        with contextlib.closing(cluster.table_session("fleet")) as session:
            session.execute_non_query_statement(
                f"CREATE TABLE {table} (id STRING TAG, {fields}, status STRING FIELD)"
            )
            statement = _ALERT_JOB.format(table=table, model=model)
            options = "--max-failed", "0"
            require_success(
                run_statement(
                    cluster, statement, "fleet", "meters", *options, checkout=side.checkout
                )
            )
            if not query(session, f"SELECT count(kw) FROM {table}").iat[0, 0]:
                raise CommandError(f"The alert job on {side.name} found none of the faults.")

    with_model = partial(run_job, f"model_id => '{side.target.model}', ")
    yield "alert job, no model", series, lambda: partial(run_job, "")
    yield "alert job, model", series, lambda: with_model
    # In the first round, only this one finds its windows in the node's cache.
    yield "alert job, model, again", series, lambda: with_model
