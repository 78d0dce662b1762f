"""What the model is asked, and how its answers become the reply."""

import tracemalloc

import numpy as np
import pandas as pd
import pytest

from iotdb.ainode.core.inference.api import InvalidRequest, ModelFacts
from iotdb.ainode.core.inference.api.call import Answer
from iotdb.ainode.core.inference.api.ragged import Ragged
from iotdb.ainode.core.inference.families.benchmark import get_benchmark
from iotdb.ainode.core.inference.families.timesfm.facts import TimesFmFacts
from iotdb.ainode.core.inference.fleet.timegrid.wall_clock import Duration
from support.fleets import (
    ANY_MODEL,
    DAY,
    HOUR,
    MINUTE,
    NO_GAPS,
    Job,
    answer_to,
    fleet_of,
    ms,
    run,
    turns,
)

NAN = np.nan


@pytest.fixture(params=["in order", "reversed"])
def hourly(request):
    """Makes a series from its values. Reversed rows take the path of untidy series."""
    order = slice(None, None, 1 if request.param == "in order" else -1)

    def series(*columns):
        values = np.array(columns, float)
        return HOUR * np.arange(values.shape[1])[order], values[:, order]

    return series


def hours(times):
    return (np.array(times) / HOUR).tolist()


def test_trailing_rows_give_the_covariates_future(hourly):
    series = hourly([1, 2, 3, NAN, NAN], [10, NAN, 12, 13, 14])
    result = run(fleet_of(series, hourly([1, 2], [5, 6]), covariates=1))
    assert result.inputs == [[[1, 2, 3], [10, None, 12]], [[1, 2], [5, 6]]]
    np.testing.assert_equal(result.parts[0].batch.future_values, [[13, 14, NAN, NAN, NAN, NAN]])
    assert hours(result.times) == [3, 4, 5, 2, 3, 4]


def test_a_series_that_stopped_early_has_a_gap_until_the_start(hourly):
    result = run(fleet_of(hourly([1, 2, 3]), hourly(range(5)), start_time=5 * HOUR), 2)
    assert result.inputs == [[[1, 2, 3, None, None]], [[0, 1, 2, 3, 4]]]
    assert hours(result.times) == [5, 6, 5, 6]


@pytest.mark.parametrize(
    "model",
    [NO_GAPS, TimesFmFacts.from_config(get_benchmark("timesfm").config)],
    ids=["no", "fills"],
)
def test_a_model_that_sees_no_gaps_forecasts_across_the_final_one(hourly, model):
    result = run(fleet_of(hourly([1, 2, 3]), hourly(range(5)), start_time=5 * HOUR), 2, model)
    assert result.inputs == [[[1, 2, 3]], [[0, 1, 2, 3, 4]]]
    np.testing.assert_allclose(result.forecasts.values, [[3.003, 3.004, 4.001, 4.002]])


def test_targets_past_the_start_are_hidden_and_covariates_are_not(hourly):
    result = run(fleet_of(hourly(range(5), range(10, 15)), covariates=1, start_time=3 * HOUR))
    assert result.inputs == [[[0, 1, 2], [10, 11, 12]]]
    np.testing.assert_equal(result.parts[0].batch.future_values, [[13, 14, NAN]])


def test_the_start_aligns_series_of_any_phase():
    noise = np.random.default_rng(0).integers(-999, 999, 50)
    series = [HOUR * np.arange(50) + n * MINUTE + noise for n in (0, 20, 30, 40)]
    result = run(fleet_of(*series, start_time=50 * HOUR), 2)
    assert hours(result.times) == [50, 51] * 4
    assert result.inputs == [[list(range(50))]] * 4


def test_a_start_at_a_months_end_stays_at_the_end():
    times = ms(pd.date_range("2025-01-01", "2026-07-01", freq="ME"))
    result = run(fleet_of(times[:12], start_time=ms("2026-02-28")), 5)
    assert (result.times, result.inputs) == (times[13:].tolist(), [[[*range(12), None]]])


