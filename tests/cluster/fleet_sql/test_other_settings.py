"""Clusters in µs and ns. They have little memory, which brings IoTDB's limits within reach."""

import re

import numpy as np
import pandas as pd
import pytest

from ainode_batching._harness.local.fleet import sensor
from ainode_batching._harness.local.node import LocalNode
from iotdb.utils.exception import StatementExecutionException as SqlError
from support.fleet_sql import Sql, cluster_with_function, removed_afterwards, ticks
from support.golden import assert_within_bound
from support.nodes import ask

FRAME_BYTES = 2 * 1024**2


def small_cluster(jars, home, unit):
    keys = {
        "timestamp_precision": unit,
        "query_thread_count": 32,
        "dn_thrift_max_frame_size": FRAME_BYTES,
    }
    return cluster_with_function(home, jars, keys)


@pytest.fixture(scope="module")
def cluster(current_jars, tmp_path_factory):
    with small_cluster(current_jars, tmp_path_factory.mktemp("iotdb"), "us") as cluster:
        yield cluster


@pytest.fixture(scope="module")
def sql(cluster):
    with Sql(cluster, "limits") as sql:
        meter, time = np.divmod(np.arange(150_000), 100)
        frame = pd.DataFrame({"time": time, "meter": meter.astype(str), "kw": 1.0})
        sql.store("readings", frame, ["meter"])
        yield sql


def assert_days_follow_the_clock(cluster, unit, weights, home):
    days = pd.Series(pd.date_range("2025-12-15", periods=110, freq="D", tz="Europe/Berlin"))
    series, models = sensor(0, 100), {"timer_xl": weights["timer_xl"]}
    with (
        LocalNode(home, models, {}, cluster.config_node_port) as node,
        removed_afterwards(cluster),
        Sql(cluster, "daily", "Europe/Berlin") as sql,
    ):
        sql.store(
            "t", pd.DataFrame({"time": ticks(days[:100], unit), "m": "a", "kw": series}), ["m"]
        )
        for more in ("", ", output_interval => 1d, output_start_time => 2026-03-25T00:00:00"):
            rows = sql(
                "SELECT CAST(time AS INT64) AS ticks, kw FROM fleet_forecast(data => t ORDER BY "
                f"(m, time), model_id => 'timer_xl', output_length => 10{more})"
            )
            assert rows["ticks"].tolist() == list(ticks(days[100:], unit))
            expected = ask(node, "timer_xl", series, 10)
            assert_within_bound(series, rows["kw"].to_numpy(float), expected)


def test_nanoseconds(current_jars, weights, tmp_path):
    with small_cluster(current_jars, tmp_path / "iotdb", "ns") as cluster:
        assert_days_follow_the_clock(cluster, "ns", weights, tmp_path / "home")


def test_microseconds(cluster, weights, tmp_path):
    assert_days_follow_the_clock(cluster, "us", weights, tmp_path / "home")


def call(data, horizon=1):
    return f"fleet_forecast(data => {data}, model_id => 'm', output_length => {horizon})"


def wide(columns, where="true"):
    copies = ", ".join(f"kw + {n} AS c{n}" for n in range(columns))
    return f"(SELECT time, meter, {copies} FROM readings WHERE {where}) ORDER BY (meter, time)"


def test_a_result_far_larger_than_a_block(sql, scripted):
    rows = sql(f"SELECT * FROM {call('readings ORDER BY (meter, time)', 200)}")
    assert len(rows) == 1500 * 200 and set(rows["kw"]) == {100}


def test_series_too_short_for_their_forecasts_are_refused(sql, scripted):
    # Sorted by IoTDB, so that one block holds many series.
    data = "(SELECT time, length(meter) AS n, meter, kw FROM readings WHERE time < 1)"
    data += " ORDER BY (n, meter, time)"
    with pytest.raises(SqlError, match=r"so short beside their results.*Select more history"):
        sql(f"SELECT * FROM {call(data, 200)}")


def test_chunks_fit_the_frame(sql, scripted):
    meter, time = np.divmod(np.arange(200_000), 25_000)
    sql.store(
        "long", pd.DataFrame({"time": time, "meter": meter.astype(str), "kw": 1.0}), ["meter"]
    )
    assert (
        sql(f"SELECT * FROM {call('long ORDER BY (meter, time)')}")["kw"].tolist() == [25_000] * 8
    )
    assert FRAME_BYTES / 2 < max(len(each.request.block) for each in scripted.chunks) < FRAME_BYTES


def test_a_series_that_fits_no_frame_fails_alone(sql, scripted):
    data = "(SELECT time, meter = '0' AS small, kw FROM readings) ORDER BY (small, time)"
    large, small = sql(f"SELECT * FROM {call(data)}").itertuples()
    assert (small.kw, small.status) == (100, "ok")
    assert re.match(r"The series has more than the 114,6.. rows that fit", large.status)
    assert large.time.value == 99_000


def test_a_forgotten_key_is_named_though_it_makes_the_series_too_long(sql, scripted):
    (status,) = sql(f"SELECT * FROM {call('readings ORDER BY time')}")["status"]
    assert status.startswith("The column meter changes within this series")


def test_input_that_would_fill_the_heap_is_refused_and_given_back(sql, scripted):
    with pytest.raises(SqlError, match="a quarter of the DataNode's heap"):
        sql(f"SELECT count(*) FROM {call(wide(200))}")
    fits = wide(200, "meter < '2'")
    assert sql(f"SELECT count(*) FROM {call(fits)}").iloc[0, 0] == 612
