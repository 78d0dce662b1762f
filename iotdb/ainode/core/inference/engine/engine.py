"""The engine's entry points, and the loop that drives all models and devices."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial

from ..api import InferenceError, ModelFacts
from ..api.call import Call, Reply
from ..api.errors import Cancelled, ShuttingDown
from ..api.events import Listener, ModelGauges, RequestsEnded
from ..api.facts import FittedFacts
from ..store.spec import ModelSpec
from ..tuning.settings import DeviceBudget, Settings
from .deployments.deployment import Deployment
from .devices.device import Device
from .devices.fit_workers import FitWorkers
from .devices.joint_room import require_joint_room
from .ports import Clock, StartPool, Timer
from .tickets.intake import error_for
from .tickets.outbox import Outbox
from .tickets.ticket import Ticket

# At shutdown, open calls get this long to finish.
_SHUTDOWN_GRACE_S = 10


class Engine:
    """Gives every submitted call exactly one reply: its answer, or an error naming the cause.

    It owns the deployments and the devices, and has the only timer. Use it from the clock's thread
    only, except for `gauges`.
    """

    def __init__(
        self,
        settings: Settings,
        clock: Clock,
        start_pool: StartPool,
        notify: Listener,
        free_bytes: Callable[[str], int],
    ) -> None:
        self._settings = settings
        self._clock = clock
        self._notify = notify
        self._start_pool = start_pool
        self._free_bytes = free_bytes
        self._cores = settings["threads"]
        self._deployments: dict[str, Deployment] = {}
        self._devices: dict[str, Device] = {}
        self._fit_workers = FitWorkers(
            settings.devices["cpu"],
            settings,
            start_pool,
            partial(free_bytes, "cpu"),
            self._spare_cores,
        )
        self._outbox = Outbox(notify)
        self._next_id = 1
        self._turn_scheduled = False
        self._timer: Timer | None = None
        self._timer_s = math.inf
        self._close_deadline_s = math.inf
        self._close_callbacks: list[Callable[[], None]] = []
        for limits in settings.devices.values():
            self.attach(limits)

    def submit(self, spec: ModelSpec, call: Call, reply: Reply) -> Callable[[], None] | None:
        """Take a call, and pass its result to `reply` exactly once.

        Return a function that cancels the call, or None if it has already been replied to.
        """
        now_s = self._clock.time()
        ticket = Ticket(self._next_id, call, reply, now_s)
        # Every series has an id of its own.
        self._next_id += len(call.batch)
        try:
            deployment = self._get_or_create_deployment(spec)
            if deployment.admit(ticket, now_s):
                self._schedule_turn()
                return partial(self._cancel, deployment, ticket)
            self._outbox.put(ticket, ticket.answer())
        except Exception as error:
            refusal = error_for(spec.model_id, error)
            self._notify(RequestsEnded(spec.model_id, call.outcome_label(refusal)))
            reply(refusal)
        else:
            self._outbox.send(now_s)
        return None

    def spec_in_use(self, model_id: str) -> ModelSpec | None:
        """Return the spec of a model that is being served, which saves reading its files again."""
        deployment = self._deployments.get(model_id)
        return deployment.spec if deployment and deployment.is_active else None

    def facts(self, spec: ModelSpec) -> ModelFacts:
        """Return the model's facts under its current strategy. Raises InferenceError."""
        return self._get_or_create_deployment(spec).queue.intake.facts

    def require_room_for_all(self, specs: Sequence[ModelSpec]) -> None:
        """Raise LoadRefused if these models cannot be loaded at the same time."""
        models = {spec.model_id: spec for spec in specs}.values()
        require_joint_room([spec for spec in models if _is_fitted(spec)], [self._fit_workers])
        networks = [spec for spec in models if not _is_fitted(spec)]
        require_joint_room(networks, list(self._devices.values()))

    def load(self, spec: ModelSpec, device_ids: Sequence[str]) -> None:
        """Start the model on these devices, and keep it there. Raises InferenceError."""
        deployment = self._get_or_create_deployment(spec, retry=True)
        for device_id in device_ids:
            if self._devices[device_id].remote_location and device_id not in deployment.devices:
                raise InferenceError(
                    f"Model {spec.model_id} runs on the node's own machine only, but device "
                    f"{device_id} is on another. Load it on cpu."
                )
        deployment.placement.load(device_ids)
        self._schedule_turn()

    def unload(self, model_id: str, device_ids: Sequence[str]) -> None:
        """Stop the model's pools on these devices, once they have answered their open calls."""
        if deployment := self._deployments.get(model_id):
            attached = [device_id for device_id in device_ids if device_id in self._devices]
            deployment.placement.unload(attached, self._clock.time())
            self._schedule_turn()

    def drop(self, model_id: str) -> None:
        """Fail the model's open calls and forget it, so that these weights never serve again."""
        if deployment := self._deployments.pop(model_id, None):
            deployment.abandon(InferenceError(f"Model {model_id} was dropped."))

    def devices(self) -> dict[str, DeviceBudget]:
        """Return the devices that are attached now, by id."""
        return {device_id: device.limits for device_id, device in self._devices.items()}

    def attach(
        self,
        limits: DeviceBudget,
        start_pool: StartPool | None = None,
        free_bytes: Callable[[], int] | None = None,
    ) -> None:
        """Add a device.

        One on another machine brings its own functions to start a pool and to read its free memory.
        """
        free_bytes = free_bytes or partial(self._free_bytes, limits.device.id)
        self._devices[limits.device.id] = Device(
            limits, self._settings, start_pool or self._start_pool, free_bytes, self._spare_cores
        )

    def detach(self, device_id: str) -> None:
        """Remove a device. What it was running starts again elsewhere."""
        device = self._devices.pop(device_id)
        for deployment in self._deployments.values():
            deployment.remove_device(device)
        self._schedule_turn()

    def loaded_models(self, device_id: str) -> dict[str, int]:
        """Return the serving models that LOAD MODEL placed on the device, each with the count 1."""
        deployments = self._deployments.items()
        return {
            model_id: 1
            for model_id, deployment in deployments
            if deployment.placement.is_loaded_on(device_id)
        }

    def gauges(self) -> list[ModelGauges]:
        """Return the current gauges of every model. This is safe to call from any thread."""
        return [deployment.gauges() for deployment in list(self._deployments.values())]

    def close(self, on_closed: Callable[[], None]) -> None:
        """Refuse new calls, give the open ones a while to finish, and end every pool."""
        self._close_callbacks.append(on_closed)
        self._close_deadline_s = min(self._close_deadline_s, self._clock.time() + _SHUTDOWN_GRACE_S)
        self._schedule_turn()

    def _turn(self) -> None:
        """Do everything that is due: update the pools, send steps, and then send replies.

        This runs once in each turn of the event loop in which anything changed. Pools' reports were
        already handled as they arrived. Replies go last, so that no device waits for them.
        """
        self._turn_scheduled = False
        now_s = self._clock.time()
        deployments = [
            deployment for deployment in self._deployments.values() if deployment.is_active
        ]
        devices = self._devices_with_pools()
        for device in devices:
            device.forget_exited()
        grace_is_over = now_s >= self._close_deadline_s
        for deployment in deployments:
            deployment.update(now_s)
            if self._close_callbacks and (grace_is_over or not deployment.queue.tickets):
                deployment.abandon(ShuttingDown())

        wake_times_s = [device.dispatch(now_s) for device in devices]
        self._outbox.send(now_s)

        wake_times_s += [deployment.after_dispatch(now_s) for deployment in deployments]
        wake_times_s.append(math.inf if grace_is_over else self._close_deadline_s)
        self._wake_at(min(wake_times_s))
        while self._close_callbacks and not self._devices_with_pools():
            self._close_callbacks.pop()()

    def _schedule_turn(self) -> None:
        # Deferring the turn lets calls that arrive together be planned together.
        if not self._turn_scheduled:
            self._turn_scheduled = True
            self._clock.call_soon(self._turn)

    def _wake_at(self, when_s: float) -> None:
        """Run a turn by this time. An earlier timer stays: a spare turn is cheaper than a reset."""
        if when_s < self._timer_s:
            if self._timer:
                self._timer.cancel()
            self._timer = self._clock.call_at(when_s, self._on_timer)
            self._timer_s = when_s

    def _on_timer(self) -> None:
        self._timer = None
        self._timer_s = math.inf
        self._schedule_turn()

    def _cancel(self, deployment: Deployment, ticket: Ticket) -> None:
        deployment.queue.close(ticket, Cancelled())
        self._schedule_turn()

    def _get_or_create_deployment(self, spec: ModelSpec, retry: bool = False) -> Deployment:
        """Return the model's deployment. With `retry`, a recent failure to load is forgotten."""
        if self._close_deadline_s < math.inf:
            raise ShuttingDown()
        existing = self._deployments.get(spec.model_id)
        if existing and existing.is_active:
            return existing
        # A load that has just failed says nothing about other files under the same id.
        same_files = existing and existing.spec.version == spec.version
        if existing and same_files and not retry and existing.has_just_failed(self._clock.time()):
            return existing
        # The files may have changed since the last pool ended, so the deployment starts afresh.
        devices = {"cpu": self._fit_workers} if _is_fitted(spec) else self._devices
        try:
            self._deployments[spec.model_id] = Deployment(
                spec,
                devices,
                self._settings,
                self._clock,
                self._outbox,
                self._notify,
                self._schedule_turn,
            )
        except Exception as error:
            raise error_for(spec.model_id, error) from None
        return self._deployments[spec.model_id]

    def _devices_with_pools(self) -> list[Device]:
        return [device for device in (self._fit_workers, *self._devices.values()) if device.pools]

    def _spare_cores(self) -> int:
        """Return how many cores of the node's own machine no pool is using."""
        local = [device for device in self._devices_with_pools() if not device.remote_location]
        return self._cores - sum([device.busy_cores() for device in local])


def _is_fitted(spec: ModelSpec) -> bool:
    return isinstance(spec.candidate_facts[0], FittedFacts)