def test_several_targets_go_together_or_one_by_one(hourly):
    fleet = fleet_of(hourly([1, 2, 3], [NAN, 5, 6]), targets=2, quantiles=(0.1, 0.9))
    together, apart = run(fleet, 1), run(fleet, 1, NO_GAPS)
    assert together.inputs == [[[1, 2, 3], [None, 5, 6]]]
    assert apart.inputs == [[[1, 2, 3]], [[5, 6]]]
    for result in (together, apart):
        expected = np.array([3, 3.1, 3.9, 6, 6.1, 6.9]) + 0.001
        np.testing.assert_allclose(result.forecasts.values[:, 0], expected)


def test_interpolation_never_reaches_into_a_neighbour(hourly):
    first, second = hourly([1, 2, 3], [4, 5, NAN]), hourly([1, 2, 3], [NAN, 90, 91])
    result = run(fleet_of(first, second, targets=2), model=ModelFacts(accepts_gaps=False))
    assert [window[1] for window in result.inputs] == [[4, 5, 5], [90, 90, 91]]


def test_a_backtest_gives_origins_and_actuals(hourly):
    series = hourly([0, 1, 2, 3, 4, NAN, 6, 7, NAN], range(10, 19))
    result = run(fleet_of(series, covariates=1, backtest=2, quantiles=(0.5,)), 2)
    assert [window[0] for window in result.inputs] == [[0, 1, 2, 3], [0, 1, 2, 3, 4, None]]
    assert result.parts[0].batch.future_values is None
    assert hours(result.times) == [4, 5, 6, 7]
    assert hours(result.forecasts.origins) == [3, 3, 5, 5]
    np.testing.assert_equal(result.forecasts.values[2], [4, NAN, 6, 7])


def test_a_backtest_interpolates_from_the_past_alone(hourly):
    series = hourly([0, 1, 2, 3, 4, 5, NAN, 1000, 8, 9, 10])
    result = run(fleet_of(series, backtest=2), 2, NO_GAPS)
    assert result.inputs == [[[0, 1, 2, 3, 4, 5]], [[0, 1, 2, 3, 4, 5, 502.5, 1000, 8]]]
    np.testing.assert_allclose(result.forecasts.values[0], [5.002, 5.003, 8.001, 8.002])


def test_a_backtest_ends_before_the_start(hourly):
    result = run(fleet_of(hourly(range(20)), backtest=2, start_time=10 * HOUR), 2)
    assert hours(result.times) == result.forecasts.values[1].tolist() == [6, 7, 8, 9]


@pytest.mark.parametrize(
    ("series", "arguments", "reason"),
    [
        ([], {}, "The series has no rows."),
        ([5], {}, "only one value"),
        ([5, 5, 5], {}, "only one value"),
        (([1, 2, 3], [NAN] * 3), {}, "The series holds only NULL."),
        ([1, 2, 3], {}, "too short: it has 3 steps, and the model needs 4"),
        ([2**63 - 2, 2**63 - 1], {}, "times lie beyond"),
        (4 * 10**18 - np.arange(9), {}, "forecast's times would pass"),
        ([-(10**18), 0, 10**18], {}, "too far apart"),
        ([0, ms("2026-01-01")], {}, "too far apart"),
        (ms(pd.date_range("2024-01-01", periods=9, freq="SMS")), {}, "a few fixed days"),
        (ms(pd.date_range("2024-01-01", periods=40, freq="SME")), {}, "a few fixed days"),
        (range(20, 30), {"start_time": 10}, "no value before output_start_time"),
        (range(-(10**15), 9 - 10**15), {"start_time": 10}, "has had no value for"),
        (
            range(-4000, -3990),
            {"start_time": 10, "max_staleness": Duration(DAY)},
            "no value in the 2880",
        ),
        (range(-200, -190), {"start_time": 10}, "stopped 200 steps before the forecast"),
        (range(0, 9 * DAY, DAY), {"interval_ticks": 1}, "only one value in the 2880 steps"),
        (range(8), {"backtest": 2}, "Backtest window 1 of 2: The series is too short"),
    ],
)
def test_a_bad_series_fails_alone(series, arguments, reason):
    model = {"model": ModelFacts(accepts_gaps=False, min_points=4), "max_horizon": 100}
    forecasts = run(fleet_of(range(10), series, range(10), **arguments), **model).forecasts
    assert list(forecasts.failures) == [1] and reason in forecasts.failures[1]
    alone = run(fleet_of(range(10), range(10), **arguments), **model).forecasts
    np.testing.assert_equal((forecasts.times, forecasts.values), (alone.times, alone.values))


