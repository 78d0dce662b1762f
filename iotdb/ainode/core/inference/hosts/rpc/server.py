"""Every connection on one event loop: an idle one costs nothing, and none can block another."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import resource
import socket
import ssl
from collections.abc import Callable
from typing import Protocol

from ...api import InferenceError, InvalidRequest
from ...api.errors import Overloaded, describe
from ...api.limits import MAX_CONNECTIONS, MAX_FRAME_BYTES
from ...api.units import size_text
from .envelope import FRAME_SIZE, Envelope, Incoming
from .structs import CALLS, Status, Struct, failure

_log = logging.getLogger(__name__)

Respond = Callable[[Struct], None]
Cancel = Callable[[], None]

_ENVELOPE_BYTES = 256
_SMALL_FRAME_BYTES = 128 * 1024
_LARGE_FRAMES_BYTES = 256 * 1024**2
_LARGE_FRAME_PATIENCE_S = 60
_EXTRA_CONNECTIONS = 256
_OTHER_DESCRIPTORS = 256
_INFERENCE_CALLS = ("forecast", "inference")


class Handler(Protocol):
    def handle(self, method: str, argument: Struct, respond: Respond) -> Cancel | None:
        """Respond now or later, or raise InferenceError. Returns how to cancel the call."""


def listen(address: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    return socket.create_server((address, port), family=family, backlog=MAX_CONNECTIONS)


def raise_descriptor_limit() -> int:
    """Returns how many connections fit."""
    spare = _EXTRA_CONNECTIONS + _OTHER_DESCRIPTORS
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = MAX_CONNECTIONS + spare
    if 0 <= soft < wanted:
        for limits in (min(wanted, hard), hard), (wanted, max(wanted, hard)):
            with contextlib.suppress(ValueError, OSError):
                resource.setrlimit(resource.RLIMIT_NOFILE, limits)
        soft = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    if 0 <= soft < wanted:
        fit = max(soft - spare, soft // 4)
        _log.warning("Only %d connections fit; raise `ulimit -n` from %d to %d", fit, soft, wanted)
        return fit
    return MAX_CONNECTIONS


class Server:
    def __init__(self, handler: Handler, max_connections: int) -> None:
        self.handler = handler
        self.max_connections = max_connections
        self.large_frames_bytes = 0
        self._regular: set[_Connection] = set()
        self._extra: dict[_Connection, None] = {}
        """Past the limit, the longest silent first. They get heartbeats and management only."""

    async def start(self, listener: socket.socket, tls: ssl.SSLContext | None) -> None:
        self._server = await asyncio.get_running_loop().create_server(
            lambda: _Connection(self), sock=listener, ssl=tls, backlog=MAX_CONNECTIONS
        )

    def close(self) -> None:
        self._server.close()
        for connection in [*self._regular, *self._extra]:
            connection.transport.close()

    def seat(self, connection: _Connection) -> bool:
        """Whether the connection is within the limit."""
        self._extra.pop(connection, None)
        if connection in self._regular or len(self._regular) < self.max_connections:
            self._regular.add(connection)
            return True
        self._extra[connection] = None
        if len(self._extra) > _EXTRA_CONNECTIONS:
            silent = next(iter(self._extra))
            self.forget(silent)
            silent.transport.abort()
        return False

    def forget(self, connection: _Connection) -> None:
        self._regular.discard(connection)
        self._extra.pop(connection, None)


class _Connection(asyncio.Protocol):
    """One call at a time, as Thrift's clients make them."""

    transport: asyncio.Transport

    def __init__(self, server: Server) -> None:
        self._server = server
        self._buffer = bytearray()
        self._to_discard = self._reserved = 0
        self._slow_frame: asyncio.TimerHandle | None = None
        self._in_call = self._blocked = self._pumping = False
        self._cancel: Cancel | None = None

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = transport  # type: ignore[assignment]
        connection = transport.get_extra_info("socket")
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._server.seat(self)

    def connection_lost(self, exc: Exception | None) -> None:
        self._server.forget(self)
        self._release_reservation()
        if self._in_call and self._cancel:
            self._cancel()

    def pause_writing(self) -> None:
        self._blocked = True

    def resume_writing(self) -> None:
        self._blocked = False
        self._pump()

    def data_received(self, data: bytes) -> None:
        self._buffer += data
        self._pump()

    def _pump(self) -> None:
        if self._pumping or self.transport.is_closing():
            return
        self._pumping = True
        try:
            while not (self._in_call or self._blocked) and self._take_frame():
                pass
        except Exception as error:
            peer = self.transport.get_extra_info("peername")
            _log.warning(
                "Closing the connection from %s: malformed frame (%s)", peer, describe(error)
            )
            self.transport.abort()
            return
        finally:
            self._pumping = False
        # Reading goes on during a call, since that is how a caller's leaving is noticed.
        if (self._in_call or self._blocked) and len(self._buffer) > _SMALL_FRAME_BYTES:
            self.transport.pause_reading()
        else:
            self.transport.resume_reading()

    def _take_frame(self) -> bool:
        buffer = self._buffer
        if self._to_discard:
            return self._discard()
        if len(buffer) < FRAME_SIZE.size:
            return False
        (size,) = FRAME_SIZE.unpack_from(buffer)
        if size <= 0:
            raise ValueError(f"frame size {size}")
        end = FRAME_SIZE.size + size
        if size > _SMALL_FRAME_BYTES and not self._reserved:
            return self._reserve(size)
        if len(buffer) < end:
            return False
        incoming = Incoming(bytes(memoryview(buffer)[FRAME_SIZE.size : end]))
        del buffer[:end]
        self._release_reservation()
        self._serve(incoming)
        return True

    def _reserve(self, size: int) -> bool:
        """Decide from a large frame's first bytes whether it may be read at all."""
        if len(self._buffer) > FRAME_SIZE.size and self._buffer[FRAME_SIZE.size] not in b"\x80\x82":
            raise ValueError("not a Thrift message")
        if len(self._buffer) < _ENVELOPE_BYTES:
            return False
        envelope = Incoming(bytes(self._buffer[FRAME_SIZE.size : _ENVELOPE_BYTES])).envelope
        refusal: InferenceError
        if size > MAX_FRAME_BYTES:
            limit = size_text(MAX_FRAME_BYTES)
            refusal = InvalidRequest(f"The request has {size} bytes; the limit is {limit}.")
        elif self._server.large_frames_bytes + size > _LARGE_FRAMES_BYTES:
            refusal = Overloaded("too many large requests are arriving at once. Retry in 1 s.")
        else:
            self._reserved = size
            self._server.large_frames_bytes += size
            loop = asyncio.get_running_loop()
            self._slow_frame = loop.call_later(_LARGE_FRAME_PATIENCE_S, self.transport.abort)
            return True
        self.transport.write(envelope.reply(_refusal(envelope.method, refusal)))
        self._to_discard = FRAME_SIZE.size + size
        return True

    def _discard(self) -> bool:
        dropped = min(self._to_discard, len(self._buffer))
        del self._buffer[:dropped]
        self._to_discard -= dropped
        return not self._to_discard

    def _release_reservation(self) -> None:
        if self._slow_frame:
            self._slow_frame.cancel()
        self._server.large_frames_bytes -= self._reserved
        self._reserved, self._slow_frame = 0, None

    def _serve(self, incoming: Incoming) -> None:
        envelope, method = incoming.envelope, incoming.envelope.method
        if method not in CALLS:
            self.transport.write(envelope.unknown_method())
            return
        self._in_call, self._cancel = True, None
        try:
            if not self._server.seat(self) and method in _INFERENCE_CALLS:
                limit = self._server.max_connections
                raise Overloaded(f"all {limit} connections are taken. Retry in 1 s.")
            self._cancel = self._server.handler.handle(
                method, _argument(incoming), lambda result: self._respond(envelope, result)
            )
        except Exception as error:
            # A Thrift exception would make the DataNode send the request four more times.
            if self._in_call:
                self._respond(envelope, _refusal(method, error))

    def _respond(self, envelope: Envelope, result: Struct) -> None:
        if not self.transport.is_closing():
            self.transport.write(envelope.reply(result))
        self._in_call = False
        if self._buffer and not self._pumping:
            # Not at once: the engine may be in the middle of settling a batch.
            asyncio.get_running_loop().call_soon(self._pump)


def _argument(incoming: Incoming) -> Struct:
    try:
        return incoming.content(CALLS[incoming.envelope.method][0])
    except Exception as error:
        raise InvalidRequest(f"The request cannot be read ({describe(error)}).") from None


def status_of(error: BaseException) -> Status:
    if isinstance(error, InferenceError):
        return Status(error.code, str(error))
    _log.error("A call failed", exc_info=error)
    return Status(InferenceError.code, f"Internal error ({describe(error)}).")


def _refusal(method: str, error: Exception) -> Struct:
    return failure(method, status_of(error))
