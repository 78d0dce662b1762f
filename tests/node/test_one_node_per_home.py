"""A second node, a command beside a running node, and a disk that takes no more."""

import contextlib
import json
import os
import subprocess
import sys

import psutil
import pytest

from ainode_batching._errors import CommandError
from ainode_batching._harness.local.node import NO_DOWNLOADS, LocalNode
from iotdb.ainode.core.inference.wire.client import Refused
from iotdb.ainode.core.inference.wire.structs import PlacementRequest
from support.golden import WAVE
from support.model_folders import (
    MODELS,
    create,
    drift_model,
    drop,
    kill,
    loaded,
    node_with_drift,
    states,
)
from support.nodes import ROOT, ask, eventually

SYSTEM = "data/ainode/system"


@pytest.fixture(scope="module")
def node(tmp_path_factory):
    with node_with_drift(home := tmp_path_factory.mktemp("home")) as node:
        for model in "placed", "idle":
            create(node, model, drift_model(home / model, 1))
        node.load("placed")
        yield node


def stored(home):
    """Without what a running node changes by itself: its log, and its attempts to download."""
    files = (file for file in home.glob("data/*/*/**/*") if "builtin" not in file.parts)
    return {file: file.is_file() and file.read_bytes() for file in files}


def refusal_of(second):
    with pytest.raises(CommandError), second:
        pass
    assert second.process.popen.returncode == 2
    return second.log()


@pytest.mark.parametrize(
    ("key", "folder"), [(None, ""), ("ain_system_dir", SYSTEM), ("ain_models_dir", MODELS)]
)
def test_a_second_node_is_refused_before_it_touches_anything(node, key, folder, tmp_path):
    (link := tmp_path / "link").symlink_to(node.home / folder)
    before = stored(node.home)
    second = LocalNode(tmp_path, {}, {key: link}) if key else LocalNode(link, {})
    message = refusal_of(second)
    assert "Another AINode is using" in message and (key or "home folder") in message
    assert stored(node.home) == before and not {"data", "logs"} & {*os.listdir(tmp_path)}
    assert (node.home / "logs/log_ainode_batching.log").read_text().count("Starting as") == 1


def test_neither_a_killed_node_nor_its_stopped_pool_nor_a_log_reader_blocks_a_start(tmp_path):
    with node_with_drift(tmp_path) as node:
        create(node, "mine", drift_model(tmp_path / "saved", 1))
        node.load("mine")
        node.process.process_tree()[1].suspend()
        with (tmp_path / "logs/log_ainode_batching.log").open():
            kill(node)
            node.start()
        assert eventually(lambda: loaded(node)) == {"mine"}


def test_one_folder_may_be_the_home_and_hold_everything(tmp_path):
    with LocalNode(tmp_path, {}, {"ain_system_dir": ".", "ain_models_dir": "."}) as node:
        assert states(node)


@pytest.mark.parametrize("words", [["explain"], ["verify", "placed", "--standalone"]])
def test_a_command_beside_a_running_node_changes_nothing(node, words):
    (in_progress := node.home / MODELS / ".ainode-batching-create").mkdir()
    before = stored(node.home)
    command = [sys.executable, "-m", "ainode_batching", *words, "--home", node.home]
    env = os.environ | NO_DOWNLOADS | {"PYTHONPATH": f"{ROOT}:{node.home / 'site'}"}
    subprocess.run(command, env=env, check=True)
    assert stored(node.home) == before and ask(node, "placed", WAVE, 2).shape == (1, 2)
    in_progress.rmdir()


@contextlib.contextmanager
def no_room(node):
    """No file can grow. Root's cannot either, which permissions would not bring about."""
    process = psutil.Process(node.process.popen.pid)
    limits = process.rlimit(psutil.RLIMIT_FSIZE)
    process.rlimit(psutil.RLIMIT_FSIZE, (0, limits[1]))
    try:
        yield
    finally:
        process.rlimit(psutil.RLIMIT_FSIZE, limits)


STATEMENTS = {
    1509: lambda node, client: client.load("idle"),
    1510: lambda node, client: client.unload("placed"),
    1507: lambda node, client: drop(node, "placed"),
    1505: lambda node, client: create(node, "new", node.home / "idle"),
}


@pytest.mark.parametrize("code", STATEMENTS)
def test_what_cannot_be_saved_is_refused_and_not_done(node, code):
    before = stored(node.home), users(node)
    pools = node.process.process_tree()
    with no_room(node), node.client() as client, pytest.raises(Refused) as refusal:
        STATEMENTS[code](node, client)
    assert refusal.value.code == code and "File too large" in refusal.value.message
    assert (stored(node.home), users(node)) == before
    assert (loaded(node), node.process.process_tree()) == ({"placed"}, pools)
    assert remembered(node) == {"placed": ["cpu"]}


def users(node):
    return {model: states(node).get(model) for model in ("placed", "idle", "new")}


def remembered(node):
    return json.loads((node.home / SYSTEM / "loaded_models.json").read_text())["loaded"]


def test_what_changes_nothing_needs_no_room(node):
    with no_room(node), node.client() as client:
        client.load("placed")
        client.unload("idle")


def test_a_refused_load_is_not_remembered(tmp_path, weights):
    keys = {"ain_inference_model_mem_usage_map": '{"chronos2": 2**50}'}
    with LocalNode(tmp_path, {"chronos2": weights["chronos2"]}, keys) as node:
        with node.client() as client, pytest.raises(Refused, match=r"1509.*needs"):
            client.load("chronos2")
        assert remembered(node) == {}


def test_statements_that_arrive_together_are_all_remembered(node):
    models = [f"copy{number}" for number in range(3)]
    for model in models:
        create(node, model, node.home / "idle")
    with contextlib.ExitStack() as stack:
        clients = [stack.enter_context(node.client()) for _ in models]
        for client, model in zip(clients, models, strict=True):
            client.send("loadModel", PlacementRequest(model, ["cpu"]))
        for client in clients:
            client.receive()
    assert remembered(node).keys() == {"placed", *models}
    for model in models:
        drop(node, model)
    assert remembered(node).keys() == {"placed"}