def test_a_failure_in_the_model_names_its_target_and_window():
    series = np.arange(9), np.ones((2, 9))
    fleet = fleet_of(series, series, targets=2, backtest=2)
    failures = {7: ValueError("It broke.")}
    result = run(fleet, 2, NO_GAPS, answer=lambda part: answer_to(part, failures))
    assert result.forecasts.failures == {1: "Target 2: Backtest window 2 of 2: It broke."}
    assert result.forecasts.row_counts.tolist() == [4, 0]


def test_an_answer_that_is_no_forecast_fails_its_series():
    result = run(
        fleet_of(range(9)), 2, answer=lambda _: Answer(Ragged.single(np.zeros((1, 9))), {})
    )
    assert "the shape (1, 9) instead of (1, 2)" in result.forecasts.failures[0]


def test_a_large_backtest_reaches_the_model_in_bounded_parts():
    result = run(fleet_of(range(4000), range(4000)[::-1], backtest=1000), 1)
    assert len(result.parts) > 1 and max(part.values.size for part in result.parts) <= 2_000_000
    expected = [*range(2999, 3999), *range(1000, 0, -1)]
    np.testing.assert_allclose(result.forecasts.values[0], np.array(expected) + 0.001)


def test_grids_far_larger_than_their_rows_are_built_a_few_at_a_time():
    fleet = fleet_of(*[[0, 2800]] * 4000, interval_ticks=1)
    part = next(part for part, _ in turns(Job(fleet, 1, ANY_MODEL, 2880)) if part)
    assert part.values.size < 2_100_000 and len(part.points) < 1000


@pytest.mark.parametrize("model", [ANY_MODEL, NO_GAPS])
@pytest.mark.parametrize(
    ("series", "count", "horizon", "arguments"),
    [
        (range(200), 600, 24, {}),
        (range(200)[::-1], 600, 96, {"quantiles": (0.1, 0.9)}),
        (range(1100), 30, 1, {"backtest": 1000}),
        (([0, 2800], np.ones((400, 2))), 5, 1, {"targets": 400, "interval_ticks": 1}),
        ((range(3), np.ones((512, 3))), 400, 1, {"targets": 512}),
    ],
)
def test_it_holds_no_more_than_it_says(series, count, horizon, arguments, model):
    fleet, held = fleet_of(*[series] * count, **arguments), []
    tracemalloc.start()
    job = Job(fleet, horizon, model, 2880)
    for part, answered in turns(job):
        if part:
            answer = answered.values
        held.append(tracemalloc.get_traced_memory()[0])
    tracemalloc.stop()
    assert answer.nbytes < max(held) <= job.working_bytes + job.resampler.working_bytes


@pytest.mark.parametrize(
    ("series", "horizon", "arguments", "message"),
    [
        (0, 2881, {}, "output_length must be from 1 to 2880, not 2881"),
        (0, 2880, {"backtest": 1000}, "5,760,000 values; the limit is 4,000,000"),
        (2000, 2001, {}, "4,002,000 values; the limit is 4,000,000"),
        (0, 100, {"backtest": 100, "covariates": 400}, "on its grid; the limit is 4,000,000"),
    ],
)
def test_a_call_past_a_limit_is_refused_before_any_work(series, horizon, arguments, message):
    with pytest.raises(InvalidRequest, match=message):
        Job(fleet_of(*[[]] * series, **arguments), horizon, ANY_MODEL, 2880)
