"""Child processes, such as pools, joined to the event loop by a socket pair."""

from __future__ import annotations

import asyncio
import contextlib
import pickle
import signal
import socket
import threading
from collections.abc import Callable
from typing import Generic, TypeVar

from ..worker.channel import MessageSplitter, encode_message
from ..worker.messages import Command, Report
from ..worker.spawn import POOL_ENTRY, how_it_ended, spawn

_BUFFER_BYTES = 4 * 1024**2

_Sent = TypeVar("_Sent")
_Received = TypeVar("_Received")


class Child(asyncio.Protocol, Generic[_Sent, _Received]):
    """Runs a module, whose one argument is its end of the socket pair."""

    def __init__(
        self, entry: str, on_report: Callable[[_Received], None], on_exit: Callable[[str], None]
    ) -> None:
        self._on_report = on_report
        self._on_exit = on_exit
        self._loop = asyncio.get_running_loop()
        self._transport: asyncio.WriteTransport | None = None
        self._unsent: list[bytes] = []
        self._splitter = MessageSplitter()
        self._killed = False
        ours, theirs = socket.socketpair()
        for end in ours, theirs:
            # So that a pool seldom waits for the node to read. The system may grant less.
            with contextlib.suppress(OSError):
                end.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _BUFFER_BYTES)
        self._process = spawn(entry, theirs)
        self._connecting = self._loop.create_task(
            self._loop.create_connection(lambda: self, sock=ours)
        )
        threading.Thread(target=self._await_exit, daemon=True).start()

    def send(self, command: _Sent) -> None:
        if self._transport is None:
            self._unsent.append(encode_message(command))
        elif not self._transport.is_closing():
            self._transport.write(encode_message(command))

    def interrupt(self) -> None:
        self._process.send_signal(signal.SIGUSR1)

    def kill(self) -> None:
        self._killed = True
        self._process.kill()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        assert isinstance(transport, asyncio.WriteTransport)
        self._transport = transport
        transport.write(b"".join(self._unsent))

    def data_received(self, data: bytes) -> None:
        for body in self._splitter.feed(data):
            if not self._killed:
                self._on_report(pickle.loads(body))

    def connection_lost(self, exc: Exception | None) -> None:
        # A pool that can no longer be heard is of no use, whatever it is doing.
        self._process.kill()

    def _await_exit(self) -> None:
        status = self._process.wait()
        if not self._loop.is_closed():
            self._loop.call_soon_threadsafe(self._exited, status)

    def _exited(self, status: int) -> None:
        self._killed = True
        if self._process.stdin:
            self._process.stdin.close()
        if self._transport:
            self._transport.abort()
        self._on_exit(how_it_ended(status))


def start_pool(
    on_report: Callable[[Report], None], on_exit: Callable[[str], None]
) -> Child[Command, Report]:
    return Child(POOL_ENTRY, on_report, on_exit)
