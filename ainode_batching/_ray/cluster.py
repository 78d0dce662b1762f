from __future__ import annotations

import asyncio
from collections.abc import Callable
from typing import Any

import ray

from iotdb.ainode.core.inference.remote.messages import (
    HEARTBEAT_S,
    ClosePool,
    FromRelay,
    MachineList,
    OpenPool,
    PoolExited,
    PoolMessage,
    ToRelay,
)

from .machine import RayMachine
from .remote_pool import RemotePool


class RayClient:
    """Follows Ray's list of machines, and routes the node's messages to their pools."""

    def __init__(self, send: Callable[[FromRelay], None]) -> None:
        self._send = send
        self._machines: dict[str, RayMachine] = {}
        self._pools: dict[int, RemotePool] = {}

    async def follow(self) -> None:
        own_id = ray.get_runtime_context().get_node_id()
        while True:
            # On a thread, so that steps flow while the head is slow.
            nodes = {n["NodeID"]: n for n in await asyncio.to_thread(ray.nodes) if _offers(n)}
            self._machines = {n: each for n, each in self._machines.items() if not each.task.done()}
            for node_id in nodes.keys() - self._machines.keys():
                self._machines[node_id] = RayMachine(nodes[node_id], node_id == own_id, self._send)
            self._send(MachineList({node_id: self._machines[node_id].name for node_id in nodes}))
            await asyncio.sleep(HEARTBEAT_S)

    def handle_message(self, message: ToRelay) -> None:
        match message:
            case PoolMessage() if pool := self._pools.get(message.link):
                pool.send_command(message.body)
            case OpenPool() if machine := self._machines.get(message.machine):
                self._pools[message.link] = RemotePool(message, machine, self._send)
            case OpenPool():
                self._send(PoolExited(message.link, "the loss of its machine"))
            case ClosePool() if pool := self._pools.pop(message.link, None):
                pool.close()


def _offers(node: dict[str, Any]) -> bool:
    return node["Alive"] and any(node["Resources"].get(kind, 0) >= 1 for kind in ("CPU", "GPU"))
