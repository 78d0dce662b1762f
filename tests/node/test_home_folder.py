"""One home folder, handed from an earlier release to this one, and on to stock AINode."""

import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
from prometheus_client.parser import text_string_to_metric_families

from ainode_batching._harness.local.node import NO_DOWNLOADS, LocalNode
from ainode_batching._harness.local.processes import Process
from iotdb.ainode.core.inference.tuning.derive import PROPERTIES_FILE
from iotdb.ainode.core.inference.wire import structs
from iotdb.ainode.core.inference.wire.client import Client
from iotdb.thrift.common.ttypes import TSStatus
from support.config_node import Scripted, config_node
from support.golden import WAVE, assert_within_bound, cases
from support.hub import Hub
from support.model_folders import MODELS, call, create, loaded, plain_copy, states
from support.nodes import TESTS, ask, eventually, start_command
from support.releases import checkout
from support.web import get

FIRST_RELEASE = "c1ca1c7"
REMOTE_DEVICES = {"cpu": "cpu", "1000": "cpu on a", "1001": "cpu on b"}
STOCK_ALONE = """
from iotdb.ainode.core.rpc.handler import AINodeRPCServiceHandler
from iotdb.ainode.core.rpc.service import AINodeRPCService

service = AINodeRPCService(AINodeRPCServiceHandler(None))
service.start()
service.join()
"""


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    """The environment in which `-m ainode_batching` is the first release."""
    return checkout(FIRST_RELEASE, tmp_path_factory.mktemp("released"))


def test_what_the_first_release_downloaded_is_served_as_it_lies(released, tmp_path):
    def stamps():
        files = tmp_path.glob(f"{MODELS}/builtin/[ts]*/*.*s*")
        return {file: file.stat().st_mtime_ns for file in files}

    with Hub(tmp_path / "cache") as hub, LocalNode(tmp_path, {}, env=released | hub.env) as old:
        assert set(states(old)) == {"chronos2", "timer_xl", "sundial"}
        eventually(lambda: states(old)["timer_xl"] == states(old)["sundial"] == "active")
    before, case = stamps(), cases("timer_xl")[0]
    with LocalNode(tmp_path, {}) as node:
        assert states(node)["timer_xl"] == states(node)["sundial"] == "active"
        answer = ask(node, "timer_xl", case.series, case.horizon, **case.options)
    assert_within_bound(case.series, answer, case.expected)
    assert len(before) == 4 and stamps() == before


def test_a_home_from_before_files_were_private_opens_whole(tmp_path):
    home = tmp_path / "home"
    env = checkout("0126582", tmp_path / "released")
    with Hub(tmp_path / "cache") as hub, LocalNode(home, {}, env=env | hub.env) as old:
        eventually(lambda: states(old)["timer_xl"] == states(old)["sundial"] == "active")
        create(old, "mine", plain_copy(tmp_path / "saved"))
        old.load("mine")
        expected = ask(old, "mine", WAVE, 24)
    files = [*home.glob(f"{MODELS}/*/*/*.*s*"), *home.glob("data/**/loaded_models.json")]
    # A change of a file's permissions would change this time too.
    changed_at = [file.stat().st_ctime_ns for file in files]
    with LocalNode(home, {}) as node:
        assert {states(node)[model] for model in ("timer_xl", "sundial", "mine")} == {"active"}
        eventually(lambda: loaded(node) == {"mine"})
        assert_within_bound(WAVE, ask(node, "mine", WAVE, 24), expected)
    assert len(files) == 7 and [file.stat().st_ctime_ns for file in files] == changed_at
    assert (home / "logs/log_ainode_batching.log").read_text().count("Serving on") == 2


def shown_by(node):
    """What an operator sees of a node, once it has answered a request."""
    eventually(lambda: loaded(node))
    answer, page = ask(node, "mine", WAVE, 24), get(node.metrics_port, "/metrics")[1]
    series = {
        (family.type, sample.name, *sorted(sample.labels.items()))
        for family in text_string_to_metric_families(page)
        for sample in family.samples
    }
    return answer, series, states(node)["mine"], loaded(node), call(node, "showAIDevices").types


