"""IoTDB's own statements, one series each: alone, and then batched among many callers."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial

import numpy as np

from iotdb.ainode.core.inference.api import Series
from iotdb.ainode.core.inference.worker.selfcheck import error_in_bounds

from ..._sql.query import query
from ..local import fleet
from ..local.node import LocalNode
from ..local.overload import wait_out_overload
from .stage import Stage, say

SENSORS, CLIENTS, ROUNDS, HORIZON = 64, 32, 2, 24

Forecaster = Callable[[int], Series]
Connect = Callable[[contextlib.ExitStack], Forecaster]


@dataclass(frozen=True)
class _Answer:
    sensor: int
    values: Series
    seconds: float


def examples(stage: Stage) -> list[str]:
    asked = stage.model, 7, HORIZON
    return [f"{fleet.forecast_sql(*asked)};", "-- tree model", f"{fleet.inference_sql(*asked)};"]


def _routes(stage: Stage, sensors: Sequence[Series]) -> dict[str, Connect]:
    model, cluster = stage.model, stage.cluster

    def rpc(stack: contextlib.ExitStack) -> Forecaster:
        client = stack.enter_context(stage.node.client())
        return lambda number: client.forecast(model, sensors[number], HORIZON)

    def sql(
        open_session: Callable[[], object], statement: Callable[[str, int, int], str]
    ) -> Connect:
        def connect(stack: contextlib.ExitStack) -> Forecaster:
            session = stack.enter_context(contextlib.closing(open_session()))  # type: ignore[type-var]
            return lambda n: (
                query(session, statement(model, n, HORIZON)).iloc[:, -1].to_numpy(float)[None]
            )

        return connect

    if cluster is None:
        return {"RPC": rpc}
    return {
        "FORECAST": sql(cluster.table_session, fleet.forecast_sql),
        "CALL INFERENCE": sql(cluster.tree_session, fleet.inference_sql),
    }


def compare(stage: Stage) -> bool:
    """Whether batching left every answer within the bound."""
    sensors = [fleet.sensor(number, 96 + 3 * number) for number in range(SENSORS)]
    if stage.cluster:
        fleet.store_in_tree(stage.cluster, sensors)
        fleet.store_in_table(stage.cluster, sensors)
    node, routes = stage.node, _routes(stage, sensors)
    say(f"\nSingle calls of {HORIZON} points: one at a time, then from {CLIENTS} clients\n")
    say(f"{'':16}{'clients':>8}{'requests/s':>12}{'p50 ms':>8}{'p99 ms':>8}{'mean batch':>12}")
    alone = {a.sensor: a.values for a in _measure(node, *next(iter(routes.items())), 1, 1)}
    answers = [a for route in routes.items() for a in _measure(node, *route, CLIENTS, ROUNDS)]
    largest = max(
        np.abs(a.values - alone[a.sensor]).max() / sensors[a.sensor].std() for a in answers
    )
    worst = max(
        error_in_bounds(sensors[a.sensor][None], a.values, alone[a.sensor]) for a in answers
    )
    say(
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
    say(f"{name:16}{clients:8}{rate:12.1f}{p50:8.0f}{p99:8.0f}{batch:12.1f}")
    return answers
