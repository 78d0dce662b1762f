"""Real forecasts through a real IoTDB at its default settings, on both hosts."""

import re
import signal
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest

from ainode_batching._harness.local.fleet import sensor
from ainode_batching._harness.local.node import NO_DOWNLOADS, LocalNode
from ainode_batching._harness.local.processes import LOOPBACK, Process
from ainode_batching._sql.install import install_function
from ainode_batching._sql.session import Server
from ainode_batching.client import fleet_forecast
from iotdb.utils.exception import StatementExecutionException as SqlError
from support.classic import CLASSIC, DETECTORS
from support.fleet_sql import HOUR_MS, START_MS, Sql, removed_afterwards, ticks
from support.golden import assert_within_bound
from support.nodes import eventually, pools_of, start_command
from support.releases import checkout

METERS, POINTS, HORIZON = 2000, 120, 24
ONE_ROW, ALL_NULL = "m0007", "m0013"
KEYS = ["site", "meter"]
TOMORROW = list(START_MS + (POINTS + np.arange(HORIZON)) * HOUR_MS)


def meter(number):
    """Of every five, one is tidy, and one each has NULLs, missing rows, jitter and duplicates."""
    rng, hours, kw = np.random.default_rng(number), np.arange(POINTS), sensor(number, POINTS)
    times, inner = START_MS + hours * HOUR_MS, rng.choice(hours[5:-5], 10, replace=False)
    if number % 5 == 1:
        kw[inner] = np.nan
    elif number % 5 == 2:
        times, kw = np.delete(times, inner), np.delete(kw, inner)
    elif number % 5 == 3:
        times += rng.integers(-20_000, 20_000, POINTS)
    elif number % 5 == 4:
        times, kw = np.append(times, times[inner] + 500), np.append(kw, kw[inner])
    name = f"m{number:04}"
    if name == ONE_ROW:
        times, kw = times[:1], kw[:1]
    elif name == ALL_NULL:
        kw[:] = np.nan
    temperature = np.cos((times - START_MS) / HOUR_MS / 5)
    return pd.DataFrame(
        {"time": times, "site": f"s{number % 3}", "meter": name, "kw": kw, "air": temperature}
    )


@pytest.fixture(scope="module")
def readings():
    return pd.concat(map(meter, range(METERS)), ignore_index=True)


@pytest.fixture(scope="module")
def sql(cluster, readings):
    with Sql(cluster, "meters") as sql:
        sql.store("readings", readings, KEYS)
        yield sql


def forecast(model, below=METERS, columns="kw", arguments=""):
    data = f"SELECT time, site, meter, {columns} FROM readings WHERE meter < 'm{below:04}'"
    return (
        f"fleet_forecast(data => ({data}) ORDER BY (site, meter, time), model_id => '{model}', "
        f"output_length => {HORIZON}{arguments})"
    )


def assert_complete(rows, count):
    failed = rows[rows["status"] != "ok"].set_index("meter")
    assert sorted(failed.index) == [ONE_ROW, ALL_NULL] and failed["kw"].isna().all()
    assert failed["status"].nunique() == 2
    good = rows[rows["status"] == "ok"].sort_values(["meter", "time"])
    assert good["meter"].nunique() == count - 2 and np.isfinite(good["kw"]).all()
    assert list(ticks(good["time"])) == TOMORROW * (count - 2)


def assert_same_rows(rows, expected, readings, targets=("kw",)):
    """Batches differ between the two, so the values agree within the bound."""
    rows = rows.assign(**{name: ticks(rows[name]) for name in ("time", "origin") if name in rows})
    rows, expected = (frame.sort_values(["meter", "time"]) for frame in (rows, expected))
    assert list(rows.columns) == list(expected.columns)
    numbers = [name for name in rows.columns if name.startswith(tuple(targets))]
    exact = [name for name in rows.columns if name not in numbers]
    assert rows[exact].to_numpy().tolist() == expected[exact].to_numpy().tolist()
    assert (rows[numbers].isna().to_numpy() == expected[numbers].isna().to_numpy()).all()
    inputs, wanted = readings.groupby("meter"), expected.groupby("meter")
    for name, got in rows[rows["status"] == "ok"].groupby("meter"):
        for column in numbers:
            series = inputs.get_group(name)[column.partition("_")[0]].to_numpy()
            pair = (
                frame[column].fillna(0).to_numpy(float) for frame in (got, wanted.get_group(name))
            )
            assert_within_bound(series, *pair)


def from_python(node, readings, model, **arguments):
    address = f"{LOOPBACK}:{node.port}"
    return fleet_forecast(
        readings, address, model_id=model, keys=KEYS, output_length=HORIZON, **arguments
    )


def test_with_no_ainode(sql):
    with pytest.raises(SqlError, match="1011: fleet_forecast: no AINode can be reached"):
        sql(f"SELECT * FROM {forecast('timer_xl')}")


def test_install_sql_checks_with_a_classic_model_if_no_other_is_active(cluster, tmp_path):
    with LocalNode(tmp_path, {}, {}, cluster.config_node_port), removed_afterwards(cluster):
        outcome = install_function(Server(port=cluster.sql_port), cluster.jars)
    assert re.search(r"requests for (\w+)\.", outcome)[1] in set(CLASSIC) - set(DETECTORS)


def test_against_the_released_node(cluster, sql, weights, tmp_path):
    env = checkout("c9de4fe", tmp_path / "released")
    with (
        LocalNode(tmp_path, weights, {}, cluster.config_node_port, env=env),
        removed_afterwards(cluster),
        pytest.raises(SqlError, match="or an older ainode-batching: start it with"),
    ):
        sql(f"SELECT * FROM {forecast('timer_xl')}")


