"""The parts of `ainode-batching run` that need no IoTDB."""

import json
import random
import sqlite3

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ainode_batching._errors import CommandError
from ainode_batching._run import retries
from ainode_batching._run.arguments import _failure_limit
from ainode_batching._run.destination import Destination
from ainode_batching._run.devices import DeviceList
from ainode_batching._run.failures import Cause, SqlFailure
from ainode_batching._run.retries import RetryPolicy, Verdict
from ainode_batching._run.slicer import Slicer
from ainode_batching._run.statement import FleetStatement
from ainode_batching._run.totals import NO_ROWS, Totals

CALL = "fleet_forecast(data => (SELECT * FROM r WHERE {slice}) ORDER BY (a, time), model_id => 'm')"
JOB = f"INSERT INTO f SELECT * FROM {CALL}"


def test_only_real_placeholders_are_filled():
    more = """ WHERE "{now}" <> 'it''s {slice}; now()' AND time > NOW( ) - 1d"""
    more += " /* {x} */ OR { Now } > 0"
    sql = FleetStatement(f"-- it's {{slice}}\n{JOB}{more}; -- done;").insert(
        "a = '{now}'", "T", "n'/1"
    )
    assert sql == (
        "-- it's {slice}\nINSERT INTO f SELECT * FROM fleet_forecast(data => (SELECT * FROM r "
        "WHERE (a = '{now}')) ORDER BY (a, time), model_id => 'm', run_slice => 'n''/1') WHERE "
        """"{now}" <> 'it''s {slice}; now()' AND time >  T  - 1d /* {x} */ OR  T  > 0"""
    )


def test_the_call_alone_keeps_what_with_has_named():
    named = "WITH d AS (SELECT * FROM r WHERE {slice}) "
    statement = FleetStatement(
        f'INSERT INTO "Db".f (time, v) {named}SELECT time, v FROM '
        'fleet_forecast(data => d, "fill" => 1)'
    )
    assert {*statement.arguments} == {"data", "fill"}
    assert Destination(statement.meaning, statement.function).database == "db"
    assert statement.select("c", "T", {"backtest": "1"}) == (
        "WITH d AS (SELECT * FROM r WHERE (c)) "
        'SELECT * FROM fleet_forecast(data => d, "fill" => 1, backtest => 1)'
    )
    assert statement.select("c", "T", {"data": "e", "fill": "2"}).endswith(
        '(data => e, "fill" => 2)'
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "one statement"),
        (f"SELECT * FROM {CALL}", "begins with INSERT INTO"),
        (f"USE db; {JOB}", "one statement"),
        (f"{JOB}; {JOB}", "one statement"),
        (JOB.replace("{slice}", "true"), "has no {slice}"),
        (JOB.replace("{slice}", "'{slice}'"), "has no {slice}"),
        (JOB.replace("{slice}", "true") + " WHERE {slice}", "data has no {slice}"),
        (JOB.replace("{slice}", "{slices}"), "has {slices}"),
        (JOB.replace("'m'", "'m"), "' that is not closed"),
        (JOB[:-1], "parentheses"),
        (JOB.replace("fleet_forecast", "forecast"), "calls 0"),
        (f"{JOB} UNION SELECT * FROM {CALL}", "calls 2"),
        (JOB.replace("data => ", "").replace("model_id => ", ""), "Name the arguments"),
    ],
)
def test_a_statement_that_cannot_be_sliced_is_refused(text, message):
    with pytest.raises(CommandError, match=message):
        FleetStatement(text)


def test_a_file_as_editors_save_it(tmp_path):
    file = tmp_path / "job.sql"
    file.write_bytes(
        f"-- Zähler\n{JOB.replace(' FROM', chr(10) + 'FROM')};\n".replace("\n", "\r\n").encode(
            "utf-8-sig"
        )
    )
    assert FleetStatement.read(file).meaning == FleetStatement(JOB).meaning
    file.write_text(JOB, "utf-16")
    with pytest.raises(CommandError, match="as UTF-8"):
        FleetStatement.read(file)
    file.write_text(JOB + " " * 2**20)
    with pytest.raises(CommandError, match="larger than 1 MiB"):
        FleetStatement.read(file)


TAGS = st.sampled_from(
    [None, "", "a", "b", "it's", "*", "a*", "{now}", "\\", "电", "') OR ('1'='1"]
)


