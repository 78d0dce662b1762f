"""`covariate_data` in real SQL, on IoTDB at its default settings.

The node is the fleet's own code, with a model that adds the first covariate's future.
"""

import contextlib
import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest

from ainode_batching._harness.local.processes import LOOPBACK
from ainode_batching._harness.local.runs import run_statement
from ainode_batching._sql.query import query
from ainode_batching._sql.session import literal
from iotdb.table_session import TableSession, TableSessionConfig
from iotdb.utils.exception import StatementExecutionException as SqlError
from support import fleets, simple_node
from support.fleet_sql import HOUR_MS, START_MS, Sql

HOURS, HORIZON = 72, 6
ODD_SITES = ["o'hara", 'say "hi"', "a*", "ab", "') OR ('1'='1", "{now}", "北京", "null", None]
SITES = [*ODD_SITES, "no future", "no rows"]
LEVELS = {site: 100.0 * number for number, site in enumerate(SITES)}
WEATHER = "SELECT time, site, temperature FROM weather"
READINGS = "(SELECT time, site, meter, kw FROM readings{}) ORDER BY (site, meter, time)"


def times(hours):
    return START_MS + HOUR_MS * np.arange(hours)


@pytest.fixture(scope="module")
def sql(cluster):
    readings = pd.concat(
        pd.DataFrame({"time": times(HOURS), "site": site, "meter": f"m{meter}", "kw": 5.0})
        for site in SITES
        for meter in range(4)
    )
    weather = pd.concat(
        pd.DataFrame({"time": times(hours), "site": site, "temperature": level + np.arange(hours)})
        for site, level in LEVELS.items()
        if (hours := {"no future": HOURS, "no rows": 0}.get(site, HOURS + HORIZON))
    )
    with Sql(cluster, "covariates") as sql:
        sql.store("readings", readings, ["site", "meter"])
        sql.store("weather", weather, ["site"])
        # A JOIN in SQL would reserve most of this small DataNode's memory for queries.
        sql.store("copied", readings[readings["site"] == "ab"].merge(weather), ["site", "meter"])
        yield sql


@pytest.fixture
def node(scripted, monkeypatch):
    monkeypatch.setattr(fleets, "ANY_MODEL", simple_node.FACTS["daily"])
    monkeypatch.setattr(fleets, "answer_to", simple_node.model)
    scripted.script = lambda seen: fleets.reply_to(seen.request)
    return scripted


def call(covariate_data=WEATHER, where="", function="fleet_forecast", more=None):
    more = more or f"model_id => 'daily', output_length => {HORIZON}"
    return (
        f"{function}(data => {READINGS.format(where)}, "
        f"covariate_data => {literal(covariate_data)}, {more})"
    )


def assert_each_site_has_its_own_weather(result):
    sites = result["site"].astype(object).where(result["site"].notna(), None).tolist()
    result = result.assign(level=[LEVELS[site] for site in sites]).sort_values("time")
    good = result[result["status"] == "ok"]
    assert len(good) == len(ODD_SITES) * 4 * HORIZON
    hours = (good["time"].dt.as_unit("ms").astype("int64") - START_MS) // HOUR_MS
    np.testing.assert_array_equal(good["kw"], 5 + good["level"] + hours)
    statuses = result.groupby("site")["status"].agg(set)
    assert statuses["no rows"] == {"covariate_data has no rows for this series' site."}
    (status,) = statuses["no future"]
    assert "lacks temperature for 6 of this series' 6 steps" in status


def test_each_series_gets_the_rows_of_its_key_and_a_chunk_no_others(sql, node):
    assert_each_site_has_its_own_weather(sql(f"SELECT * FROM {call()}"))
    assert len(node.chunks) > 2
    for chunk in node.chunks:
        assert len(chunk.rows.attachments.blocks) <= chunk.rows.series // 4 + 2


def test_any_query_will_do(sql, node):
    covariate_data = """WITH known AS (SELECT * FROM weather WHERE site = 'o''hara') -- it's "this"
        SELECT CAST(temperature AS INT32), temperature > 3 AS warm, time AS moment,
          CASE WHEN temperature > 3 THEN 'it''s mild' END AS sky FROM known ORDER BY time DESC"""
    result = sql(f"SELECT * FROM {call(covariate_data)}")
    assert (result["status"] == "ok").all()
    assert result["kw"].tolist() == [5 + HOURS + step for step in range(HORIZON)] * 4 * len(SITES)


@pytest.mark.parametrize(
    ("function", "more"),
    [
        ("fleet_evaluate", "models => 'daily', output_length => 4"),
        ("fleet_detect", "model_id => 'daily'"),
    ],
)
def test_the_other_functions_take_it(sql, node, function, more):
    more += ", known_covariates => 'temperature'"
    where = " WHERE site IN ('ab', 'no rows') AND meter = 'm0'"
    joined = sql(f"SELECT * FROM {call(WEATHER, where, function, more)}")
    assert joined[joined["site"] == "no rows"]["status"].str.contains("has no rows").all()
    copied = sql(
        f"SELECT * FROM {function}(data => (SELECT time, site, meter, kw, temperature "
        f"FROM copied{where}) "
        f"ORDER BY (site, meter, time), {more})"
    )
    pd.testing.assert_frame_equal(joined[joined["site"] == "ab"], copied, check_dtype=False)


def test_more_statements_than_query_threads_do_not_wait_for_each_other(cluster, sql, node):
    def count_rows(_):
        with Sql(cluster, "covariates") as session:
            return len(session(f"SELECT * FROM {call()} WHERE status = 'ok'"))

    with ThreadPoolExecutor(6) as threads:
        assert set(threads.map(count_rows, range(6))) == {len(ODD_SITES) * 4 * HORIZON}


