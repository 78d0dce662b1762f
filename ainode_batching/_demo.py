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
from functools import partial
from pathlib import Path

import numpy as np

from iotdb.ainode.core.inference.api import Series
from iotdb.ainode.core.inference.batching.selfcheck import error_in_bounds

from ._local import fleet, older_node
from ._local.cluster import LocalCluster, query
from ._local.jars import OLDER_VERSION, VERSION, Release, newest_release
from ._local.node import LocalNode, cached_model
from ._local.overload import wait_out_overload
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


@dataclass(frozen=True)
class _Stage:
    """What is running, and how Chronos-2 is asked there."""

    node: LocalNode
    cluster: LocalCluster | None
    is_older: bool

    @property
    def model(self) -> str:
        return older_node.CHRONOS2_ID if self.is_older else MODEL

    @property
    def horizon(self) -> int:
        return older_node.HORIZON if self.is_older else HORIZON


def run(arguments: argparse.Namespace) -> int:
    interrupt_on_sigterm()
    models = {MODEL: cached_model(MODEL)}
    sensors = [fleet.sensor(number, 96 + 3 * number) for number in range(SENSORS)]
    release = _choose_release()
    is_older = bool(release and release.problem)
    with contextlib.ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="ainode-demo-")))
        cluster = _start_cluster(stack, scratch / "iotdb", release, sensors) if release else None
        _say("Starting the node and loading Chronos-2")
        home, port = scratch / "ainode", cluster.config_node_port if cluster else None
        if is_older:
            node = LocalNode(home, models, None, port, older_node.COMMAND)
        else:
            node = LocalNode(home, models, None, port)
        stage = _Stage(stack.enter_context(node), cluster, is_older)
        node.load(stage.model)
        sound = _compare(stage, sensors)
        if arguments.keep:
            _print_invitation(stage)
            with contextlib.suppress(KeyboardInterrupt):
                signal.pause()
        _say("Stopping everything")
    return 0 if sound else 1


def _choose_release() -> Release | None:
    try:
        release = newest_release()
    except LocalError as reason:
        _say(f"{reason}\nGoing on without IoTDB: the node's RPC port is driven directly.")
        return None
    if release.problem:
        _say(
            f"IoTDB {VERSION} is not available here, so this is {OLDER_VERSION}: "
            f"CALL INFERENCE only, with Chronos-2 under its id {older_node.CHRONOS2_ID}."
        )
    return release


def _start_cluster(
    stack: contextlib.ExitStack, home: Path, release: Release, sensors: Sequence[Series]
) -> LocalCluster:
    _say("Starting IoTDB")
    # Each FORECAST holds a query thread, and by default there is one per core.
    cluster = LocalCluster(home, release.jars, {"query_thread_count": CLIENTS + 16})
    stack.enter_context(cluster)
    _say(f"Writing {len(sensors)} sensors")
    if not release.problem:
        fleet.store_in_table(cluster, sensors)
    fleet.store_in_tree(cluster, sensors)
    return cluster


def _routes(stage: _Stage, sensors: Sequence[Series]) -> dict[str, Connect]:
    model, horizon, cluster = stage.model, stage.horizon, stage.cluster

    def rpc(stack: contextlib.ExitStack) -> Forecaster:
        client = stack.enter_context(stage.node.client())
        return lambda number: client.forecast(model, sensors[number], horizon)

    def sql(
        open_session: Callable[[], object], statement: Callable[[str, int, int], str]
    ) -> Connect:
        def connect(stack: contextlib.ExitStack) -> Forecaster:
            session = stack.enter_context(contextlib.closing(open_session()))  # type: ignore[type-var]
            return lambda n: (
                query(session, statement(model, n, horizon)).iloc[:, -1].to_numpy(float)[None]
            )

        return connect

    if cluster is None:
        return {"RPC": rpc}
    routes = {} if stage.is_older else {"FORECAST": sql(cluster.table_session, fleet.forecast_sql)}
    return routes | {"CALL INFERENCE": sql(cluster.tree_session, fleet.inference_sql)}


def _compare(stage: _Stage, sensors: Sequence[Series]) -> bool:
    node, routes, horizon = stage.node, _routes(stage, sensors), stage.horizon
    _say(f"Forecasting {horizon} points per sensor: one at a time, then with {CLIENTS} clients\n")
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
            values = wait_out_overload(partial(forecast, number))
            answers.append(_Answer(number, values, time.perf_counter() - sent_s))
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


def _print_invitation(stage: _Stage) -> None:
    node, asked = stage.node, (stage.model, 7, stage.horizon)
    _say(f"\nThe node is at {LOOPBACK}:{node.port}; http://{LOOPBACK}:{node.metrics_port}/metrics")
    if stage.cluster:
        _say(f"IoTDB is at {LOOPBACK}:{stage.cluster.sql_port} (user root, password root). Try:\n")
        _say(f"  -- tree model\n  {fleet.inference_sql(*asked)};")
        if not stage.is_older:
            _say(f"  SHOW LOADED MODELS;\n  -- table model\n  {fleet.forecast_sql(*asked)};")
    _say("\nPress Ctrl-C to stop.")


def _say(text: str) -> None:
    print(text, flush=True)
