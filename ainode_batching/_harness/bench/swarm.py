"""A closed loop that costs the client almost nothing, so that it can drive a GPU's rates."""

from __future__ import annotations

import contextlib
import functools
import itertools
import selectors
import socket
import time
from collections.abc import Iterator
from dataclasses import dataclass, field

from iotdb.ainode.core.inference.wire import structs
from iotdb.ainode.core.inference.wire.client import forecast_request
from iotdb.ainode.core.inference.wire.envelope import FRAME_SIZE, Envelope, Incoming

from .rpc_load import NO_REPLY, PATIENCE_S, Target
from .samples import Sample
from .workloads import Mix, Order, orders

_DISTINCT_REQUESTS = 1500


def swarm(target: Target, mix: Mix, clients: int, seconds: float) -> list[Sample]:
    """Each client sends its next request as soon as it has an answer."""
    stream, samples = itertools.cycle(_requests(target.model, mix)), []
    with contextlib.ExitStack() as stack, selectors.DefaultSelector() as selector:
        address = target.host, target.port
        peers = [stack.enter_context(socket.create_connection(address)) for _ in range(clients)]
        end_s = time.monotonic() + seconds
        for peer in peers:
            peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            selector.register(peer, selectors.EVENT_READ, caller := _Caller(peer, stream))
            caller.send()
        while selector.get_map() and (ready := selector.select(PATIENCE_S)):
            for key, _ in ready:
                if sample := key.data.receive():
                    samples.append(sample)
                    if sample.done_s < end_s and sample.code != NO_REPLY:
                        key.data.send()
                    else:
                        selector.unregister(key.fileobj)
        # As from stock AINode's eleventh connection.
        return samples + [key.data.sample(NO_REPLY) for key in selector.get_map().values()]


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
            return self.sample(NO_REPLY)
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
        for order in itertools.islice(orders(mix, 0), _DISTINCT_REQUESTS)
    ]
