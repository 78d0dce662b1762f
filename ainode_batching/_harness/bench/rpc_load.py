"""Open-loop and closed-loop load on an RPC port, from one thread."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import itertools
import random
import selectors
import socket
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from iotdb.ainode.core.inference.wire import structs
from iotdb.ainode.core.inference.wire.client import forecast_request
from iotdb.ainode.core.inference.wire.envelope import FRAME_SIZE, Envelope, Incoming

from .samples import Sample
from .workloads import Mix, Order, first_orders, orders

_NO_REPLY = 0
_PATIENCE_S = 60
_HEARTBEAT_PERIOD_S = 0.25
_BURST_PERIOD_S = 1.0
_DISTINCT_REQUESTS = 1500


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
            async with asyncio.timeout(_PATIENCE_S):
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
        code = reply.status.code if reply else _NO_REPLY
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


def swarm(target: Target, mix: Mix, clients: int, seconds: float) -> list[Sample]:
    """Each client sends its next request as soon as it has an answer.

    It costs the client almost nothing, so that it can drive a GPU's rates.
    """
    stream, samples = itertools.cycle(_requests(target.model, mix)), []
    with contextlib.ExitStack() as stack, selectors.DefaultSelector() as selector:
        address = target.host, target.port
        peers = [stack.enter_context(socket.create_connection(address)) for _ in range(clients)]
        end_s = time.monotonic() + seconds
        for peer in peers:
            peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            selector.register(peer, selectors.EVENT_READ, caller := _Caller(peer, stream))
            caller.send()
        while selector.get_map() and (ready := selector.select(_PATIENCE_S)):
            for key, _ in ready:
                if sample := key.data.receive():
                    samples.append(sample)
                    if sample.done_s < end_s and sample.code != _NO_REPLY:
                        key.data.send()
                    else:
                        selector.unregister(key.fileobj)
        # As from stock AINode's eleventh connection.
        return samples + [key.data.sample(_NO_REPLY) for key in selector.get_map().values()]


@dataclass
class _Caller:
    peer: socket.socket
    stream: Iterator[tuple[Order, bytes]]
    reply: bytearray = field(default_factory=bytearray)

    def send(self) -> None:
        self._order, request = next(self.stream)
        self._sent_s = time.monotonic()
        self.reply.clear()
        # A connection that has gone shows at the next read.
        with contextlib.suppress(ConnectionError):
            self.peer.sendall(request)

    def receive(self) -> Sample | None:
        """None until the reply is whole."""
        try:
            received = self.peer.recv(65_536)
        except ConnectionError:
            received = b""
        if not received:
            return self.sample(_NO_REPLY)
        self.reply += received
        reply, header = self.reply, FRAME_SIZE.size
        if len(reply) < header or len(reply) < header + FRAME_SIZE.unpack_from(reply)[0]:
            return None
        return self.sample(Incoming(bytes(reply[header:])).content(structs.BlocksReply).status.code)

    def sample(self, code: int) -> Sample:
        return Sample(self._order, self._sent_s, time.monotonic(), code)


@functools.lru_cache(maxsize=2)
def _requests(model: str, mix: Mix) -> list[tuple[Order, bytes]]:
    call = Envelope("forecast").call
    return [
        (order, call(forecast_request(model, order.series, order.horizon)))
        for order in first_orders(mix, _DISTINCT_REQUESTS)
    ]