def test_against_stock_ainode(cluster, sql, stock_python, tmp_path):
    # Only for its properties file.
    LocalNode(tmp_path, {}, {}, cluster.config_node_port)
    command = [stock_python, "-m", "iotdb.ainode.core.script", "start"]
    env = {**NO_DOWNLOADS, "IOTDB_AINODE_HOME": str(tmp_path), "PYTHONPATH": ""}
    stock = Process("Stock AINode", command, tmp_path / "console.log", env)
    try:
        stock.wait_until(lambda: "successfully started" in stock.log.read_text())
        with removed_afterwards(cluster), pytest.raises(SqlError, match="It is stock AINode, or"):
            sql(f"SELECT * FROM {forecast('naive_forecaster')}")
    finally:
        stock.stop(patience_s=0)


@pytest.fixture(scope="class", params=["standalone", "plugin"])
def host(request):
    return request.param


@pytest.fixture(scope="class")
def node(request, host, cluster, weights, tmp_path_factory):
    python = request.getfixturevalue("stock_python") if host == "plugin" else sys.executable
    command, home = [*start_command(python), f"--{host}"], tmp_path_factory.mktemp("home")
    models = {name: weights[name] for name in ("chronos2", "timer_xl")}
    with (
        LocalNode(home, models, {}, cluster.config_node_port, command) as node,
        removed_afterwards(cluster),
    ):
        node.load("timer_xl")
        yield node


class TestOurNode:
    def test_install_sql_checks_it(self, cluster, current_jars, node):
        outcome = install_function(Server(port=cluster.sql_port), current_jars)
        assert outcome.startswith("Up to date: ") and "accepts requests for chronos2." in outcome

    def test_an_inactive_model_is_refused_before_any_row(self, sql, node):
        with pytest.raises(SqlError, match="1599: fleet_forecast: Model sundial is inactive"):
            sql(f"SELECT * FROM {forecast('sundial', 0)}")

    def test_killing_the_pool_loses_no_series(self, sql, node):
        pools = pools_of(node)
        for pool in pools:
            pool.send_signal(signal.SIGSTOP)
        with ThreadPoolExecutor() as threads:
            try:
                running = threads.submit(sql, f"SELECT * FROM {forecast('timer_xl', 300)}")
                eventually(lambda: node.metric("running_requests"))
            finally:
                for pool in pools:
                    pool.kill()
            assert_complete(running.result(), 300)

    @pytest.mark.parametrize(("model", "count"), [("timer_xl", METERS), ("chronos2", 200)])
    def test_one_statement_stores_the_fleet(self, sql, host, node, readings, model, count):
        table = f"{host}_{model}"
        sql.execute(
            f"CREATE TABLE {table} (site STRING TAG, meter STRING TAG, kw DOUBLE FIELD, "
            "status STRING FIELD)"
        )
        node.load(model)
        select = f"SELECT time, site, meter, kw, status FROM {forecast(model, count)}"
        sql.execute(f"INSERT INTO {table} {select}")
        stored = sql(f"SELECT site, meter, time, kw, status FROM {table}")
        assert_complete(stored, count)
        some = readings[readings["meter"] < f"m{count // 5:04}"]
        expected = from_python(node, some, model, targets="kw")
        assert_same_rows(stored[stored["meter"].isin(some["meter"])], expected, some)

    @pytest.mark.parametrize(
        ("text", "arguments"),
        [
            ("covariates => 'air'", {"covariates": "air"}),
            ("backtest => 2, output_interval => 1h", {"backtest": 2, "output_interval": "1h"}),
            (f"output_start_time => {TOMORROW[5]}", {"output_start_time": int(TOMORROW[5])}),
        ],
    )
    def test_sql_and_python_give_the_same_rows(self, sql, node, readings, text, arguments):
        call = forecast("chronos2", 8, "kw, air", f", quantiles => '0.9,0.025', {text}")
        some = readings[readings["meter"] < "m0008"]
        expected = from_python(node, some, "chronos2", quantiles=[0.9, 0.025], **arguments)
        assert (expected["status"] == "ok").sum() >= 7 * HORIZON
        assert_same_rows(sql(f"SELECT * FROM {call}"), expected, some, ("kw", "air"))

    @pytest.mark.parametrize("model", ["timer_xl", "chronos2"])
    def test_tidy_series_equal_forecasts(self, sql, node, model):
        data = "(SELECT time, meter, kw FROM readings WHERE meter IN ('m0000', 'm0005', 'm0010'))"
        common = f"model_id => '{model}', output_length => {HORIZON}"
        ours = sql(f"SELECT * FROM fleet_forecast(data => {data} ORDER BY (meter, time), {common})")
        single_calls = sql(
            f"SELECT * FROM FORECAST(targets => {data} PARTITION BY meter ORDER BY time, {common})"
            # Sorting undoes the dictionary column, which the Python client cannot read.
            " ORDER BY time"
        )
        for number in (0, 5, 10):
            got, wanted = (
                frame[frame["meter"] == f"m{number:04}"] for frame in (ours, single_calls)
            )
            assert list(ticks(got["time"])) == list(ticks(wanted["time"])) == TOMORROW
            pair = (frame["kw"].to_numpy(float) for frame in (got, wanted))
            assert_within_bound(sensor(number, POINTS), *pair)
