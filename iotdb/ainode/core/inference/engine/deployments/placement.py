from __future__ import annotations

import logging
import math
from collections.abc import Mapping, Sequence

from ...api import InferenceError
from ...api.errors import LoadRefused
from ..devices.device import Device
from ..pools.pool import State
from ..pools.supervisor import Phase
from .replicas import Replicas

_log = logging.getLogger(__name__)

SPREAD_AFTER_S = 5


class Placement:
    """Which devices run one model."""

    def __init__(self, replicas: Replicas, devices: Mapping[str, Device]) -> None:
        self._replicas, self._devices = replicas, devices
        self._spec, self._queue = replicas.spec, replicas.queue
        self._named: dict[str, Device] = {}
        """By LOAD MODEL. Each counts while it has a pinned pool."""
        self._backed_up_s = math.inf
        """Since when its pools have left work in the queue at every turn."""

    def is_loaded_on(self, name: str) -> bool:
        pools = self._replicas.on(self._named[name], State.ACTIVE) if name in self._named else []
        return any(pool.pinned and pool.serving for pool in pools)

    def load(self, names: Sequence[str]) -> None:
        """On all of them or none. Raises LoadRefused."""
        replicas, devices = self._replicas, {name: self._device(name) for name in names}
        for device in devices.values():
            if not replicas.on(device, State.ACTIVE):
                device.require_room(self._spec)
        self._named |= devices
        for device in devices.values():
            own = replicas.on(device, State.ACTIVE)[: device.pools_of_a_load]
            own += [replicas.add(device) for _ in range(device.pools_of_a_load - len(own))]
            for pool in own:
                pool.pin()

    def unload(self, names: Sequence[str], now_s: float) -> None:
        """Its pools there answer what they have started, and the queue unless others will."""
        self._named = {name: each for name, each in self._named.items() if name not in names}
        leaving = {self._device(name) for name in names} - {*self._named.values()}
        replicas, queue = self._replicas, self._queue
        relieved = any(
            p.state is State.ACTIVE for p, d in replicas.pools.items() if d not in leaving
        )
        for pool in [pool for device in leaving for pool in replicas.on(device)]:
            if pool.process.phase is Phase.WAITING:
                replicas.stop(pool, now_s)
            elif pool.state is State.ACTIVE:
                started = (queue.owners[job].id for job in pool.steps.jobs())
                pool.drain(started if relieved else queue.tickets)

    def start_on_demand(self) -> None:
        """On the GPU with the most room, else the next, else the CPU, else on another machine.

        Raises InferenceError.
        """
        reasons = [reason for _, reason in self._replicas.failures.values()]
        if len(usable := self._usable()) > 1:
            usable.sort(key=lambda each: (bool(each.home), each.id == "cpu", -each.room_bytes()))
        for device in usable:
            try:
                device.require_room(self._spec)
            except LoadRefused as refusal:
                reasons.append(str(refusal))
            else:
                self._replicas.add(device)
                return
        raise InferenceError(" ".join(reasons))

    def scale_up(self, now_s: float) -> bool:
        """Once the pools have taken what they can. Returns whether it added any."""
        added = []
        for device in self._usable():
            if device.runs_fits and (own := self._replicas.on(device)):
                added += [device] * device.more_pools_for(own, now_s)
        if len(self._devices) > 1 and self._has_been_backed_up(now_s):
            added += self._spare_remote_devices()
        for device in added:
            self._replicas.add(device)
        return bool(added)

    def _has_been_backed_up(self, now_s: float) -> bool:
        if self._queue.backlog.best_priority is None or not self._replicas.serving():
            self._backed_up_s = math.inf
        elif now_s >= self._backed_up_s + SPREAD_AFTER_S:
            self._backed_up_s = now_s
            return True
        else:
            self._backed_up_s = min(self._backed_up_s, now_s)
        return False

    def _spare_remote_devices(self) -> list[Device]:
        """For a model that LOAD MODEL has not placed."""
        if any(pool.pinned and pool.state is State.ACTIVE for pool in self._replicas.pools):
            return []
        remote = (each for each in self._usable() if each.home and not each.home.is_the_nodes)
        spare = [d for d in remote if not self._replicas.on(d) and d.has_spare_room(self._spec)]
        if spare:
            ids = ", ".join(device.id for device in spare)
            _log.info("%s has a backlog, so it also starts on %s", self._spec.model_id, ids)
        return spare

    def _usable(self) -> list[Device]:
        return [each for each in self._devices.values() if each.id not in self._replicas.failures]

    def _device(self, name: str) -> Device:
        """A model that only the CPU can run does so whichever device is named."""
        return self._devices.get(name) or self._devices["cpu"]
