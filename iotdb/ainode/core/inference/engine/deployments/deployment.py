"""Admits one model's calls, keeps its pools running, and contains its failures."""

from __future__ import annotations

import logging
import math
from collections.abc import Callable, Mapping

from ...api import InferenceError
from ...api.events import Listener, ModelGauges, PoolGauges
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

# After a failed load, calls get its error for this long, instead of starting another load.
_RETRY_LOAD_AFTER_S = 10


class Deployment:
    """One model's queue, pools, strategy and failures.

    No exception escapes its updates. One that comes from the model's facts, or from what its pools
    report, fails this model's open calls and ends its pools.
    """

    def __init__(
        self,
        spec: ModelSpec,
        devices: Mapping[str, Device],
        settings: Settings,
        clock: Clock,
        outbox: Outbox,
        notify: Listener,
        schedule_turn: Callable[[], None],
    ) -> None:
        self.spec = spec
        self.devices = devices
        self._clock = clock
        self._schedule_turn = schedule_turn
        self._replicas = Replicas(spec, settings, outbox, notify, self._handle_report)
        self.queue = self._replicas.queue
        self.placement = Placement(self._replicas, devices)
        self._awaiting_calibration: list[Ticket] = []
        """Tickets that a stale measurement would refuse. The next calibration decides on them."""

    @property
    def is_active(self) -> bool:
        """Whether the model has open calls or pools."""
        return bool(self.queue.tickets or self._replicas.pools)

    def has_just_failed(self, now_s: float) -> bool:
        """Return whether a load failed too recently to try again."""
        failures = self._replicas.failures.values()
        return any(now_s < failed_s + _RETRY_LOAD_AFTER_S for failed_s, _ in failures)

    def admit(self, ticket: Ticket, now_s: float) -> bool:
        """Queue the ticket, or return False if all its series are settled already.

        Raises InferenceError to refuse it.
        """
        queue = self.queue
        pools = self._replicas.serving_pools()
        queue.intake.screen(ticket)
        if not ticket.unsettled_count:
            return False
        wait_s = estimates.predict_wait_s(ticket, pools, now_s)
        queue.admission.require_room(ticket, wait_s)
        too_large = estimates.too_large_series(ticket, pools)
        overloaded = queue.admission.refusal_for_wait(ticket, wait_s)
        stale_pools = []
        if too_large or overloaded:
            stale_pools = [pool for pool in pools if pool.is_stale(now_s)]
        if stale_pools:
            # No call is refused on an old measurement. It is queued while the pools measure again.
            for pool in stale_pools:
                pool.request_probe(Probe.CALIBRATION)
            self._awaiting_calibration.append(ticket)
        else:
            if too_large:
                ticket.refuse_series(too_large)
            if not ticket.unsettled_count:
                return False
            if overloaded:
                raise overloaded
        queue.open(ticket, wait_s)
        return True

    def update(self, now_s: float) -> None:
        """Time out tickets, and start and stop pools. This runs before the devices send steps."""
        queue = self.queue
        replicas = self._replicas
        try:
            queue.expire(now_s, has_serving_pool=any(pool.serving for pool in replicas.pools))
            if queue.tickets and not replicas.pools:
                self.placement.start_on_demand()
                self._schedule_turn()
            # Several pools size their steps so that they finish a fleet's last series together.
            fleet_end_s = math.inf
            if len(replicas.pools) > 1 and queue.backlog.holds_uncut_series:
                fleet_end_s = estimates.common_end_s(
                    replicas.serving_pools(), queue.backlog.work(), now_s
                )
            for pool in list(replicas.pools):
                pool.set_fleet_end(fleet_end_s)
                if replicas.update(pool, now_s):
                    self._schedule_turn()
        except Exception as error:
            self.abandon(error_for(self.spec.model_id, error))

    def after_dispatch(self, now_s: float) -> float:
        """Add pools for the work that the devices left queued.

        Return when something is next due.
        """
        if self.queue.tickets and self.placement.scale_up(now_s):
            self._schedule_turn()
        return min(self.queue.next_expiry_s, self._replicas.next_due_s(now_s))

    def abandon(self, error: InferenceError) -> None:
        """Fail every open call, and end every pool."""
        self.queue.close_all(error)
        self._awaiting_calibration.clear()
        for pool in list(self._replicas.pools):
            self._replicas.stop(pool, self._clock.time())
        self._schedule_turn()

    def remove_device(self, device: Device) -> None:
        """Stop the model's pools on a device that has gone."""
        self._replicas.remove_device(device, self._clock.time())

    def gauges(self) -> ModelGauges:
        """Return the queue's depth and the pools' use, for metrics. Safe from any thread."""
        pools = self._replicas.pools.copy()
        ticket_by_job = self.queue.ticket_by_job
        pool_gauges = []
        running_tickets = set[Ticket | None]()
        for device in dict.fromkeys(pools.values()):
            on_device = [pool for pool in pools if pools[pool] is device]
            tickets = {ticket_by_job.get(job) for pool in on_device for job in pool.steps.jobs()}
            # The event loop may have closed a ticket meanwhile.
            tickets.discard(None)
            memory_bytes = sum(pool.process.memory_bytes for pool in on_device)
            serving_count = sum(pool.serving for pool in on_device)
            pool_gauges.append(PoolGauges(device.id, serving_count, len(tickets), memory_bytes))
            running_tickets |= tickets
        depth = max(0, len(self.queue.tickets) - len(running_tickets))
        return ModelGauges(self.spec.model_id, depth, tuple(pool_gauges))

    def _handle_report(self, pool: Pool, report: messages.Report | Exited | Exception) -> None:
        if isinstance(report, messages.Logged):
            _log.log(report.level, "%s", report.text)
            return
        now_s = self._clock.time()
        calibrating = pool.probe is Probe.CALIBRATION
        try:
            if isinstance(report, Exception):
                raise report
            self._replicas.handle_report(pool, report, now_s)
            if calibrating and isinstance(report, messages.Calibrated):
                self._recheck_admission(now_s)
        except Exception as error:
            self.abandon(error_for(self.spec.model_id, error))
        self._schedule_turn()

    def _recheck_admission(self, now_s: float) -> None:
        """Refuse the waiting tickets that a pool's new measurement rules out."""
        queue = self.queue
        pools = self._replicas.serving_pools()
        queue.backlog.forget_speed()
        for ticket in list(queue.admission.waiting):
            if too_large := estimates.too_large_series(ticket, pools):
                queue.refuse_series(ticket, too_large)
        while self._awaiting_calibration:
            ticket = self._awaiting_calibration.pop()
            if ticket in queue.admission.waiting:
                wait_s = estimates.predict_wait_s(ticket, pools, now_s, ticket.total_work())
                if overloaded := queue.admission.refusal_for_wait(ticket, wait_s):
                    queue.close(ticket, overloaded)
