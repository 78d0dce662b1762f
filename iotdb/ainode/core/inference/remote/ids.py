"""Ids that both SQL dialects take, and that a device keeps across every restart."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from ..store.durable import VersionedFile
from ..tuning.probe import DeviceInfo
from ..tuning.settings import Settings

_FILE = "remote_devices.json"
# Above any local GPU's number, and within the Java int that IoTDB reads.
_IDS = range(1000, 2**31)


def is_remote(device_id: str) -> bool:
    return device_id.isdecimal() and int(device_id) in _IDS


def ids_file(settings: Settings) -> VersionedFile[int]:
    """By `machine/slot`."""
    return VersionedFile(
        settings.path("ain_system_dir") / _FILE,
        "ids",
        lambda number: isinstance(number, int) and number in _IDS,
        expected=f"a number from {_IDS.start} for each device",
        if_unread="Remote devices are numbered afresh",
    )


class DeviceIds:
    def __init__(self, known: Mapping[str, int]) -> None:
        # A file that was edited by hand may give one number twice.
        self.known = {name: n for n, name in {n: name for name, n in known.items()}.items()}

    def number(self, device: DeviceInfo, machine: str) -> DeviceInfo:
        """The device as the node knows it."""
        assert device.home
        unused = max(self.known.values(), default=_IDS.start - 1) + 1
        number = self.known.setdefault(f"{machine}/{device.id}", unused)
        return replace(device, id=str(number), home=replace(device.home, machine=machine))