def test_the_last_releases_home_opens_whole_and_gives_the_same_metrics(tmp_path):
    home, script = tmp_path / "home", [sys.executable, "-P", TESTS / "support/with_ray_workers.py"]
    keys = {"cluster_name": "plant", "ain_inference_ray_address": "auto"}
    keys |= {"ain_inference_scheduling_profile": "latency", "ain_inference_max_batch_size": 48}
    env = checkout("c9de4fe", tmp_path / "released")
    with config_node(Scripted(TSStatus(200), TSStatus(200))) as port:
        node = LocalNode(home, {}, keys, port, [*script, "a,b", "--c9de4fe", "start"], env)
        with node:
            create(node, "mine", plain_copy(tmp_path / "saved"))
            node.load("mine")
            expected, old_series, *before = shown_by(node)
            with node.client() as client:
                client.load("mine", "1001")
        files = [home / PROPERTIES_FILE, *home.glob("data/**/*.*")]
        # What a failed download has left is deleted at the next start.
        files = [file for file in files if "incoming" not in file.relative_to(home).parts]
        written = {file: file.read_bytes() for file in files if file.is_file()}

        # The workers join in the other order, and the properties stay as they were.
        ports = node.port, node.metrics_port
        node = LocalNode(home, {}, {}, port, [*script, "b,a", "start"])
        node.port, node.metrics_port = ports
        (home / PROPERTIES_FILE).write_bytes(written[home / PROPERTIES_FILE])
        with node:
            assert "Rejoined the cluster as node 9" in node.log()
            eventually(lambda: "Loading mine on 1001" in node.log())
            answer, series, *after = shown_by(node)
    assert_within_bound(WAVE, answer, expected)
    assert after == before == ["active", {"mine"}, REMOTE_DEVICES]
    assert len({name for _, name, *_ in old_series}) == 26 and old_series <= series
    assert {"system.properties", "loaded_models.json", "remote_devices.json"} < {
        file.name for file in written
    }
    assert all(file.read_bytes() == content for file, content in written.items())


def test_models_pass_from_the_first_release_to_both_hosts_and_back_to_stock(
    released, stock_python, weights, published, tmp_path
):
    home, saved, plugin = tmp_path / "home", tmp_path / "saved", start_command(stock_python)
    small = {"timer_xl": weights["timer_xl"]}
    shutil.copytree(weights["timer_xl"], saved / MODELS / "builtin/timer_xl")
    env = os.environ | NO_DOWNLOADS | {"IOTDB_AINODE_HOME": str(saved)}
    writer = [stock_python, "-P", TESTS / "support/stock_reference.py", "models"]
    subprocess.run(writer, env=env, cwd=saved, check=True)

    with LocalNode(home, small, command=plugin, env=released) as old:
        create(old, "own_code", saved / MODELS / "user_defined/tuned_timer")
        create(old, "plain", plain_copy(tmp_path / "plain"))
        tuned, built_in = ask(old, "own_code", WAVE, 200), ask(old, "timer_xl", WAVE, 200)
        assert "not enough values to unpack" in ask(old, "plain", WAVE, 200).message

    with LocalNode(home, small, command=[*start_command(sys.executable), "--standalone"]) as node:
        assert states(node)["own_code"].startswith("inactive: It needs the plugin host")
        assert_within_bound(WAVE, ask(node, "plain", WAVE, 200), built_in)
        create(node, "newer", tmp_path / "plain")
        node.load("plain")

    ours_alone = {name: published(name) for name in ("timesfm", "chronos_bolt")}
    with LocalNode(home, small | ours_alone, command=plugin) as node:
        create(node, "my_bolt", ours_alone["chronos_bolt"])
        for model in "timesfm", "my_bolt":
            node.load(model)
            assert np.isfinite(ask(node, model, WAVE, 24)).all()
            assert f"{model} on cpu, strategy packed" in node.log()
        create(node, "newer_code", saved / MODELS / "user_defined/tuned_timer")
        create(
            node,
            "my_moirai",
            plain_copy(tmp_path / "m", saved / MODELS / "builtin/moirai2", num_predict_token=4),
        )
        for model, expected in ("own_code", tuned), ("plain", built_in):
            node.load(model)
            assert_within_bound(WAVE, ask(node, model, WAVE, 200), expected)
            assert f"{model} on cpu, strategy packed" in node.log()
        node.load("my_moirai")
        assert np.isfinite(ask(node, "my_moirai", WAVE, 24)).all()

    env = NO_DOWNLOADS | {"IOTDB_AINODE_HOME": str(home), "PYTHONPATH": ""}
    stock = Process("Stock AINode", [stock_python, "-c", STOCK_ALONE], home / "stock.log", env)
    try:
        stock.wait_until(lambda: Client(node.port).close() is None)
        with Client(node.port) as client:
            shown = client.call("showModels", structs.ModelRequest("")).categories
            assert_within_bound(WAVE, client.forecast("newer_code", WAVE, 200), tuned)
    finally:
        stock.stop()
    users = {name for name, category in shown.items() if category == "user_defined"}
    created = {"own_code", "plain", "newer", "newer_code", "my_moirai", "my_bolt"}
    assert users - {"__pycache__"} == created
