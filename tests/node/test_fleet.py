"""The fleet call through real nodes."""

import contextlib
import os
import re
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
import torch
import trustme
from chronos import Chronos2Pipeline

from ainode_batching._harness.local.fleet import sensor
from ainode_batching._harness.local.node import NO_DOWNLOADS, LocalNode
from ainode_batching._harness.local.processes import Process
from ainode_batching.client import FleetError, fleet_forecast
from iotdb.ainode.core.inference.wire import frame
from iotdb.ainode.core.inference.wire.client import Refused
from iotdb.ainode.core.inference.wire.structs import ForecastRequest
from support.fleets import fleet_of, request_for
from support.golden import assert_within_bound
from support.model_folders import plain_copy
from support.nodes import BLOCKS, RAISES, ROOT, ask, eventually, pools_of, stand_in_node
from support.releases import checkout

HOURS = pd.date_range("2026-01-05", periods=3200, freq="h", tz="Europe/Berlin")


@pytest.fixture(scope="module")
def node(weights, tmp_path_factory):
    with LocalNode(tmp_path_factory.mktemp("home"), weights) as node:
        yield node


@pytest.fixture(scope="module")
def plugin(tmp_path_factory):
    home = tmp_path_factory.mktemp("plugin")
    for model in "moirai2", "toto":
        plain_copy(home / "data/ainode/models/builtin" / model)
    with stand_in_node(home) as node:
        yield node


def readings(*series):
    """Meter n has the n-th series, as hourly values of kw."""
    return pd.DataFrame(
        {
            "meter": np.repeat(np.arange(len(series)), list(map(len, series))),
            "time": HOURS[np.concatenate([np.arange(len(values)) for values in series])],
            "kw": np.concatenate(series),
        }
    )


def forecast(node, model, data, **arguments):
    defaults = {"keys": "meter", "output_length": 24, "progress": False}
    return fleet_forecast(data, f"127.0.0.1:{node.port}", model_id=model, **defaults | arguments)


def assert_equals_single_calls(node, model, series, result, column="kw"):
    assert set(result.status) == {"ok"}
    for values, (_, rows) in zip(series, result.groupby("meter"), strict=True):
        assert_within_bound(values, rows[column].to_numpy(), ask(node, model, values, len(rows)))


def send(client, model, fleet, horizon=2, **options):
    client.send("forecast", request_for(model, fleet, horizon, **options))


@pytest.mark.parametrize("model", ["timer_xl", "sundial", "chronos2"])
def test_tidy_series_get_the_answers_of_single_calls(node, model):
    series = [sensor(n, points) for n, points in enumerate([96, 97, 200, 288, 3100])]
    series.append(np.full(100, 7.0))
    result = forecast(node, model, readings(*series))
    assert_equals_single_calls(node, model, [values[-2880:] for values in series], result)
    assert list(result.time[:24]) == list(HOURS[96:120])


def test_a_large_untidy_fleet_is_batched_and_its_bad_series_fail_alone(node):
    random, series = np.random.default_rng(0), [sensor(n, 200) for n in range(400)]
    bad = [[1.0], np.full(200, np.nan), series[0][:50], [*series[0], np.inf]]
    data = readings(*series, *bad)
    data["time"] += pd.to_timedelta(random.integers(-90, 90, len(data)), "s")
    data = pd.concat(
        [
            data.drop(index=range(150, 80_000, 200)),
            data[:80_000:7].drop(index=range(150, 80_000, 200), errors="ignore"),
        ]
    ).sample(frac=1, random_state=0)
    steps = node.metric("batch_size_count", model="timer_xl")
    result = forecast(node, "timer_xl", data)
    assert node.metric("batch_size_count", model="timer_xl") - steps < 200
    reasons = result.status[result.meter >= 400]
    for status, words in zip(reasons, ["one value", "only NULL", "too short", "inf"], strict=True):
        assert words in status
    good = result[result.meter < 400]
    assert list(good.time) == list(HOURS[200:224]) * 400
    for values in series:
        values[150] = (values[149] + values[151]) / 2
    assert_equals_single_calls(node, "timer_xl", series[::40], good[good.meter % 40 == 0])


def test_a_model_of_one_column_takes_targets_in_turn_and_gives_bands(node):
    kw, volts = [sensor(1, 120), sensor(2, 150)], [sensor(3, 120), sensor(4, 150)]
    data = readings(*kw).assign(volts=np.concatenate(volts))
    result = forecast(node, "sundial", data, quantiles=[0.1, 0.9])
    for column, series in {"kw": kw, "volts": volts}.items():
        assert_equals_single_calls(node, "sundial", series, result, column)
        assert (result[f"{column}_p10"] < result[f"{column}_p90"]).all()