@given(st.sets(st.tuples(TAGS, TAGS, TAGS), min_size=1, max_size=60), st.data())
def test_a_condition_selects_exactly_its_devices(keys, data):
    devices, oracle = DeviceList(["a", 'b"', "c"], keys, None), sqlite3.connect(":memory:")
    oracle.create_function("strcmp", 2, lambda a, b: None if a is None else int(a != b))
    oracle.execute('CREATE TABLE t (a, "b""", c)')
    oracle.executemany("INSERT INTO t VALUES (?, ?, ?)", keys)
    start = data.draw(st.integers(0, len(keys) - 1))
    some = devices.fitting(range(start, data.draw(st.integers(start + 1, len(keys)))))
    assert some.start == start and some
    selected = oracle.execute(f"SELECT * FROM t WHERE {devices.condition(some)}")
    assert set(selected) == {devices.keys[n] for n in some}
    assert devices.between(devices.keys[start], devices.keys[some[-1]]) == some


def test_a_condition_has_no_or_across_columns_and_a_bounded_length():
    devices = DeviceList(["a", "b"], ((f"{n // 100}", f"{n:090}") for n in range(9000)), None)
    assert devices.fitting(range(50, 4000)) == range(50, 100)
    assert devices.fitting(range(100, 4000)) == range(100, 2100)
    assert devices.condition(range(100, 300)) == """"a" IN ('1', '10')"""
    assert " OR " not in devices.condition(range(50, 100))


def drain(slicer, cost, timeout_s=60, error_of=lambda devices: None):
    """Returns the slices that ended, and those that failed."""
    policy, ended, failed = RetryPolicy(slicer), [], []
    while slicer:
        seconds, rows = cost(devices := slicer.take())
        code = 720 if seconds > timeout_s else 1526 if rows > 3_000_000 else error_of(devices)
        if code:
            policy.failed(devices, SqlFailure(f"{code}: Any words."))
            failed.append(devices)
        else:
            slicer.ended(devices, seconds, rows)
            policy.succeeded()
            ended.append(devices)
    return ended, failed


def covered(slices):
    return sorted(n for devices in slices for n in devices)


@pytest.mark.parametrize(
    ("each_s", "rows", "timeout_s", "size", "failures"),
    [
        (0.05, 1, 60, 300, 0),
        (0.05, 1, 10, 50, 0),
        (1e-5, 1, 60, 4096, 0),
        (1e-5, 10_000, 60, 100, 0),
    ],
)
def test_slices_settle_by_time_and_by_rows(each_s, rows, timeout_s, size, failures):
    slicer = Slicer(20_000, [], lambda devices: devices, timeout_s)
    ended, failed = drain(slicer, lambda some: (each_s * len(some), rows * len(some)), timeout_s)
    assert covered(ended) == [*range(20_000)]
    assert (len(ended[-2]), len(failed)) == (pytest.approx(size, abs=1), failures)


def test_a_cost_for_each_statement_does_not_shrink_the_slices():
    ended, _ = drain(Slicer(1600, [], lambda devices: devices, 60), lambda some: (20, 1))
    assert len(ended) == 100


@pytest.mark.parametrize("cost", [(100, 1), (1, 10**7)])
def test_a_device_that_fits_no_statement_is_given_up_alone(cost):
    slicer = Slicer(9000, [range(100, 200), range(50, 150)], lambda devices: devices, 60)
    ended, failed = drain(slicer, lambda some: cost if 5000 in some else (0.1, 1))
    assert covered(ended) == [n for n in range(9000) if n != 5000 and not 50 <= n < 200]
    assert len(failed) <= 12 + 3 and len(ended) < 80


@pytest.mark.parametrize("code", [701, 751, 607, 301, 1599])
def test_any_error_of_a_few_devices_costs_only_them_and_little_work(code):
    faulty = set(random.Random(code).sample(range(3000), 30))
    ended, failed = drain(
        Slicer(3000, [], lambda devices: devices, 60),
        lambda some: (0.014 * len(some), 1),
        error_of=lambda some: None if faulty.isdisjoint(some) else code,
    )
    assert covered(ended) == sorted(set(range(3000)) - faulty)
    # At worst, all of a failed slice's devices were forecast for nothing.
    assert sum(map(len, failed)) < 3000 and len(ended) + len(failed) < 500


