"""Open-loop load on an RPC port, from one thread."""

from __future__ import annotations

import asyncio
import random
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from iotdb.ainode.core.inference.wire import structs
from iotdb.ainode.core.inference.wire.client import forecast_request
from iotdb.ainode.core.inference.wire.envelope import FRAME_SIZE, Envelope, Incoming

from .samples import Sample
from .workloads import Mix, Order, orders

NO_REPLY = 0
PATIENCE_S = 60
_HEARTBEAT_PERIOD_S = 0.25
_BURST_PERIOD_S = 1.0


@dataclass(frozen=True)
class Target:
    host: str
    port: int
    model: str


class _AsyncClient:
    def __init__(self, target: Target) -> None:
        self._target = target
        self._streams: tuple[asyncio.StreamReader, asyncio.StreamWriter] | None = None

    async def call(self, method: str, argument: structs.Struct) -> Any:
        """None if no reply comes, as from stock AINode's eleventh connection."""
        try:
            async with asyncio.timeout(PATIENCE_S):
                if self._streams is None:
                    self._streams = await asyncio.open_connection(
                        self._target.host, self._target.port
                    )
                reader, writer = self._streams
                writer.write(Envelope(method).call(argument))
                (size,) = FRAME_SIZE.unpack(await reader.readexactly(FRAME_SIZE.size))
                return Incoming(await reader.readexactly(size)).content(structs.CALLS[method][1])
        except (OSError, EOFError):
            self.close()
            return None

    async def forecast(self, order: Order, priority: str = "normal") -> Sample:
        options = {} if priority == "normal" else {"priority": priority}
        request = forecast_request(self._target.model, order.series, order.horizon, **options)
        sent_s = time.monotonic()
        reply = await self.call("forecast", request)
        code = reply.status.code if reply else NO_REPLY
        return Sample(order, sent_s, time.monotonic(), code, priority)

    def close(self) -> None:
        if self._streams:
            self._streams[1].close()
        self._streams = None


async def open_loop(
    target: Target, mix: Mix, rate: float, seconds: float, bursts: bool, priority_share: float
) -> tuple[list[Sample], list[float]]:
    """Requests arrive on schedule, whatever the node does. Also returns heartbeat times."""
    idle: list[_AsyncClient] = []
    draw, stream, began_s = random.Random(0), orders(mix, 0), time.monotonic()

    async def send(order: Order, priority: str) -> Sample:
        connection = idle.pop() if idle else _AsyncClient(target)
        try:
            return await connection.forecast(order, priority)
        finally:
            idle.append(connection)

    heartbeats = asyncio.create_task(_heartbeats(target, began_s + seconds))
    shares, tasks = (priority_share, priority_share, 1 - 2 * priority_share), []
    for due_s in schedule(rate, seconds, bursts, draw):
        await asyncio.sleep(began_s + due_s - time.monotonic())
        (priority,) = draw.choices(("high", "low", "normal"), shares)
        tasks.append(asyncio.create_task(send(next(stream), priority)))
    samples = await asyncio.gather(*tasks)
    for connection in idle:
        connection.close()
    return samples, await heartbeats


def schedule(rate: float, seconds: float, bursts: bool, draw: random.Random) -> Iterator[float]:
    """Poisson arrivals. In bursts, each second's arrivals all come at its start."""
    due_s = 0.0
    while due_s < seconds:
        yield due_s - due_s % _BURST_PERIOD_S if bursts else due_s
        due_s += draw.expovariate(rate)


async def _heartbeats(target: Target, end_s: float) -> list[float]:
    connection = _AsyncClient(target)
    times: list[float] = []
    while (sent_s := time.monotonic()) < end_s:
        await connection.call("getAIHeartbeat", structs.HeartbeatRequest(0, len(times) % 2 == 1))
        times.append(time.monotonic() - sent_s)
        await asyncio.sleep(_HEARTBEAT_PERIOD_S)
    connection.close()
    return times
