"""The Ray actor that runs once on each worker machine."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from dataclasses import replace

import psutil

from iotdb.ainode.core.inference.tuning.probe import (
    DeviceInfo,
    RemoteLocation,
    probe,
    read_free_bytes,
)

from .._cache import cache_folder
from .cache import ModelCache


class Agent(ModelCache):
    """Reports its devices, keeps the models' files, and watches the pools' processes."""

    def __init__(self) -> None:
        super().__init__(cache_folder() / "remote-models")
        self._devices: list[DeviceInfo] = []
        self._pools: dict[int, psutil.Process] = {}

    def open(self, offer: RemoteLocation, gpus: int) -> str | None:
        """Choose this machine's devices, within the cores and GPUs that it offers to Ray.

        Return the reason if it has no usable device, or else None.
        """
        hardware = probe()
        usable = list(hardware.gpus[:gpus])
        # The cores of a machine with GPUs are needed to feed them, so they are no device.
        if not usable and offer.cores > 0:
            usable = [hardware.cpu]
        if not usable:
            return "it offers only GPUs, and torch can use none of them"
        location = replace(offer, cores=min(offer.cores, hardware.cores))
        self._devices = [
            replace(device, remote_location=replace(location, slot=device.id)) for device in usable
        ]
        return None

    def heartbeat(self, pids: Sequence[int]) -> tuple[tuple[DeviceInfo, ...], list[int]]:
        """Return the devices with their free memory, and those of `pids` that have ended.

        A pool that is no longer among `pids` is killed.
        """
        # Ray cannot end a suspended process, and misses a kill while the machine is cut off.
        for pid in self._pools.keys() - pids:
            with contextlib.suppress(psutil.Error):
                self._pools.pop(pid).kill()
        devices = tuple(
            replace(device, free_bytes=read_free_bytes(device)) for device in self._devices
        )
        return devices, [pid for pid in pids if not self._is_running(pid)]

    def _is_running(self, pid: int) -> bool:
        try:
            if pid not in self._pools:
                self._pools[pid] = psutil.Process(pid)
            process = self._pools[pid]
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False