def test_a_backtest_and_a_late_start_are_plain_forecasts_from_earlier_data(node):
    series = sensor(0, 250)
    result = forecast(node, "timer_xl", readings(series), backtest=3)
    np.testing.assert_array_equal(result.kw_actual, series[-72:])
    for known, (origin, rows) in zip([178, 202, 226], result.groupby("origin"), strict=True):
        assert origin == HOURS[known - 1]
        assert_equals_single_calls(node, "timer_xl", [series[:known]], rows)
    late = forecast(node, "timer_xl", readings(series), output_start_time=HOURS[260])
    assert_within_bound(series, late.kw.to_numpy(), ask(node, "timer_xl", series, 34)[:, 10:])


@pytest.mark.parametrize("targets", [["kw"], ["kw", "volts"]])
def test_text_covariates_are_encoded_as_the_makers_do(node, weights, targets):
    kinds = np.random.default_rng(0).choice(np.array(["sale", "", "été", None]), 124)
    kinds[110] = "never seen"
    data = readings(sensor(0, 124)).assign(volts=sensor(1, 124), kind=pd.Categorical(kinds))
    data.loc[100:, ["kw", "volts"]] = np.nan
    result = forecast(node, "chronos2", data, targets=targets, covariates="kind")
    past = data[targets][:100].to_numpy().T
    covariates = {
        "past_covariates": {"kind": kinds[:100]},
        "future_covariates": {"kind": kinds[100:]},
    }
    makers = Chronos2Pipeline.from_pretrained(weights["chronos2"])
    (expected,) = makers.predict([{"target": past, **covariates}], 24)
    median = expected[:, makers.quantiles.index(0.5)].numpy()
    assert_within_bound(past, result[targets].to_numpy().T, median)


def test_chronos2_with_gaps_covariates_and_quantiles_agrees_with_its_makers(node, weights):
    kw, volts, heat = (sensor(n, 124) for n in range(3))
    kw[[30, 31]] = kw[100:] = volts[100:] = np.nan
    holiday = np.arange(124) % 24 < 8
    data = readings(kw).assign(volts=volts, heat=heat, holiday=holiday)
    result = forecast(node, "chronos2", data, covariates="heat,holiday", quantiles="0.1,0.5,0.9")
    known = {"heat": heat, "holiday": holiday.astype(float)}
    task = {
        "target": np.stack([kw, volts])[:, :100],
        "past_covariates": {name: values[:100] for name, values in known.items()},
        "future_covariates": {name: values[100:] for name, values in known.items()},
    }
    pipeline = Chronos2Pipeline.from_pretrained(weights["chronos2"], dtype=torch.float32)
    (quantiles,), _ = pipeline.predict_quantiles([task], 24, [0.1, 0.5, 0.9])
    for index, suffix in enumerate(["p10", "p50", "p90"]):
        ours = result[[f"kw_{suffix}", f"volts_{suffix}"]].to_numpy().T
        assert_within_bound(task["target"], ours, quantiles[..., index].numpy())


def test_the_manuals_call_runs(node, monkeypatch, tmp_path):
    manual = (ROOT / "docs/user-guide/fleet-reference.md").read_text()
    code = "\n".join(re.findall(r"```python\n(.*?)```", manual, re.DOTALL))
    monkeypatch.chdir(tmp_path)
    names = {"frame": readings(sensor(0, 48)).assign(site="north")}
    exec(code.replace("10810", str(node.port)), names)
    assert list(names["result"]) == ["site", "meter", "time", "kw", "kw_p10", "kw_p90", "status"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"quantiles": 0.1}, "gives no quantiles.*chronos2"),
        ({"covariates": "heat"}, "takes no covariates.*chronos2"),
        ({"output_length": 2881}, "from 1 to 2880"),
        ({"model_options": "revin=maybe"}, "revin must be true or false"),
    ],
)
def test_a_bad_argument_fails_the_call_and_is_counted_once(node, arguments, message):
    before = node.metric("requests_total", model="timer_xl", outcome="invalid")
    with pytest.raises(FleetError, match=message):
        forecast(node, "timer_xl", readings([1.0]).assign(heat=1), **arguments)
    assert node.metric("requests_total", model="timer_xl", outcome="invalid") == before + 1


def test_an_unknown_model_and_a_damaged_frame_are_refused(node):
    with pytest.raises(FleetError, match="SHOW MODELS"):
        forecast(node, "chronos9", readings([1.0]))
    with node.client() as client, pytest.raises(Refused, match=r"1525.*damaged"):
        cut_short = frame.MAGIC + frame.VERSION.to_bytes(4, "little")
        client.call("forecast", ForecastRequest("timer_xl", cut_short, 24))


