"""IoTDB's own statements, one series each: alone, and then batched among many callers."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from iotdb.ainode.core.inference.api import Series
from iotdb.ainode.core.inference.api.bound import error_in_bounds
from iotdb.ainode.core.inference.wire.client import Client

from ..._sql.query import query
from ..local import fleet
from ..local.node import LocalNode, wait_out_overload
from .stage import MODEL, Stage, say

SENSORS, CLIENTS, ROUNDS, HORIZON = 64, 32, 2, 24


@dataclass(frozen=True)
class _Caller:
    connect: Callable[[], Any]
    forecast: Callable[[Any, int], Series]
    """Of a sensor, over such a connection."""


def _callers(stage: Stage, sensors: Sequence[Series]) -> dict[str, _Caller]:
    def by_rpc(client: Client, number: int) -> Series:
        return client.forecast(MODEL, sensors[number], HORIZON)

    def by_sql(statement: Callable[[str, int, int], str], session: Any, number: int) -> Series:
        return query(session, statement(MODEL, number, HORIZON)).iloc[:, -1].to_numpy(float)[None]

    if not (cluster := stage.cluster):
        return {"RPC": _Caller(stage.node.client, by_rpc)}
    return {
        "FORECAST": _Caller(cluster.table_session, partial(by_sql, fleet.forecast_sql)),
        "CALL INFERENCE": _Caller(cluster.tree_session, partial(by_sql, fleet.inference_sql)),
    }


def compare(stage: Stage) -> bool:
    """Whether batching left every answer within the bound."""
    sensors = [fleet.sensor(number, 96 + 3 * number) for number in range(SENSORS)]
    if stage.cluster:
        fleet.store_in_tree(stage.cluster, sensors)
        fleet.store_in_table(stage.cluster, sensors)
    node, callers = stage.node, _callers(stage, sensors).items()
    say(f"\nSingle calls of {HORIZON} points: one at a time, then from {CLIENTS} clients\n")
    say(f"{'':16}{'clients':>8}{'requests/s':>12}{'p50 ms':>8}{'p99 ms':>8}{'mean batch':>12}")
    alone = dict(_measure(node, *next(iter(callers)), 1, 1))
    answers = [each for caller in callers for each in _measure(node, *caller, CLIENTS, ROUNDS)]
    largest = max(np.abs(answer - alone[n]).max() / sensors[n].std() for n, answer in answers)
    worst = max(error_in_bounds(sensors[n][None], answer, alone[n]) for n, answer in answers)
    say(
        f"\nLargest difference from the unbatched answers: {largest:.1e} of the input's standard "
        f"deviation ({worst:.1%} of the promised bound)"
    )
    return worst <= 1


def _measure(
    node: LocalNode, name: str, caller: _Caller, clients: int, rounds: int
) -> list[tuple[int, Series]]:
    """Prints a row of the table. Returns each answer with its sensor's number."""
    answers, seconds = [], []

    def work(first: int, connection: Any) -> None:
        for number in list(range(first, SENSORS, clients)) * rounds:
            sent_s, call = time.perf_counter(), partial(caller.forecast, connection, number)
            answers.append((number, wait_out_overload(call)))
            seconds.append(time.perf_counter() - sent_s)

    def totals() -> Series:
        return np.array([node.metric("batch_size_sum"), node.metric("batch_size_count")])

    before = totals()
    with contextlib.ExitStack() as stack, ThreadPoolExecutor(clients) as threads:
        opened = [stack.enter_context(contextlib.closing(caller.connect())) for _ in range(clients)]
        began_s = time.perf_counter()
        list(threads.map(work, range(clients), opened))
        rate = len(answers) / (time.perf_counter() - began_s)
    batch = np.divide(*(totals() - before))
    p50, p99 = 1000 * np.percentile(seconds, [50, 99])
    say(f"{name:16}{clients:8}{rate:12.1f}{p50:8.0f}{p99:8.0f}{batch:12.1f}")
    return answers