def test_the_query_has_the_callers_rights_and_no_others(cluster, sql, node):
    password = "Some-Password-1"
    sql.execute(f"CREATE USER analyst '{password}'")
    sql.execute("GRANT SELECT ON covariates.readings TO USER analyst")
    config = TableSessionConfig(
        [f"{LOOPBACK}:{cluster.sql_port}"], "analyst", password, "covariates", time_zone="UTC"
    )
    statement = f"SELECT * FROM {call()}"
    # Root's own call just before must leave nothing behind for another user.
    sql(statement)
    node.chunks.clear()
    with contextlib.closing(TableSession(config)) as session:
        with pytest.raises(SqlError, match=r"803.*covariate_data.*SELECT ON covariates\.weather"):
            query(session, statement)
        assert not node.chunks
        sql.execute("GRANT SELECT ON covariates.weather TO USER analyst")
        assert_each_site_has_its_own_weather(query(session, statement))
    sql.execute("DROP USER analyst")


def test_it_cannot_change_anything(sql, node):
    def state():
        shown = [
            "SELECT count(*) FROM weather",
            "SHOW TABLES",
            "SHOW CURRENT_DATABASE",
            "LIST USER",
        ]
        return [sql(statement).to_dict() for statement in shown]

    before = state()
    for statement in [
        "DELETE FROM weather",
        "DROP TABLE weather",
        "INSERT INTO weather (time, site, temperature) VALUES (1, 'x', 1)",
        "INSERT INTO weather SELECT time, meter, kw FROM readings",
        "EXPLAIN ANALYZE INSERT INTO weather SELECT time, meter, kw FROM readings",
        "CREATE USER intruder 'Some-Password-1'",
        "USE information_schema",
        f"{WEATHER}; DELETE FROM weather",
    ]:
        with pytest.raises(SqlError, match=r"70[01]: fleet_forecast: .*covariate_data"):
            sql(f"SELECT * FROM {call(statement)}")
    assert state() == before


@pytest.mark.parametrize(
    ("covariate_data", "message"),
    [
        ("weather", "700: .*the query in covariate_data failed"),
        ("SELECT time, wind FROM weather", "the query in covariate_data failed.*wind"),
        ("SELECT site, temperature FROM weather", "701: .*covariate_data needs a time column"),
        ("SELECT time, site, kw FROM readings", "both have the column kw"),
        # This would have 800 million rows.
        (
            "SELECT a.time, b.kw + c.kw AS x FROM weather a, readings b, (SELECT * FROM readings "
            "LIMIT 400) c",
            "1526: .*covariate_data passes its limit of [0-9,]+ KiB after [0-9,]{7} rows",
        ),
    ],
)
def test_refusals_leave_no_query_running(sql, node, covariate_data, message):
    with pytest.raises(SqlError, match=message):
        sql(f"SELECT * FROM {call(covariate_data)}")
    assert not node.chunks
    assert covariate_data not in sql("SHOW QUERIES")["statement"].tolist()


def test_explain_does_not_print_the_rows(sql, node):
    assert sql(f"EXPLAIN SELECT * FROM {call()}").iloc[:, 0].str.len().max() < 2_000


@pytest.fixture
def run(cluster, sql, node):
    """Runs the call as a job, and returns what it said and what it stored."""
    columns = "site STRING TAG, meter STRING TAG, kw DOUBLE FIELD, status STRING FIELD"
    sql.execute(f"CREATE TABLE forecasts ({columns})")

    def run(table, covariate_data, *options):
        job = call(covariate_data, " WHERE {slice}").replace("FROM readings", f"FROM {table}")
        job = f"INSERT INTO forecasts SELECT time, site, meter, kw, status FROM {job}"
        process = run_statement(cluster, job, "covariates", table, "--max-failed", "8", *options)
        assert process.returncode == 0, process.stdout
        return process.stdout, sql("SELECT * FROM forecasts")

    yield run
    sql.execute("DROP TABLE forecasts")


def test_a_run_gives_what_one_statement_does(run):
    covariate_data = f"{WEATHER} WHERE {{slice}} AND time < {{now}} + 9999d -- '{{now}}'"
    assert_each_site_has_its_own_weather(run("readings", covariate_data)[1])


def test_a_slice_reads_only_its_own_weather_and_still_knows_of_the_others_future(run):
    # The second covariate has no name.
    covariate_data = WEATHER.replace("temperature", "temperature, 2 * temperature")
    only = "--where", "site = 'no future'"
    output, _ = run("readings", covariate_data, *only, "--dry-run")
    assert re.search(r"""WHERE "site" IN \(''no future''\)', model_id""", output)
    _, stored = run("readings", covariate_data, *only)
    assert len(stored) == 4 and stored["status"].str.contains("covariate_data lacks").all()


def test_a_future_of_nan_is_none_in_a_run_too(run):
    last_ms = times(HOURS)[-1]
    nan_future = f"IF(time > {last_ms}, CAST('NaN' AS DOUBLE), temperature) AS temperature"
    _, stored = run(
        "readings", WEATHER.replace("temperature", nan_future), "--where", "site = 'ab'"
    )
    assert list(stored["status"]) == ["ok"] * 4 * HORIZON


def test_a_key_that_is_an_attribute_narrows_the_weather_too(sql, run):
    sql.execute("CREATE TABLE placed (meter STRING TAG, site STRING ATTRIBUTE, kw DOUBLE FIELD)")
    sql.execute(
        "INSERT INTO placed SELECT time, meter, site, kw FROM readings WHERE site = 'o''hara'"
    )
    output, _ = run("placed", WEATHER, "--dry-run")
    assert """WHERE "site" IN (''o''''hara'')'""" in output
    assert list(run("placed", WEATHER)[1]["status"]) == ["ok"] * 4 * HORIZON
