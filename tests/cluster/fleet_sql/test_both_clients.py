"""One table of cases, through real SQL and through Python, against a real node.

The answers are known exactly: the node gives a constant series its constant, and the naive
forecaster repeats the last value.
"""

import os
import re
import subprocess
import sys
from dataclasses import dataclass

import numpy as np
import pandas as pd
import pytest

from ainode_batching._client.call import call_function
from ainode_batching._harness.local.node import LocalNode
from ainode_batching._harness.local.processes import LOOPBACK
from ainode_batching._sql.install import install_function
from ainode_batching._sql.session import Server
from ainode_batching.client import FleetError, fleet_forecast
from iotdb.utils.exception import StatementExecutionException as SqlError
from support.fleet_sql import HOUR_MS, START_MS, Sql, removed_afterwards
from support.nodes import TESTS
from support.releases import checkout

# The command, in a release that has one more module in fleet/functions.
WITH_DIGEST = (
    "import sys, ainode_batching.cli as cli, iotdb.ainode.core.inference.fleet.functions as ours\n"
    f"ours.__path__.append({str(TESTS / 'support/made_up')!r})\n"
    "sys.exit(cli.main())"
)
READINGS = pd.DataFrame(
    [
        (0, "a", 1, 5, 20, "é"),
        (1, "a", 2, 5, 21, "é"),
        (2, "a", 3, 5, 22, None),
        (3, "a", 4, 5, 23, "on"),
        (3, "b", 9, 6, 24, ""),
        (1, "c", 7, 8, 25, "x"),
        (2, "c", None, 8, 26, "x"),
        (3, "c", 0, 8, 27, "x"),
    ],
    columns=["time", "meter", "kw", "flat", "air", "note"],
).astype({"flat": float, "air": float})
READINGS["time"] = pd.to_datetime(START_MS + HOUR_MS * READINGS["time"], unit="ms", utc=True)
ONE = "The series has only one value; a forecast needs at least two."
USUAL = {"model_id": "naive_forecaster", "output_length": 1}
NEXT = [("a", 4, 4, "ok"), ("b", 3, None, ONE), ("c", 5, 0, "ok")]
CONSTANT = [("a", 4, 5, 5, 5, "ok"), ("b", 3, None, None, None, ONE), ("c", 4, 8, 8, 8, "ok")]
BANDS = "meter time flat flat_p2_5 flat_p90 status"


@dataclass
class Bare:
    """Text in Python, and a literal without quotes in SQL."""

    text: str

    def __repr__(self):
        return self.text


# Beside the key and the time: the data's columns. Then the arguments, and the result, in hours.
RESULTS = [
    ("kw", {}, "meter time kw status", NEXT),
    ("kw, air", {"targets": " KW ,", "timecol": "TIME"}, "meter time kw status", NEXT),
    ("kw AS a,b; air", {"targets": '"A,b"'}, "meter time a,b status", NEXT),
    ('kw AS "w"', {"targets": '"""w"""'}, 'meter time "w" status', NEXT),
    ("kw", {"model_id": " naive_forecaster ", "output_interval": 0}, "meter time kw status", NEXT),
    ("kw", {"model_options": " sp=3 , sp = 1, priority=low, "}, "meter time kw status", NEXT),
    (
        "kw, air",
        {},
        "meter time kw air status",
        [("a", 4, 4, 23, "ok"), ("b", 3, None, None, ONE), ("c", 4, 0, 27, "ok")],
    ),
    (
        "kw",
        {"output_length": 2, "output_start_time": Bare("2026-01-01T03:00:00+01:00")},
        "meter time kw status",
        [
            ("a", 2, 2, "ok"),
            ("a", 3, 2, "ok"),
            ("b", 3, None, "The series has no value before output_start_time."),
            ("c", 3, None, ONE.replace(";", " before output_start_time;")),
        ],
    ),
    (
        "kw",
        {"output_interval": Bare("2h")},
        "meter time kw status",
        [("a", 4, 3.5, "ok"), ("b", 3, None, ONE), ("c", 5, 0, "ok")],
    ),
    (
        "air",
        {"backtest": 1},
        "meter time origin air air_actual status",
        [("a", 3, 2, 22, 23, "ok"), ("b", 3, 3, None, None, ONE), ("c", 3, 2, 26, 27, "ok")],
    ),
    *(
        (
            "flat, air",
            {"model_id": "chronos2", "covariates": "air", "quantiles": q},
            BANDS,
            CONSTANT,
        )
        for q in ("0.025,0.9", "[.9, 25e-3 ]", "(0.9; 0.025)", "0.9 0.025")
    ),
]
REFUSALS = [
    ("kw", {"targets": "kwh"}, "701", "'kwh', which is not a column .* It has time, meter, kw"),
    ("kw", {"targets": "kw, KW"}, "701", "targets names kw, which is already in use"),
    ("kw", {"targets": "kw", "covariates": "kw"}, "701", "already in use"),
    ("kw", {"targets": "meter"}, "701", "already in use"),
    ("kw", {"covariates": "kw"}, "701", "no numeric column to forecast"),
    ("kw", {"targets": '"kw'}, "701", "quote that is not closed"),
    ("kw", {"timecol": "when"}, "701", "timecol names 'when', which is not a column"),
    ("kw AS status", {}, "701", "two columns named status"),
    ("kw, air AS kw_p10", {"quantiles": "0.1"}, "701", "two columns named kw_p10"),
    ("kw", {"quantiles": "10,90"}, "701", "between 0 and 1, such as '0.1,0.9', not '10'"),
    ("kw", {"quantiles": "p10"}, "701", "between 0 and 1"),
    ("kw", {"quantiles": "0.1,0.10"}, "701", "quantiles has 0.1 twice"),
    ("kw", {"output_length": 0}, "701", "output_length must be a whole number from 1 to"),
    ("kw", {"output_length": 2**32 + 1}, "701", "output_length must be"),
    ("kw", {"output_length": 2881}, "1599", "output_length must be from 1 to 2880"),
    ("kw", {"backtest": -1}, "701", "backtest must be"),
    ("kw", {"backtest": 1001}, "1599", "backtest windows; the limit is 1,000"),
    ("kw", {"output_interval": -1}, "701", "positive duration"),
    ("kw", {"model_options": "seed"}, "701", "name=value pairs"),
    ("kw", {"model_options": "priority=urgent"}, "1599", "Option priority must be"),
    ("kw", {"model_id": "nope"}, "1504", r"Model \[nope\] is not registered"),
    ("kw", {"model_id": "stray"}, "1599", "stray is a detector"),
    ("kw", {"model_id": "holtwinters", "quantiles": "0.5"}, "1599", "gives no quantiles"),
    ("kw, air", {"covariates": "air"}, "1599", "takes no covariates"),
]


