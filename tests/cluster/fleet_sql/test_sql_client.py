"""What the function sends, and what it does with each kind of answer, in a real IoTDB."""

import contextlib
import itertools
import re
import struct
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest

from iotdb.ainode.core.inference.api import InferenceError
from iotdb.ainode.core.inference.api.errors import Overloaded, TimedOut
from iotdb.ainode.core.inference.wire import frame
from iotdb.utils.exception import StatementExecutionException as SqlError
from support.fleet_sql import Sql, function_is_running, texts_of, ticks
from support.nodes import eventually
from support.scripted_node import sums

METERS, POINTS = 400, 10
READINGS = "(SELECT time, site, meter, kw FROM readings)"
ORDERED = f"{READINGS} ORDER BY (site, meter, time)"
TYPES = 'types ORDER BY ("Site Id", time)'


@pytest.fixture(scope="module")
def sql(cluster):
    meter, time = np.divmod(np.arange(METERS * POINTS), POINTS)
    readings = {"time": time, "site": [f"s{n % 7}" for n in meter], "meter": meter.astype(str)}
    with Sql(cluster, "pipe") as sql:
        sql.store("readings", pd.DataFrame({**readings, "kw": meter}), ["site", "meter"])
        sql.execute(
            'CREATE TABLE types ("Site Id" STRING TAG, "a,b" DOUBLE FIELD, "Power ""kW""" DOUBLE '
            "FIELD, count INT32 FIELD, total INT64 FIELD, ratio FLOAT FIELD, holiday BOOLEAN FIELD)"
        )
        sql.execute(
            "INSERT INTO types VALUES (1, 'x', 1.5, 2.5, 3, 4, 0.5, true), "
            "(2, 'x', NULL, 7, NULL, NULL, NULL, NULL), (3, 'x', 0, 0, 0, 0, 0, false)"
        )
        yield sql


def call(data=ORDERED, arguments="output_length => 2"):
    return f"SELECT * FROM fleet_forecast(data => {data}, model_id => 'm', {arguments})"


def assert_every_meter(rows, failed=()):
    good = rows[rows["status"] == "ok"]
    expected = [(n, n * POINTS) for n in range(METERS) if n not in failed for _ in range(2)]
    assert sorted(zip(good["meter"].astype(int), good["kw"], strict=True)) == expected
    assert sorted(rows["meter"][rows["status"] != "ok"].astype(int)) == sorted(failed)


@pytest.mark.parametrize(
    "data",
    [
        ORDERED,
        "readings ORDER BY (site, meter, time)",
        f"{READINGS} ORDER BY (site DESC, meter, time DESC)",
        f"{READINGS} ORDER BY (meter DESC NULLS FIRST, site, time)",
        f"{READINGS} ORDER BY (site, meter)",
        f'{READINGS} AS r ORDER BY (r.SITE, r."meter", Time)',
        "(SELECT time, site, meter, kw FROM readings ORDER BY time) ORDER BY (meter, time)",
    ],
)
def test_any_order_that_groups_the_keys(sql, scripted, data):
    assert_every_meter(sql(call(data)))
    assert sum(chunk.rows.series for chunk in scripted.chunks) == METERS


@pytest.mark.parametrize("blank", ["", " , "])
def test_blank_text_is_the_default(sql, scripted, blank):
    blanks = (f"{name} => '{blank}'" for name in ("targets", "covariates", "quantiles"))
    assert_every_meter(sql(call(arguments=f"output_length => 2, {', '.join(blanks)}")))


def test_values_of_every_type_are_sent_as_doubles(sql, scripted):
    names = """'"power ""KW\"\"", "a,b", holiday, count, total, ratio'"""
    sql(call(TYPES, f"targets => {names}, output_length => 1"))
    (chunk,), nan = scripted.chunks, np.nan
    np.testing.assert_array_equal(
        chunk.rows.doubles.T, [[2.5, 1.5, 1, 3, 4, 0.5], [7, nan, nan, nan, nan, nan], [0] * 6]
    )
    assert 0 < int(chunk.request.options["timeout_ms"]) <= 60_000


@pytest.mark.parametrize(
    ("zone", "sent"),
    [("Europe/Berlin", "Europe/Berlin"), ("+0530", "+05:30"), ("GMT-8", "-08:00"), ("UTC", "")],
)
def test_the_zone_is_the_sessions(cluster, sql, scripted, zone, sent):
    with Sql(cluster, "pipe", zone) as abroad:
        abroad.execute(call(TYPES))
    assert scripted.checks[0].rows.head["times"]["zone"] == sent


