"""Load through a real IoTDB, with FORECAST."""

from __future__ import annotations

import contextlib
import random
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from iotdb.ainode.core.inference.api.errors import InferenceError, Overloaded
from iotdb.ainode.core.inference.node.cluster.membership import join_cluster
from iotdb.ainode.core.inference.node.startup.settings import read_settings
from iotdb.ainode.core.inference.tuning.derive import PROPERTIES_FILE
from iotdb.ainode.core.inference.tuning.probe import Resources, probe_cpu
from iotdb.ainode.core.inference.wire.structs import OK
from iotdb.table_session_pool import TableSessionPool, TableSessionPoolConfig

from ..local import fleet
from ..local.cluster import LocalCluster
from ..local.jars import iotdb_jars
from ..local.processes import LOOPBACK
from .rpc_load import Target, schedule
from .samples import Sample
from .workloads import Mix, Order, history, orders

# FORECAST reads no more rows than this.
_STORED_POINTS = 2880
_MAX_SESSIONS = 256


@contextlib.contextmanager
def cluster_for(target: Target, home: Path, query_threads: int | None) -> Iterator[LocalCluster]:
    """Start a cluster, register the target node in it, and store the generated sensors.

    A cluster has one AINode, so each node that is measured needs a cluster of its own.
    """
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
    """Run clients that each send their next FORECAST as soon as they have an answer."""

    def client(seed: int) -> list[Sample]:
        stream = orders(mix, seed)
        samples = []
        while time.monotonic() < end_s:
            samples.append(_forecast(sessions, model, next(stream), time.monotonic()))
        return samples

    with _sessions(cluster, clients) as sessions, ThreadPoolExecutor(clients) as threads:
        end_s = time.monotonic() + seconds
        return [sample for samples in threads.map(client, range(clients)) for sample in samples]


def open_loop(
    cluster: LocalCluster, model: str, mix: Mix, rate: float, seconds: float, bursts: bool
) -> list[Sample]:
    """Send FORECAST statements on schedule, however fast they are answered."""
    with (
        _sessions(cluster, _MAX_SESSIONS) as sessions,
        ThreadPoolExecutor(_MAX_SESSIONS) as threads,
    ):
        stream = orders(mix, 0)
        began_s = time.monotonic()
        futures = []
        for due_s in schedule(rate, seconds, bursts, random.Random(0)):
            time.sleep(max(0.0, began_s + due_s - time.monotonic()))
            order = next(stream)
            sent_s = time.monotonic()
            futures.append(threads.submit(_forecast, sessions, model, order, sent_s))
        return [future.result() for future in futures]


def _sessions(cluster: LocalCluster, size: int) -> contextlib.closing[TableSessionPool]:
    config = TableSessionPoolConfig([f"{LOOPBACK}:{cluster.sql_port}"], size)
    return contextlib.closing(TableSessionPool(config))


def _forecast(sessions: TableSessionPool, model: str, order: Order, sent_s: float) -> Sample:
    sql = fleet.forecast_sql(model, order.sensors[0], order.horizon, order.points)
    code = OK
    with contextlib.closing(sessions.get_session()) as session:
        try:
            with session.execute_query_statement(sql) as rows:
                rows.has_next()
        except Exception as error:
            code = Overloaded.code if "Overloaded" in str(error) else InferenceError.code
    return Sample(order, sent_s, time.monotonic(), code)
