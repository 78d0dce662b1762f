"""Holidays and blends through real SQL, with real Chronos-2, and the fleet guide's recipes."""

import pandas as pd
import pytest

from iotdb.utils.exception import StatementExecutionException as SqlError
from support.fleet_sql import Sql
from support.manual import PAGES, statements
from support.weeks import mean_error, office

ZONE = "Europe/Berlin"
# The last day of each region's rows is a holiday.
HOLIDAYS = {"DE-BY": "2025-12-25", "US": "2025-11-27", "SA": "2025-09-23"}
ODD_REGION = 'o\'hara "x"; --'
CHRISTMAS_EVE = "2025-12-24T00:00:00+01:00"


@pytest.fixture(scope="module")
def readings():
    offices = [
        office(region, day, zone=ZONE, days_off=["2025-12-24"]).assign(site=region, meter="m1")
        for region, day in HOLIDAYS.items()
    ]
    rows = pd.concat([*offices, offices[1].assign(site=ODD_REGION)])
    return rows.assign(land=rows["site"])


@pytest.fixture(scope="module")
def sql(cluster, node, readings):
    with Sql(cluster, "guide_holidays", zone=ZONE) as sql:
        sql.execute(
            "CREATE TABLE readings (site STRING TAG, meter STRING TAG, land STRING ATTRIBUTE, "
            "kw DOUBLE FIELD)"
        )
        sql.store("readings", readings.drop(columns="land"), ["site", "meter"])
        sql.execute("UPDATE readings SET land = site")
        yield sql


def call(sql, arguments, function="fleet_forecast", columns="kw"):
    data = f"(SELECT time, site, meter, {columns} FROM readings) ORDER BY (site, meter, time)"
    return sql(
        f"SELECT * FROM {function}(data => {data}, horizon => 1d, backtest => 1, {arguments})"
    )


def recipe(sql, text, now):
    """Runs a statement of the guide on the Bavarian rows before that time."""
    (statement,) = (query for query in statements(PAGES["fleet.md"]) if text in query)
    statement = statement.replace("WHERE", f"WHERE site = 'DE-BY' AND time < {now} AND")
    return sql(statement.replace("now()", now))


def error_of(result, readings):
    actual = readings[readings["site"] == "DE-BY"].set_index("time")["kw"]
    return mean_error(result.assign(kw_actual=actual[result["time"]].to_numpy()))


@pytest.mark.parametrize(("argument", "columns"), [("site", "kw"), ("LAND", "kw, land")])
def test_a_key_or_an_attribute_holds_the_region(sql, argument, columns):
    plain = call(sql, "model_id => 'chronos2'").groupby("site")
    arguments = f"model_id => 'chronos2', holidays => '{argument}'"
    result = call(sql, arguments, columns=columns).groupby("site")
    for region in HOLIDAYS:
        assert mean_error(result.get_group(region)) < mean_error(plain.get_group(region)) / 4
    (status,) = result.get_group(ODD_REGION)["status"]
    assert f"'{ODD_REGION}' is not a country or region" in status


def test_an_unknown_region_is_refused_with_the_nearest(sql):
    with pytest.raises(SqlError, match="Did you mean 'DE-BY'"):
        call(sql, "model_id => 'chronos2', holidays => 'DE-BYY'")


def test_the_recipe_for_holidays(sql, readings):
    assert error_of(recipe(sql, "holidays =>", CHRISTMAS_EVE), readings) < 2


def test_the_recipe_for_a_blend(sql, readings):
    result = recipe(sql, "; seasonal_naive'", "2025-12-18T00:00:00+01:00")
    assert error_of(result, readings) < 2
    assert ((result["kw_p10"] < result["kw"]) & (result["kw"] < result["kw_p90"])).all()
    assert result["note"].str.match(r"Weights: chronos2 .*, holtwinters\(sp=24\) ").all()


def test_whatever_was_scored_serves_as_a_model_id(sql):
    models = "models => 'naive_forecaster(sp=24); chronos2 + seasonal_naive', holidays => 'US'"
    scores = call(sql, models, "fleet_evaluate").query("site == 'US'")
    assert len(scores) == 3
    for label, mae in zip(scores["model"], scores["mae"], strict=True):
        result = call(sql, f"model_id => '{label}', holidays => 'US'").query("site == 'US'")
        assert mean_error(result) == pytest.approx(mae, abs=0.01) and mae < 2
