from __future__ import annotations

import itertools
import logging
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from ..api.errors import printable
from ..api.events import DeviceChanged, Listener
from ..engine.engine import Engine
from ..engine.ports import Clock, Timer
from ..tuning import keys
from ..tuning.derive import remote_budget
from ..tuning.describe import kind_text, summary_line
from ..tuning.probe import DeviceInfo
from ..tuning.settings import Settings
from .ids import DeviceIds, ids_file
from .messages import FromRelay, Heartbeat, MachineList, MachineLost, MachineRefused, RayUnreachable
from .relay_link import Relay, StartRelay

_log = logging.getLogger(__name__)

# Ray itself takes 15 s or more to notice a lost machine.
LEASE_S = 5
# So that machines which come or go together are summed up once.
_SUMMARY_AFTER_S = 3


@dataclass
class _JoinedMachine:
    name: str
    devices: list[DeviceInfo]
    heard: Heartbeat
    lease: Timer = field(init=False)

    def free_bytes(self, slot: str) -> int:
        return next(each.free_bytes for each in self.heard.devices if each.id == slot)


class RemoteDevices:
    """Attaches a machine's devices when it answers, and detaches them when its lease runs out."""

    def __init__(
        self,
        settings: Settings,
        clock: Clock,
        start_relay: StartRelay,
        engine: Engine,
        notify: Listener,
        on_joined: Callable[[str], None],
    ) -> None:
        self._settings, self._clock, self._engine = settings, clock, engine
        self._notify, self._on_joined = notify, on_joined
        self._file = ids_file(settings)
        self._ids = DeviceIds(self._file.read())
        self._machines: dict[str, _JoinedMachine] = {}
        self._refusals: dict[str, str] = {}
        self._state = ""
        self._summary: Timer | None = None
        self._relay = Relay(settings[keys.RAY_ADDRESS], clock, start_relay, self._handle_message)

    def close(self) -> None:
        self._relay.close()
        for machine in self._machines.values():
            machine.lease.cancel()

    def _handle_message(self, message: FromRelay) -> None:
        address = self._settings[keys.RAY_ADDRESS]
        match message:
            case Heartbeat():
                self._renew(message)
            case MachineLost():
                self._lose(message.machine, message.reason)
            case MachineRefused() if self._refusals.get(message.machine) != message.reason:
                self._refusals[message.machine] = message.reason
                _log.error("%s", refusal_text(message))
            case MachineList():
                offer = "" if message.machines else ", which has no worker with a CPU or a GPU"
                self._note(logging.INFO, f"Joined Ray at {address}{offer}")
            case RayUnreachable():
                self._note(
                    logging.ERROR,
                    f"Ray at {address} is unreachable: {message.reason}. This machine's devices "
                    "serve, and the node keeps trying",
                )
                for machine in list(self._machines):
                    self._lose(machine, "Ray is unreachable")

    def _note(self, level: int, state: str) -> None:
        if state != self._state:
            self._state = state
            _log.log(level, "%s", state)

    def _renew(self, beat: Heartbeat) -> None:
        if machine := self._machines.get(beat.machine):
            machine.heard = beat
            machine.lease.cancel()
        elif not (machine := self._join(beat)):
            return
        silent = f"it has not answered for {LEASE_S} s"
        machine.lease = self._clock.call_at(
            self._clock.time() + LEASE_S, self._lose, beat.machine, silent
        )

    def _join(self, beat: Heartbeat) -> _JoinedMachine | None:
        name = unique_name(beat.name, {machine.name for machine in self._machines.values()})
        ids = DeviceIds(self._ids.known)
        devices = [ids.number(device, name) for device in beat.devices]
        try:
            # On the loop, once for each new device: nobody may see an id that a crash could change.
            if ids.known != self._ids.known:
                self._file.write(ids.known)
        except OSError as error:
            reason = f"its devices' ids cannot be saved (ain_system_dir): {error}"
            self._handle_message(MachineRefused(beat.machine, name, reason))
            return None
        self._ids = ids
        machine = self._machines[beat.machine] = _JoinedMachine(name, devices, beat)
        self._refusals.pop(beat.machine, None)
        _log.info("Ray worker %s has joined, as device %s", name, _ids_text(devices))
        for device, there in zip(devices, beat.devices, strict=True):
            start_pool = partial(self._relay.link, beat.machine, there.id)
            free_bytes = partial(machine.free_bytes, there.id)
            self._engine.attach(remote_budget(device, self._settings), start_pool, free_bytes)
            self._changed(device, up=True)
            self._on_joined(device.id)
        return machine

    def _lose(self, machine_id: str, reason: str) -> None:
        if machine := self._machines.pop(machine_id, None):
            machine.lease.cancel()
            message = "Ray worker %s is lost, with device %s: %s. Its series run elsewhere"
            _log.warning(message, machine.name, _ids_text(machine.devices), reason)
            for device in machine.devices:
                self._engine.detach(device.id)
                self._changed(device, up=False)

    def _changed(self, device: DeviceInfo, up: bool) -> None:
        self._notify(DeviceChanged(device.id, kind_text(device), up))
        if self._summary is None:
            self._summary = self._clock.call_at(self._clock.time() + _SUMMARY_AFTER_S, self._sum_up)

    def _sum_up(self) -> None:
        self._summary = None
        remote = [each for each in self._engine.devices().values() if each.device.home]
        _log.info("%s", summary_line(self._settings, remote))


def unique_name(name: str, taken: set[str]) -> str:
    """Ray names a worker by its address, which several may share."""
    name = printable(name, 200)
    numbered = (f"{name}#{count}" for count in itertools.count(2))
    return next(each for each in itertools.chain([name], numbered) if each not in taken)


def refusal_text(refused: MachineRefused) -> str:
    return f"Ray worker {printable(refused.name, 200)} is refused: {refused.reason}"


def _ids_text(devices: list[DeviceInfo]) -> str:
    return ", ".join(device.id for device in devices)