@pytest.mark.parametrize(
    ("data", "arguments", "message"),
    [
        (READINGS, "", r"needs an ORDER BY .* ORDER BY \(site, meter, time\)\."),
        (
            f"{READINGS} PARTITION BY (site, meter) ORDER BY time",
            "",
            r"BY \(site, meter, time\) in",
        ),
        (f"{READINGS} ORDER BY (time, meter)", "", r"after the keys. Write ORDER BY \(meter, time"),
        (READINGS + " ORDER BY time", "targets => 'meter'", "boolean columns, and meter is STRING"),
        (ORDERED, "timecol => 'kw'", "must be a TIMESTAMP column, and kw is DOUBLE"),
        (ORDERED, "backtest => 500, output_length => 2880", "each series would give 1,440,000"),
        ("(SELECT time, kw * 2 FROM readings) ORDER BY time", "", "Give it one with AS"),
        ("(SELECT time, kw, kw FROM readings) ORDER BY time", "targets => 'kw'", "two columns"),
    ],
)
def test_what_only_sql_can_get_wrong_fails_before_any_row_is_sent(
    sql, scripted, data, arguments, message
):
    with pytest.raises(SqlError, match=f"701: fleet_forecast: .*{message}"):
        sql(call(data, arguments or "output_length => 2"))
    assert not scripted.chunks


def test_text_keys_come_back_unchanged(sql, scripted):
    keys = ["it's", 'say "hi"', "a,b", "Zähler 电表 🔌", " ", "", "null", "%s\\n", None]
    sql.execute("CREATE TABLE texts (name STRING TAG, part STRING TAG, kw DOUBLE FIELD)")
    literals = ["NULL" if key is None else "'" + key.replace("'", "''") + "'" for key in keys]
    rows = (f"({t}, {key}, 'p', {n})" for n, key in enumerate(literals) for t in (1, 2))
    sql.execute(f"INSERT INTO texts VALUES {', '.join(rows)}")
    result = sql(call("texts ORDER BY (name, part, time)", "output_length => 1")).sort_values("kw")
    assert texts_of(result["name"]) == keys
    assert result["kw"].tolist() == [2 * n for n in range(len(keys))]


@pytest.mark.parametrize(
    ("kind", "first", "second"),
    [
        ("BOOLEAN", "false", "true"),
        ("INT32", "-2147483648", "7"),
        ("INT64", "9007199254740992", "9007199254740993"),
        ("FLOAT", "0.1", "0.2"),
        ("DOUBLE", "0.1", "1e300"),
        ("TEXT", "'a'", "'ä'"),
        ("BLOB", "X'00'", "X'00ff'"),
        ("DATE", "'2026-01-31'", "'2026-02-01'"),
        ("TIMESTAMP", "5", "6"),
    ],
)
def test_keys_of_every_type(sql, scripted, kind, first, second):
    table = f"keys_{kind}"
    sql.execute(f"CREATE TABLE {table} (k {kind} FIELD, kw DOUBLE FIELD)")
    rows = (f"({t}, {key}, {t})" for t, key in enumerate([first, second, "NULL"] * 2))
    sql.execute(f"INSERT INTO {table} VALUES {', '.join(rows)}")
    forecast = call(f"{table} ORDER BY (k, time)", "output_length => 1")
    got, stored = sql(forecast).sort_values("kw"), sql(f"SELECT k FROM {table} WHERE time < 3")
    assert got["kw"].tolist() == [3, 5, 7]
    pd.testing.assert_series_equal(got["k"], stored["k"], check_index=False, check_exact=True)


def test_three_small_chunks_are_in_flight_first_and_later_ones_grow(sql, scripted):
    together, order = threading.Barrier(3), itertools.count()

    def script(chunk):
        if next(order) < 3:
            together.wait(30)
        return sums(chunk)

    scripted.script = script
    assert_every_meter(sql(call()))
    sizes = [chunk.rows.series for chunk in scripted.chunks]
    assert sizes[:3] == [4] * 3 and max(sizes) > 16


def test_overload_is_waited_out(sql, scripted):
    refusals = iter(range(7))

    def script(chunk):
        if next(refusals, None) is not None:
            raise Overloaded("the queue is full")
        return sums(chunk)

    scripted.script = script
    assert_every_meter(sql(call()))


def test_a_series_that_times_out_fails_alone(sql, scripted):
    def script(chunk):
        if 123 in chunk.rows.doubles:
            raise TimedOut("after 5 ms")
        return sums(chunk)

    scripted.script = script
    rows = sql(call())
    assert_every_meter(rows, failed=[123])
    failed = rows[rows["status"] != "ok"]
    assert failed["status"].tolist() == ["Timed out after 5 ms"]
    assert list(ticks(failed["time"])) == [POINTS - 1] and failed["kw"].isna().all()
    alone = [chunk.rows for chunk in scripted.chunks if set(chunk.rows.doubles[0]) == {123}]
    assert [bool(rows.head["abandoned"]) for rows in alone] == [False, False, True]


def test_another_refusal_fails_the_statement_with_the_nodes_message(cluster, sql, scripted):
    def script(chunk):
        raise InferenceError("The model is 100% gone.")

    scripted.script = script
    with pytest.raises(SqlError, match=r"1599: fleet_forecast: The model is 100% gone\."):
        sql(call())
    eventually(lambda: not function_is_running(cluster))
    # A SELECT that is between two fetches learns only that its query is gone.
    logged = r"WARN \w+ fleet_forecast for root@127.0.0.1 failed: The model is 100% gone"
    assert re.search(logged, cluster.data_nodes[0].log.read_text())


