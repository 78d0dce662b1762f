"""Calls an AINode's RPC port, ours or stock's."""

from __future__ import annotations

import socket
import ssl
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from ..api import Series
from . import structs, tsblock
from .envelope import FRAME_SIZE, Envelope, Incoming


class Refused(Exception):
    def __init__(self, status: structs.Status) -> None:
        super().__init__(f"{status.code}: {status.message}")
        self.code, self.message = status.code, status.message or ""


def forecast_request(model: str, series: Series, horizon: int, **options: object) -> structs.Struct:
    block = tsblock.encode(np.atleast_2d(series))
    texts = {name: str(value) for name, value in options.items()}
    return structs.ForecastRequest(model, block, horizon, options=texts)


class Client(AbstractContextManager["Client"]):
    def __init__(
        self,
        port: int,
        host: str = "127.0.0.1",
        timeout_s: float = 120,
        tls: ssl.SSLContext | None = None,
    ) -> None:
        self.socket = socket.create_connection((host, port), timeout_s)
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_hostname=host)
        self._replies = self.socket.makefile("rb")

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._replies.close()
        self.socket.close()

    def send(self, method: str, argument: structs.Struct | None = None) -> None:
        self.socket.sendall(Envelope(method).call(argument or structs.Ignored()))

    def receive(self) -> Any:
        """Raises Refused unless the status is 200."""
        incoming = Incoming(self._read(FRAME_SIZE.unpack(self._read(FRAME_SIZE.size))[0]))
        reply = incoming.content(structs.CALLS[incoming.envelope.method][1])
        status = getattr(reply, "status", reply)
        if isinstance(status, structs.Status) and status.code != structs.OK:
            raise Refused(status)
        return reply

    def _read(self, size: int) -> bytes:
        if len(read := self._replies.read(size)) < size:
            raise ConnectionError("the node closed the connection")
        return read

    def call(self, method: str, argument: structs.Struct | None = None) -> Any:
        self.send(method, argument)
        return self.receive()

    def forecast(self, model: str, series: Series, horizon: int, **options: object) -> Series:
        reply = self.call("forecast", forecast_request(model, series, horizon, **options))
        return tsblock.decode(reply.blocks[0])

    def heartbeat(self, sample_load: bool = False) -> structs.HeartbeatReply:
        return self.call("getAIHeartbeat", structs.HeartbeatRequest(1, sample_load))

    def load(self, model: str, device: str = "cpu") -> None:
        self.call("loadModel", structs.PlacementRequest(model, [device]))

    def unload(self, model: str, device: str = "cpu") -> None:
        self.call("unloadModel", structs.PlacementRequest(model, [device]))

    def loaded(self, device: str = "cpu") -> set[str]:
        by_device = self.call("showLoadedModels", structs.DevicesRequest([device])).by_device
        return {model for models in by_device.values() for model, count in models.items() if count}
