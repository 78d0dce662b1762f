from __future__ import annotations

import logging
import math
from collections.abc import Callable, Mapping

from ...api import InferenceError
from ...api.events import Listener, ModelLevels, PoolLevel
from ...store.spec import ModelSpec
from ...tuning.settings import Settings
from ...worker import messages
from ..devices.device import Device
from ..pools.pool import Pool, Probe
from ..pools.supervisor import Exited
from ..ports import Clock
from ..tickets.intake import error_for
from ..tickets.outbox import Outbox
from ..tickets.ticket import Ticket
from . import estimates
from .placement import Placement
from .replicas import Replicas

_log = logging.getLogger(__name__)

_RETRY_LOAD_AFTER_S = 10


class Deployment:
    """One model's queue, pools, strategy and failures.

    No exception leaves it: one that comes of the model's facts, or of what its pools report, fails
    this model's open calls and ends its pools.
    """

    def __init__(
        self,
        spec: ModelSpec,
        devices: Mapping[str, Device],
        settings: Settings,
        clock: Clock,
        outbox: Outbox,
        notify: Listener,
        changed: Callable[[], None],
    ) -> None:
        self.spec, self.devices, self._clock, self._changed = spec, devices, clock, changed
        self._replicas = Replicas(spec, settings, outbox, notify, self._hear)
        self.queue, self.placement = self._replicas.queue, Placement(self._replicas, devices)
        self._on_trust: list[Ticket] = []
        """Admitted against an old measurement, until the pools have measured again."""

    @property
    def is_active(self) -> bool:
        return bool(self.queue.tickets or self._replicas.pools)

    def has_just_failed(self, now_s: float) -> bool:
        return any(now_s < s + _RETRY_LOAD_AFTER_S for s, _ in self._replicas.failures.values())

    def admit(self, ticket: Ticket, now_s: float) -> bool:
        """Opens it, unless each of its series is already settled. Raises InferenceError."""
        queue, pools = self.queue, self._replicas.serving()
        queue.intake.screen(ticket)
        if not ticket.unsettled:
            return False
        wait_s = estimates.wait_s(ticket, pools, now_s)
        queue.admission.require_room(ticket, wait_s)
        too_large = estimates.too_large(ticket, pools)
        overloaded = queue.admission.too_long(ticket, wait_s)
        if (too_large or overloaded) and (stale := [p for p in pools if p.is_stale(now_s)]):
            for pool in stale:
                pool.ask_for(Probe.CALIBRATION)
            self._on_trust.append(ticket)
        else:
            if too_large:
                ticket.refuse(too_large)
            if not ticket.unsettled:
                return False
            if overloaded:
                raise overloaded
        queue.open(ticket, wait_s)
        return True

    def tend(self, now_s: float) -> None:
        """Before the devices send steps."""
        queue, replicas = self.queue, self._replicas
        try:
            queue.expire(now_s, served=any(pool.serving for pool in replicas.pools))
            if queue.tickets and not replicas.pools:
                self.placement.start_on_demand()
                self._changed()
            end_s = math.inf
            if len(replicas.pools) > 1 and queue.backlog.holds_uncut_series:
                end_s = estimates.common_end_s(replicas.serving(), queue.backlog.work(), now_s)
            for pool in list(replicas.pools):
                pool.end_by(end_s)
                if replicas.tend(pool, now_s):
                    self._changed()
        except Exception as error:
            self.abandon(error_for(self.spec.model_id, error))

    def look_ahead(self, now_s: float) -> float:
        """After the devices have sent steps. Returns when something is next due."""
        if self.queue.tickets and self.placement.scale_up(now_s):
            self._changed()
        return min(self.queue.next_expiry_s, self._replicas.next_due_s(now_s))

    def abandon(self, error: InferenceError) -> None:
        """Fail every open call, and end every pool."""
        self.queue.close_all(error)
        self._on_trust.clear()
        for pool in list(self._replicas.pools):
            self._replicas.stop(pool, self._clock.time())
        self._changed()

    def lose(self, device: Device) -> None:
        self._replicas.lose(device, self._clock.time())

    def levels(self) -> ModelLevels:
        """Safe from any thread."""
        pools, owners = self._replicas.pools.copy(), self.queue.owners
        levels, running = [], set[Ticket | None]()
        for device in dict.fromkeys(pools.values()):
            own = [pool for pool in pools if pools[pool] is device]
            tickets = {owners.get(job) for pool in own for job in pool.steps.jobs()} - {None}
            memory = sum(pool.process.memory_bytes for pool in own)
            levels.append(PoolLevel(device.id, sum(p.serving for p in own), len(tickets), memory))
            running |= tickets
        depth = max(0, len(self.queue.tickets) - len(running))
        return ModelLevels(self.spec.model_id, depth, tuple(levels))

    def _hear(self, pool: Pool, report: messages.Report | Exited | Exception) -> None:
        if isinstance(report, messages.Logged):
            _log.log(report.level, "%s", report.text)
            return
        now_s, calibrating = self._clock.time(), pool.probe is Probe.CALIBRATION
        try:
            if isinstance(report, Exception):
                raise report
            self._replicas.hear(pool, report, now_s)
            if calibrating and isinstance(report, messages.Calibrated):
                self._review(now_s)
        except Exception as error:
            self.abandon(error_for(self.spec.model_id, error))
        self._changed()

    def _review(self, now_s: float) -> None:
        """Admit again by a pool's new measurement."""
        queue, pools = self.queue, self._replicas.serving()
        queue.backlog.forget_speed()
        for ticket in list(queue.admission.waiting):
            if too_large := estimates.too_large(ticket, pools):
                queue.refuse_series(ticket, too_large)
        while self._on_trust:
            if (ticket := self._on_trust.pop()) in queue.admission.waiting:
                wait_s = estimates.wait_s(ticket, pools, now_s, ticket.whole_work())
                if overloaded := queue.admission.too_long(ticket, wait_s):
                    queue.close(ticket, overloaded)
