"""What a long job meets on a real node: a restart, a full queue, and a log that should name it."""

import re
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest

from ainode_batching.client import fleet_forecast
from iotdb.ainode.core.inference.tuning.keys import PROFILES
from support.nodes import eventually, frozen_pools, pools_of, stand_in_node

SERIES = 600
FLEET = pd.DataFrame({"id": np.arange(SERIES).repeat(8), "time": np.tile(range(8), SERIES)})
FLEET["kw"] = FLEET["id"] + FLEET["time"] % 2


@pytest.fixture
def node(tmp_path):
    keys = {"ain_inference_max_queue_size": 1, "ain_inference_stats_log_interval_in_sec": 1}
    with stand_in_node(tmp_path, keys) as node:
        node.load("last")
        yield node


def forecast(node):
    result = fleet_forecast(
        FLEET, f"127.0.0.1:{node.port}", model_id="last", keys="id", output_length=1
    )
    assert result["kw"].tolist() == pytest.approx(range(1, SERIES + 1))


def is_waiting(node):
    return node.metric("requests_total") > node.metric("requests_total", outcome="ok")


def test_pacing_is_no_refusal_and_the_log_names_the_caller(node):
    with ThreadPoolExecutor(1) as thread:
        with frozen_pools(node):
            job = thread.submit(forecast, node)
            eventually(lambda: is_waiting(node))
            time.sleep(2 * PROFILES["balanced"].deadline_ms / 1000)
        job.result()
    assert node.metric("deadline_misses_total") == 0
    assert node.metric("requests_total", outcome="rejected") == 0
    assert node.metric("requests_total", outcome="deferred") > 0

    def logged():
        return re.findall(r"Fleet last for \S+ on \S+: ok=(\d+) failed=0", node.log())

    eventually(lambda: sum(map(int, logged())) == SERIES)
    assert not re.search("refused=[1-9]", node.log())


@pytest.mark.parametrize("ending", [signal.SIGKILL, signal.SIGTERM])
def test_the_python_call_outlasts_a_restart(node, ending):
    with ThreadPoolExecutor(1) as thread:
        (pool,) = pools_of(node)
        pool.suspend()
        job = thread.submit(forecast, node)
        eventually(lambda: is_waiting(node))
        node.process.popen.send_signal(ending)
        pool.resume()
        node.process.popen.wait(60)
        node.start()
        job.result()
