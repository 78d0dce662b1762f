"""Starts and stops child processes, and finds free ports for them."""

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
# These lie below the range from which the system takes the ports of outgoing connections.
_PORTS = range(20_000, 32_000)
_LOG_TAIL_CHARACTERS = 3000
_THIS_CHECKOUT = Path(__file__).parents[3]
_given_out: set[int] = set()


def free_port() -> int:
    """Return a free loopback port that this process has not handed out before."""
    while True:
        port = random.SystemRandom().choice(_PORTS)
        with contextlib.suppress(OSError), socket.socket() as trial:
            trial.bind((LOOPBACK, port))
            if port not in _given_out:
                _given_out.add(port)
                return port


def python_path(checkout: Path | None = None) -> str:
    """Return a child's PYTHONPATH: `checkout` if given, the inherited entries, and this checkout.

    This checkout comes last, because once installed it is site-packages, which must not hide the
    user's entries. The paths are absolute, since the child may have another working directory.
    """
    inherited = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    folders = [str(checkout or ""), *inherited, str(_THIS_CHECKOUT)]
    return os.pathsep.join(os.path.abspath(folder) for folder in folders if folder)


def interrupt_on_sigterm() -> None:
    """Treat SIGTERM and SIGHUP as Ctrl-C, so that `with` blocks stop what they started."""
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)


class Process:
    """A child process that writes to a log file.

    It has a session of its own, so that Ctrl-C reaches only us and we can stop it cleanly.
    """

    def __init__(
        self, name: str, command: Sequence[str], log: Path, env: Mapping[str, str] | None = None
    ) -> None:
        self.name = name
        self.log = log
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
        """Poll until `ready()` is true. Raise CommandError if the child exits or time runs out.

        An exception from `ready` counts as not ready yet, unless it is a CommandError.
        """
        give_up_s = time.monotonic() + patience_s
        last_error = ""
        while self.popen.poll() is None and time.monotonic() < give_up_s:
            try:
                if ready():
                    return
            except CommandError:
                raise
            except Exception as error:
                last_error = f" ({error})"
            time.sleep(0.1)
        tail = self.log.read_text(errors="replace")[-_LOG_TAIL_CHARACTERS:]
        raise CommandError(f"{self.name} did not become ready{last_error}. Its log ends:\n{tail}")

    def process_tree(self) -> list[psutil.Process]:
        """Return the child, followed by all its descendants."""
        process = psutil.Process(self.popen.pid)
        return [process, *process.children(recursive=True)]

    def stop(self, patience_s: float = 30) -> None:
        """Send SIGTERM, and kill the child if it still runs after `patience_s`."""
        try:
            self.popen.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                self.popen.wait(patience_s)
        finally:
            self.kill()

    def kill(self) -> None:
        """Kill the child, and wait for it to exit."""
        self.popen.kill()
        self.popen.wait()
