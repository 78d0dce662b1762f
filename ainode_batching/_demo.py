"""Forecasts a generated fleet through a real IoTDB, and checks the answers."""

from __future__ import annotations

import argparse
import contextlib
import signal
import tempfile
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from iotdb.ainode.core.inference.api import Series
from iotdb.ainode.core.inference.batching.selfcheck import error_in_bounds

from ._local import fleet
from ._local.cluster import LocalCluster, query
from ._local.jars import iotdb_jars
from ._local.node import LocalNode, cached_model
from ._local.processes import LOOPBACK, LocalError, interrupt_on_sigterm

MODEL, HORIZON = "chronos2", 24
SENSORS, CLIENTS, ROUNDS = 64, 32, 4

Forecaster = Callable[[int], Series]
Connect = Callable[[contextlib.ExitStack], Forecaster]


@dataclass(frozen=True)
class _Answer:
    sensor: int
    values: Series
    seconds: float


def run(arguments: argparse.Namespace) -> int:
    interrupt_on_sigterm()
    weights = cached_model(MODEL)
    sensors = [fleet.sensor(number, 96 + 3 * number) for number in range(SENSORS)]
    with contextlib.ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="ainode-demo-")))
        cluster = _start_cluster(stack, scratch, sensors)
        _say("Starting the node and loading Chronos-2")
        port = cluster.config_node_port if cluster else None
        node = stack.enter_context(LocalNode(scratch / "ainode", {MODEL: weights}, None, port))
        node.load(MODEL)
        sound = _compare(node, _routes(node, cluster, sensors), sensors)
        if arguments.keep:
            _print_invitation(node, cluster)
            with contextlib.suppress(KeyboardInterrupt):
                signal.pause()
        _say("Stopping everything")
    return 0 if sound else 1


def _start_cluster(
    stack: contextlib.ExitStack, scratch: Path, sensors: Sequence[Series]
) -> LocalCluster | None:
    try:
        jars = iotdb_jars()
    except LocalError as reason:
        _say(f"{reason}\nGoing on without IoTDB: the node's RPC port is driven directly.")
        return None
    _say("Starting IoTDB")
    # Each FORECAST holds a query thread, and by default there is one per core.
    cluster = LocalCluster(scratch / "iotdb", jars, {"query_thread_count": CLIENTS + 16})
    stack.enter_context(cluster)
    _say(f"Writing {len(sensors)} sensors")
    fleet.store_in_table(cluster, sensors)
    fleet.store_in_tree(cluster, sensors)
    return cluster


def _routes(
    node: LocalNode, cluster: LocalCluster | None, sensors: Sequence[Series]
) -> dict[str, Connect]:
    def rpc(stack: contextlib.ExitStack) -> Forecaster:
        client = stack.enter_context(node.client())
        return lambda number: client.forecast(MODEL, sensors[number], HORIZON)

    def sql(
        open_session: Callable[[], object], statement: Callable[[str, int, int], str]
    ) -> Connect:
        def connect(stack: contextlib.ExitStack) -> Forecaster:
            session = stack.enter_context(contextlib.closing(open_session()))  # type: ignore[type-var]
            return lambda n: (
                query(session, statement(MODEL, n, HORIZON)).iloc[:, -1].to_numpy(float)[None]
            )

        return connect

    if cluster is None:
        return {"RPC": rpc}
    return {
        "FORECAST": sql(cluster.table_session, fleet.forecast_sql),
        "CALL INFERENCE": sql(cluster.tree_session, fleet.inference_sql),
    }


def _compare(node: LocalNode, routes: dict[str, Connect], sensors: Sequence[Series]) -> bool:
    _say(f"Forecasting {HORIZON} points per sensor: one at a time, then with {CLIENTS} clients\n")
    _say(f"{'':16}{'clients':>8}{'requests/s':>12}{'p50 ms':>8}{'p99 ms':>8}{'mean batch':>12}")
    alone = {a.sensor: a.values for a in _measure(node, *next(iter(routes.items())), 1, 1)}
    answers = [a for route in routes.items() for a in _measure(node, *route, CLIENTS, ROUNDS)]
    largest = max(
        np.abs(a.values - alone[a.sensor]).max() / sensors[a.sensor].std() for a in answers
    )
    worst = max(
        error_in_bounds(sensors[a.sensor][None], a.values, alone[a.sensor]) for a in answers
    )
    _say(
        f"\nLargest difference from the unbatched answers: {largest:.1e} of the input's standard "
        f"deviation ({worst:.1%} of the promised bound)"
    )
    return worst <= 1


def _measure(
    node: LocalNode, name: str, connect: Connect, clients: int, rounds: int
) -> list[_Answer]:
    def work(first: int, forecast: Forecaster) -> list[_Answer]:
        answers = []
        for number in list(range(first, SENSORS, clients)) * rounds:
            sent_s = time.perf_counter()
            answers.append(_Answer(number, forecast(number), time.perf_counter() - sent_s))
        return answers

    before = node.metric("batch_size_sum"), node.metric("batch_size_count")
    with contextlib.ExitStack() as stack, ThreadPoolExecutor(clients) as threads:
        forecasters = [connect(stack) for _ in range(clients)]
        began_s = time.perf_counter()
        answers = [a for each in threads.map(work, range(clients), forecasters) for a in each]
        rate = len(answers) / (time.perf_counter() - began_s)
    batch = (node.metric("batch_size_sum") - before[0]) / (
        node.metric("batch_size_count") - before[1]
    )
    p50, p99 = 1000 * np.percentile([answer.seconds for answer in answers], [50, 99])
    _say(f"{name:16}{clients:8}{rate:12.1f}{p50:8.0f}{p99:8.0f}{batch:12.1f}")
    return answers


def _print_invitation(node: LocalNode, cluster: LocalCluster | None) -> None:
    _say(f"\nThe node is at {LOOPBACK}:{node.port}; http://{LOOPBACK}:{node.metrics_port}/metrics")
    if cluster:
        _say(f"IoTDB is at {LOOPBACK}:{cluster.sql_port} (user root, password root). Try:\n")
        _say(f"  -- table model\n  {fleet.forecast_sql(MODEL, 7, HORIZON)};")
        _say(f"  -- tree model\n  {fleet.inference_sql(MODEL, 7, HORIZON)};\n  SHOW LOADED MODELS;")
    _say("\nPress Ctrl-C to stop.")


def _say(text: str) -> None:
    print(text, flush=True)