@pytest.fixture(scope="module")
def node(cluster, weights, tmp_path_factory):
    command = [sys.executable, "-c", WITH_DIGEST, "start", "--standalone"]
    home, models = tmp_path_factory.mktemp("home"), {"chronos2": weights["chronos2"]}
    node = LocalNode(home, models, {}, cluster.config_node_port, command)
    with node, removed_afterwards(cluster):
        node.load("naive_forecaster")
        yield node


@pytest.fixture(scope="module")
def sql(cluster, node):
    with Sql(cluster, "both") as sql:
        sql.store("readings", READINGS, ["meter"])
        yield sql


class Clients:
    def __init__(self, sql, node):
        self.sql, self.address = sql, f"{LOOPBACK}:{node.port}"

    def in_sql(self, function, columns, arguments, since=0, timed_since=0):
        chosen = ", ".join(
            f'{old} AS "{new.replace(chr(34), 2 * chr(34))}"' for old, new in columns
        )
        time = f"CASE WHEN time >= {START_MS + timed_since * HOUR_MS} THEN time END AS time"
        data = f"SELECT {time if timed_since else 'time'}, meter, {chosen} FROM readings"
        data = f"({data} WHERE time >= {START_MS + since * HOUR_MS}) ORDER BY (meter, time)"
        named = (f"{k} => {v!r}" for k, v in arguments.items())
        return self.sql(f"SELECT * FROM {function}(data => {data}, {', '.join(named)})")

    def in_python(self, function, columns, arguments, since=0, timed_since=0):
        data = READINGS[["time", "meter"]].assign(**{new: READINGS[old] for old, new in columns})
        data = data[hours(data.time) >= since]
        data = data.assign(time=data.time.where(hours(data.time) >= timed_since))
        arguments = {name: getattr(value, "text", value) for name, value in arguments.items()}
        if function == "fleet_forecast":
            return fleet_forecast(data, self.address, keys="meter", **arguments)
        return call_function(function, data, self.address, "meter", arguments)


@pytest.fixture(params=["in_sql", "in_python"])
def client(request, sql, node):
    def run(columns, arguments, function="fleet_forecast", **rows):
        items = [item.split(" AS ") for item in re.split("[,;] ", columns)]
        usual = USUAL if function == "fleet_forecast" else {}
        through = getattr(Clients(sql, node), request.param)
        return through(function, [(i[0], i[-1]) for i in items], usual | arguments, **rows)

    run.is_sql = request.param == "in_sql"
    return run


def hours(times):
    return (times - pd.Timestamp(START_MS, unit="ms", tz="UTC")) / pd.Timedelta(hours=1)


def rows_of(result):
    result = result.apply(lambda column: hours(column) if column.dtype.kind == "M" else column)
    return list(map(tuple, result.astype(object).where(result.notna(), None).to_numpy().tolist()))


