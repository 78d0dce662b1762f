"""Starts an AINode, loads a model, drives it, and prints its peak PSS summed over processes.

    peak_memory.py PORT MODEL MIX CLIENTS COMMAND...

Run one node at a time, since PSS divides shared libraries among all who map them.
"""

import contextlib
import os
import signal
import sys
import tempfile
import threading
from pathlib import Path

import psutil

from ainode_batching._harness.bench.rpc_load import Target, swarm
from ainode_batching._harness.bench.workloads import MIXES
from ainode_batching._harness.local.processes import LOOPBACK, Process
from iotdb.ainode.core.inference.wire.client import Client

MIB = 1024**2


def main(port: int, model: str, mix: str, clients: int, command: list[str], scratch: Path) -> None:
    node, done, samples = Process("The node", command, scratch / "log"), threading.Event(), []

    def watch() -> None:
        while not done.wait(0.05):
            with contextlib.suppress(psutil.Error):
                samples.append(sum(each.memory_full_info().pss for each in node.family()))

    def serving() -> bool:
        with Client(port) as client:
            client.load(model)
            return model in client.loaded()

    threading.Thread(target=watch, daemon=True).start()
    try:
        node.wait_until(serving)
        loading = len(samples)
        swarm(Target(LOOPBACK, port, model), MIXES[mix], clients, 20)
    finally:
        done.set()
        # Stock AINode's pools outlive a signal to their parent.
        os.killpg(node.popen.pid, signal.SIGTERM)
        node.stop()
    print(
        f"Peak PSS: {max(samples[:loading]) // MIB} MiB loading, "
        f"{max(samples[loading:]) // MIB} MiB serving"
    )


if __name__ == "__main__":
    if len(sys.argv) < 6:
        sys.exit(__doc__)
    with tempfile.TemporaryDirectory() as folder:
        main(int(sys.argv[1]), *sys.argv[2:4], int(sys.argv[4]), sys.argv[5:], Path(folder))
