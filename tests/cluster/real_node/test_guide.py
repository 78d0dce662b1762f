"""Every SQL statement in the fleet guide, with real Chronos-2."""

import contextlib
import re
import time

import numpy as np
import pandas as pd
import pytest

from ainode_batching._harness.local.runs import run_statement
from support.fleet_sql import HOUR_MS, Sql, ticks
from support.nodes import ROOT

GUIDE = (ROOT / "docs/user-guide/fleet.md").read_text()
STATEMENTS = {
    section.partition("\n")[0]: [
        statement.strip()
        for block in re.findall(r"```sql\n(.*?)```", section, re.DOTALL)
        for statement in block.split(";\n")[:-1]
    ]
    for section in GUIDE.split("\n## ")
    if "```sql" in section
}
METERS = [("north", "m1"), ("north", "m2"), ("south", "m1")]
# Shorter than the guide's 14 days, so that no row leaves them while the tests run.
HOURS = np.arange(-13 * 24, 50)
LAST = -2


def temperature(hours):
    return 10 + 5 * np.sin(2 * np.pi * hours / 24)


def usual_kw(number, hours):
    return 20 * (number + 1) + temperature(hours)


@pytest.fixture(scope="module")
def readings():
    """Up to two hours ago, with tomorrow's temperature. north.m1 has NULLs and missing rows."""
    this_hour, rng = int(time.time() * 1000) // HOUR_MS * HOUR_MS, np.random.default_rng(0)
    frames = []
    for number, (site, meter) in enumerate(METERS):
        kw = usual_kw(number, HOURS) + rng.normal(0, 0.5, len(HOURS))
        columns = {"kw": np.where(HOURS > LAST, np.nan, kw), "temperature": temperature(HOURS)}
        frames.append(pd.DataFrame({"site": site, "meter": meter, **columns}, index=HOURS))
    frames[0].loc[-40:-36, "kw"] = np.nan
    frames[0] = frames[0].drop(range(-70, -60))
    for meter, hours in ("new", [LAST]), ("silent", HOURS[:200]), ("gone", [-500, -499]):
        frames.append(pd.DataFrame({"site": "south", "meter": meter, "kw": 1.0}, index=hours))
    readings = pd.concat(frames)
    return readings.assign(time=this_hour + readings.index * HOUR_MS)


@pytest.fixture(scope="module")
def sql(cluster, node, readings):
    with Sql(cluster, "guide") as sql:
        for create in STATEMENTS["The nightly job"][:2]:
            sql.execute(create)
        sql.store("readings", readings, ["site", "meter"])
        yield sql


@pytest.fixture
def nightly(sql, cluster):
    """Runs the job, and gives what the guide reads of it and what it checks."""
    _, _, job, latest, check = STATEMENTS["The nightly job"]
    sql.execute("DELETE FROM forecasts")
    assert set(sql(check)["status"]) == {"no forecast"}

    def run(change=str):
        process = run_statement(cluster, change(job), "guide", "readings")
        # Half of these meters cannot be forecast.
        assert process.returncode == 1 and "1 with no rows" in process.stdout, process.stdout
        return sql(latest), sql(check).set_index("meter")["status"]

    return run


def of_meter(frame, number):
    site, meter = METERS[number]
    return frame[(frame["site"] == site) & (frame["meter"] == meter)].sort_values("time")


