"""Rows that can mean different things fail alone, and the argument in the status settles them."""

import re

import numpy as np
import pandas as pd
import pytest

from support.fleet_sql import START_MS, Sql
from support.fleets import DAY, HOUR, reply_to

END = START_MS + 300 * DAY
DAYS = END - DAY * np.arange(300, 0, -1)
HOURS = END - HOUR * np.arange(336, 0, -1)
WAVE = 20 + 5 * np.sin((HOURS % DAY / HOUR + 0.4) * np.pi / 12)
SOLD = np.random.default_rng(1).poisson(1.3, 300)
SOME = np.random.default_rng(1).random(336) > 0.4
# Only the rows at 06:00 and 18:00 are within the deadband.
MOVED = np.abs(np.diff(WAVE, prepend=0)) > 0.1
SERIES = {
    "sales": (DAYS[SOLD > 0], SOLD[SOLD > 0]),
    "deadband": (HOURS[MOVED], WAVE[MOVED]),
    "lossy": (HOURS[SOME], WAVE[SOME]),
    "large": (HOURS, 100 * WAVE),
    "small": (HOURS, WAVE),
    "dead": (HOURS - 60 * DAY, WAVE),
    "months": (np.arange(200001, 200013), WAVE[:12]),
    "wordy": (END - HOUR * np.arange(10_001, 0, -1), np.ones(10_001)),
}


@pytest.fixture(scope="module")
def sql(cluster):
    readings = pd.concat(
        pd.DataFrame({"time": times, "meter": meter, "kw": values.astype(float)})
        for meter, (times, values) in SERIES.items()
    )
    with Sql(cluster, "ambiguous") as sql:
        sql.store("readings", readings.reset_index(drop=True), ["meter"])
        yield sql


@pytest.fixture
def ask(sql, scripted):
    """Returns the result of a function for some meters, from a model that repeats a value."""
    scripted.script = lambda seen: reply_to(seen.request)

    def ask(meters, arguments="", columns="meter, kw", function="fleet_forecast"):
        names = ", ".join(map(repr, meters))
        data = f"(SELECT time, {columns} FROM readings WHERE meter IN ({names}))"
        order = "(meter, time)" if "meter" in columns else "time"
        model = "models" if function == "fleet_evaluate" else "model_id"
        length = "" if function == "fleet_detect" else ", output_length => 24"
        return sql(
            f"SELECT * FROM {function}(data => {data} ORDER BY {order}, {model} => 'm'"
            f"{length}{', ' * bool(arguments)}{arguments})"
        )

    return ask


def statuses(result):
    return result.groupby("meter")["status"].first().to_dict()


@pytest.mark.parametrize("function", ["fleet_forecast", "fleet_evaluate"])
@pytest.mark.parametrize("meter", ["sales", "deadband"])
def test_events_and_a_deadband_fail_and_name_a_fill_that_works(ask, function, meter):
    status_of = statuses(ask([meter, "lossy"], function=function))
    assert status_of["lossy"] == "ok"
    fills = re.findall(r""""fill" => '\w+'""", status_of[meter])
    assert len(fills) == 3
    for fill in fills:
        assert statuses(ask([meter], fill, function=function)) == {meter: "ok"}


def test_a_deadband_with_its_fill_skips_no_hour(ask):
    result = ask(["deadband"], "\"fill\" => 'previous'")
    assert sorted(result["time"].dt.hour) == list(range(24))


def test_two_meters_without_their_key_fail(ask):
    (status,) = ask(["large", "small"], columns="kw")["status"]
    assert "to ORDER BY" in status and "aggregate => 'sum'" in status
    summed = ask(["large", "small"], "aggregate => 'sum'", columns="kw")
    assert summed["kw"][0] == pytest.approx(101 * WAVE[-1], abs=0.01)


def test_a_meter_that_died_fails(ask):
    start = f"output_start_time => {pd.Timestamp(END, unit='ms').isoformat()}"
    status_of = statuses(ask(["dead", "small"], start))
    assert status_of["small"] == "ok" and "no value for 60d" in status_of["dead"]
    assert "max_staleness" in status_of["dead"]
    assert statuses(ask(["dead"], f"{start}, max_staleness => 90d")) == {"dead": "ok"}


def test_detection_judges_them_all(ask):
    assert set(ask(["sales", "deadband"], function="fleet_detect")["status"]) == {"ok"}


def test_dates_written_as_numbers_fail_alone_and_beside_another_series(ask):
    alone = statuses(ask(["months"]))
    assert "dates written as numbers" in alone["months"]
    assert statuses(ask(["large", "months", "small"])) == alone | {"large": "ok", "small": "ok"}


def test_a_text_covariate_with_too_many_values_fails_alone(ask):
    columns = "meter, kw, CAST(time AS STRING) AS remark"
    status_of = statuses(ask(["small", "wordy"], "covariates => 'remark'", columns))
    assert status_of["small"] == "ok" and "more than 10,000 different values" in status_of["wordy"]