@pytest.mark.parametrize(("columns", "arguments", "names", "rows"), RESULTS)
def test_results(client, columns, arguments, names, rows):
    result = client(columns, arguments)
    assert (list(result), rows_of(result)) == (names.split(), rows)


@pytest.mark.parametrize(("columns", "arguments", "code", "message"), REFUSALS)
def test_refusals_need_no_row(client, columns, arguments, code, message):
    prefix = f"{code}: fleet_forecast: .*" if client.is_sql else ""
    with pytest.raises(SqlError if client.is_sql else FleetError, match=prefix + message):
        client(columns, arguments, since=9)


def test_no_rows_give_no_rows(client):
    result = client("kw", {}, since=9)
    assert result.empty and list(result) == ["meter", "time", "kw", "status"]


def test_rows_with_no_time_are_left_out(client):
    assert rows_of(client("air", {}, timed_since=3))[0] == ("a", 3, None, ONE)
    assert rows_of(client("air", {}, timed_since=2))[0] == ("a", 4, 23, "ok")
    assert rows_of(client("air", {}, timed_since=9))[0] == (
        "a",
        None,
        None,
        "The series has no rows.",
    )


def test_only_sql_takes_a_text_that_changes_for_a_forgotten_key(client):
    first, *others = rows_of(client("kw, note", {}))
    assert others == NEXT[1:]
    if client.is_sql:
        assert first[:3] == ("a", 3, None) and "The column note changes within" in first[3]
    else:
        assert first == NEXT[0]


def install_released_function(commit, cluster, jars, folder):
    command = [sys.executable, "-m", "ainode_batching", "install-sql", jars]
    command += ["--address", f"{LOOPBACK}:{cluster.sql_port}"]
    env = os.environ | checkout(commit, folder)
    return subprocess.run(command, cwd=folder, env=env, input="", capture_output=True, text=True)


def test_the_released_function_works_and_is_upgraded(cluster, current_jars, sql, node, tmp_path):
    def assert_works():
        for columns, arguments, _, rows in RESULTS[0], *RESULTS[6:11]:
            pairs = [(name, name) for name in columns.split(", ")]
            result = Clients(sql, node).in_sql("fleet_forecast", pairs, USUAL | arguments)
            assert rows_of(result) == rows

    try:
        released = install_released_function("0126582", cluster, current_jars, tmp_path)
        assert released.returncode == 0, released.stderr
        assert_works()
    finally:
        outcome = install_function(Server(port=cluster.sql_port), current_jars)
    assert re.search("Upgraded: .*fleet_forecast", outcome)
    assert_works()


def test_a_jar_with_frame_version_1_is_told_to_upgrade(cluster, current_jars, sql, node, tmp_path):
    # That release tries its jar in a statement before it replaces ours.
    released = install_released_function("c9de4fe", cluster, current_jars, tmp_path)
    assert released.returncode != 0
    assert "For SQL, run `ainode-batching install-sql` from the node's release." in released.stderr


class TestAFunctionThatNoClientKnows:
    @pytest.fixture(scope="class", autouse=True)
    @classmethod
    def installed(cls, cluster, current_jars, sql):
        command = [sys.executable, "-c", WITH_DIGEST, "install-sql", current_jars]
        command += ["--address", f"{LOOPBACK}:{cluster.sql_port}"]
        subprocess.run(command, stdin=subprocess.DEVNULL, check=True)
        yield
        sql.execute("DROP FUNCTION fleet_digest")
        install_function(Server(port=cluster.sql_port), current_jars)

    def test_its_rows(self, client):
        arguments = {"models": "naive_forecaster;chronos2", "above": 20.5}
        result = client("air, note", arguments, "fleet_digest")
        assert " ".join(result) == "meter at loud size odd by_naive_forecaster by_chronos2"
        assert result["size"].dtype.kind == "i" and rows_of(result)[0][4] is True
        assert rows_of(result.iloc[[0, 1, 2, 3, -1], :5]) == [
            ("a", 1, "É", 1, True),
            ("a", 2, None, None, None),
            ("a", 3, "ON", 2, False),
            ("b", 3, "", 0, False),
            ("c", 3, "X", 1, True),
        ]
        np.testing.assert_array_equal(result.iloc[[0, -1], 5], [23, 27])
        assert result["by_chronos2"][3] == 24 and 20 < result["by_chronos2"][0] < 30

    def test_a_series_may_give_no_rows(self, client):
        result = client("air, note", {"models": "naive_forecaster", "above": 26.5}, "fleet_digest")
        assert list(result.meter) == ["c"]

    def test_a_bad_series_may_end_the_statement(self, client):
        with pytest.raises((SqlError, FleetError), match="A note is missing"):
            client("air, note", {"models": "naive_forecaster", "strict": True}, "fleet_digest")
