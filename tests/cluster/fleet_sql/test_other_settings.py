"""A cluster in µs. It has little memory, which brings IoTDB's limits within reach."""

import re

import numpy as np
import pandas as pd
import pytest

from ainode_batching._harness.local.node import LocalNode
from iotdb.utils.exception import StatementExecutionException as SqlError
from support.fleet_sql import Sql, cluster_with_function, removed_afterwards
from support.time_precision import (
    assert_a_run_is_as_of_the_present,
    assert_days_follow_the_clock,
    assert_metrics_are_of_today,
    metrics_into,
)

FRAME_BYTES = 2 * 1024**2


@pytest.fixture(scope="module")
def cluster(current_jars, tmp_path_factory):
    keys = {
        "timestamp_precision": "us",
        "query_thread_count": 32,
        "dn_thrift_max_frame_size": FRAME_BYTES,
    }
    with cluster_with_function(tmp_path_factory.mktemp("iotdb"), current_jars, keys) as cluster:
        yield cluster


@pytest.fixture(scope="module")
def sql(cluster):
    with Sql(cluster, "limits") as sql:
        meter, time = np.divmod(np.arange(150_000), 100)
        frame = pd.DataFrame({"time": time, "meter": meter.astype(str), "kw": 1.0})
        sql.store("readings", frame, ["meter"])
        yield sql


def test_forecasts_and_metrics_are_in_microseconds(cluster, weights, tmp_path):
    models = {"timer_xl": weights["timer_xl"]}
    with (
        LocalNode(tmp_path, models, metrics_into(cluster), cluster.config_node_port) as node,
        removed_afterwards(cluster),
    ):
        assert_days_follow_the_clock(cluster, node, "us")
        assert_a_run_is_as_of_the_present(cluster, "us")
        assert_metrics_are_of_today(cluster, "us")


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
    with pytest.raises(
        SqlError, match=r"so short compared with their results.*Select more history"
    ):
        sql(f"SELECT * FROM {call(data, 200)}")


def test_chunks_fit_the_frame(sql, scripted):
    meter, time = np.divmod(np.arange(200_000), 25_000)
    sql.store(
        "long", pd.DataFrame({"time": time, "meter": meter.astype(str), "kw": 1.0}), ["meter"]
    )
    assert (
        sql(f"SELECT * FROM {call('long ORDER BY (meter, time)')}")["kw"].tolist() == [25_000] * 8
    )
    assert (
        FRAME_BYTES / 2 < max(len(chunk.request.block) for chunk in scripted.chunks) < FRAME_BYTES
    )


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