def test_the_plugin_serves_classic_and_user_models_and_refuses_a_detector(plugin):
    data = readings([1, np.nan, 3, 4, 5], [1, 2, RAISES], [5, 6, 7, 8, np.nan, np.nan])
    arguments = {"output_length": 1, "output_start_time": HOURS[6]}
    result = forecast(plugin, "last", data, **arguments)
    np.testing.assert_array_equal(result.kw, [5, np.nan, 8])
    assert "marked to raise" in result.status[1]
    assert forecast(plugin, "naive_forecaster", data, **arguments).kw.tolist() == [5, RAISES, 8]
    with pytest.raises(FleetError, match="stray is a detector"):
        forecast(plugin, "stray", data)


@pytest.mark.parametrize(("horizon", "requests"), [(64, 1), (65, 2)])
def test_targets_go_one_by_one_past_the_horizon_of_a_joint_forecast(plugin, horizon, requests):
    before = plugin.metric("batch_size_sum", model="moirai2")
    data = readings([1, 2, 3]).assign(kvar=[4, 5, 6])
    result = forecast(plugin, "moirai2", data, output_length=horizon)
    assert result[["kw", "kvar", "status"]].values.tolist() == [[3, 6, "ok"]] * horizon
    assert plugin.metric("batch_size_sum", model="moirai2") - before == requests


def test_options_that_conflict_fail_the_call_and_not_each_series(plugin):
    with pytest.raises(FleetError, match="multiple of samples_per_batch"):
        forecast(plugin, "toto", readings([1, 2, 3]), model_options="num_samples=15")


@pytest.fixture
def gate(plugin):
    """Exists while the model is stuck on a series that ends in BLOCKS."""
    yield plugin.home / "gate"
    (plugin.home / "gate").unlink(missing_ok=True)


def test_killing_the_pool_loses_no_series(plugin, gate):
    lasts = [*range(1, 100), BLOCKS, *range(100, 200)]
    with ThreadPoolExecutor(1) as thread:
        data = readings(*([0.5, 0.5, last] for last in lasts))
        call = thread.submit(forecast, plugin, "last", data, output_length=1, null_values="none")
        eventually(gate.exists)
        for pool in pools_of(plugin):
            pool.kill()
        eventually(lambda: gate.unlink(missing_ok=True) or call.done())
    assert list(call.result().kw) == lasts


def test_ctrl_c_makes_the_node_drop_the_work(plugin, gate):
    code = (
        "import pandas, ainode_batching.client as client\n"
        f"data = pandas.DataFrame(dict(time=[1, 2], kw=[0, {BLOCKS}]))\n"
        f"client.fleet_forecast(data, '127.0.0.1:{plugin.port}', model_id='last')"
    )
    before = plugin.metric("requests_total", outcome="cancelled")
    with subprocess.Popen([sys.executable, "-c", code], cwd=ROOT, stderr=subprocess.PIPE) as job:
        eventually(gate.exists)
        job.send_signal(signal.SIGINT)
        assert b"KeyboardInterrupt" in job.communicate()[1]
    assert eventually(lambda: plugin.metric("requests_total", outcome="cancelled") == before + 1)


@pytest.fixture
def unused_plugin(tmp_path):
    """One that has seen a stuck step takes the model for slow, and refuses by the wait."""
    with stand_in_node(tmp_path) as node:
        yield node


def test_a_frame_times_out_and_open_frames_are_bounded(unused_plugin):
    plugin, gate = unused_plugin, unused_plugin.home / "gate"
    stuck = fleet_of(([1, 2], [0, BLOCKS]))
    with contextlib.ExitStack() as stack:
        first, *others, last = (stack.enter_context(plugin.client()) for _ in range(40))
        send(first, "last", stuck)
        eventually(gate.exists)
        send(last, "last", fleet_of(range(5)), timeout_ms="200")
        with pytest.raises(Refused, match="1522: Timed out after 200 ms"):
            last.receive()
        large = fleet_of(*[range(5)] * 1000)
        for client in others:
            send(client, "last", large)
        eventually(lambda: plugin.metric("requests_total", outcome="deferred"))
        send(last, "last", large)
        with pytest.raises(Refused, match=r"1521.*open calls"):
            last.receive()
    gate.unlink()
    assert list(forecast(plugin, "last", readings([1.0, 2.0]), output_length=1).kw) == [2]


