"""Generated sensors, and the SQL that stores and forecasts them."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence

import numpy as np

from iotdb.ainode.core.inference.api import Series

from .cluster import LocalCluster

DATABASE = "fleet"
MINUTE_MS = 60_000
START_MS = 1_767_225_600_000


def sensor(number: int, points: int) -> Series:
    """A level, a daily and a weekly cycle, drift and noise. The same for the same number."""
    rng, time = np.random.default_rng(number), np.arange(points)
    cycles = sum(
        rng.uniform(0.5, 5) * np.sin(2 * np.pi * time / period + rng.uniform(0, 7))
        for period in (24, 168)
    )
    drift = np.cumsum(rng.normal(0, 0.1, points))
    return np.round(rng.uniform(5, 80) + cycles + drift + rng.normal(0, 0.4, points), 3)


def store_in_table(cluster: LocalCluster, sensors: Sequence[Series]) -> None:
    with contextlib.closing(cluster.table_session()) as session:
        run = session.execute_non_query_statement
        run(f"CREATE DATABASE {DATABASE}")
        run(f"CREATE TABLE {DATABASE}.sensors (id STRING TAG, reading DOUBLE FIELD)")
        for number, values in enumerate(sensors):
            rows = ",".join(f"({_time(n)},'s{number}',{value})" for n, value in enumerate(values))
            run(f"INSERT INTO {DATABASE}.sensors (time, id, reading) VALUES {rows}")


def store_in_tree(cluster: LocalCluster, sensors: Sequence[Series]) -> None:
    """IoTDB creates the database, and series of DOUBLE."""
    with contextlib.closing(cluster.tree_session()) as session:
        for number, values in enumerate(sensors):
            rows = ",".join(f"({_time(n)},{value})" for n, value in enumerate(values))
            device = f"root.{DATABASE}_tree.s{number}"
            session.execute_non_query_statement(f"INSERT INTO {device}(time,reading) VALUES {rows}")


def forecast_sql(model: str, number: int, horizon: int, points: int = 0, options: str = "") -> str:
    """From the sensor's first `points` readings, or from all of them."""
    cut = f" AND time < {_time(points)}" if points else ""
    return (
        f"SELECT * FROM FORECAST(model_id => '{model}', targets => (SELECT time, reading FROM "
        f"{DATABASE}.sensors WHERE id = 's{number}'{cut}) ORDER BY time, output_length => {horizon}"
        + (f", model_options => '{options}')" if options else ")")
    )


def inference_sql(model: str, number: int, horizon: int, attributes: str = "") -> str:
    select = f"SELECT reading FROM root.{DATABASE}_tree.s{number}"
    return f'CALL INFERENCE({model}, "{select}", outputLength={horizon}{attributes})'


def _time(index: int) -> int:
    return START_MS + index * MINUTE_MS
