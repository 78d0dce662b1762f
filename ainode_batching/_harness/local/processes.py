from __future__ import annotations

import contextlib
import os
import random
import signal
import socket
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import psutil

from ..._errors import CommandError

LOOPBACK = "127.0.0.1"
# Below the range from which the system takes the ports of outgoing connections.
_PORTS = range(20_000, 32_000)
_given_out: set[int] = set()


def free_port() -> int:
    while True:
        port = random.SystemRandom().choice(_PORTS)
        with contextlib.suppress(OSError), socket.socket() as trial:
            trial.bind((LOOPBACK, port))
            if port not in _given_out:
                _given_out.add(port)
                return port


def interrupt_on_sigterm() -> None:
    """So that `with` blocks stop what they started, as they do on Ctrl-C."""
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)


class Process:
    """A child in its own session, so that Ctrl-C reaches us and we stop it in good order."""

    def __init__(
        self, name: str, command: Sequence[str], log: Path, env: Mapping[str, str] | None = None
    ) -> None:
        self.name, self.log = name, log
        with log.open("ab") as output:
            self.popen = subprocess.Popen(
                command,
                cwd=log.parent,
                env=os.environ | dict(env or {}),
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )

    def wait_until(self, ready: Callable[[], object], patience_s: float = 180) -> None:
        give_up_s, last_error = time.monotonic() + patience_s, ""
        while self.popen.poll() is None and time.monotonic() < give_up_s:
            try:
                if ready():
                    return
            except CommandError:
                raise
            except Exception as error:
                last_error = f" ({error})"
            time.sleep(0.1)
        tail = self.log.read_text(errors="replace")[-3000:]
        raise CommandError(f"{self.name} did not become ready{last_error}. Its log ends:\n{tail}")

    def family(self) -> list[psutil.Process]:
        process = psutil.Process(self.popen.pid)
        return [process, *process.children(recursive=True)]

    def stop(self, patience_s: float = 30) -> None:
        try:
            self.popen.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                self.popen.wait(patience_s)
        finally:
            self.kill()

    def kill(self) -> None:
        self.popen.kill()
        self.popen.wait()
