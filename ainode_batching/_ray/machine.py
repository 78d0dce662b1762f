"""The relay's view of one machine."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from pathlib import Path
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from iotdb.ainode.core.inference.api.errors import describe
from iotdb.ainode.core.inference.remote.messages import (
    HEARTBEAT_S,
    FromRelay,
    Heartbeat,
    MachineLost,
    MachineRefused,
)
from iotdb.ainode.core.inference.tuning.probe import RemoteLocation

from . import release
from .agent import Agent
from .cache import send_missing

_VET_AGAIN_S = 30
# One for the beats, so that they never wait for a file's digest.
_AGENT_THREADS = 2
_GONE = (
    ray.exceptions.ActorUnavailableError,
    ray.exceptions.ActorUnschedulableError,
    ray.exceptions.NodeDiedError,
    ray.exceptions.TaskUnschedulableError,
)

# It must run where this package is missing or older.
ray.cloudpickle.register_pickle_by_value(release)
# Now, since an upgrade changes the files under a running node.
_OURS = release.installed()


class RayMachine:
    """Vets it, then passes its beats on for as long as its agent lives."""

    def __init__(self, node: dict[str, Any], is_the_nodes: bool, send: Callable[[FromRelay], None]):
        self.id, self.name = node["NodeID"], node["NodeName"] or node["NodeManagerAddress"]
        self.pools: dict[int, Callable[[], None]] = {}
        """By process id: what to call if that process is found to have ended."""
        cores, self._gpus = (int(node["Resources"].get(kind, 0)) for kind in ("CPU", "GPU"))
        self._home, self._send = RemoteLocation(self.name, "cpu", cores, is_the_nodes), send
        self._agent: Any = None
        self._transfers = asyncio.Lock()
        self.task = asyncio.create_task(self._attend())

    async def start(self, code: Callable[..., object], **options: object) -> Any:
        """An actor or a task there. Nothing is reserved, since a device's pools take turns."""
        there = NodeAffinitySchedulingStrategy(self.id, soft=False)
        remote = ray.remote(num_cpus=0, scheduling_strategy=there, **options)(code)
        return await asyncio.to_thread(remote.remote)

    async def provide(self, folder: Path) -> tuple[str, int]:
        """Where the machine has these files, and how many bytes it lacked."""
        async with self._transfers:
            return await send_missing(folder, self._agent)

    async def answers(self) -> bool:
        """Does not return while it is cut off."""
        try:
            await self._agent.__ray_ready__.remote()
        except ray.exceptions.RayError:
            return False
        return True

    async def _attend(self) -> None:
        try:
            theirs = await (await self.start(release.installed, max_retries=0))
            if not (reason := release.mismatch(theirs, _OURS)):
                self._agent = await self.start(Agent, max_concurrency=_AGENT_THREADS)
                reason = await self._agent.open.remote(self._home, self._gpus)
        except _GONE:
            # Ray lists a machine for a while after it has died.
            return
        except Exception as error:
            reason = f"it cannot run our code ({ray_error_text(error)})"
        if reason:
            self._agent = None
            self._send(MachineRefused(self.id, self.name, reason))
            await asyncio.sleep(_VET_AGAIN_S)
            return
        try:
            await self._beat()
        except Exception as error:
            self._send(MachineLost(self.id, ray_error_text(error)))

    async def _beat(self) -> None:
        while True:
            devices, ended = await self._agent.beat.remote(list(self.pools))
            self._send(Heartbeat(self.id, self.name, devices))
            for pid in ended:
                if on_end := self.pools.pop(pid, None):
                    on_end()
            await asyncio.sleep(HEARTBEAT_S)


def ray_error_text(error: BaseException) -> str:
    """Ray wraps an error in a traceback, and describes a death in a page of guesses."""
    if isinstance(error, ray.exceptions.RayTaskError):
        return describe(error.cause)
    if isinstance(error, ray.exceptions.RayError):
        return f"Ray reports {type(error).__name__}"
    return describe(error)
