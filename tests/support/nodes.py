import contextlib
import json
import os
import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil

from ainode_batching._harness.local.node import LocalNode, wait_out_overload
from iotdb.ainode.core.inference.wire.client import Refused

TESTS = Path(__file__).parents[1]
ROOT = TESTS.parent
STAND_IN = {"PYTHONPATH": os.pathsep.join(map(str, [TESTS / "support" / "stand_in", ROOT, TESTS]))}
WITH_TEST_PLUGINS = {"PYTHONPATH": os.pathsep.join(map(str, [ROOT, TESTS]))}
BLOCKS, CRASHES, RAISES = -1.0, -2.0, -3.0
"""Last values that make the stand-in's model misbehave."""


def start_command(python=sys.executable):
    return [python, "-m", "ainode_batching", "start"]


def user_model(folder, **config):
    folder.mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps({"pipeline_cls": "own.Last", **config}))
    (folder / "model.safetensors").write_bytes(b"")
    return folder


def stand_in_node(home, properties=None, config_node_port=None):
    """Return a node inside the stand-in for stock AINode, with the user-defined model `last`."""
    user_model(home / "data/ainode/models/user_defined/last")
    return LocalNode(home, {}, properties, config_node_port, start_command(), STAND_IN)


def eventually(condition, patience_s=60):
    """Poll until `condition()` is true, and return its value. Speed is left to the benchmarks."""
    give_up = time.monotonic() + patience_s
    while not (result := condition()):
        assert time.monotonic() < give_up, "it never happened"
        time.sleep(0.02)
    return result


def pools_of(node):
    return node.process.process_tree()[1:]


@contextlib.contextmanager
def frozen_pools(node):
    pools = pools_of(node)
    for pool in pools:
        pool.send_signal(signal.SIGSTOP)
    try:
        yield
    finally:
        for pool in pools:
            pool.send_signal(signal.SIGCONT)
        eventually(lambda: node.metric("running_requests") == node.metric("queue_depth") == 0)


def all_gone(processes):
    def gone(process):
        try:
            return process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    return all(map(gone, processes))


def ask(node, model, series, horizon, **options):
    """The answer or the refusal, on a connection of its own."""
    with node.client() as client:
        try:
            return client.forecast(model, series, horizon, **options)
        except Refused as refusal:
            return refusal


def answer_to(node, model, series, horizon, **options):
    """Return the answer, retrying on overload, which many callers can cause on a slow machine."""
    with node.client() as client:
        return wait_out_overload(lambda: client.forecast(model, series, horizon, **options))


def at_once(function, items, threads=None):
    with ThreadPoolExecutor(threads or len(items)) as pool:
        return list(pool.map(function, items))
