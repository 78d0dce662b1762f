"""A closed loop that costs the client almost nothing, for rates at which the node is the limit."""

from __future__ import annotations

import contextlib
import itertools
import selectors
import socket
import time
from collections import Counter

from iotdb.ainode.core.inference.hosts.rpc import structs
from iotdb.ainode.core.inference.hosts.rpc.envelope import FRAME_SIZE, Envelope, Incoming

from .._local.client import forecast_request
from .rpc_load import Target
from .workloads import Mix, orders

_DISTINCT_REQUESTS = 1500
_PATIENCE_S = 60


def swarm(target: Target, mix: Mix, clients: int, seconds: float) -> Counter[int]:
    """How many replies had each status code."""
    requests = (forecast_request(target.model, o.series, o.horizon) for o in orders(mix, 0))
    frames = map(Envelope("forecast").call, itertools.islice(requests, _DISTINCT_REQUESTS))
    stream, codes = itertools.cycle(list(frames)), Counter[int]()
    with contextlib.ExitStack() as stack, selectors.DefaultSelector() as selector:
        address = target.host, target.port
        peers = [stack.enter_context(socket.create_connection(address)) for _ in range(clients)]
        end_s = time.monotonic() + seconds
        for peer in peers:
            peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            selector.register(peer, selectors.EVENT_READ, (peer, bytearray()))
            peer.sendall(next(stream))
        while selector.get_map():
            if not (ready := selector.select(_PATIENCE_S)):
                raise TimeoutError("the node stopped answering")
            for key, _ in ready:
                peer, reply = key.data
                if not (received := peer.recv(65_536)):
                    raise ConnectionError("the node closed a connection")
                reply += received
                if _is_whole(reply):
                    incoming = Incoming(bytes(reply[FRAME_SIZE.size :]))
                    codes[incoming.content(structs.BlocksReply).status.code] += 1
                    reply.clear()
                    if time.monotonic() < end_s:
                        peer.sendall(next(stream))
                    else:
                        selector.unregister(peer)
    return codes


def _is_whole(frame: bytearray) -> bool:
    header = FRAME_SIZE.size
    return len(frame) >= header and len(frame) >= header + FRAME_SIZE.unpack_from(frame)[0]
