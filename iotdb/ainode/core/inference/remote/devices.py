"""Adds the devices of Ray's workers to the engine, and removes them when they go silent."""

from __future__ import annotations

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
from ..tuning.describe import describe_device_type, summary_line
from ..tuning.probe import DeviceInfo
from ..tuning.settings import Settings
from .ids import DeviceIds, ids_file
from .messages import FromRelay, Heartbeat, MachineList, MachineLost, MachineRefused, RayUnreachable
from .relay_link import Relay, StartRelay

_log = logging.getLogger(__name__)

# A machine is lost after this long without a heartbeat. Ray itself takes 15 s or more to notice.
_LEASE_S = 5
# The log's summary waits this long, so that machines which come or go together cause only one.
_SUMMARY_AFTER_S = 3


@dataclass
class _JoinedMachine:
    name: str
    devices: list[DeviceInfo]
    last_heartbeat: Heartbeat
    lease: Timer = field(init=False)

    def free_bytes(self, slot: str) -> int:
        """Return the free memory that the device last reported."""
        devices = self.last_heartbeat.devices
        return next(device.free_bytes for device in devices if device.id == slot)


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
        self._settings = settings
        self._clock = clock
        self._engine = engine
        self._notify = notify
        self._on_joined = on_joined
        self._ids_file = ids_file(settings)
        self._ids = DeviceIds(self._ids_file.read())
        self._machines: dict[str, _JoinedMachine] = {}
        self._refusals: dict[str, str] = {}
        self._last_state = ""
        self._summary_timer: Timer | None = None
        self._relay = Relay(settings[keys.RAY_ADDRESS], clock, start_relay, self._handle_message)

    def close(self) -> None:
        """Stop the relay and the leases' timers."""
        self._relay.close()
        for machine in self._machines.values():
            machine.lease.cancel()

    def _handle_message(self, message: FromRelay) -> None:
        address = self._settings[keys.RAY_ADDRESS]
        match message:
            case Heartbeat():
                self._renew_lease(message)
            case MachineLost():
                self._detach(message.machine, message.reason)
            case MachineRefused() if self._refusals.get(message.machine) != message.reason:
                self._refusals[message.machine] = message.reason
                _log.error("%s", refusal_text(message))
            case MachineList():
                remark = "" if message.machines else ", which has no worker with a CPU or a GPU"
                self._log_state_once(logging.INFO, f"Joined Ray at {address}{remark}")
            case RayUnreachable():
                self._log_state_once(
                    logging.ERROR,
                    f"Ray at {address} is unreachable: {message.reason}. This machine's devices "
                    "serve, and the node keeps trying",
                )
                for machine in list(self._machines):
                    self._detach(machine, "Ray is unreachable")

    def _log_state_once(self, level: int, state: str) -> None:
        if state != self._last_state:
            self._last_state = state
            _log.log(level, "%s", state)

    def _renew_lease(self, heartbeat: Heartbeat) -> None:
        machine = self._machines.get(heartbeat.machine)
        if machine:
            machine.last_heartbeat = heartbeat
            machine.lease.cancel()
        else:
            machine = self._join(heartbeat)
            if machine is None:
                return
        reason = f"it has not answered for {_LEASE_S} s"
        expiry_s = self._clock.time() + _LEASE_S
        machine.lease = self._clock.call_at(expiry_s, self._detach, heartbeat.machine, reason)

    def _join(self, heartbeat: Heartbeat) -> _JoinedMachine | None:
        """Attach a new machine's devices, or return None if their ids cannot be saved."""
        name = unique_name(heartbeat.name, {machine.name for machine in self._machines.values()})
        ids = DeviceIds(self._ids.known)
        devices = [ids.assign(device, name) for device in heartbeat.devices]
        try:
            # This write blocks the event loop, but only for a new device. It must come first, so
            # that nobody sees an id that a crash could change.
            if ids.known != self._ids.known:
                self._ids_file.write(ids.known)
        except OSError as error:
            reason = f"its devices' ids cannot be saved (ain_system_dir): {error}"
            self._handle_message(MachineRefused(heartbeat.machine, name, reason))
            return None
        self._ids = ids
        machine = _JoinedMachine(name, devices, heartbeat)
        self._machines[heartbeat.machine] = machine
        self._refusals.pop(heartbeat.machine, None)
        _log.info("Ray worker %s has joined, as device %s", name, _ids_text(devices))
        for device, remote_device in zip(devices, heartbeat.devices, strict=True):
            start_pool = partial(self._relay.link, heartbeat.machine, remote_device.id)
            free_bytes = partial(machine.free_bytes, remote_device.id)
            self._engine.attach(remote_budget(device, self._settings), start_pool, free_bytes)
            self._announce(device, up=True)
            self._on_joined(device.id)
        return machine

    def _detach(self, machine_id: str, reason: str) -> None:
        if machine := self._machines.pop(machine_id, None):
            machine.lease.cancel()
            message = "Ray worker %s is lost, with device %s: %s. Its series run elsewhere"
            _log.warning(message, machine.name, _ids_text(machine.devices), reason)
            for device in machine.devices:
                self._engine.detach(device.id)
                self._announce(device, up=False)

    def _announce(self, device: DeviceInfo, up: bool) -> None:
        self._notify(DeviceChanged(device.id, describe_device_type(device), up))
        if self._summary_timer is None:
            self._summary_timer = self._clock.call_at(
                self._clock.time() + _SUMMARY_AFTER_S, self._log_summary
            )

    def _log_summary(self) -> None:
        self._summary_timer = None
        remote = [
            budget for budget in self._engine.devices().values() if budget.device.remote_location
        ]
        _log.info("%s", summary_line(self._settings, remote))


def unique_name(name: str, taken: set[str]) -> str:
    """Return a worker's name, with #2, #3 and so on added if it is taken.

    Ray names a worker by its address, which several may share.
    """
    name = printable(name, 200)
    candidate = name
    count = 1
    while candidate in taken:
        count += 1
        candidate = f"{name}#{count}"
    return candidate


def refusal_text(refused: MachineRefused) -> str:
    """Return the line that says why a worker is refused."""
    return f"Ray worker {printable(refused.name, 200)} is refused: {refused.reason}"


def _ids_text(devices: list[DeviceInfo]) -> str:
    return ", ".join(device.id for device in devices)
