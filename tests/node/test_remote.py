"""Pools on other machines, through real Ray."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest

from ainode_batching._harness.local.fleet import sensor
from ainode_batching._harness.local.node import LocalNode
from ainode_batching.client import fleet_forecast
from iotdb.ainode.core.inference.node.cluster.identity import version
from iotdb.ainode.core.inference.wire.client import Refused
from support.golden import assert_within_bound, cases
from support.machines import devices, id_of, machines
from support.model_folders import cut, install_package
from support.nodes import all_gone, answer_to, ask, eventually

SERIES = [sensor(number, 96 + number % 200) for number in range(600)]
# Several steps for each series, so that a lost pool takes caches with it.
HORIZON = 200


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    with machines(tmp_path_factory.mktemp("home"), "a", "b", "old") as lab:
        yield lab


@pytest.fixture(scope="module")
def lone_node(lab, weights):
    properties = lab.properties | {"ain_inference_max_batch_size": 32}
    with LocalNode(lab.home, weights, properties, env=lab.ray.client_env) as node:
        yield node


@pytest.fixture(scope="module")
def expected(lone_node):
    """From the local pool, which is then unloaded."""
    result = forecast(lone_node, "timer_xl", SERIES)
    unload(lone_node, "timer_xl", "cpu")
    return result


@pytest.fixture
def node(lab, lone_node, expected):
    """With Timer-XL on both workers and nowhere else, whatever earlier tests did to them."""
    if "head" not in lab.ray.processes:
        lab.ray.start_head()
    for name in sorted({"a", "b"} - lab.ray.processes.keys()):
        lab.add_worker(name)
    for name in "ab":
        lone_node.load("timer_xl", id_of(lone_node, name))
    unload(lone_node, "timer_xl", "cpu")
    return lone_node


def forecast(node, model, series):
    rows = pd.DataFrame(
        {
            "meter": np.repeat(np.arange(len(series)), list(map(len, series))),
            "time": np.concatenate([60_000 * np.arange(len(values)) for values in series]),
            "kw": np.concatenate(series),
        }
    )
    arguments = {"keys": "meter", "output_length": HORIZON, "progress": False}
    return fleet_forecast(rows, f"127.0.0.1:{node.port}", model_id=model, **arguments)


def unload(node, model, device):
    with node.client() as client:
        client.unload(model, device)
    eventually(lambda: not node.metric("pools", model=model, device=device))


def explain(lab, env, within=()):
    command = *within, sys.executable, "-m", "ainode_batching", "explain", "--home", lab.home
    return subprocess.run(
        [*command, "--json"], env=os.environ | env, capture_output=True, text=True, check=True
    )


def serves(node, device, model="timer_xl"):
    return node.metric("pools", model=model, device=device) == 1


def assert_same(result, expected):
    assert result.drop(columns="kw").equals(expected.drop(columns="kw"))
    answers = (table.kw.to_numpy().reshape(len(SERIES), HORIZON) for table in (result, expected))
    for values, answer, alone in zip(SERIES, *answers, strict=True):
        assert_within_bound(values, answer, alone)


def forecast_through(fault, lab, node):
    """The fault strikes while b holds a step, and after other series have been answered."""
    b, answered = id_of(node, "b"), node.metric("fleet_series_total")
    began = node.metric("batch_size_count")
    with ThreadPoolExecutor(1) as thread, lab.frozen(lab.pools("b")):
        fleet = thread.submit(forecast, node, "timer_xl", SERIES)
        eventually(lambda: node.metric("running_requests", device=b) or fleet.done())
        eventually(lambda: node.metric("batch_size_count") > began)
        assert not fleet.done()
        fault()
        result = fleet.result()
    assert node.metric("fleet_series_total") - answered == len(SERIES)
    assert node.metric("requests_total") == node.metric("requests_total", outcome="ok")
    return result


def test_the_local_device_serves_until_ray_is_there(lab, lone_node, expected):
    assert set(expected.status) == {"ok"}
    eventually(lambda: f"Ray at {lab.ray.address} is unreachable" in lone_node.log())
    assert devices(lone_node) == {"cpu": "cpu"}
    assert lone_node.log().count("is unreachable") == 1


def test_the_devices_are_named_everywhere(lab, node):
    kinds = {id_of(node, name): f"cpu on {name}" for name in "ab"}
    assert devices(node) == {"cpu": "cpu"} | kinds and sorted(kinds) == ["1000", "1001"]
    explained = json.loads(explain(lab, lab.ray.client_env).stdout)
    for device, kind in kinds.items():
        assert node.metric("device_up", device=device, kind=kind) == 1
        assert explained[f"remote_device_{device}"]["value"].startswith(f"{kind}, 1 thread,")
        eventually(lambda: f"remote device {device}: {kind}, 1 thread," in node.log())  # noqa: B023


def test_a_wrong_token_is_named(lab, node):
    warnings = explain(lab, lab.ray.client_env | {"RAY_AUTH_TOKEN": "another"}).stderr
    assert f"Ray at {lab.ray.address} is unreachable: AuthenticationError" in warnings


def test_a_machine_that_has_not_joined_ray_is_told_to(lab, node):
    # Ray looks for its own among the machine's processes.
    elsewhere = *lab.network.on("old"), "unshare", "--pid", "--fork", "--mount-proc"
    warnings = explain(lab, lab.ray.client_env, elsewhere).stderr
    assert "this machine is not part of it; run `ray start --address` here" in warnings


def test_a_fleet_over_two_workers_equals_one_local_pool(node, expected):
    assert_same(forecast(node, "timer_xl", SERIES), expected)
    for name in "ab":
        assert node.metric("batch_size_sum", model="timer_xl", device=id_of(node, name)) > 0
    assert not serves(node, "cpu")


def test_chronos2_gives_stock_ainodes_answers_there(node):
    node.load("chronos2", a := id_of(node, "a"))
    for case in cases("chronos2")[:6]:
        answer = answer_to(node, "chronos2", case.series, case.horizon, **case.options)
        assert_within_bound(case.series, answer, case.expected)
    assert node.metric("batch_size_sum", model="chronos2", device=a) >= 6
    unload(node, "chronos2", a)


def test_weights_travel_once_unless_they_are_damaged(lab, node):
    a = id_of(node, "a")
    (copy,) = lab.ray.cache_of("a").rglob("timer_xl/model.safetensors")
    whole = copy.read_bytes()
    for damaged in False, True:
        unload(node, "timer_xl", a)
        if damaged:
            cut(copy)
        node.load("timer_xl", a)
        assert node.log().count("of timer_xl to Ray worker a") == 1 + damaged
    assert copy.read_bytes() == whole


def test_a_classic_model_is_refused_there(node):
    with node.client() as client, pytest.raises(Refused, match="node's own machine only"):
        client.load("naive_forecaster", id_of(node, "a"))


def test_another_version_is_refused_by_name(lab, node, tmp_path):
    install_package(tmp_path, "ainode_batching_", "")
    (info,) = tmp_path.glob("*.dist-info")
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: ainode-batching\nVersion: 0.1.0\n")
    info.rename(tmp_path / "ainode_batching-0.1.0.dist-info")
    lab.add_worker("old", {"PYTHONPATH": str(tmp_path)})
    refusal = "Ray worker old is refused: it has ainode-batching 0.1.0"
    eventually(lambda: refusal in node.log())
    assert f"and this node has {version()}" in node.log()
    assert "cpu on old" not in devices(node).values()
    lab.ray.kill("old")


def test_a_pool_that_hangs_loses_no_series_and_is_replaced(lab, node, expected):
    hung = lab.pools("b")
    result = forecast_through(lambda: eventually(lambda: all_gone(hung)), lab, node)
    assert_same(result, expected)
    assert f"timer_xl on {id_of(node, 'b')} was stuck" in node.log()


def test_a_killed_worker_loses_no_series_and_returns_under_its_id(lab, node, expected):
    b, restarts = id_of(node, "b"), node.metric("pool_restarts_total")
    assert_same(forecast_through(lambda: lab.ray.kill("b"), lab, node), expected)
    assert b not in devices(node) and node.metric("device_up", device=b) == 0
    assert node.metric("pool_restarts_total") == restarts
    lab.add_worker("b")
    assert id_of(node, "b") == b
    eventually(lambda: serves(node, b), 180)
    assert node.log().count("of timer_xl to Ray worker b") == 1
    assert "Ray worker b is refused" not in node.log()


def test_a_worker_that_is_cut_off_loses_no_series(lab, node, expected):
    b, pools = id_of(node, "b"), lab.pools("b")

    def cut_off():
        lab.network.set_link("b", up=False)
        for pool in pools:
            pool.resume()

    try:
        assert_same(forecast_through(cut_off, lab, node), expected)
        assert f"Ray worker b is lost, with device {b}: it has not answered" in node.log()
        steps = node.metric("batch_size_count", device=b)
    finally:
        lab.network.set_link("b", up=True)
    # Ray ends a worker that it has given up on. Otherwise the same one joins again.
    worker = lab.ray.processes["b"].popen
    eventually(lambda: serves(node, b) or worker.poll() is not None, 180)
    eventually(lambda: all_gone(pools))
    assert node.metric("batch_size_count", device=b) == steps
    if worker.poll() is not None:
        lab.ray.kill("b")


def test_the_node_outlives_the_head_and_joins_the_next(lab, node):
    a, before = id_of(node, "a"), ask(node, "timer_xl", SERIES[0], 8)
    for name in list(lab.ray.processes):
        lab.ray.kill(name)
    assert_within_bound(SERIES[0], ask(node, "timer_xl", SERIES[0], 8), before)
    assert devices(node) == {"cpu": "cpu"}
    lab.ray.start_head()
    lab.add_worker("a")
    assert id_of(node, "a") == a


def test_nothing_was_aimed_at_another_host(lab, lone_node):
    """The kernel counts every packet and connection for which it has no route."""
    for name in lab.network.ips:
        read = [*lab.network.on(name), "cat", "/proc/net/snmp"]
        names, counts = map(str.split, subprocess.check_output(read, text=True).splitlines()[:2])
        assert counts[names.index("OutNoRoutes")] == "0", name