def test_a_fleet_that_only_times_out_is_given_up(cluster, sql, scripted):
    def script(chunk):
        raise TimedOut("after 5 ms")

    scripted.script = script
    with pytest.raises(SqlError, match=r"1522: .*20 requests in a row.* Timed out after 5 ms"):
        sql(call())
    eventually(lambda: not function_is_running(cluster))
    assert len(scripted.chunks) < 40


def test_a_node_that_restarts_gets_only_the_open_chunks_again(sql, scripted):
    answered, back_s = [], []

    def script(chunk):
        if len(answered) >= 4 and not back_s:
            back_s.append(time.monotonic() + 3)
        if back_s and time.monotonic() < back_s[0]:
            raise ConnectionAbortedError
        answered.append(chunk.rows.series)
        return sums(chunk)

    scripted.script = script
    assert_every_meter(sql(call()))
    assert back_s and sum(answered) == METERS


@pytest.mark.parametrize(
    "damage",
    [
        lambda reply: reply[:-1],
        lambda reply: reply + b"\0",
        lambda reply: reply[:10],
        lambda reply: reply[:12] + struct.pack("<i", 2**31 - 1) + reply[16:],
        lambda reply: reply[:-12] + struct.pack("<i", 1) + reply[-8:],
        lambda reply: reply[:-8] + struct.pack("<i", 2**31 - 1) + reply[-4:],
    ],
)
def test_a_damaged_reply(sql, scripted, damage):
    scripted.script = lambda chunk: damage(sums(chunk))
    with pytest.raises(SqlError, match="reply is damaged"):
        sql(call())


def test_a_node_of_another_version(sql, scripted, monkeypatch):
    monkeypatch.setattr(frame, "VERSION", 3)
    with pytest.raises(SqlError, match=r"version 2, and the node needs 3.*install-sql"):
        sql(call())


def test_a_node_that_reads_the_frame_as_a_block(sql, scripted):
    def decode(block):
        raise InferenceError("Input has -12170156 columns")

    scripted.decode = decode
    with pytest.raises(SqlError, match="It is stock AINode, or an older"):
        sql(call())


def test_an_overloaded_node_is_asked_again_for_the_layout(sql, scripted):
    def decode(block):
        scripted.decode = frame.decode
        raise Overloaded("all connections are taken")

    scripted.decode = decode
    assert_every_meter(sql(call()))


@contextlib.contextmanager
def stalled(cluster, scripted):
    """The node answers nothing inside the block, and gets no further chunk after it."""
    released = threading.Event()
    scripted.script = lambda chunk: released.wait(120) and sums(chunk)
    try:
        yield
    finally:
        released.set()
    eventually(lambda: not function_is_running(cluster))
    assert len(scripted.chunks) <= 3


def kill(sql):
    queries = sql("SHOW QUERIES")
    (query_id,) = queries["query_id"][queries["statement"].str.contains("fleet_forecast")]
    sql.execute(f"KILL QUERY '{query_id}'")


def elsewhere(cluster, statement):
    with Sql(cluster, "pipe") as sql:
        return sql(statement)


def test_kill_query_while_the_node_works(cluster, sql, scripted):
    with ThreadPoolExecutor() as threads, stalled(cluster, scripted):
        running = threads.submit(elsewhere, cluster, call())
        eventually(lambda: len(scripted.chunks) == 3)
        assert function_is_running(cluster)
        kill(sql)
        with pytest.raises(SqlError, match=r"(?i)killed"):
            running.result()
        # IoTDB's query thread is given back without waiting for the node.
        eventually(lambda: not function_is_running(cluster, "SeriesReader"))


def test_kill_query_while_the_node_is_overloaded(cluster, sql, scripted):
    def script(chunk):
        raise Overloaded("the queue is full")

    scripted.script = script
    with ThreadPoolExecutor() as threads:
        running = threads.submit(elsewhere, cluster, call())
        eventually(lambda: len(scripted.chunks) > 3)
        kill(sql)
        with pytest.raises(SqlError, match=r"(?i)killed"):
            running.result()
    eventually(lambda: not function_is_running(cluster))


def test_the_query_timeout(cluster, sql, scripted):
    with stalled(cluster, scripted):
        with pytest.raises(SqlError, match=r"^720"):
            sql.session.execute_query_statement(call(), 3000).todf()
        eventually(lambda: not function_is_running(cluster, "SeriesReader"))
    assert all(int(chunk.request.options["timeout_ms"]) <= 3000 for chunk in scripted.chunks)


def test_a_closed_session(cluster, sql, scripted):
    released = threading.Event()

    def script(chunk):
        if int(chunk.rows.doubles[0, 0]) % 7 == 6:
            released.wait(120)
            raise Overloaded("the queue is full")
        return sums(chunk)

    scripted.script = script
    with Sql(cluster, "pipe") as leaving:
        # Enough rows from the first sites for IoTDB to return a first page.
        leaving.session.execute_query_statement(call(arguments="output_length => 96"))
        eventually(lambda: function_is_running(cluster, "Pacer.receive"))
    released.set()
    eventually(lambda: not function_is_running(cluster))
