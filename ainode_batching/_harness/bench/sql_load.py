"""Load through a real IoTDB, with FORECAST."""

from __future__ import annotations

import contextlib
import queue
import random
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from iotdb.ainode.core.inference.api.errors import InferenceError, Overloaded
from iotdb.ainode.core.inference.node.membership import join_cluster
from iotdb.ainode.core.inference.node.startup import read_settings
from iotdb.ainode.core.inference.tuning.derive import PROPERTIES_FILE
from iotdb.ainode.core.inference.tuning.probe import Resources, probe_cpu
from iotdb.ainode.core.inference.wire.structs import OK

from ..local import fleet
from ..local.cluster import LocalCluster
from ..local.jars import iotdb_jars
from ..local.processes import LOOPBACK
from .rpc_load import Target, schedule
from .samples import Sample
from .workloads import Mix, Order, history, orders

# FORECAST reads no more than this.
_STORED_POINTS = 2880
_MOST_SESSIONS = 256


@contextlib.contextmanager
def cluster_for(target: Target, home: Path, query_threads: int | None) -> Iterator[LocalCluster]:
    """A cluster has one AINode, so each node that is measured gets a cluster of its own."""
    properties = {"query_thread_count": query_threads} if query_threads else {}
    with LocalCluster(home, iotdb_jars(), properties) as cluster:
        (home / PROPERTIES_FILE).write_text(
            f"ain_rpc_address={target.host}\nain_rpc_port={target.port}\n"
            f"ain_seed_config_node={LOOPBACK}:{cluster.config_node_port}\n"
        )
        join_cluster(read_settings(home, Resources(*probe_cpu())))
        fleet.store_in_table(cluster, list(history()[:, :_STORED_POINTS]))
        yield cluster


def closed_loop(
    cluster: LocalCluster, model: str, mix: Mix, clients: int, seconds: float
) -> list[Sample]:
    def client(seed: int) -> list[Sample]:
        stream, samples = orders(mix, seed), []
        while time.monotonic() < end_s:
            samples.append(forecast(next(stream), time.monotonic()))
        return samples

    with _sessions(cluster, model) as forecast, ThreadPoolExecutor(clients) as threads:
        end_s = time.monotonic() + seconds
        return [sample for samples in threads.map(client, range(clients)) for sample in samples]


def open_loop(
    cluster: LocalCluster, model: str, mix: Mix, rate: float, seconds: float, bursts: bool
) -> list[Sample]:
    with _sessions(cluster, model) as forecast, ThreadPoolExecutor(_MOST_SESSIONS) as threads:
        stream, began_s, futures = orders(mix, 0), time.monotonic(), []
        for due_s in schedule(rate, seconds, bursts, random.Random(0)):
            time.sleep(max(0.0, began_s + due_s - time.monotonic()))
            futures.append(threads.submit(forecast, next(stream), time.monotonic()))
        return [future.result() for future in futures]


@contextlib.contextmanager
def _sessions(cluster: LocalCluster, model: str) -> Iterator[Callable[[Order, float], Sample]]:
    idle: queue.SimpleQueue[Any] = queue.SimpleQueue()

    def forecast(order: Order, sent_s: float) -> Sample:
        try:
            session = idle.get_nowait()
        except queue.Empty:
            session = cluster.table_session()
        sql, code = fleet.forecast_sql(model, order.sensors[0], order.horizon, order.points), OK
        try:
            with session.execute_query_statement(sql) as rows:
                rows.has_next()
        except Exception as error:
            code = Overloaded.code if "Overloaded" in str(error) else InferenceError.code
        idle.put(session)
        return Sample(order, sent_s, time.monotonic(), code)

    try:
        yield forecast
    finally:
        while not idle.empty():
            idle.get().close()
