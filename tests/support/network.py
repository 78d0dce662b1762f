"""Several machines on this one: network namespaces on a bridge, with no route out."""

from __future__ import annotations

import contextlib
import ctypes
import os
import subprocess
from collections.abc import Iterator
from pathlib import Path
from typing import Self

from ainode_batching._errors import CommandError

_CLONE_NEWNET = 0x40000000
# This subnet is reserved for documentation, so no real host has it.
_SUBNET = "192.0.2"


class Namespaces:
    """The node's machine, which has the bridge, and one more for each name. It needs root."""

    def __init__(self, *names: str) -> None:
        self.ips = {name: f"{_SUBNET}.{n}" for n, name in enumerate(["node", *names], 1)}
        self._undo = contextlib.ExitStack()

    def __enter__(self) -> Self:
        """Raises CommandError where namespaces cannot be made."""
        with self._undo as undo:
            hub = self._add("node")
            _ip("-n", hub, "link", "add", "bridge0", "type", "bridge")
            _connect(hub, "bridge0", self.ips["node"])
            for name in self.ips.keys() - {"node"}:
                namespace = self._add(name)
                peer = "peer", "name", "eth0", "netns", namespace
                _ip("-n", hub, "link", "add", "name", name, "type", "veth", *peer)
                _ip("-n", hub, "link", "set", "dev", name, "master", "bridge0", "up")
                _connect(namespace, "eth0", self.ips[name])
            self._undo = undo.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._undo.close()

    @contextlib.contextmanager
    def entered(self, name: str = "node") -> Iterator[None]:
        """This thread, and what it starts or opens meanwhile, are on that machine."""
        with open("/proc/thread-self/ns/net") as before:
            _enter(f"/run/netns/{self._namespace(name)}")
            try:
                yield
            finally:
                _enter(f"/proc/self/fd/{before.fileno()}")

    def on(self, name: str, hidden: Path | None = None) -> list[str]:
        """Return a command prefix to run a program on that machine, with `hidden` out of sight."""
        command = ["ip", "netns", "exec", self._namespace(name)]
        hide = ["sh", "-c", 'mount -t tmpfs none "$0" && exec "$@"', str(hidden)]
        return command + hide if hidden else command

    def set_link(self, name: str, up: bool) -> None:
        _ip("-n", self._namespace("node"), "link", "set", "dev", name, "up" if up else "down")

    def _add(self, name: str) -> str:
        _ip("netns", "add", namespace := self._namespace(name))
        self._undo.callback(_ip, "netns", "delete", namespace)
        _ip("-n", namespace, "link", "set", "dev", "lo", "up")
        return namespace

    def _namespace(self, name: str) -> str:
        return f"ainode-{os.getpid()}-{id(self):x}-{name}"


def _connect(namespace: str, device: str, ip: str) -> None:
    _ip("-n", namespace, "address", "add", f"{ip}/24", "dev", device)
    _ip("-n", namespace, "link", "set", "dev", device, "up")


def _ip(*words: str) -> None:
    try:
        subprocess.run(["ip", *words], check=True, capture_output=True, text=True)
    except (OSError, subprocess.CalledProcessError) as error:
        reason = getattr(error, "stderr", str(error)).strip()
        raise CommandError(f"Network namespaces cannot be made here: {reason}") from None


def _enter(path: str) -> None:
    with open(path) as namespace:
        if ctypes.CDLL(None).setns(namespace.fileno(), _CLONE_NEWNET):
            raise CommandError(f"Cannot enter the network namespace {path}.")
