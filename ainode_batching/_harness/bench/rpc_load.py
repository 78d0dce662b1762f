"""Open-loop and closed-loop load on an RPC port, from one thread."""

from __future__ import annotations

import contextlib
import functools
import itertools
import random
import selectors
import socket
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from iotdb.ainode.core.inference.wire import structs
from iotdb.ainode.core.inference.wire.client import Client, forecast_request
from iotdb.ainode.core.inference.wire.envelope import FRAME_SIZE, Envelope, Incoming

from .meters import sampled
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


class _Callers:
    """Connections with one request on each. They cost so little that they can drive a GPU."""

    def __init__(self, target: Target, connections: int) -> None:
        """More are made when a request finds none idle."""
        self._address, self._selector = (target.host, target.port), selectors.DefaultSelector()
        self._idle = [self._connect() for _ in range(connections)]
        self._awaited: dict[socket.socket, tuple[Sample, bytearray]] = {}
        self._samples: list[Sample] = []

    def send(self, order: Order, request: bytes, priority: str = "normal") -> None:
        now_s = time.monotonic()
        self._samples.append(sample := Sample(order, now_s, now_s, _NO_REPLY, priority))
        # A connection that has gone shows at the next read.
        with contextlib.suppress(OSError):
            peer = self._idle.pop() if self._idle else self._connect()
            self._awaited[peer] = sample, bytearray()
            peer.sendall(request)

    def receive(self, timeout_s: float, on_reply: Callable[[], None] | None = None) -> bool:
        """Whether anything came in time."""
        for key, _ in (ready := self._selector.select(timeout_s)):
            if self._read(key.data) and on_reply:
                on_reply()
        return bool(ready)

    def finish(self, on_reply: Callable[[], None] | None = None) -> list[Sample]:
        """Some may have no reply, as from stock AINode's eleventh connection."""
        while self._awaited and self.receive(_PATIENCE_S, on_reply):
            pass
        for peer in *self._idle, *self._awaited:
            peer.close()
        self._selector.close()
        return self._samples

    def _connect(self) -> socket.socket:
        peer = socket.create_connection(self._address)
        peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._selector.register(peer, selectors.EVENT_READ, peer)
        return peer

    def _read(self, peer: socket.socket) -> bool:
        """Whether its reply is now whole."""
        try:
            received = peer.recv(65_536)
        except ConnectionError:
            received = b""
        if not received:
            if not self._awaited.pop(peer, None):
                self._idle.remove(peer)
            self._selector.unregister(peer)
            peer.close()
            return False
        (sample, reply), header = self._awaited[peer], FRAME_SIZE.size
        reply += received
        if len(reply) < header or len(reply) < header + FRAME_SIZE.unpack_from(reply)[0]:
            return False
        sample.code = Incoming(bytes(reply[header:])).content(structs.BlocksReply).status.code
        sample.done_s = time.monotonic()
        del self._awaited[peer]
        self._idle.append(peer)
        return True


def open_loop(
    target: Target, mix: Mix, rate: float, seconds: float, bursts: bool, priority_share: float
) -> tuple[list[Sample], list[float]]:
    """Requests arrive on schedule, whatever the node does. Also returns heartbeat times."""

    def heartbeat() -> float:
        sent_s = time.monotonic()
        with contextlib.suppress(OSError):
            client.heartbeat(sample_load=len(heartbeats) % 2 == 1)
        return time.monotonic() - sent_s

    callers, draw, stream = _Callers(target, 0), random.Random(0), orders(mix, 0)
    shares = priority_share, priority_share, 1 - 2 * priority_share
    client, began_s = Client(target.port, target.host, _PATIENCE_S), time.monotonic()
    with client, sampled(heartbeat, _HEARTBEAT_PERIOD_S) as heartbeats:
        for due_s in schedule(rate, seconds, bursts, draw):
            callers.receive(0)
            while (left_s := began_s + due_s - time.monotonic()) > 0:
                callers.receive(left_s)
            order, (priority,) = next(stream), draw.choices(("high", "low", "normal"), shares)
            callers.send(order, _request(target.model, order, priority), priority)
        return callers.finish(), heartbeats


def schedule(rate: float, seconds: float, bursts: bool, draw: random.Random) -> Iterator[float]:
    """Poisson arrivals. In bursts, each second's arrivals all come at its start."""
    due_s = 0.0
    while due_s < seconds:
        yield due_s - due_s % _BURST_PERIOD_S if bursts else due_s
        due_s += draw.expovariate(rate)


def swarm(target: Target, mix: Mix, clients: int, seconds: float) -> list[Sample]:
    """Each client sends its next request as soon as it has an answer."""

    def ask_again() -> None:
        if time.monotonic() < end_s:
            callers.send(*next(stream))

    stream, callers = itertools.cycle(_requests(target.model, mix)), _Callers(target, clients)
    end_s = time.monotonic() + seconds
    for _ in range(clients):
        callers.send(*next(stream))
    return callers.finish(ask_again)


@functools.lru_cache(maxsize=2)
def _requests(model: str, mix: Mix) -> list[tuple[Order, bytes]]:
    return [(order, _request(model, order)) for order in first_orders(mix, _DISTINCT_REQUESTS)]


def _request(model: str, order: Order, priority: str = "normal") -> bytes:
    asked = {} if priority == "normal" else {"priority": priority}
    return Envelope("forecast").call(forecast_request(model, order.series, order.horizon, **asked))
