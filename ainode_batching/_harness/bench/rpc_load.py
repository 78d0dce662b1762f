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
    """A node's RPC address, and the model to call there."""

    host: str
    port: int
    model: str


class _Callers:
    """A pool of connections, each with one request in flight.

    It costs so little CPU time that one thread can keep a GPU busy.
    """

    def __init__(self, target: Target, connections: int) -> None:
        """Open some connections now. More are opened when a request finds none idle."""
        self._address = (target.host, target.port)
        self._selector = selectors.DefaultSelector()
        self._idle = [self._connect() for _ in range(connections)]
        self._awaited: dict[socket.socket, tuple[Sample, bytearray]] = {}
        self._samples: list[Sample] = []

    def send(self, order: Order, request: bytes, priority: str = "normal") -> None:
        """Send an encoded request, and start its sample."""
        now_s = time.monotonic()
        sample = Sample(order, now_s, now_s, _NO_REPLY, priority)
        self._samples.append(sample)
        # If the connection has closed, the next read finds that out.
        with contextlib.suppress(OSError):
            connection = self._idle.pop() if self._idle else self._connect()
            self._awaited[connection] = sample, bytearray()
            connection.sendall(request)

    def receive(self, timeout_s: float, on_reply: Callable[[], None] | None = None) -> bool:
        """Read what has arrived, and call `on_reply` for each reply. Return False on a timeout."""
        ready = self._selector.select(timeout_s)
        for key, _ in ready:
            if self._read(key.data) and on_reply:
                on_reply()
        return bool(ready)

    def finish(self, on_reply: Callable[[], None] | None = None) -> list[Sample]:
        """Wait for the remaining replies, close the connections, and return all samples.

        Some requests may get no reply, as on stock AINode's eleventh connection.
        """
        while self._awaited and self.receive(_PATIENCE_S, on_reply):
            pass
        for connection in *self._idle, *self._awaited:
            connection.close()
        self._selector.close()
        return self._samples

    def _connect(self) -> socket.socket:
        connection = socket.create_connection(self._address)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._selector.register(connection, selectors.EVENT_READ, connection)
        return connection

    def _read(self, connection: socket.socket) -> bool:
        """Read from a connection, and return whether its reply is now complete."""
        try:
            received = connection.recv(65_536)
        except ConnectionError:
            received = b""
        if not received:
            if not self._awaited.pop(connection, None):
                self._idle.remove(connection)
            self._selector.unregister(connection)
            connection.close()
            return False
        sample, reply = self._awaited[connection]
        header_size = FRAME_SIZE.size
        reply += received
        if len(reply) < header_size or len(reply) < header_size + FRAME_SIZE.unpack_from(reply)[0]:
            return False
        sample.code = Incoming(bytes(reply[header_size:])).content(structs.BlocksReply).status.code
        sample.done_s = time.monotonic()
        del self._awaited[connection]
        self._idle.append(connection)
        return True


def open_loop(
    target: Target, mix: Mix, rate: float, seconds: float, bursts: bool, priority_share: float
) -> tuple[list[Sample], list[float]]:
    """Send requests on schedule, however fast the node answers.

    Return their samples, and the seconds that each concurrent heartbeat took.
    """

    def heartbeat() -> float:
        sent_s = time.monotonic()
        with contextlib.suppress(OSError):
            client.heartbeat(sample_load=len(heartbeats) % 2 == 1)
        return time.monotonic() - sent_s

    callers = _Callers(target, 0)
    rng = random.Random(0)
    stream = orders(mix, 0)
    shares = priority_share, priority_share, 1 - 2 * priority_share
    client = Client(target.port, target.host, _PATIENCE_S)
    began_s = time.monotonic()
    with client, sampled(heartbeat, _HEARTBEAT_PERIOD_S) as heartbeats:
        for due_s in schedule(rate, seconds, bursts, rng):
            callers.receive(0)
            while (left_s := began_s + due_s - time.monotonic()) > 0:
                callers.receive(left_s)
            order = next(stream)
            [priority] = rng.choices(("high", "low", "normal"), shares)
            callers.send(order, _encode_request(target.model, order, priority), priority)
        return callers.finish(), heartbeats


def schedule(rate: float, seconds: float, bursts: bool, rng: random.Random) -> Iterator[float]:
    """Yield Poisson arrival times. With `bursts`, each second's arrivals all come at its start."""
    due_s = 0.0
    while due_s < seconds:
        yield due_s - due_s % _BURST_PERIOD_S if bursts else due_s
        due_s += rng.expovariate(rate)


def closed_loop(target: Target, mix: Mix, clients: int, seconds: float) -> list[Sample]:
    """Run a closed loop: each client sends its next request as soon as it has an answer."""

    def ask_again() -> None:
        if time.monotonic() < end_s:
            callers.send(*next(stream))

    stream = itertools.cycle(_encoded_requests(target.model, mix))
    callers = _Callers(target, clients)
    end_s = time.monotonic() + seconds
    for _ in range(clients):
        callers.send(*next(stream))
    return callers.finish(ask_again)


@functools.lru_cache(maxsize=2)
def _encoded_requests(model: str, mix: Mix) -> list[tuple[Order, bytes]]:
    return [
        (order, _encode_request(model, order)) for order in first_orders(mix, _DISTINCT_REQUESTS)
    ]


def _encode_request(model: str, order: Order, priority: str = "normal") -> bytes:
    options = {} if priority == "normal" else {"priority": priority}
    return Envelope("forecast").call(
        forecast_request(model, order.series, order.horizon, **options)
    )
