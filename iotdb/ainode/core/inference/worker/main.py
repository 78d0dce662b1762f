"""A pool's process: handle each command in turn, until the node goes away."""

from __future__ import annotations

import contextlib
import logging
import os
import pickle
import queue
import signal
import socket
import sys
import threading
import traceback
from collections.abc import Callable
from types import FrameType

from . import libc
from .channel import encode_message, receive_pickles
from .messages import Command, Interrupted, Logged, Report, Step


class _Interrupt(BaseException):
    """Not an Exception, so that it passes for no request's failure."""


def main(descriptor: int) -> None:
    end_with_the_node()
    channel = socket.socket(fileno=descriptor)
    channel.setblocking(True)

    def send(report: Report) -> None:
        channel.sendall(encode_message(report))

    def step(command: Command) -> Report | None:
        return worker.handle_command(command)

    def interrupt(_: int, where: FrameType | None) -> None:
        """Only within a step, and never in the middle of a message."""
        stack = [frame.f_code for frame, _ in traceback.walk_stack(where)]
        if step.__code__ in stack and send.__code__ not in stack:
            raise _Interrupt

    signal.signal(signal.SIGUSR1, interrupt)
    forward_log(send)
    from .worker import Worker  # Slow, so only once the exit watch is running.

    worker = Worker()
    bodies = queue.SimpleQueue[bytearray | None]()
    threading.Thread(target=_read_ahead, args=[channel, bodies], daemon=True).start()
    with contextlib.suppress(ConnectionError):
        while body := bodies.get():
            command = pickle.loads(body)
            try:
                report = (
                    step(command) if isinstance(command, Step) else worker.handle_command(command)
                )
            except _Interrupt:
                report = Interrupted()
            if report:
                send(report)
    os._exit(0)


def end_with_the_node() -> None:
    libc.die_with_parent()
    threading.Thread(target=_exit_when_stdin_closes, daemon=True).start()


def forward_log(send: Callable[[Report], None]) -> None:
    log = logging.getLogger("iotdb.ainode.core.inference")
    log.addHandler(_Forwarder(send))
    log.setLevel(logging.INFO)
    log.propagate = False


def _read_ahead(channel: socket.socket, bodies: queue.SimpleQueue[bytearray | None]) -> None:
    """A step that was sent ahead is larger than the socket's buffer, and must not wait in it."""
    try:
        for body in receive_pickles(channel):
            bodies.put(body)
    finally:
        bodies.put(None)


def _exit_when_stdin_closes() -> None:
    os.read(sys.stdin.fileno(), 1)
    os._exit(0)


class _Forwarder(logging.Handler):
    """The node writes the log, so that one process owns the file."""

    def __init__(self, send: Callable[[Report], None]) -> None:
        super().__init__()
        self._send = send

    def emit(self, record: logging.LogRecord) -> None:
        self._send(Logged(record.levelno, self.format(record)))
