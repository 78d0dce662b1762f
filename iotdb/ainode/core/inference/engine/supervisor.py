from __future__ import annotations

import logging
from collections.abc import Callable
from functools import partial

from ..api import InferenceError
from ..api.errors import describe
from ..api.events import Listener, PoolStarted
from ..api.units import size_text
from ..scheduler.cost import CostModel
from .budget import Budget
from .ledger import Ledger
from .messages import Calibrated, Load, Loaded, LoadFailed, Logged, Report, Stepped
from .pool import Pool, State
from .ports import Clock, Launcher
from .stepper import Stepper

_log = logging.getLogger(__name__)

_LOAD_PATIENCE_S = 600
_FIRST_BACK_OFF_S, _LONGEST_BACK_OFF_S = 0.5, 30
_DEATHS_WHILE_LOADING = 3
_UNCALIBRATED = ((256, 0.05),)


class Supervisor:
    """Takes each pool from its launch to its exit, through whatever happens to its processes."""

    def __init__(
        self,
        clock: Clock,
        launch: Launcher,
        pools: list[Pool],
        budget: Budget,
        ledger: Ledger,
        stepper: Stepper,
        notify: Listener,
        changed: Callable[[], None],
    ) -> None:
        self._clock, self._launch, self._pools, self._budget = clock, launch, pools, budget
        self._ledger, self._stepper, self._notify, self._changed = ledger, stepper, notify, changed

    def advance(self) -> None:
        """Stop the pools that owe nothing more, and start those that now have room, in order."""
        blocked = set()
        for pool in list(self._pools):
            if pool.owed is not None and not pool.computing:
                pool.owed &= pool.service.tickets.keys()
                if not pool.owed:
                    self.stop(pool)
                    continue
            if pool.state is not State.WAITING:
                continue
            if pool.service.shared or (pool.device not in blocked and self._budget.fits_now(pool)):
                self._start(pool)
            else:
                blocked.add(pool.device)

    def stop(self, pool: Pool) -> None:
        """At once. Whatever it was running starts again elsewhere."""
        if pool.state is State.STOPPING:
            return
        pool.state, pool.step = State.STOPPING, None
        pool.set_timer(None)
        pool.service.pools.remove(pool)
        for ticket in list(pool.held.values()):
            self._ledger.restart(ticket)
        if pool.link:
            pool.link.kill()
        else:
            self._pools.remove(pool)
        self._changed()

    def _start(self, pool: Pool) -> None:
        service = pool.service
        pool.state, pool.stuck = State.LOADING, False
        try:
            pool.link = self._launch(partial(self._heard, pool), partial(self._exited, pool))
        except OSError as error:
            self._give_up(pool, describe(error))
            return
        # A strategy that has passed on this device is not checked again after a crash.
        pool.offered = (
            service.strategies[:1] if pool.device in service.checked_on else service.strategies
        )
        alone = len(self._pools) == 1
        threads = self._stepper.threads(pool) if alone else 1
        pool.link.send(Load(service.spec, pool.device, pool.offered, threads))
        pool.set_timer(
            self._clock.call_at(self._clock.time() + _LOAD_PATIENCE_S, pool.kill_as_stuck)
        )
        if not service.shared:
            self._notify(PoolStarted(service.name, pool.device, restart=False))

    def _heard(self, pool: Pool, report: Report) -> None:
        match report:
            case Logged():
                _log.log(report.level, "%s", report.text)
                return
            case Stepped():
                self._stepper.settle(pool, report)
            case Loaded():
                self._loaded(pool, report)
            case Calibrated():
                self._calibrated(pool, report)
            case LoadFailed():
                self._give_up(pool, report.reason)
        self._changed()

    def _loaded(self, pool: Pool, report: Loaded) -> None:
        service, chosen = pool.service, pool.offered[report.strategy]
        pool.set_timer(None)
        pool.memory_bytes = report.memory_bytes
        if chosen != service.strategy:
            self._fall_back(pool, service.strategies.index(chosen))
        service.checked_on.add(pool.device)
        if service.shared and not pool.cost:
            pool.cost = CostModel(_UNCALIBRATED)
        pool.state = State.IDLE if pool.cost else State.LOADED
        pool.ready_s = self._clock.time()

    def _fall_back(self, pool: Pool, strategy: int) -> None:
        """A model's pools share one queue, so all of them must run the same strategy."""
        service = pool.service
        for other in [other for other in service.pools if other is not pool]:
            if other.staying:
                self._pools.append(Pool(service, other.device, other.reserved_bytes))
                service.pools.append(self._pools[-1])
            self.stop(other)
        for ticket in service.adopt(strategy):
            self._ledger.restart(ticket)

    def _calibrated(self, pool: Pool, report: Calibrated) -> None:
        service = pool.service
        pool.set_timer(None)
        pool.state = State.IDLE
        pool.cost, pool.token_bytes = CostModel(report.timings or _UNCALIBRATED), report.token_bytes
        pool.least_work = min((work for work, _ in report.timings), default=0)
        pool.calibrated = bool(report.timings)
        capacity = self._budget.capacity(pool)
        _log.info(
            "Pool ready: %s, strategy %s, %s; cap %d tokens (%d points, %.0f ms) or %d series",
            pool,
            service.strategy.batcher,
            size_text(pool.memory_bytes),
            capacity.max_work,
            capacity.max_work * service.facts.patch_points,
            1000 * pool.cost.seconds(capacity.max_work),
            capacity.max_rows,
        )
        for ticket in [ticket for ticket in service.tickets.values() if ticket.pool is None]:
            try:
                self._budget.require_runnable(ticket.footprint, service.pools)
            except InferenceError as error:
                self._ledger.close(ticket, error)

    def _exited(self, pool: Pool, how: str) -> None:
        pool.link, pool.memory_bytes = None, 0
        if pool.state is State.STOPPING:
            self._pools.remove(pool)
        else:
            self._died(pool, "was stuck" if pool.stuck else f"ended with {how}")
        self._changed()

    def _died(self, pool: Pool, cause: str) -> None:
        step, pool.step = pool.step, None
        pool.deaths_in_a_row += 1
        if not pool.serving and pool.deaths_in_a_row >= _DEATHS_WHILE_LOADING:
            self._give_up(pool, f"its process {cause}")
            return
        if step:
            pool.service.report(step.plan, 0, self._clock.time())
            for ticket in step.tickets:
                ticket.pool_deaths += 1
        for ticket in list(pool.held.values()):
            if ticket.pool_deaths > 1:
                reason = f"The model's process failed twice while running this request: it {cause}."
                self._ledger.close(ticket, InferenceError(reason))
            else:
                self._ledger.restart(ticket)
        deaths = min(pool.deaths_in_a_row, 16)
        delay_s = (
            0 if deaths == 1 else min(_FIRST_BACK_OFF_S * 2 ** (deaths - 2), _LONGEST_BACK_OFF_S)
        )
        _log.warning("The pool of %s %s; it restarts in %g s", pool, cause, delay_s)
        self._notify(PoolStarted(pool.service.name, pool.device, restart=True))
        pool.state = State.BACKING_OFF
        pool.set_timer(self._clock.call_at(self._clock.time() + delay_s, self._start, pool))

    def _give_up(self, pool: Pool, reason: str) -> None:
        service = pool.service
        message = f"Model {service.name} cannot be loaded on {pool.device}: {reason}"
        _log.error("%s", message)
        self.stop(pool)
        service.loaded = {each for each in service.loaded if each[1] != pool.device}
        if not service.pools:
            service.load_failure = self._clock.time(), message
            for ticket in list(service.tickets.values()):
                self._ledger.close(ticket, InferenceError(message))