def test_the_manuals_scheduler_and_batcher_serve_a_fleet_over_tls(node, weights, tmp_path):
    manual = (ROOT / "docs/user-guide/extending.md").read_text()
    classes = re.findall(r"```python\n(.*?)```", manual, re.DOTALL)
    (tmp_path / "my_batching.py").write_text("\n".join(classes))
    for name in ("stranger", "node"):
        leaf = trustme.CA().issue_cert("some.other.name")
        leaf.cert_chain_pems[0].write_to_path(tmp_path / f"{name}.pem")
    leaf.private_key_pem.write_to_path(tmp_path / "key.pem")
    keys = dict(re.findall(r"^(ain_\w+)=(.*)$", manual, re.MULTILINE)) | {
        "ain_internal_ssl_enabled": "true",
        "ain_thrift_ssl_cert_file": "node.pem",
        "ain_thrift_ssl_key_file": "key.pem",
    }
    series = [sensor(n, 96 * (1 + n % 3)) for n in range(40)]
    data, path = readings(*series), {"PYTHONPATH": f"{ROOT}:{tmp_path}"}
    with LocalNode(tmp_path, {"timer_xl": weights["timer_xl"]}, keys, env=path) as tls_node:
        result = forecast(tls_node, "timer_xl", data, tls=tmp_path / "node.pem")
        assert "strategy my_batching:SameShapeAnyHorizon" in tls_node.log()
        with pytest.raises(FleetError, match="If it uses TLS"):
            forecast(tls_node, "timer_xl", data)
        with pytest.raises(FleetError, match="certificate verify failed"):
            forecast(tls_node, "timer_xl", data, tls=tmp_path / "stranger.pem")
    assert_equals_single_calls(node, "timer_xl", series, result)


def run_released_client(commit, node, data, arguments, folder):
    """Leaves the result in the file `result`."""
    pd.to_pickle((data, arguments), folder / "data")
    code = (
        "import pandas, ainode_batching.client as client\n"
        "data, arguments = pandas.read_pickle('data')\n"
        f"usual = dict(address='127.0.0.1:{node.port}', model_id='sundial', keys='meter')\n"
        "client.fleet_forecast(data, output_length=24, **usual, **arguments).to_pickle('result')"
    )
    env = os.environ | checkout(commit, folder / "released")
    command = [sys.executable, "-c", code]
    return subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True)


def test_the_released_client_gets_the_same_rows(node, tmp_path):
    data = readings(sensor(0, 200), [1.0], sensor(1, 150)).assign(kvar=lambda rows: rows.kw / 2)
    arguments = {"quantiles": [0.9, 0.1], "backtest": 2}
    client = run_released_client("0126582", node, data, arguments, tmp_path)
    assert client.returncode == 0, client.stderr
    result = pd.read_pickle(tmp_path / "result")
    assert (result.status == "ok").sum() == 2 * 2 * 24
    expected = forecast(node, "sundial", data, **arguments)
    pd.testing.assert_frame_equal(result, expected, rtol=0, atol=1e-4 * data.kvar.std())


def test_a_client_with_frame_version_1_is_told_to_upgrade(node, tmp_path):
    client = run_released_client("c9de4fe", node, readings(sensor(0, 200)), {}, tmp_path)
    assert client.returncode != 0
    assert "For Python, upgrade the ainode-batching package." in client.stderr


def test_the_released_node_is_named_as_the_cause(weights, tmp_path):
    env = checkout("c9de4fe", tmp_path / "released")
    with (
        LocalNode(tmp_path, weights, env=env) as old,
        pytest.raises(FleetError, match="or an older"),
    ):
        forecast(old, "timer_xl", readings([1.0, 2.0]))


def test_a_node_without_horizon_refuses_it_by_name(tmp_path):
    env = checkout("0126582", tmp_path / "released")
    refusal = "has no argument horizon. Use one release"
    with LocalNode(tmp_path, {}, env=env) as old, pytest.raises(FleetError, match=refusal):
        forecast(old, "arima", readings([1.0, 2.0]), horizon="1d", output_length=None)


def test_stock_ainode_is_named_as_the_cause(stock_python, tmp_path):
    code = (
        "from iotdb.ainode.core.rpc.handler import AINodeRPCServiceHandler as Handler\n"
        "from iotdb.ainode.core.rpc.service import AINodeRPCService as Service\n"
        "Service(Handler(None)).run()"
    )
    home = LocalNode(tmp_path, {}, {"ain_rpc_address": "127.0.0.1"})
    env = NO_DOWNLOADS | {"IOTDB_AINODE_HOME": str(tmp_path), "PYTHONPATH": ""}
    stock = Process("Stock", [stock_python, "-P", "-c", code], tmp_path / "console.log", env)
    try:
        stock.wait_until(lambda: home.client().close() is None)
        with pytest.raises(FleetError, match="it is stock AINode"):
            forecast(home, "arima", readings([1.0, 2.0]))
    finally:
        stock.stop(patience_s=1)
