"""Runs `ainode-batching` with Ray workers that only announce themselves.

with_ray_workers.py NAME,NAME [--c9de4fe] start ...

Pass --c9de4fe if the source on PYTHONPATH is of that commit, whose modules had other names.
"""

import asyncio
import sys
from types import SimpleNamespace

from ainode_batching import cli

if "--c9de4fe" in sys.argv:
    from iotdb.ainode.core.inference.hosts import node
    from iotdb.ainode.core.inference.hosts.remote.messages import Beat as Heartbeat
    from iotdb.ainode.core.inference.tuning.probe import Device as DeviceInfo
    from iotdb.ainode.core.inference.tuning.probe import Home as RemoteLocation

    sys.argv.remove("--c9de4fe")
else:
    from iotdb.ainode.core.inference.node import node
    from iotdb.ainode.core.inference.remote.messages import Heartbeat
    from iotdb.ainode.core.inference.tuning.probe import DeviceInfo, RemoteLocation


def start_relay(on_message, on_exit):
    def announce():
        for name in sys.argv[1].split(","):
            # By position, since the field had another name in c9de4fe.
            cpu = DeviceInfo("cpu", "cpu", 2**34, 2**34, "", RemoteLocation(name, "cpu", 2))
            on_message(Heartbeat(name, name, (cpu,)))
        asyncio.get_running_loop().call_later(1, announce)

    asyncio.get_running_loop().call_soon(announce)
    return SimpleNamespace(send=lambda message: None, kill=lambda: None)


if __name__ == "__main__":
    node.start_relay = start_relay
    cli.main(sys.argv[2:])
