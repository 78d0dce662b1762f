"""Data as people keep it, through real SQL and through Python, with real models."""

import itertools
import warnings

import numpy as np
import pandas as pd
import pytest

from ainode_batching._harness.local.processes import LOOPBACK
from ainode_batching.client import FleetError, FleetWarning, fleet_forecast
from iotdb.utils.exception import StatementExecutionException as SqlError
from support.fleet_sql import Sql

NAIVE = "naive_forecaster"
DURATIONS = "output_interval", "align_to", "max_staleness"
REFUSED = SqlError, FleetError
TABLES = itertools.count()


@pytest.fixture(scope="module")
def node(node):
    # The manual's statements may have unloaded it.
    node.load("chronos2")
    node.load(NAIVE)
    return node


@pytest.fixture(params=["sql", "python"])
def forecast(request, cluster, node):
    """Of a frame that has `time` in some zone. A `meter` is its key."""

    def in_python(data, keys, arguments):
        with warnings.catch_warnings(action="ignore", category=FleetWarning):
            return fleet_forecast(data, f"{LOOPBACK}:{node.port}", keys=keys, **arguments)

    def literal(name, value):
        if name == "output_start_time":
            return value.value // 10**6
        return value if name in DURATIONS else repr(value)

    def in_sql(data, keys, arguments):
        zone, table = str(getattr(data["time"].dtype, "tz", "UTC")), f"t{next(TABLES)}"
        named = ", ".join(
            f'"{name}" => {literal(name, value)}' for name, value in arguments.items()
        )
        with Sql(cluster, "real_data", zone) as sql:
            sql.store(table, data, ["meter"] if "meter" in data else [])
            rows = f"(SELECT * FROM {table}) ORDER BY ({', '.join([*keys, 'time'])})"
            result = sql(f"SELECT * FROM fleet_forecast(data => {rows}, {named})")
        for name in {"time", "origin"} & {*result}:
            result[name] = pd.to_datetime(result[name], utc=True).dt.tz_convert(zone)
        return result

    def run(data, length, model_id="chronos2", keys=None, **arguments):
        keys = ["meter"] * ("meter" in data) if keys is None else keys
        arguments |= {"model_id": model_id, "output_length": length, "details": True}
        return (in_sql if request.param == "sql" else in_python)(data, keys, arguments)

    return run


def at(text, zone="UTC"):
    return pd.Timestamp(text, tz=zone)


def times(first, count, rule="h", zone="UTC"):
    return pd.date_range(first, periods=count, freq=rule, tz=zone)


def series(time, kw, **more):
    return pd.DataFrame({"time": time, "kw": np.asarray(kw, float), **more})


def noise(count, size):
    return np.random.default_rng(0).normal(0, size, count)


def wave(time):
    return 20 + 10 * np.sin(2 * np.pi * (time.hour + time.minute / 60).to_numpy() / 24)


def sun(time):
    hours = (time.hour + time.minute / 60).to_numpy()
    return np.sin((hours - 6) * np.pi / 12).clip(0).round(9)


def clock(result, form="%a %H:%M"):
    assert set(result["status"]) == {"ok"}
    return result["time"].dt.strftime(form).tolist()


def test_month_ends_keep_their_months(forecast):
    months = times("2019-01-01", 83, "ME")
    data = series(months, np.where(months.month == 12, 500, 100))
    result = forecast(data, 2, output_start_time=at("2025-12-01"))
    assert clock(result, "%b") == ["Dec", "Jan"]
    np.testing.assert_allclose(result["kw"], [500, 100], rtol=0.1)


def test_totals_stored_at_the_end_of_the_day_are_all_read(forecast):
    data = series(times("2026-01-01 23:59", 30, "D"), np.arange(30) % 3)
    result = forecast(data, 1, NAIVE, output_start_time=at("2026-01-31"))
    assert (result["kw"][0], result["points"][0], result["step"][0]) == (2, 30, "1d")
    assert (result["time"][0], result["origin"][0]) == (at("2026-01-31"), at("2026-01-30"))


@pytest.mark.parametrize(("aggregate", "day"), [("mean", 316.5), ("sum", 7596)])
def test_a_job_at_night_forecasts_whole_days(forecast, aggregate, day):
    hours = times("2026-01-01", 30 * 24 + 3)
    data = series(hours, 1000 * sun(hours) * (1 + noise(len(hours), 0.02)))
    result = forecast(data, 3, output_interval="1d", aggregate=aggregate)
    assert clock(result, "%d") == ["31", "01", "02"] and "not finished" in result["note"][0]
    np.testing.assert_allclose(result["kw"], day, rtol=0.02)


