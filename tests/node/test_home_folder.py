"""One home folder, handed from the first release to this one, and on to stock AINode."""

import os
import shutil
import subprocess
import sys

import numpy as np
import pytest

from ainode_batching._harness.local.node import NO_DOWNLOADS, LocalNode
from ainode_batching._harness.local.processes import Process
from iotdb.ainode.core.inference.wire import structs
from iotdb.ainode.core.inference.wire.client import Client
from support.golden import WAVE, assert_within_bound, cases
from support.hub import Hub
from support.model_folders import MODELS, create, plain_copy, states
from support.nodes import ROOT, TESTS, ask, eventually, start_command

FIRST_RELEASE = "c1ca1c7"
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
    command = ["git", "-C", ROOT, "archive", FIRST_RELEASE, "ainode_batching", "iotdb"]
    if (
        not shutil.which("git")
        or (archive := subprocess.run(command, capture_output=True)).returncode
    ):
        pytest.skip(f"this checkout lacks the history back to {FIRST_RELEASE}")
    folder = tmp_path_factory.mktemp("released")
    subprocess.run(["tar", "-xC", folder], input=archive.stdout, check=True)
    return {"PYTHONPATH": str(folder)}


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


def test_models_pass_from_the_first_release_to_both_hosts_and_back_to_stock(
    released, stock_python, weights, tmp_path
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
        own, built_in = ask(old, "own_code", WAVE, 200), ask(old, "timer_xl", WAVE, 200)
        assert "not enough values to unpack" in ask(old, "plain", WAVE, 200).message

    with LocalNode(home, small, command=[*start_command(sys.executable), "--standalone"]) as node:
        assert states(node)["own_code"].startswith("inactive: It needs the plugin host")
        assert_within_bound(WAVE, ask(node, "plain", WAVE, 200), built_in)
        create(node, "newer", tmp_path / "plain")
        node.load("plain")

    with LocalNode(home, small, command=plugin) as node:
        create(node, "newer_code", saved / MODELS / "user_defined/tuned_timer")
        create(
            node,
            "my_moirai",
            plain_copy(tmp_path / "m", saved / MODELS / "builtin/moirai2", num_predict_token=4),
        )
        for model, expected in ("own_code", own), ("plain", built_in):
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
            assert_within_bound(WAVE, client.forecast("newer_code", WAVE, 200), own)
    finally:
        stock.stop()
    users = {name for name, category in shown.items() if category == "user_defined"}
    assert users - {"__pycache__"} == {"own_code", "plain", "newer", "newer_code", "my_moirai"}
