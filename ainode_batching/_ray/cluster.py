from __future__ import annotations

import asyncio
from collections.abc import Callable
from typing import Any

import ray

from iotdb.ainode.core.inference.remote.messages import (
    BEAT_S,
    Close,
    Ended,
    Listed,
    News,
    Open,
    Order,
    Pass,
)

from .machine import Machine
from .remote_pool import RemotePool


class Cluster:
    """Follows Ray's list of machines, and routes the node's orders to their pools."""

    def __init__(self, send: Callable[[News], None]) -> None:
        self._send = send
        self._machines: dict[str, Machine] = {}
        self._pools: dict[int, RemotePool] = {}

    async def follow(self) -> None:
        own_id = ray.get_runtime_context().get_node_id()
        while True:
            # On a thread, so that steps flow while the head is slow.
            nodes = {n["NodeID"]: n for n in await asyncio.to_thread(ray.nodes) if _offers(n)}
            self._machines = {n: each for n, each in self._machines.items() if not each.task.done()}
            for node_id in nodes.keys() - self._machines.keys():
                self._machines[node_id] = Machine(nodes[node_id], node_id == own_id, self._send)
            self._send(Listed({node_id: self._machines[node_id].name for node_id in nodes}))
            await asyncio.sleep(BEAT_S)

    def obey(self, order: Order) -> None:
        match order:
            case Pass() if pool := self._pools.get(order.link):
                pool.obey(order.body)
            case Open() if machine := self._machines.get(order.machine):
                self._pools[order.link] = RemotePool(order, machine, self._send)
            case Open():
                self._send(Ended(order.link, "the loss of its machine"))
            case Close() if pool := self._pools.pop(order.link, None):
                pool.close()


def _offers(node: dict[str, Any]) -> bool:
    return node["Alive"] and any(node["Resources"].get(kind, 0) >= 1 for kind in ("CPU", "GPU"))