def test_a_forgotten_key_is_named(forecast):
    hours = times("2026-01-01", 48)
    data = pd.concat([series(hours, wave(hours) + n, meter=f"m{n}") for n in (1, 1001)])
    (status,) = forecast(data, 3, keys=[])["status"]
    assert "The column meter changes within this series" in status


def test_weekdays_go_on_on_monday(forecast):
    result = forecast(series(times("2025-06-02", 200, "B"), np.linspace(100, 300, 200)), 6)
    assert clock(result, "%a") == ["Mon", "Tue", "Wed", "Thu", "Fri", "Mon"]
    assert result["kw"][0] == pytest.approx(301, abs=1) and "schedule" in result["note"][0]


def test_a_season_counts_a_schedules_slots(forecast):
    data = series(times("2026-01-05", 40, "B"), [10, 20, 30, 40, 50] * 8)
    result = forecast(data, 2, NAIVE, model_options="sp=5")
    assert (clock(result, "%a"), list(result["kw"])) == (["Mon", "Tue"], [10, 20])
    even = forecast(data, 2, NAIVE, calendar="continuous")
    assert clock(even, "%a") == ["Sat", "Sun"]


def test_trading_hours_open_on_monday_after_a_clock_change(forecast):
    bars = times("2026-02-16", 19 * 288, "5min", "America/New_York")
    bars = bars[bars.day_of_week < 5].to_series().between_time("09:30", "15:55").index
    assert clock(forecast(series(bars, wave(bars)), 2, NAIVE)) == ["Mon 09:30", "Mon 09:35"]


def test_last_working_days_stay_working_days(forecast):
    months = times("2023-01-01", 42, "BME")
    result = forecast(series(months[:36], noise(36, 1)), 6, NAIVE)
    assert list(result["time"]) == list(months[36:])


@pytest.mark.parametrize("hours", [(7, 14, 21), (6, 14, 22)])
@pytest.mark.parametrize("days", [20, 22])
def test_readings_keep_their_hours_across_a_clock_change(forecast, hours, days):
    every = times("2026-10-05", 30 * 24, zone="Europe/Berlin")
    readings = every[every.hour.isin(hours)][: 3 * days]
    result = forecast(series(readings, readings.hour), 6, NAIVE, model_options="sp=3")
    assert list(result["time"].dt.hour) == list(result["kw"]) == [*hours] * 2


def test_solar_that_is_stored_on_change(forecast):
    minutes = times("2026-06-01", 14 * 288, "5min")
    watts = 3000 * sun(minutes)
    data = series(minutes, watts)[np.diff(watts, prepend=1) != 0]
    held = {"fill": "previous", "output_start_time": at("2026-06-15")}
    night = forecast(data, 5, output_interval="1h", **held)
    assert np.abs(night["kw"]).max() < 30 and night["note"][0] == ""
    assert forecast(data, 1, output_interval="1d", **held)["kw"][0] == pytest.approx(955, abs=1)
    assert "stored on change" in forecast(data, 1, NAIVE, output_interval="1d")["status"][0]


def test_a_shorter_interval_follows_the_wave(forecast):
    hours = times("2026-01-01", 14 * 24)
    result = forecast(series(hours, wave(hours)), 96, output_interval="15m")
    assert np.abs(result["kw"] - wave(pd.DatetimeIndex(result["time"]))).mean() < 0.3


def test_a_sensor_that_slowed_down_is_forecast_in_hours(forecast):
    both = times("2026-01-01", 2880, "min").append(times("2026-01-03", 120))
    result = forecast(series(both, wave(both)), 2, NAIVE)
    assert clock(result, "%H:%M") == ["00:00", "01:00"] and "rate changed" in result["note"][0]


def test_a_counter_that_was_reset(forecast, node):
    hours = times("2026-01-01", 14 * 24)
    total = np.cumsum(wave(hours) / 20)
    data = series(hours, np.where(np.arange(len(hours)) < 240, 2000 + total, total - total[239]))
    result = forecast(data, 24, counter=True)
    np.testing.assert_allclose(result["kw"], wave(hours[:24]) / 20, atol=0.05)
    assert forecast(data, 1, counter=True, output_interval="1d")["kw"][0] == pytest.approx(24)
    readings = forecast(data, 24, quantiles="0.1,0.9")
    expected = data["kw"].iloc[-1] + np.cumsum(wave(hours[:24]) / 20)
    np.testing.assert_allclose(readings["kw"], expected, atol=0.3)
    assert (readings["kw_p10"] < readings["kw_p90"]).all() and "reset" in readings["note"][0]
    before = node.metric("fleet_doubtful_series_total")
    swapped = series(hours, total + 1e6 * (np.arange(len(hours)) > 200))
    assert "jumped" in forecast(swapped, 1, NAIVE, counter=True)["note"][0]
    assert node.metric("fleet_doubtful_series_total") == before + 1


