"""The classic models in real workers, on the standalone host and inside real stock AINode."""

import re
import sys

import numpy as np
import pandas as pd
import pytest

from ainode_batching._harness.local.fleet import sensor
from ainode_batching._harness.local.node import LocalNode
from ainode_batching.client import FleetError, fleet_forecast
from iotdb.ainode.core.inference.wire import structs, tsblock
from iotdb.ainode.core.inference.wire.client import Refused, forecast_request
from support.classic import CLASSIC, DETECTORS, FORECASTERS, answer_alone
from support.nodes import ask, eventually, pools_of, start_command

SERIES = sensor(3, 130)
WORKERS = 2


@pytest.fixture(scope="module", params=["standalone", "plugin"])
def node(request, tmp_path_factory):
    python = (
        request.getfixturevalue("stock_python") if request.param == "plugin" else sys.executable
    )
    command = [*start_command(python), f"--{request.param}"]
    keys = {"ain_inference_threads": WORKERS}
    with LocalNode(tmp_path_factory.mktemp("home"), {}, keys, command=command) as node:
        node.host = request.param
        node.load("arima")
        yield node


def infer(node, model, series, **attributes):
    """As CALL INFERENCE asks."""
    request = structs.InferenceRequest(model, tsblock.encode(series[None]), attributes or None)
    with node.client() as client:
        return tsblock.decode(client.call("inference", request).blocks[0])


def fleet(node, model, all_series, **arguments):
    frame = pd.concat(
        pd.DataFrame({"id": number, "time": range(len(series)), "v": series})
        for number, series in enumerate(all_series)
    )
    address = f"127.0.0.1:{node.port}"
    return fleet_forecast(frame, address=address, model_id=model, keys="id", **arguments)


def assert_same(node, answer, expected):
    # Stock's environment may have another statsmodels, whose optimiser stops a little elsewhere.
    np.testing.assert_allclose(answer, expected, rtol=1e-12 if node.host == "standalone" else 1e-4)


@pytest.mark.parametrize(
    ("model", "typed", "options"),
    [
        *((model, {}, "") for model in CLASSIC),
        ("arima", {"order": "2;1;2"}, "order=2;1;2"),
        (
            "arima",
            {"`order`": "(1, 0, 1)", "Seasonal_Order": "[0 1 0 24]", "with_intercept": "False"},
            "order=1;0;1 seasonal_order=0;1;0;24 with_intercept=false",
        ),
        ("holtwinters", {"sp": "24"}, "sp=24 seasonal=add"),
        ("holtwinters", {"sp": "24", "seasonal": "None"}, ""),
        (
            "exponential_smoothing",
            {"SP": "12", "seasonal": "'MUL'", "damped_trend": "true", "smoothing_level": ".4"},
            "sp=12 seasonal=mul trend=add damped_trend=true smoothing_level=0.4",
        ),
        ("naive_forecaster", {"strategy": "mean", "sp": "24"}, "strategy=mean sp=24"),
        ("stl_forecaster", {"sp": "24", "robust": "true"}, "sp=24 robust=true"),
        ("gaussian_hmm", {"n_components": "3"}, "n_components=3"),
        ("gmm_hmm", {"n_components": "2", "n_mix": "2"}, "n_components=2 n_mix=2"),
        ("stray", {"k": "3", "alpha": "0.5"}, "k=3 alpha=0.5"),
    ],
)
def test_a_worker_answers_as_the_model_does_alone(node, model, typed, options):
    expected = answer_alone(model, SERIES, 96, options=options)
    assert_same(node, infer(node, model, SERIES, **typed), expected)
    assert not options or not np.allclose(expected, answer_alone(model, SERIES, 96))


def test_a_forecast_starts_after_the_last_row(node):
    ramp = np.arange(1.0, 101)
    assert ask(node, "naive_forecaster", ramp, 3).tolist() == [[100, 100, 100]]
    assert ask(node, "naive_forecaster", ramp, 3, strategy="drift").tolist() == [[101, 102, 103]]
    for model, options in [
        ("arima", {"order": "0;1;0"}),
        ("holtwinters", {"trend": "add"}),
        ("stl_forecaster", {}),
    ]:
        np.testing.assert_allclose(ask(node, model, ramp, 2, **options), [[101, 102]], atol=0.01)


def test_a_detector_labels_every_row(node):
    def spiked(rows, *spikes):
        series = np.sin(np.arange(rows) / 5)
        series[list(spikes)] = [30, -30][: len(spikes)]
        return series

    # Fewer rows than the default length, more, and more than the longest horizon.
    for rows, spikes in (50, [20]), (300, [20, 200]), (3000, [20, 2950]):
        (labels,) = infer(node, "stray", spiked(rows, *spikes))
        assert len(labels) == rows and np.flatnonzero(labels).tolist() == spikes
    two_levels = spiked(300) + 20 * (np.arange(300) >= 200)
    for model in ("gaussian_hmm", "gmm_hmm"):
        (labels,) = infer(node, model, two_levels, n_components="2")
        assert len(labels) == 300 and np.flatnonzero(np.diff(labels)).tolist() == [199]


def test_a_stated_length_cuts_the_labels_and_changes_none(node):
    labels = infer(node, "gaussian_hmm", SERIES, n_components="3")
    for length in (40, 130, 500):
        cut = infer(node, "gaussian_hmm", SERIES, n_components="3", outputlength=str(length))
        np.testing.assert_array_equal(cut, labels[:, :length])
    classified = ask(node, "gaussian_hmm", SERIES, len(SERIES), n_components=3)
    np.testing.assert_array_equal(classified, labels)


