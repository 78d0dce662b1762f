"""The relay's view of one pool."""

from __future__ import annotations

import asyncio
import logging
import pickle
from collections.abc import Callable
from typing import Any

import ray

from iotdb.ainode.core.inference.api.units import size_text
from iotdb.ainode.core.inference.remote.messages import FromRelay, OpenPool, PoolExited, PoolMessage
from iotdb.ainode.core.inference.worker.messages import LoadFailed, Logged, Report

from .machine import RayMachine, ray_error_text
from .pool_actor import PoolActor


class RemotePool:
    """Makes one Ray call for each command, and passes the reports back in order."""

    def __init__(
        self, opening: OpenPool, machine: RayMachine, send: Callable[[FromRelay], None]
    ) -> None:
        self._opening, self._machine, self._send = opening, machine, send
        self._actor: Any = None
        self._pid = 0
        self._early: list[bytes] = []
        self._calls = asyncio.Queue[Any]()
        self._task = asyncio.create_task(self._run())

    def send_command(self, body: bytes) -> None:
        if self._pid:
            self._calls.put_nowait(self._actor.handle_command.remote(body))
        else:
            self._early.append(body)

    def close(self) -> None:
        self._task.cancel()
        self._machine.pools.pop(self._pid, None)
        if self._actor:
            asyncio.get_running_loop().run_in_executor(None, ray.kill, self._actor)

    async def _run(self) -> None:
        try:
            await self._open()
            while True:
                for body in await (await self._calls.get()):
                    self._send(PoolMessage(self._opening.link, body))
        except Exception as error:
            # The loss of a machine must not be blamed on the requests that it was running.
            if not await self._machine.answers():
                await self._machine.task
            if self._pid or isinstance(error, ray.exceptions.RayActorError):
                self._ended(f"an error ({ray_error_text(error)})")
            else:
                self._report(LoadFailed(ray_error_text(error)))

    async def _open(self) -> None:
        opening, machine, there = self._opening, self._machine, None
        # It starts up while the files travel.
        self._actor = await machine.start(PoolActor)
        if opening.origin:
            await asyncio.to_thread(opening.origin.copy_to, opening.folder)
            there, sent = await machine.provide(opening.folder)
            if sent:
                text = (
                    f"Sent {size_text(sent)} of {opening.folder.name} to Ray worker {machine.name}"
                )
                self._report(Logged(logging.INFO, text))
        self._pid = await self._actor.open.remote(opening.slot, there)
        machine.pools[self._pid] = lambda: self._ended("no word of the cause")
        for body in self._early:
            self.send_command(body)

    def _report(self, report: Report) -> None:
        self._send(PoolMessage(self._opening.link, pickle.dumps(report)))

    def _ended(self, how: str) -> None:
        self._send(PoolExited(self._opening.link, how))