def test_a_counter_that_is_read_each_midnight(forecast):
    days = times("2026-01-01", 120, "D", "Europe/Berlin")
    use = np.where(days.day_of_week < 5, 100, 10)
    result = forecast(series(days, 1000 + use.cumsum() - use), 7, counter=True)
    assert result["time"][0] == days[-1]
    expected = np.where(result["time"].dt.day_of_week < 5, 100, 10)
    np.testing.assert_allclose(result["kw"], expected, atol=5)


def test_a_counter_that_reads_zero_overnight(forecast):
    minutes = times("2026-01-01", 6 * 288, "5min")
    total = 400 + np.cumsum(wave(minutes) / 200 + noise(len(minutes), 0.005))
    night = (minutes >= at("2026-01-04 21:00")) & (minutes < at("2026-01-05 09:00"))
    result = forecast(series(minutes, total * ~night), 2, counter=True, output_interval="1d")
    np.testing.assert_allclose(result["kw"], 28.8, atol=1.5)


def test_sentinels(forecast):
    hours = times("2026-01-01", 200)
    kw = 10 + noise(200, 0.2)
    last_four = np.arange(200) >= 196
    meters = {
        "a": np.where(last_four, -9999, kw),
        "b": kw * 0 - 9999,
        "c": kw + (85 - kw) * last_four,
    }
    data = pd.concat(series(hours, values.round(3), meter=name) for name, values in meters.items())
    a, b, c = (rows for _, rows in forecast(data, 6).groupby("meter"))
    assert np.abs(a["kw"] - 10).max() < 0.2 and "read as NULL" in a["note"].iloc[0]
    assert "nothing but -9999" in b["status"].item()
    assert "holds 85" in c["status"].item() and "null_values" in c["status"].item()
    settled = forecast(data, 1, NAIVE, null_values="85").set_index("meter")["kw"]
    assert settled["a"] == settled["c"] == pytest.approx(kw[195], abs=0.001)
    kept = forecast(data, 1, NAIVE, null_values="none").sort_values("meter")
    assert kept["kw"].tolist() == [-9999, -9999, 85]


@pytest.mark.parametrize(("rule", "form"), [("D", "%Y%m%d"), ("MS", "%Y%m"), ("h", "%Y%m%d%H")])
def test_dates_written_as_numbers_fail(forecast, rule, form):
    numbers = times("2020-01-01", 59, rule).strftime(form).astype(int)
    (status,) = forecast(series(numbers, noise(59, 1)), 1, NAIVE)["status"]
    assert "dates written as numbers" in status and f"format='{form}'" in status


def test_rare_sales_have_ordered_bands_and_a_mean_that_adds_up(forecast):
    days, random = times("2025-01-01", 400, "D"), np.random.default_rng(0)
    data = pd.concat(
        series(days, 3 * random.poisson(0.15, 400), meter=f"item{n}") for n in range(10)
    )
    bands = ["kw_p1", "kw_p10", "kw_p30", "kw", "kw_p70", "kw_p90"]
    result = forecast(data, 28, quantiles="0.01,0.1,0.3,0.7,0.9")
    assert (np.diff(result[bands].to_numpy(float)) >= 0).all()
    means = forecast(data, 28, point="mean", bounds="0,", quantiles="0.1")
    assert means["kw"].sum() / 10 == pytest.approx(12.6, rel=0.2) and means["kw_p10"].min() >= 0


def test_bounds_hold_forecasts_and_bands_but_not_actuals(forecast):
    hours = times("2026-01-01", 200)
    data = series(hours, 120 * sun(hours))
    result = forecast(data, 24, quantiles="0.1,0.9", bounds="0,100", backtest=1)
    inside = result[["kw", "kw_p10", "kw_p90"]].to_numpy(float)
    assert (inside.min(), inside.max(), result["kw_actual"].max()) == (0, 100, 120)


def test_a_dead_column_fails_alone_and_by_name(forecast):
    hours = times("2026-01-01", 100)
    data = series(hours, wave(hours), volts=230 + noise(100, 1), kvar=np.nan)
    result, alone = forecast(data, 3), forecast(data.drop(columns="kvar"), 3)
    assert result["status"].str.startswith("Target kvar: The series has no value").all()
    assert result["kvar"].isna().all()
    np.testing.assert_allclose(
        *(frame[["kw", "volts"]].to_numpy(float) for frame in (result, alone))
    )


