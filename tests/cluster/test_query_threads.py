"""IoTDB at its default settings limits the batches, and the node says so."""

import contextlib
import math
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from ainode_batching._harness.local import fleet
from ainode_batching._harness.local.node import LocalNode
from ainode_batching._sql.query import query
from support.fleet_sql import Sql, removed_afterwards
from support.nodes import eventually
from support.sql import SENSORS, execute

FORECAST = fleet.forecast_sql("chronos2", 0, 24)
CALL_INFERENCE = fleet.inference_sql("chronos2", 0, 24)
THREADS_WARNING = "query_thread_count limits the batches of chronos2"


@pytest.fixture(scope="module")
def node(default_cluster, weights, tmp_path_factory):
    """With the real Chronos-2, since a tiny model is quicker than the DataNode that feeds it."""
    fleet.store_in_table(default_cluster, SENSORS[:1])
    fleet.store_in_tree(default_cluster, SENSORS[:1])
    home = tmp_path_factory.mktemp("home")
    models = {"chronos2": weights["chronos2"]}
    # So that a batch is never full, however slow or busy this machine is.
    keys = {"ain_inference_max_batch_points": 1_000_000}
    with (
        LocalNode(home, models, keys, default_cluster.config_node_port) as node,
        removed_afterwards(default_cluster),
    ):
        node.load("chronos2")
        assert eventually(lambda: node.metric("data_node_query_threads"))
        yield node
    with Sql(default_cluster) as sql:
        sql.execute(f"DROP DATABASE {fleet.DATABASE}")
    execute(default_cluster, f"DELETE DATABASE root.{fleet.DATABASE}_tree")


@contextlib.contextmanager
def repeated(sql, open_session, sessions):
    done = threading.Event()

    def repeat():
        with contextlib.closing(open_session()) as session:
            while not done.is_set():
                query(session, sql)

    with ThreadPoolExecutor(sessions) as executor:
        callers = [executor.submit(repeat) for _ in range(sessions)]
        try:
            yield
        finally:
            done.set()
    for caller in callers:
        caller.result()


def limited(node, statement):
    return node.metric("limited_batches_total", statement=statement)


def test_one_caller_is_not_limited(default_cluster, node):
    before = node.metric("limited_batches_total")
    with contextlib.closing(default_cluster.table_session()) as session:
        for _ in range(5):
            query(session, FORECAST)
    assert node.metric("limited_batches_total") == before


def test_many_sessions_are_told_the_setting_and_the_heap(default_cluster, node):
    threads = int(node.metric("data_node_query_threads"))
    if threads == 1:
        pytest.skip("One query thread cannot be told from one caller")
    advised = max(32, 2 * threads)
    heap_gib = math.ceil(advised / 32)
    with repeated(FORECAST, default_cluster.table_session, 2 * threads + 8):
        assert eventually(lambda: THREADS_WARNING in node.log(), patience_s=300)
    assert f"all {threads} query threads of DataNode 1" in node.log()
    assert f"Set query_thread_count={advised} " in node.log()
    assert f"at least {heap_gib} GiB" in node.log()
    assert node.log().count(THREADS_WARNING) == 1
    assert limited(node, "forecast") > 50
    assert (
        node.metric(
            "data_node_advice_info", query_thread_count=str(advised), heap_gib=str(heap_gib)
        )
        == 1
    )
    assert node.metric("open_calls") == 0


def test_call_inference_is_not_blamed_on_the_query_threads(default_cluster, node):
    before = limited(node, "forecast")
    with repeated(CALL_INFERENCE, default_cluster.tree_session, 16):
        assert eventually(lambda: limited(node, "call_inference") >= 5)
    assert limited(node, "forecast") == before
