"""The demo, on a real IoTDB."""

import contextlib
import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from ainode_batching._harness.demo import single_calls, stage
from ainode_batching._harness.local import fleet
from ainode_batching._sql.query import query
from iotdb.Session import Session
from iotdb.table_session import TableSession, TableSessionConfig
from support.demo import kept_demo
from support.nodes import eventually, frozen_pools, stand_in_node
from support.sql import SENSORS, values


def test_the_demo_forecasts_through_sql_on_the_packed_path(
    current_jars, assert_as_chronos_alone, tmp_path
):
    with kept_demo(tmp_path) as (printed, children):
        assert [child.name() for child in children].count("java") == 2
        address = re.search(r"IoTDB is at (.*):(\d+)", printed).groups()
        with contextlib.closing(TableSession(TableSessionConfig([":".join(address)]))) as session:
            stored = query(session, "SELECT * FROM energy.forecasts")
        with contextlib.closing(Session(*address)) as session:
            session.open()
            answer = values(query(session, re.search(r"(CALL INFERENCE\(.*);", printed)[1]))
        (node,) = (child for child in children if "--home" in child.cmdline())
        with open(f"{node.cwd()}/console.log") as log:
            assert "on cpu, strategy packed" in log.read()
    assert_as_chronos_alone(fleet.sensor(7, 117), answer)
    measured = set(re.findall(r"^(FORECAST|CALL INFERENCE|RPC) +8 ", printed, re.MULTILINE))
    assert measured == {"FORECAST", "CALL INFERENCE"}
    assert "One statement took" in printed
    good = stored[stored["status"] == "ok"]
    assert (len(good), len(stored)) == (6 * 24, 6 * 24 + 2)
    assert ((good["kw_p10"] < good["kw"]) & (good["kw"] < good["kw_p90"])).all()
    assert (tmp_path / "fleet-forecast.png").read_bytes().startswith(b"\x89PNG")


@pytest.fixture(scope="module")
def cramped(cluster, tmp_path_factory):
    """A node with room for one request, whose model repeats the last value."""
    home, keys = tmp_path_factory.mktemp("home"), {"ain_inference_max_queue_size": 1}
    with stand_in_node(home, keys, cluster.config_node_port) as node:
        node.load("last")
        yield node
        cluster.remove_ainode()


@pytest.mark.parametrize("route", ["RPC", "CALL INFERENCE", "FORECAST"])
def test_the_demo_waits_out_overload(route, cramped, cluster, monkeypatch):
    monkeypatch.setattr(single_calls, "SENSORS", 5)
    running = stage.Stage("last", cramped, None if route == "RPC" else cluster)
    connect = single_calls._routes(running, SENSORS)[route]
    refused = cramped.metric("requests_total", outcome="rejected")
    with ThreadPoolExecutor(1) as thread:
        with frozen_pools(cramped):
            measuring = thread.submit(single_calls._measure, cramped, route, connect, 5, 1)
            eventually(lambda: cramped.metric("requests_total", outcome="rejected") > refused)
        answers = measuring.result()
    expected = [np.full((1, single_calls.HORIZON), sensor[-1]) for sensor in SENSORS[:5]]
    np.testing.assert_allclose([answer.values for answer in answers], expected, rtol=1e-6)
