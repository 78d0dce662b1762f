"""The actor that stands for a machine."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from dataclasses import replace

import psutil

from iotdb.ainode.core.inference.tuning.probe import DeviceInfo, RemoteLocation, free_now, probe

from .._cache import cache_folder
from .cache import ModelCache


class Agent(ModelCache):
    """Reports its devices, keeps the models' files, and watches the pools' processes."""

    def __init__(self) -> None:
        super().__init__(cache_folder() / "remote-models")
        self._devices: list[DeviceInfo] = []
        self._pools: dict[int, psutil.Process] = {}

    def open(self, offer: RemoteLocation, gpus: int) -> str | None:
        """Takes no more than Ray was told of. Returns why it has no device, if it has none."""
        found = probe()
        # The cores of a machine with GPUs are needed to feed them.
        usable = found.gpus[:gpus] or [found.cpu] * (offer.cores > 0)
        home = replace(offer, cores=min(offer.cores, found.cores))
        self._devices = [replace(each, home=replace(home, slot=each.id)) for each in usable]
        return None if usable else "it offers only GPUs, and torch can use none of them"

    def beat(self, pids: Sequence[int]) -> tuple[tuple[DeviceInfo, ...], list[int]]:
        """Its devices as they are now, and which of these pools have ended."""
        # Ray cannot end a pool that is stopped, nor hear of a kill while the machine is cut off.
        for pid in self._pools.keys() - pids:
            with contextlib.suppress(psutil.Error):
                self._pools.pop(pid).kill()
        devices = tuple(replace(each, free_bytes=free_now(each)) for each in self._devices)
        return devices, [pid for pid in pids if not self._is_running(pid)]

    def _is_running(self, pid: int) -> bool:
        try:
            if pid not in self._pools:
                self._pools[pid] = psutil.Process(pid)
            process = self._pools[pid]
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False
