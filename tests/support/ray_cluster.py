"""A Ray cluster on this machine that calls no outside host."""

from __future__ import annotations

import contextlib
import secrets
import shutil
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Self

import psutil

from ainode_batching._harness.local.processes import LOOPBACK, Process, free_port

_LEAST_OBJECT_STORE_BYTES = 80 * 1024**2
# `ray start` adds no worker while the look-up of its address is off. So this one process is told
# that it is on, and is given the answer.
_START = """
import sys
from ray._private import ray_constants, services
from ray.scripts import scripts
ip = sys.argv.pop(1)
ray_constants.ENABLE_RAY_CLUSTER = True
services.node_ip_address_from_perspective = lambda *_: ip
scripts.main()
"""


class LocalRay:
    """A head that offers nothing, and the workers that are added to it."""

    def __init__(self, ip: str = LOOPBACK) -> None:
        self._ip = ip
        self._port = free_port()
        self.address = f"{ip}:{self._port}"
        # The path must be short, since Ray's socket paths begin with it.
        self.folder = Path(tempfile.mkdtemp(prefix="ray"))
        # Where this file is missing, a head asks three clouds' metadata services where it runs.
        (self.folder / "ray_bootstrap_config.yaml").write_text("{}\n")
        self.client_env = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex()}
        self._env = {
            **self.client_env,
            "HOME": str(self.folder),
            "RAY_USAGE_STATS_ENABLED": "0",
            # Otherwise Ray finds its address by asking the way to a public resolver.
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            # Its metrics servers would ask the system's resolver for their own name.
            "RES_OPTIONS": "attempts:0",
            # Its workers would yield to the node and its callers, as if those were elsewhere.
            "RAY_worker_niceness": "0",
            "RAY_enable_worker_prestart": "0",
        }
        self.processes: dict[str, Process] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for name in list(self.processes):
            self.kill(name)
        shutil.rmtree(self.folder, ignore_errors=True)

    def start_head(self) -> None:
        options = "--head", f"--port={self._port}", "--include-dashboard=false", "--no-monitor"
        self._start("head", self._ip, 0, [*options, f"--temp-dir={self.folder}"], (), {})

    def add_worker(
        self,
        name: str,
        cores: int = 1,
        ip: str = LOOPBACK,
        within: Sequence[str] = (),
        env: Mapping[str, str] | None = None,
    ) -> None:
        """Start a worker. `within` is a command prefix, such as one from `Namespaces.on`."""
        env = {"XDG_CACHE_HOME": str(self.cache_of(name)), **(env or {})}
        self._start(name, ip, cores, [f"--address={self.address}"], within, env)

    def cache_of(self, name: str) -> Path:
        return self.folder / f"{name}-cache"

    def kill(self, name: str) -> None:
        """Kill a head or worker, and its children. `ray stop` would end every Ray here."""
        process = self.processes.pop(name)
        with contextlib.suppress(psutil.NoSuchProcess):
            for member in process.process_tree():
                with contextlib.suppress(psutil.NoSuchProcess):
                    member.kill()
        process.stop()

    def _start(
        self,
        name: str,
        ip: str,
        cores: int,
        options: Sequence[str],
        within: Sequence[str],
        env: Mapping[str, str],
    ) -> None:
        command = [
            *(*within, sys.executable, "-c", _START, ip, "start", "--block", *options),
            *(f"--node-name={name}", f"--node-ip-address={ip}", "--disable-usage-stats"),
            *(f"--num-cpus={cores}", "--num-gpus=0", "--min-worker-port=0", "--max-worker-port=0"),
            "--include-log-monitor=false",
            f"--object-store-memory={_LEAST_OBJECT_STORE_BYTES}",
        ]
        log = self.folder / f"{name}.log"
        log.unlink(missing_ok=True)
        env = {**self._env, "PYTHONUNBUFFERED": "1", **env}
        process = self.processes[name] = Process(f"Ray's {name}", command, log, env)
        process.wait_until(lambda: "Ray runtime started" in log.read_text())
