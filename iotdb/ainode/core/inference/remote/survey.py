"""One look at the Ray cluster, which changes nothing."""

from __future__ import annotations

import asyncio
import contextlib

from ..api.errors import describe, printable
from ..tuning import keys
from ..tuning.derive import remote_budget
from ..tuning.settings import DeviceBudget, Settings
from .devices import refusal_text, unique_name
from .ids import DeviceIds, ids_file
from .messages import FromRelay, Heartbeat, MachineList, MachineRefused, RayUnreachable
from .relay_link import Relay, start_relay

_PATIENCE_S = 45


def survey(settings: Settings) -> tuple[list[DeviceBudget], list[str]]:
    """The remote devices, with the ids that they have or would get, and what is wrong."""
    beats, problems = asyncio.run(_listen(settings[keys.RAY_ADDRESS]))
    file = ids_file(settings)
    try:
        ids = DeviceIds(file.peek())
    except (OSError, ValueError) as error:
        ids = DeviceIds({})
        problems.append(f"{file.path} is unusable ({describe(error)})")
    devices, names = [], set[str]()
    for beat in sorted(beats, key=lambda beat: beat.name):
        names.add(name := unique_name(beat.name, names))
        devices += [remote_budget(ids.number(device, name), settings) for device in beat.devices]
    return sorted(devices, key=lambda limits: int(limits.device.id)), problems


async def _listen(address: str) -> tuple[list[Heartbeat], list[str]]:
    inbox = asyncio.Queue[FromRelay]()
    relay = Relay(address, asyncio.get_running_loop(), start_relay, inbox.put_nowait)
    heard: dict[str, Heartbeat | MachineRefused] = {}
    listed: MachineList | RayUnreachable | None = None
    with contextlib.closing(relay), contextlib.suppress(TimeoutError):
        async with asyncio.timeout(_PATIENCE_S):
            while listed is None or (
                isinstance(listed, MachineList) and listed.machines.keys() - heard
            ):
                match message := await inbox.get():
                    case MachineList() | RayUnreachable():
                        listed = message
                    case Heartbeat() | MachineRefused():
                        heard[message.machine] = message
    if not isinstance(listed, MachineList):
        reason = listed.reason if listed else f"it has not answered for {_PATIENCE_S} s"
        return [], [f"Ray at {address} is unreachable: {reason}"]
    problems = [
        refusal_text(each) for each in heard.values() if isinstance(each, MachineRefused)
    ] + [
        f"Ray worker {printable(name, 200)} does not answer"
        for machine, name in listed.machines.items()
        if machine not in heard
    ]
    return [each for each in heard.values() if isinstance(each, Heartbeat)], problems
