"""Chooses the devices on which a model runs."""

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

# A model also starts on remote devices once it has had a backlog for this long.
_SPREAD_AFTER_S = 5


class Placement:
    """Starts and stops one model's pools: on LOAD MODEL, on first use, and under a backlog."""

    def __init__(self, replicas: Replicas, devices: Mapping[str, Device]) -> None:
        self._replicas = replicas
        self._devices = devices
        self._spec = replicas.spec
        self._queue = replicas.queue
        self._requested_devices: dict[str, Device] = {}
        """The devices that LOAD MODEL named. Each counts while it has a pinned pool."""
        self._backlog_since_s = math.inf
        """Since when its pools have left work in the queue at every turn."""

    def is_loaded_on(self, device_id: str) -> bool:
        """Return whether LOAD MODEL placed the model on this device, and it serves there."""
        device = self._requested_devices.get(device_id)
        if device is None:
            return False
        pools = self._replicas.pools_on(device, State.ACTIVE)
        return any(pool.pinned and pool.serving for pool in pools)

    def load(self, device_ids: Sequence[str]) -> None:
        """Load the model on all of these devices, or on none. Raises LoadRefused."""
        replicas = self._replicas
        devices = {device_id: self._resolve_device(device_id) for device_id in device_ids}
        for device in devices.values():
            if not replicas.pools_on(device, State.ACTIVE):
                device.require_room(self._spec)
        self._requested_devices |= devices
        for device in devices.values():
            pools = replicas.pools_on(device, State.ACTIVE)[: device.pools_per_load]
            pools += [replicas.add(device) for _ in range(device.pools_per_load - len(pools))]
            for pool in pools:
                pool.pin()

    def unload(self, device_ids: Sequence[str], now_s: float) -> None:
        """Drain the model's pools on these devices.

        They finish the calls that they have started. If no other pool remains, they also answer the
        queue.
        """
        self._requested_devices = {
            device_id: device
            for device_id, device in self._requested_devices.items()
            if device_id not in device_ids
        }
        # Several ids may stand for the fit workers, which stay while any of those is loaded.
        named = {self._resolve_device(device_id) for device_id in device_ids}
        leaving = named - set(self._requested_devices.values())
        replicas = self._replicas
        queue = self._queue
        others_remain = any(
            pool.state is State.ACTIVE
            for pool, device in replicas.pools.items()
            if device not in leaving
        )
        for pool in [pool for device in leaving for pool in replicas.pools_on(device)]:
            if pool.process.phase is Phase.WAITING:
                replicas.stop(pool, now_s)
            elif pool.state is State.ACTIVE:
                started_tickets = (queue.ticket_by_job[job].id for job in pool.steps.jobs())
                pool.drain(started_tickets if others_remain else queue.tickets)

    def start_on_demand(self) -> None:
        """Start a pool on the GPU with the most room, else on the CPU, else on another machine.

        Raises InferenceError.
        """
        reasons = [reason for _, reason in self._replicas.failures.values()]
        usable = self._usable_devices()
        # Asking a device for its free memory takes time, so it is skipped if there is no choice.
        if len(usable) > 1:
            usable.sort(key=lambda device: (device.preference, -device.room_bytes()))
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
        """Add pools if the present ones cannot keep up. Return whether any were added."""
        added = []
        for device in self._usable_devices():
            if device.runs_fits and (pools := self._replicas.pools_on(device)):
                added += [device] * device.more_pools_for(pools, now_s)
        if len(self._devices) > 1 and self._is_time_to_spread(now_s):
            added += self._spare_remote_devices()
        for device in added:
            self._replicas.add(device)
        return bool(added)

    def _is_time_to_spread(self, now_s: float) -> bool:
        """Track the backlog, and return True once for each `_SPREAD_AFTER_S` that it lasts."""
        if self._queue.backlog.best_priority is None or not self._replicas.serving_pools():
            self._backlog_since_s = math.inf
        elif now_s >= self._backlog_since_s + _SPREAD_AFTER_S:
            self._backlog_since_s = now_s
            return True
        else:
            self._backlog_since_s = min(self._backlog_since_s, now_s)
        return False

    def _spare_remote_devices(self) -> list[Device]:
        """Return the remote devices to spread to. There are none if LOAD MODEL placed the model."""
        if any(pool.pinned and pool.state is State.ACTIVE for pool in self._replicas.pools):
            return []
        remote = (
            device
            for device in self._usable_devices()
            if device.remote_location and not device.remote_location.is_node_machine
        )
        spare = [
            device
            for device in remote
            if not self._replicas.pools_on(device) and device.has_spare_room(self._spec)
        ]
        if spare:
            ids = ", ".join(device.id for device in spare)
            _log.info("%s has a backlog, so it also starts on %s", self._spec.model_id, ids)
        return spare

    def _usable_devices(self) -> list[Device]:
        failures = self._replicas.failures
        return [device for device in self._devices.values() if device.id not in failures]

    def _resolve_device(self, device_id: str) -> Device:
        """Return the device for an id. A classic model runs on the CPU, whichever id is named."""
        return self._devices.get(device_id) or self._devices["cpu"]