def test_values_keep_double_precision(node):
    assert ask(node, "naive_forecaster", np.array([1.0, 16_777_217]), 1) == 16_777_217
    high = ask(node, "stl_forecaster", 1e9 + SERIES, 24, sp=24)
    np.testing.assert_allclose(
        high - 1e9, ask(node, "stl_forecaster", SERIES, 24, sp=24), atol=1e-4
    )


def test_one_row_gets_a_plain_message(node):
    for model in set(CLASSIC) - {"naive_forecaster"}:
        message = ask(node, model, np.array([4.0]), 1).message
        assert message == f"Input length must be at least 2 for model {model}, but it is 1."


@pytest.mark.parametrize("model", FORECASTERS)
def test_a_fleet_gets_forecasts_and_the_quantiles_that_the_library_has(node, model):
    levels = (0.9, 0.025, 0.5) if model in ("arima", "naive_forecaster") else ()
    all_series = [SERIES, sensor(4, 60)]
    result = fleet(node, model, all_series, output_length=5, quantiles=levels)
    for number, series in enumerate(all_series):
        rows = result[result.id == number][["v", "v_p90", "v_p2_5", "v_p50"][: 1 + len(levels)]]
        assert_same(node, rows.to_numpy().T, answer_alone(model, series, 5, levels))
    if not levels:
        with pytest.raises(FleetError, match=f"{model} gives no quantiles"):
            fleet(node, model, all_series, quantiles=0.9)


@pytest.mark.parametrize("model", FORECASTERS)
def test_a_fleet_shares_steps_and_each_series_and_column_gets_its_own_answer(node, model):
    all_series = [sensor(number, 60 if number % 3 else 50 + number) for number in range(40)]
    frame = pd.concat(
        pd.DataFrame({"id": number, "time": range(len(series)), "a": series, "b": series[::-1]})
        for number, series in enumerate(all_series)
    )
    steps_before = node.metric("batch_size_count", model=model)
    address = f"127.0.0.1:{node.port}"
    result = fleet_forecast(frame, address, model_id=model, keys="id", output_length=5)
    assert 0 < node.metric("batch_size_count", model=model) - steps_before < len(all_series)
    for number, series in enumerate(all_series):
        rows = result[result.id == number]
        assert_same(node, [rows.a], answer_alone(model, series, 5))
        assert_same(node, [rows.b], answer_alone(model, series[::-1], 5))


def test_a_fleet_is_refused_at_once_for_a_detector_or_options_that_conflict(node):
    for model in DETECTORS:
        with pytest.raises(FleetError, match=f"{model} is a detector.*CALL INFERENCE"):
            fleet(node, model, [SERIES])
    with pytest.raises(FleetError, match="seasonal needs sp"):
        fleet(node, "holtwinters", [SERIES], model_options="seasonal=add")


def test_a_fleet_is_spread_over_the_workers_and_a_bad_series_fails_alone(node):
    all_series = [20 + sensor(number, 48) for number in range(60)]
    all_series[7][5], all_series[30] = 0, all_series[30][:9]
    options = {"sp": 6, "seasonal": "mul"}
    node.load("holtwinters")
    eventually(lambda: node.metric("pools", model="holtwinters") == WORKERS)
    idle = {pool: pool.cpu_times().user for pool in pools_of(node)}
    result = fleet(node, "holtwinters", all_series, output_length=6, model_options=options)
    assert sum(pool.cpu_times().user > before + 0.02 for pool, before in idle.items()) == WORKERS

    failed = result[result.status != "ok"]
    assert failed.id.tolist() == [7, 30] and len(result) == 58 * 6 + 2
    assert "need values above zero, but the input holds 0" in failed.status.iloc[0]
    assert "at least 12 for model holtwinters with these options" in failed.status.iloc[1]
    for number in (0, 6, 8, 59):
        expected = answer_alone("holtwinters", all_series[number], 6, options="sp=6 seasonal=mul")
        assert_same(node, [result.v[result.id == number]], expected)


def test_the_workers_do_without_torch(node):
    for model in CLASSIC:
        assert not isinstance(ask(node, model, SERIES, len(SERIES)), Refused)
    for pool in pools_of(node):
        libraries = " ".join(mapping.path for mapping in pool.memory_maps())
        assert "numpy" in libraries
        assert "libtorch" not in libraries
    assert "Warning" not in node.log()


def test_slow_fits_block_no_other_model_and_stop_when_their_callers_leave(node):
    minutes_of_work = {"order": "30;1;30", "method": "nm", "maxiter": 5000}
    eventually(lambda: node.metric("pools", model="arima") == WORKERS)
    workers = set(pools_of(node))
    with node.client() as first, node.client() as second:
        for slow in first, second:
            slow.send("forecast", forecast_request("arima", sensor(1, 1000), 1, **minutes_of_work))
        eventually(lambda: node.metric("running_requests") == WORKERS)
        assert ask(node, "naive_forecaster", SERIES, 1) == SERIES[-1]
        assert node.metric("running_requests") == WORKERS
    assert not isinstance(ask(node, "arima", SERIES, 1), Refused)
    eventually(lambda: all(pool.cpu_percent(0.1) < 5 for pool in workers))
    assert workers <= set(pools_of(node)), "an interrupt is enough"


def test_without_statsmodels_the_node_starts_and_says_what_to_install(tmp_path):
    code = "import runpy, sys; sys.modules['statsmodels'] = None\n"
    code += "runpy.run_module('ainode_batching', run_name='__main__')"
    command = [sys.executable, "-c", code, "start", "--standalone"]
    with LocalNode(tmp_path, {}, command=command) as node, node.client() as client:
        states = client.call("showModels", structs.ModelRequest("")).states
        assert {states[model] for model in CLASSIC} == {"inactive"}
        message = ask(node, "arima", SERIES, 1).message
        assert re.search(r"statsmodels.*pip install 'ainode-batching\[standalone\]'", message)