def assert_a_day(rows, readings, from_midnight=False):
    last_ms = readings.loc[LAST, "time"].iloc[0]
    for number in range(len(METERS)):
        forecast, steps = of_meter(rows, number), np.arange(1, 25)
        if from_midnight:
            first = forecast["time"].iloc[0]
            assert first == first.normalize() and 0 < first.timestamp() - time.time() + 600 < 87_000
            steps += (first.value // 10**6 - last_ms) // HOUR_MS - 1
        assert list(ticks(forecast["time"])) == list(last_ms + steps * HOUR_MS)
        assert np.abs(forecast["kw"] - usual_kw(number, LAST + steps)).max() < 1


def test_the_tests_below_run_every_statement():
    assert {section: len(statements) for section, statements in STATEMENTS.items()} == {
        "The nightly job": 5,
        # test_guide_weather.py runs these two.
        "Weather": 2,
        "Site totals": 1,
        # test_guide_holidays.py runs these two.
        "Holidays": 1,
        "Blending models": 1,
        "Kinds of data": 5,
        "Alerts": 1,
        "Scoring": 2,
        "Tree-model data": 2,
    }


def test_the_nightly_job(nightly, readings):
    latest, wrong = nightly()
    good = latest[latest["status"] == "ok"]
    assert_a_day(good, readings, from_midnight=True)
    assert ((good["kw_p10"] < good["kw"]) & (good["kw"] < good["kw_p90"])).all()
    assert len(wrong) == 3 and wrong["gone"] == "no forecast"
    assert "only one value" in wrong["new"] and "max_staleness" in wrong["silent"]


def test_a_later_failure_is_not_hidden_and_harms_no_stored_forecast(sql, nightly):
    nightly()
    before = sql("SELECT * FROM forecasts WHERE succeeded = 'true'")
    # Each meter's last input row then lies among the forecasts.
    failing = "ORDER BY (site, meter, time)", "max_staleness => 2d"
    until = f"AND time < {ticks(before['time']).max()}) {failing[0]}"
    latest, wrong = nightly(
        lambda job: re.sub(rf"\)\s+{re.escape(failing[0])}", f" {until}", job).replace(
            failing[1], "max_staleness => 1h"
        )
    )
    assert len(latest) == 5 and len(wrong) == 6 and latest["kw"].isna().all()
    assert sql("SELECT * FROM forecasts WHERE succeeded = 'true'").equals(before)


def two_days_ago(job):
    """As if it had run two days ago, so that its forecasts have their readings."""
    return job.replace("output_start_time => {now}", "output_start_time => {now} - 2d").replace(
        "horizon => 1d", "horizon => 2d"
    )


def test_alerts(sql, readings):
    when = readings.loc[LAST + 1, "time"].iloc[0]
    sql.execute(
        "INSERT INTO readings (time, site, meter, kw) "
        f"VALUES ({when}, 'north', 'm2', 500), ({when}, 'south', 'm1', {usual_kw(2, LAST + 1)})"
    )
    try:
        alerts = sql(*STATEMENTS["Alerts"]).set_index("meter")
        longer = sql(STATEMENTS["Alerts"][0].replace("- 6h", "- 6d")).set_index("meter")
    finally:
        sql.execute(f"DELETE FROM readings WHERE time = {when}")
        sql.store("readings", readings.loc[[LAST + 1]], ["site", "meter"])
    assert sorted(alerts.index) == ["m2", "new"] and "only one value" in alerts["status"]["new"]
    assert (alerts["kw"]["m2"], ticks(alerts["time"][["m2"]])[0]) == (500, when)
    assert alerts["kw_expected"]["m2"] == pytest.approx(usual_kw(1, LAST + 1), abs=1)
    assert np.isnan(longer["kw"]["silent"]) and longer["status"]["silent"] == "ok"


def test_scoring(sql, nightly):
    nightly(two_days_ago)
    stored, scores = map(sql, STATEMENTS["Scoring"])
    scored = stored[stored["scored"] > 0]
    assert len(stored) == 5 and len(scored) == 3 and scored["mean_error"].between(0.2, 0.8).all()
    assert sorted(scores.query("model == 'chronos2' and status != 'ok'")["meter"]) == [
        "gone",
        "new",
    ]
    scores = scores[scores["meter"].isin(["m1", "m2"])].pivot(
        index=["site", "meter"], columns="model"
    )
    assert list(scores.index) == METERS and (scores["status"] == "ok").all(axis=None)
    assert list(scores["mae"]) == ["chronos2", "holtwinters(sp=24)", "seasonal_naive"]
    # Yesterday's noise adds to today's, so a perfect model scores 0.71.
    assert (scores["mae", "chronos2"] / scores["mae", "seasonal_naive"]).between(0.6, 0.9).all()
    assert scores["coverage", "chronos2"].between(0.65, 0.95).all()


def test_kinds_of_data(sql):
    # How well a model does depends on the hour at which the data ends.
    random, now = np.random.default_rng(0), "2026-03-04T02:16:38"
    hours = pd.date_range(end=pd.Timestamp(now, tz="UTC").floor("h"), periods=28 * 24, freq="h")
    total = np.arange(len(hours)) % 500 * 2.0
    sun = np.sin((hours.hour.to_numpy() - 6) * np.pi / 12).clip(0).round(9)
    sold = hours[-1] - pd.to_timedelta(random.choice(400 * 24, 1600, replace=False), "h")
    office = hours[(hours.day_of_week < 5) & (hours.hour >= 8) & (hours.hour < 18)]
    changes = hours[hours.hour.isin([6, 22])]
    tables = {
        "totals meter kwh": (hours, np.where(np.arange(len(hours)) == 300, -9999, total)),
        "yields panel kwh": (hours[sun > 0], sun[sun > 0]),
        "rooms room setpoint": (changes, np.where(changes.hour == 6, 21, 17)),
        "sales item units": (sold, np.full(1600, 2)),
        "doors door visitors": (office, office.hour),
    }
    for names, (times, readings) in tables.items():
        table, key, value = names.split()
        names = np.arange(len(times)) % (8 if table == "sales" else 1)
        rows = pd.DataFrame({"time": times, key: names.astype(str), value: readings})
        sql.store(table, rows, [key])
    recipes = (statement.replace("now()", now) for statement in STATEMENTS["Kinds of data"])
    results = totals, yields, rooms, sales, doors = [*map(sql, recipes)]
    assert all(set(result["status"]) == {"ok"} for result in results)
    np.testing.assert_allclose(totals["kwh"], 48, rtol=0.02)
    np.testing.assert_allclose(yields["kwh"], sun[:24].sum(), rtol=0.02)
    awake = rooms["time"].dt.hour.between(6, 21)
    np.testing.assert_allclose(rooms["setpoint"], np.where(awake, 21, 17), atol=0.5)
    assert sales["next_four_weeks"].mean() == pytest.approx(28, rel=0.15)
    assert doors["time"].dt.day_of_week.max() == 4 and "Mon, Tue" in doors["note"][0]
    np.testing.assert_allclose(doors["visitors"], doors["time"].dt.hour, atol=0.5)


def test_tree_model_data(cluster, sql, readings):
    with contextlib.closing(cluster.tree_session()) as session:
        for number, (site, meter) in enumerate(METERS):
            rows = of_meter(readings, number).dropna()
            pairs = ", ".join(
                f"({t}, {kw})" for t, kw in zip(rows["time"], rows["kw"], strict=True)
            )
            session.execute_non_query_statement(
                f"INSERT INTO root.plant.{site}.{meter} (time, kw) VALUES {pairs}"
            )
    create, select = STATEMENTS["Tree-model data"]
    sql.execute(create)
    assert_a_day(sql(select), readings)
