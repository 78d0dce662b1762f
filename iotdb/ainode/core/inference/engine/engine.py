from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Callable

from ..api import InferenceError
from ..api.errors import Cancelled
from ..api.events import Listener, ModelLevels, PoolLevel, RequestEnded
from ..tuning import keys
from ..tuning.settings import Settings
from .budget import Budget
from .ledger import Ledger
from .messages import ModelSpec
from .placement import Placement
from .pool import Pool
from .ports import Clock, Launcher, Timer
from .service import Service, service_name
from .stepper import Stepper
from .supervisor import Supervisor
from .ticket import Reply, Ticket
from .validation import Call, read_terms, validate

DRAIN_S = 10
_RETRY_LOAD_AFTER_S = 10
_SHUTTING_DOWN = "AINode is shutting down."


class Engine:
    """Gives every submitted call exactly one reply: its answer, or an error naming the cause.

    Use it from the clock's thread only, except for `levels`.
    """

    def __init__(
        self,
        settings: Settings,
        clock: Clock,
        launch: Launcher,
        notify: Listener,
        free_bytes: Callable[[str], int],
    ) -> None:
        self._settings, self._clock, self._notify = settings, clock, notify
        self._services: dict[str, Service] = {}
        self._pools: list[Pool] = []
        self._ids = itertools.count(1)
        self._advancing = self._closing = False
        self._alarm: Timer | None = None
        self._on_closed: list[Callable[[], None]] = []
        budget = Budget(settings, self._pools, free_bytes)
        self._ledger = Ledger(settings, clock, budget, notify)
        self._placement = Placement(settings, self._pools, budget)
        self._stepper = Stepper(settings, clock, self._pools, budget, self._ledger, notify)
        self._supervisor = Supervisor(
            clock, launch, self._pools, budget, self._ledger, self._stepper, notify, self._changed
        )

    def submit(self, spec: ModelSpec, call: Call, reply: Reply) -> Ticket | None:
        """Returns a ticket for `cancel`, or None if the reply has already been given."""
        try:
            ticket = self._new_ticket(spec, call, reply)
            answer = ticket.service.facts.known_answer(ticket.request)
            if answer is None:
                self._ledger.open(ticket)
        except InferenceError as error:
            self._notify(RequestEnded(call.model_id, error.outcome))
            reply(error)
            return None
        if answer is not None:
            self._notify(RequestEnded(call.model_id, "ok"))
            reply(answer)
            return None
        if not ticket.open:
            return None
        timeout_at_s = ticket.arrival_s + ticket.terms.timeout_s
        ticket.timer = self._clock.call_at(timeout_at_s, self._time_out, ticket)
        self._changed()
        return ticket

    def cancel(self, ticket: Ticket) -> None:
        """The caller has gone, so no reply is given."""
        self._ledger.close(ticket, Cancelled())
        self._changed()

    def load(self, spec: ModelSpec, devices: list[str]) -> None:
        """Raises InferenceError."""
        self._placement.load(self._service(spec, retry=True), spec.model_id, devices)
        self._changed()

    def unload(self, model_id: str, devices: list[str]) -> None:
        for service in self._services.values():
            if service.name == model_id or any(name == model_id for name, _ in service.loaded):
                self._placement.unload(service, model_id, devices)
        self._changed()

    def drop(self, model_id: str) -> None:
        """Forget the model, so that its id can never again serve these weights."""
        self.unload(model_id, list(self._settings.devices))
        if (service := self._services.get(model_id)) and not service.shared:
            del self._services[model_id]
            self._abandon(service, InferenceError(f"Model {model_id} was dropped."))

    def loaded_models(self, device: str) -> dict[str, int]:
        """Explicit loads that are serving."""
        return {
            model_id: 1
            for service in self._services.values()
            for model_id, loaded_on in service.loaded
            if loaded_on == device
            and any(p.serving and (service.shared or p.device == device) for p in service.pools)
        }

    def levels(self) -> list[ModelLevels]:
        levels = []
        for service in list(self._services.values()):
            devices: defaultdict[str, list[Pool]] = defaultdict(list)
            for pool in list(service.pools):
                devices[pool.device].append(pool)
            by_device = tuple(
                PoolLevel(
                    device,
                    pools=sum(pool.serving for pool in pools),
                    running_requests=sum(len(pool.held) for pool in pools),
                    memory_bytes=sum(pool.memory_bytes for pool in pools),
                )
                for device, pools in devices.items()
            )
            waiting = len(service.tickets) - sum(each.running_requests for each in by_device)
            levels.append(ModelLevels(service.name, max(0, waiting), by_device))
        return levels

    def close(self, on_closed: Callable[[], None]) -> None:
        """Refuse new calls, give the open ones a while to finish, and end every pool."""
        self._on_closed.append(on_closed)
        if not self._closing:
            self._closing = True
            self._clock.call_at(self._clock.time() + DRAIN_S, self._stop_draining)
        self._changed()

    def _new_ticket(self, spec: ModelSpec, call: Call, reply: Reply) -> Ticket:
        service, request_id = self._service(spec), next(self._ids)
        terms = read_terms(call, self._settings.timeout_s)
        request = validate(call, service.facts, request_id, self._settings[keys.MAX_HORIZON])
        footprint, now_s = service.footprint(request), self._clock.time()
        return Ticket(request_id, service, call, terms, request, footprint, now_s, reply)

    def _service(self, spec: ModelSpec, retry: bool = False) -> Service:
        if self._closing:
            raise InferenceError(_SHUTTING_DOWN)
        service = self._services.get(service_name(spec))
        if service and service.load_failure:
            failed_s, reason = service.load_failure
            if not retry and self._clock.time() < failed_s + _RETRY_LOAD_AFTER_S:
                raise InferenceError(reason)
            service = None
        if service is None or not (service.pools or service.tickets):
            # With no pool left, the files may have changed, so nothing learnt is kept.
            service = self._services[service_name(spec)] = Service(spec, self._settings)
        return service

    def _time_out(self, ticket: Ticket) -> None:
        self._ledger.time_out(ticket)
        self._changed()

    def _abandon(self, service: Service, error: InferenceError) -> None:
        for ticket in list(service.tickets.values()):
            self._ledger.close(ticket, error)
        for pool in list(service.pools):
            self._supervisor.stop(pool)

    def _stop_draining(self) -> None:
        for service in self._services.values():
            self._abandon(service, InferenceError(_SHUTTING_DOWN))

    def _changed(self) -> None:
        # Once per turn of the loop, so that calls which arrive together are planned together.
        if not self._advancing:
            self._advancing = True
            self._clock.call_soon(self._advance)

    def _advance(self) -> None:
        self._advancing = False
        eviction_s = self._placement.evict_idle(self._clock.time())
        for service in self._services.values():
            if service.tickets and not service.pools:
                try:
                    self._placement.start_on_demand(service)
                except InferenceError as error:
                    self._abandon(service, error)
            elif self._closing and not service.tickets:
                self._abandon(service, InferenceError(_SHUTTING_DOWN))
        self._supervisor.advance()
        wake_s = self._stepper.dispatch()
        if self._alarm:
            self._alarm.cancel()
        due = [when for when in (wake_s, eviction_s) if when is not None]
        self._alarm = self._clock.call_at(min(due), self._changed) if due else None
        while self._on_closed and not self._pools:
            self._on_closed.pop()()
