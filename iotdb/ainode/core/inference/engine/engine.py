from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial

from ..api import InferenceError, ModelFacts
from ..api.errors import Cancelled
from ..api.events import Listener, ModelLevels, PoolLevel, RequestsEnded
from ..families.classic import ClassicFacts
from ..store.spec import ModelSpec
from ..tuning.settings import DeviceBudget, Settings
from . import outlook, placement
from .call import Call, Reply
from .device import Device, RemoteDevice, Workers
from .model_queue import ModelQueue
from .outbox import Outbox
from .pool import Pool, State, Surroundings
from .ports import Clock, StartPool, Timer
from .ticket import Ticket

DRAIN_S = 10
_RETRY_LOAD_AFTER_S = 10
_SHUTTING_DOWN = "AINode is shutting down."
_CLASSIC_NAME = "sktime"


class Engine:
    """Gives every submitted call exactly one reply: its answer, or an error naming the cause.

    It owns the queues and the devices, and has the only timer. Use it from the clock's thread only,
    except for `levels`.
    """

    def __init__(
        self,
        settings: Settings,
        clock: Clock,
        launch: StartPool,
        notify: Listener,
        free_bytes: Callable[[str], int],
    ) -> None:
        self._settings, self._clock, self._notify = settings, clock, notify
        self._around = Surroundings(settings, clock, launch, notify, self._changed)
        self._free_bytes, self._cores = free_bytes, settings["threads"]
        self._queues: dict[str | None, ModelQueue] = {}
        """By model id. The classic models share the one under None."""
        self._workers = Workers(settings.devices["cpu"], self._around, partial(free_bytes, "cpu"))
        self._devices: list[Device] = [self._workers]
        self._outbox = Outbox(notify)
        self._on_trust: defaultdict[ModelQueue, list[Ticket]] = defaultdict(list)
        self._next_id = 1
        self._turning = False
        self._alarm: Timer | None = None
        self._alarm_s = self._closing_s = math.inf
        self._on_closed: list[Callable[[], None]] = []
        for limits in settings.devices.values():
            self.attach(limits)

    def submit(self, spec: ModelSpec, call: Call, reply: Reply) -> Callable[[], None] | None:
        """Returns how to cancel it, or None if the reply has already been given."""
        now_s, ticket_id = self._clock.time(), self._next_id
        self._next_id += len(call.points)
        try:
            queue = self._queue(spec)
            ticket = queue.screen(ticket_id, call, reply, now_s)
            if ticket.unsettled and not outlook.admit(queue, ticket, self._devices, now_s):
                self._on_trust[queue].append(ticket)
        except InferenceError as error:
            self._notify(RequestsEnded(call.model_id, error.outcome))
            reply(error)
            return None
        if not ticket.unsettled:
            self._outbox.put(ticket, ticket.answer())
            self._outbox.send(now_s)
            return None
        queue.open(ticket)
        self._changed()
        return partial(self._cancel, queue, ticket)

    def spec_in_use(self, model_id: str) -> ModelSpec | None:
        """What a model is being served under, which its files need not be asked for again."""
        queue = self._queues.get(model_id)
        return queue.spec if queue and self._is_active(queue) else None

    def facts(self, spec: ModelSpec) -> ModelFacts:
        """Those of the strategy in force. Raises InferenceError."""
        return self._queue(spec).facts(spec.model_id)

    def load(self, spec: ModelSpec, device_ids: Sequence[str]) -> None:
        """Raises InferenceError."""
        queue = self._queue(spec, retry=True)
        if queue is self._queues.get(None) and any(
            self._device(None, n).remote for n in device_ids
        ):
            raise InferenceError(f"Model {spec.model_id} runs on the node's own machine only.")
        placement.load(queue, spec.model_id, {n: self._device(queue, n) for n in device_ids})
        self._changed()

    def unload(self, model_id: str, device_ids: Sequence[str]) -> None:
        device_ids = [device_id for device_id in device_ids if device_id in self.devices()]
        places = [(model_id, device_id) for device_id in device_ids]
        loaded = [device.loaded.pop(place, None) for device in self._devices for place in places]
        for queue in filter(None, {self._queues.get(model_id), *loaded}):
            placement.unload(queue, [self._device(queue, n) for n in device_ids], self._devices)
        self._changed()

    def drop(self, model_id: str) -> None:
        """Forget the model, so that its id can never again serve these weights."""
        self.unload(model_id, [device.id for device in self._devices])
        if queue := self._queues.pop(model_id, None):
            self._abandon(queue, InferenceError(f"Model {model_id} was dropped."))

    def devices(self) -> dict[str, DeviceBudget]:
        """Those attached now, by id."""
        return {device.id: device.limits for device in self._candidates(None)}

    def attach(
        self,
        limits: DeviceBudget,
        start_pool: StartPool | None = None,
        free_bytes: Callable[[], int] | None = None,
    ) -> None:
        if start_pool and free_bytes:
            self._devices.append(RemoteDevice(limits, self._around, start_pool, free_bytes))
        else:
            free_bytes = partial(self._free_bytes, limits.device.id)
            self._devices.append(Device(limits, self._around, free_bytes))

    def detach(self, device_id: str) -> None:
        """What it was running starts again elsewhere."""
        device = self._device(None, device_id)
        self._devices.remove(device)
        for pool in device.pools:
            pool.stop()
        # What comes back under this id may have been changed.
        for queue in self._queues.values():
            queue.checked_on.discard(device_id)
            queue.unusable.pop(device_id, None)
        self._changed()

    def loaded_models(self, device_id: str) -> dict[str, int]:
        """Explicit loads that are serving."""
        return {
            model_id: 1
            for device in self._devices
            for (model_id, named), queue in device.loaded.items()
            if named == device_id and any(pool.serving for pool in device.pools_of(queue))
        }

    def levels(self) -> list[ModelLevels]:
        devices = list(self._devices)
        return [_levels(queue, devices) for queue in list(self._queues.values())]

    def close(self, on_closed: Callable[[], None]) -> None:
        """Refuse new calls, give the open ones a while to finish, and end every pool."""
        self._on_closed.append(on_closed)
        self._closing_s = min(self._closing_s, self._clock.time() + DRAIN_S)
        self._changed()

    def _turn(self) -> None:
        """All that is due. Reports were settled as they came, and their replies go out last."""
        self._turning, now_s = False, self._clock.time()
        due = [self._closing_s if now_s < self._closing_s else math.inf]
        due += [self._tend(queue, now_s) for queue in self._queues.values()]
        busy = [device for device in self._devices if device.pools]
        due += [device.tend(self._spare_cores(device), now_s) for device in busy]
        due += [device.dispatch(self._spare_cores(device), now_s) for device in busy]
        self._outbox.send(now_s)
        if any(device.remote for device in self._devices):
            self._spread(now_s)
        self._wake_at(min(due))
        while self._on_closed and not any(device.pools for device in self._devices):
            self._on_closed.pop()()

    def _tend(self, queue: ModelQueue, now_s: float) -> float:
        pools = self._pools(queue)
        due_s = queue.expire(now_s, served=any(pool.serving for pool in pools))
        queue.common_end_s = outlook.common_end_s(queue, pools, now_s)
        if self._closing_s < math.inf and (now_s >= self._closing_s or not queue.tickets):
            self._abandon(queue, InferenceError(_SHUTTING_DOWN))
        elif queue.tickets and not pools:
            try:
                placement.start_on_demand(queue, self._candidates(queue))
            except InferenceError as error:
                queue.close_all(error)
        for pool in pools:
            if pool.just_calibrated:
                pool.just_calibrated = False
                outlook.review(queue, self._on_trust.pop(queue, []), self._devices, now_s)
        return due_s

    def _spread(self, now_s: float) -> None:
        for queue in self._queues.values():
            if placement.spread(queue, self._candidates(queue), now_s):
                self._changed()

    def _changed(self) -> None:
        # Once per turn of the loop, so that calls which arrive together are planned together.
        if not self._turning:
            self._turning = True
            self._clock.call_soon(self._turn)

    def _wake_at(self, when_s: float) -> None:
        """An alarm that is already set for earlier stays: a needless turn is cheaper."""
        if when_s < self._alarm_s:
            if self._alarm:
                self._alarm.cancel()
            self._alarm, self._alarm_s = self._clock.call_at(when_s, self._ring), when_s

    def _ring(self) -> None:
        self._alarm, self._alarm_s = None, math.inf
        self._changed()

    def _cancel(self, queue: ModelQueue, ticket: Ticket) -> None:
        queue.close(ticket, Cancelled())
        self._changed()

    def _queue(self, spec: ModelSpec, retry: bool = False) -> ModelQueue:
        if self._closing_s < math.inf:
            raise InferenceError(_SHUTTING_DOWN)
        if not isinstance(spec.readings[0], ClassicFacts):
            return self._queue_under(spec.model_id, spec, retry)
        queue = self._queue_under(None, spec, retry)
        queue.share_with(spec)
        return queue

    def _queue_under(self, key: str | None, spec: ModelSpec, retry: bool) -> ModelQueue:
        if queue := self._queues.get(key):
            failures = [] if retry else [when_s for when_s, _ in queue.unusable.values()]
            if self._is_active(queue) or (
                self._clock.time() < max(failures, default=-math.inf) + _RETRY_LOAD_AFTER_S
            ):
                return queue
            self._on_trust.pop(queue, None)
        # With no pool left, the files may have changed, so nothing learnt is kept.
        name = _CLASSIC_NAME if key is None else key
        self._queues[key] = ModelQueue(name, spec, self._settings, self._outbox, self._notify)
        return self._queues[key]

    def _is_active(self, queue: ModelQueue) -> bool:
        return bool(queue.tickets or self._pools(queue))

    def _pools(self, queue: ModelQueue) -> list[Pool]:
        pools = [pool for device in self._devices for pool in device.pools if pool.queue is queue]
        return [pool for pool in pools if pool.state is not State.STOPPED]

    def _candidates(self, queue: ModelQueue | None) -> list[Device]:
        classic = queue is not None and queue is self._queues.get(None)
        return [device for device in self._devices if (device is self._workers) == classic]

    def _device(self, queue: ModelQueue | None, device_id: str) -> Device:
        """A classic model runs in the workers, whichever device is named."""
        return next(d for d in self._candidates(queue) if d is self._workers or d.id == device_id)

    def _spare_cores(self, user: Device) -> int:
        """Of the node's own machine."""
        if user.remote:
            return 0
        return self._cores - sum([device.busy_cores() for device in self._devices if device.pools])

    def _abandon(self, queue: ModelQueue, error: InferenceError) -> None:
        queue.close_all(error)
        self._on_trust.pop(queue, None)
        for pool in self._pools(queue):
            pool.stop()


def _levels(queue: ModelQueue, devices: Sequence[Device]) -> ModelLevels:
    levels, running = [], set[int]()
    for device in devices:
        if pools := device.pools_of(queue):
            own = {part.ticket.id for pool in pools for part in pool.parts()}
            serving, memory = sum(p.serving for p in pools), sum(p.memory_bytes for p in pools)
            levels.append(PoolLevel(device.id, serving, len(own), memory))
            running |= own
    return ModelLevels(queue.name, max(0, len(queue.tickets) - len(running)), tuple(levels))
