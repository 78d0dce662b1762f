"""Gives remote devices numeric ids, which both SQL dialects take and which survive restarts."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from ..store.durable import VersionedFile
from ..tuning.probe import DeviceInfo
from ..tuning.settings import Settings

_FILE = "remote_devices.json"
# These are above any local GPU's number, and within the Java int that IoTDB reads.
_IDS = range(1000, 2**31)


def is_remote(device_id: str) -> bool:
    """Return whether the id is in the range of remote devices."""
    return device_id.isdecimal() and int(device_id) in _IDS


def ids_file(settings: Settings) -> VersionedFile[int]:
    """Return the file that stores each device's id under the name `machine/slot`."""
    return VersionedFile(
        settings.path("ain_system_dir") / _FILE,
        "ids",
        lambda number: isinstance(number, int) and number in _IDS,
        expected=f"a number from {_IDS.start} for each device",
        consequence_if_unreadable="Remote devices are numbered afresh",
    )


class DeviceIds:
    """Knows the id of each `machine/slot`, and gives a new device the next one."""

    def __init__(self, known: Mapping[str, int]) -> None:
        # A file that was edited by hand may give one number twice. The last name keeps it.
        name_by_number = {number: name for name, number in known.items()}
        self.known = {name: number for number, name in name_by_number.items()}

    def assign(self, device: DeviceInfo, machine: str) -> DeviceInfo:
        """Return the device with the id and the machine name by which the node knows it."""
        assert device.remote_location
        next_unused = max(self.known.values(), default=_IDS.start - 1) + 1
        number = self.known.setdefault(f"{machine}/{device.id}", next_unused)
        location = replace(device.remote_location, machine=machine)
        return replace(device, id=str(number), remote_location=location)