def test_a_text_covariate(forecast):
    days, random = times("2025-01-01", 214, "D"), np.random.default_rng(0)
    offer = random.choice(np.array([None, "flyer", "half price"]), 214)
    sold = 10 + 5 * (offer == "flyer") + 20 * (offer == "half price")
    data = series(days, np.where(np.arange(214) < 200, sold + noise(214, 0.3), np.nan), offer=offer)
    result = forecast(data, 14, known_covariates="offer")
    np.testing.assert_allclose(result["kw"], sold[200:], atol=2)


@pytest.mark.parametrize(("window", "width"), [("", 0.5), (",window_length=48", 0.6)])
def test_the_band_of_seasonal_means_is_as_wide_as_the_noise(forecast, window, width):
    hours = times("2026-01-01", 200)
    options = f"strategy=mean,sp=24{window}"
    data = series(hours, wave(hours) + noise(200, 0.2))
    result = forecast(data, 24, NAIVE, model_options=options, quantiles="0.1,0.9")
    np.testing.assert_allclose(result["kw_p90"] - result["kw_p10"], width, rtol=0.25)


def test_the_context_is_as_long_as_asked_and_a_short_one_is_noted(forecast):
    minutes = times("2026-01-01", 9000, "min")
    data = series(minutes, wave(minutes))
    usual = forecast(data, 1, NAIVE)
    assert usual["points"][0] == 2880 and "context_length" in usual["note"][0]
    assert forecast(data, 1, NAIVE, model_options="context_length=5000")["points"][0] == 5000
    assert forecast(data, 1, context_length=100_000)["points"][0] == 8192


def test_an_option_that_the_model_does_not_have_is_refused(forecast):
    hours = times("2026-01-01", 100)
    with pytest.raises(REFUSED, match=r"has no option season\. It takes strategy.*mean sp\?"):
        forecast(series(hours, wave(hours)), 1, NAIVE, model_options="season=24")


def test_a_known_covariate_needs_its_whole_future(forecast):
    hours = times("2026-01-01", 103)
    data = series(hours, np.where(np.arange(103) < 100, wave(hours), np.nan), air=wave(hours))
    lacks = "The covariate air lacks 21 of the 24 steps to forecast."
    assert list(forecast(data, 24, known_covariates="air")["status"]) == [lacks]
    assert forecast(data, 24, covariates="air")["note"][0] == lacks


def test_a_backtest_with_known_covariates_is_what_production_would_have_given(forecast):
    hours, air = times("2026-01-01", 224), noise(224, 5)
    data = series(hours, wave(hours) + air, air=air)
    backtest = forecast(data, 12, known_covariates="air", backtest=2)
    then = forecast(data, 12, known_covariates="air", output_start_time=hours[200])
    np.testing.assert_allclose(backtest["kw"][:12], then["kw"], atol=1e-3)
    hidden = forecast(data, 12, covariates="air", backtest=2)
    errors = [np.abs(frame["kw"] - frame["kw_actual"]).mean() for frame in (backtest, hidden)]
    assert errors[0] < errors[1] / 3


def test_a_silent_meter_fails_and_the_others_start_at_midnight(forecast):
    hours, now = times("2026-01-01", 14 * 24 + 9, zone="Asia/Kolkata"), "2026-01-15 08:16:38.219"
    live, dead = (series(hours, wave(hours), meter=name) for name in ("live", "silent"))
    data = pd.concat([live, dead[:-120]])
    nightly = {"output_start_time": at(now, "Asia/Kolkata"), "align_to": "1d"}
    result = forecast(data, 2, max_staleness="2d", **nightly)
    assert clock(result[:2], "%d %H:%M:%S.%f") == ["16 00:00:00.000000", "16 01:00:00.000000"]
    assert result["status"][2] == (
        "Its last value is 5d old at the start, and max_staleness is 2d. "
        "Check its source, or set a longer max_staleness."
    )
    assert "max_staleness" in forecast(data, 2, NAIVE, **nightly)["status"][2]
    with pytest.raises(REFUSED, match=r"silent\]?: Its last value is 5d old"):
        forecast(data, 2, NAIVE, max_staleness="2d", on_error="fail", **nightly)


def test_a_backtest_that_takes_longer_than_the_timeout_ends(forecast, node):
    hours = times("2026-01-01", 1400)
    before = node.log().count("needs more than one request")
    data = series(hours, 7 * hours.hour % 24)
    # These fits take several seconds together, and repeat the season exactly.
    options = "sp=24,inner_iter=20,outer_iter=0,timeout_ms=1000"
    forecast(data, 1, "stl_forecaster")
    result = forecast(data, 1, "stl_forecaster", backtest=80, model_options=options)
    assert len(clock(result)) == 80
    np.testing.assert_allclose(result["kw"], result["kw_actual"], atol=1e-3)
    assert node.log().count("needs more than one request") > before