@pytest.mark.parametrize(
    ("code", "cause"),
    [
        (720, Cause.TIMEOUT),
        (1522, Cause.TIMEOUT),
        (719, Cause.TOO_LARGE),
        (1526, Cause.TOO_LARGE),
        (803, Cause.FINAL),
        (1527, Cause.FINAL),
        (1530, Cause.FINAL),
        (701, Cause.VALUE),
        (1012, Cause.OUTAGE),
        (1529, Cause.OUTAGE),
        (1599, Cause.UNKNOWN),
        ("Cannot talk to IoTDB", Cause.OUTAGE),
    ],
)
def test_only_the_code_says_what_a_failure_means(code, cause):
    for words in "Neu formuliert.", "the series [a]: DataNode's heap, execution is time out":
        assert SqlFailure(f"{code}: {words}").cause is cause


def test_a_statement_that_fails_for_no_device_blames_none_and_ends_the_run(monkeypatch):
    slicer = Slicer(1, [], lambda devices: devices, 60)
    policy, failure = RetryPolicy(slicer), SqlFailure("701: No column.", Cause.STATEMENT)
    assert {policy.failed(slicer.take(), failure) for _ in range(9)} == {Verdict.RETRIED}
    monkeypatch.setattr(retries, "_BROKEN_STATEMENT_PATIENCE_S", -1)
    with pytest.raises(CommandError, match="No column"):
        policy.failed(slicer.take(), failure)


@pytest.mark.parametrize(
    ("start", "end", "sources", "stores_all"),
    [
        ("f SELECT * FROM", "", "time=a a=time v=kw", True),
        ('"Db"."F" SELECT time, x."A" AS b, kw + 1 FROM', "AS x", "time=time a=a", True),
        ("f (v, a) SELECT kw load, a FROM", "x WHERE status = 'ok'", "v=kw a=a", True),
        ("f WITH d AS (SELECT 1 FROM r) SELECT time, f(a, 2), kw FROM", "", "time=time v=kw", True),
        ("f SELECT time, a || 'x' FROM", "WHERE kw > 0", "time=time", False),
        ("f SELECT time, a FROM", "WHERE status = 'OK'", "time=time a=a", False),
        ("f SELECT time, a FROM", "LIMIT 5", "time=time a=a", False),
        ("f SELECT time, a FROM", "JOIN b USING (a)", "", False),
        ("f SELECT time, a FROM (SELECT time, upper(a) AS a FROM", ")", "", False),
    ],
)
def test_only_columns_that_are_surely_unchanged_are_followed(start, end, sources, stores_all):
    statement = FleetStatement(f"INSERT INTO {start} {CALL} {end}")
    destination = Destination(statement.meaning, statement.function)
    followed = destination.sources(["time", "a", "v"], ["A", "time", "kw"])
    assert " ".join(map("=".join, followed.items())) == sources
    assert (destination.table, destination.stores_every_ok_row) == ("f", stores_all)


def test_totals_group_reasons_and_stay_small():
    part, totals = Totals(), Totals()
    for n in range(1000):
        part.add(f"It has {n:,} steps, since 2026-01-{n % 28 + 1:02}.", [[f"m{n}"]])
        part.add(f"Reason {chr(0x4E00 + n)}", [["x"]])
    part.add("ok", [["a"], ["b"]])
    part.add(NO_ROWS, [[None]])
    for _ in range(2):
        totals.merge(json.loads(json.dumps(part.as_json())))
    assert str(totals) == "4 ok, 4,000 failed, 2 with no rows"
    assert [group.count for group in totals.failures[:2]] == [2000, 2 * 971]
    assert len(json.dumps(totals.as_json())) < 5000


@pytest.mark.parametrize(
    ("text", "most"), [("0", 0), ("7", 7), ("1%", 3), ("0.07", 21), ("100 %", 300)]
)
def test_max_failed(text, most):
    assert _failure_limit(text).allows(most, 300) and not _failure_limit(text).allows(most + 1, 300)


@pytest.mark.parametrize("text", ["-1", "1.0", "101%", "1,5%", "", "nan"])
def test_a_max_failed_that_is_unclear_is_refused(text):
    with pytest.raises(ValueError, match="a number of series"):
        _failure_limit(text)
