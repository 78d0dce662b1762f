"""Clock changes and other zones' dates, through real SQL, with real Chronos-2."""

import numpy as np
import pandas as pd
import pytest

from ainode_batching._harness.demo.fleet_job import STATEMENT, TABLES
from ainode_batching._harness.local.runs import run_statement
from support.fleet_sql import Sql
from support.repeating_node import meters, opening_hours, until

BERLIN = "Europe/Berlin"
DATABASE = "clock_changes"


def office(times):
    return times, opening_hours(times) + np.random.default_rng(0).normal(0, 2, len(times))


def local_times(result):
    return pd.DatetimeIndex(pd.to_datetime(result["time"], utc=True)).tz_convert(BERLIN)


@pytest.fixture(scope="module")
def sql(cluster, node):
    node.load("chronos2")
    with Sql(cluster, DATABASE, BERLIN) as sql:
        for table in TABLES:
            sql.execute(f"CREATE TABLE {table}")
        yield sql


@pytest.mark.parametrize(("day", "hours"), [("2025-03-30", 23), ("2025-10-26", 25)])
def test_the_nightly_job_has_all_of_the_day_at_its_local_hours(
    cluster, sql, monkeypatch, day, hours
):
    monkeypatch.setenv("TZ", BERLIN)
    now = pd.Timestamp(day) - pd.Timedelta("2h")
    readings = meters(hourly=office(until(now, 14)), quarterly=office(until(now, 14, "15min")))
    sql.execute("DELETE FROM forecasts")
    sql.store("readings", readings.assign(site="a"), ["site", "meter"])
    weather = meters(a=office(until(now + pd.Timedelta("2D"), 16))).rename(
        columns={"meter": "site"}
    )
    sql.store("weather", weather[["time", "site"]].assign(temperature=10.0), ["site"])
    # The job is that of an evening long ago, so it must not see the later rows.
    job = STATEMENT.replace("{slice}", "{slice} AND time < {now}")
    job = job.replace("{now}", now.tz_localize(BERLIN).isoformat())
    process = run_statement(cluster, job, DATABASE, "readings")
    assert process.returncode == 0, process.stdout
    stored = sql("SELECT * FROM forecasts")
    assert stored.groupby("meter").size().to_dict() == {"hourly": hours, "quarterly": 4 * hours}
    times = local_times(stored)
    assert set(times.strftime("%Y-%m-%d")) == {day}
    assert ((stored["kw"] > 50) == (opening_hours(times) > 50)).all()
    assert stored["note"].str.contains("calendar => 'continuous' keeps it to UTC").all()


def test_scores_across_a_clock_change(sql):
    sql.store("offices", meters(a=office(until("2025-10-28", 28))), ["meter"])
    call = (
        "SELECT mae FROM fleet_evaluate(data => offices ORDER BY (meter, time), "
        "models => 'chronos2', horizon => 1d, backtest => 2, season => 168{})"
    )
    local, continuous = (sql(call.format(more)) for more in ("", ", calendar => 'continuous'"))
    assert (local["mae"] < 4).all() and (continuous["mae"] > 6).all()


def test_daily_rows_at_berlins_midnight_keep_their_weekend_in_utc(cluster, sql):
    days = until("2025-08-06", 120, "D")
    sql.store("days", meters(a=(days, np.where(days.day_of_week < 5, 100.0, 10))), ["meter"])
    with Sql(cluster, DATABASE, "UTC") as in_utc:
        result = in_utc(
            "SELECT * FROM fleet_forecast(data => days ORDER BY (meter, time), "
            "model_id => 'chronos2', align_to => 1d, horizon => 7d)"
        )
    times = local_times(result)
    assert times.tolist() == until("2025-08-13", 7, "D").tolist()
    assert times[result["kw"] < 50].day_name().tolist() == ["Saturday", "Sunday"]
