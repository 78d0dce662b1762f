from __future__ import annotations

import logging
from collections import defaultdict
from collections.abc import Sequence

from ..api import Footprint, InferenceError, Plan, Priority, Wait
from ..api.events import BatchRan, Listener
from ..api.plan import padding_tokens
from ..tuning.settings import Settings
from .budget import Budget
from .ledger import Ledger
from .messages import Calibrate, Failure, Outcome, Step, Stepped
from .pool import Pool, RunningStep, State
from .ports import Clock
from .service import SchedulerFailed
from .ticket import Ticket

_log = logging.getLogger(__name__)

_STUCK_AFTER_STEPS = 5
_CEILING_RECOVERY = 1.02
_CALIBRATION_PATIENCE_S = 60
# A pool whose turn it is keeps the device this long for the callers it has just answered, and this
# long while they gather. Otherwise models would alternate whatever the length of their steps.
_RETURN_S, _GATHER_S = 0.005, 0.05


class Stepper:
    """Hands each free device to one of its pools, and settles what comes back.

    Pools on a device take turns by time used, so that models share it fairly and never
    oversubscribe its cores.
    """

    def __init__(
        self,
        settings: Settings,
        clock: Clock,
        pools: Sequence[Pool],
        budget: Budget,
        ledger: Ledger,
        notify: Listener,
    ) -> None:
        self._settings, self._clock, self._pools = settings, clock, pools
        self._budget, self._ledger, self._notify = budget, ledger, notify
        self._turn_s: defaultdict[str, float] = defaultdict(float)

    def dispatch(self) -> float | None:
        """Start every step that can start. Returns when a scheduler wants to be asked again."""
        waits, now_s = [], self._clock.time()
        taken = {pool.device for pool in self._pools if pool.computing and not pool.service.shared}
        for pool in sorted(self._pools, key=lambda pool: pool.turn_s):
            if pool.device in taken and not pool.service.shared:
                continue
            keep_until_s = pool.stepped_s + _RETURN_S
            if pool.state is State.LOADED:
                self._calibrate(pool)
            elif pool.state is State.IDLE and (wait := self._offer(pool)):
                waits.append(wait.until_s)
                keep_until_s = pool.stepped_s + _GATHER_S
            if pool.service.shared:
                continue
            if pool.computing:
                taken.add(pool.device)
            elif pool.state is State.IDLE and now_s < keep_until_s:
                taken.add(pool.device)
                waits.append(keep_until_s)
        return min(waits, default=None)

    def settle(self, pool: Pool, report: Stepped) -> None:
        step, now_s = pool.step, self._clock.time()
        assert step
        seconds = now_s - step.began_s
        pool.step, pool.state, pool.deaths_in_a_row = None, State.IDLE, 0
        pool.set_timer(None)
        pool.turn_s += seconds
        pool.stepped_s, pool.memory_bytes = now_s, report.memory_bytes
        self._learn(pool, step, report, seconds)
        answered = sum(not isinstance(outcome, Footprint) for outcome in report.outcomes)
        pool.service.report(step.plan, answered, now_s)
        for ticket, outcome in zip(step.tickets, report.outcomes, strict=True):
            if ticket.open:
                ticket.compute_s += seconds
                self._deliver(ticket, outcome, now_s)

    def _offer(self, pool: Pool) -> Wait | None:
        service, capacity = pool.service, self._budget.capacity(pool)
        while service.queued:
            try:
                decision = service.plan(capacity, self._clock.time())
            except SchedulerFailed as error:
                self._ledger.close(next(t for t in service.tickets.values() if t.job), error)
                continue
            if not isinstance(decision, Plan):
                return decision
            self._begin(pool, decision, capacity.max_work)
            break
        return None

    def _begin(self, pool: Pool, plan: Plan, max_work: int) -> None:
        assert pool.link and pool.cost
        tickets = tuple(pool.service.tickets[job.id] for job in plan.jobs)
        for ticket in tickets:
            self._ledger.start(ticket, pool)
        pool.step = RunningStep(plan, tickets, self._clock.time(), pool.service.queued > 0)
        predicted_s = pool.cost.seconds(sum(job.footprint.work for job in plan.jobs))
        self._occupy(pool, State.STEPPING, _STUCK_AFTER_STEPS * predicted_s)
        pool.link.send(Step(tuple(t.request for t in tickets), max_work, self.threads(pool)))

    def _calibrate(self, pool: Pool) -> None:
        assert pool.link
        self._occupy(pool, State.CALIBRATING, _CALIBRATION_PATIENCE_S)
        half = self._budget.working_bytes(pool) // 2
        pool.link.send(Calibrate(self.threads(pool), self._settings.deadline_s, half))

    def _occupy(self, pool: Pool, state: State, patience_s: float) -> None:
        pool.state = state
        if not pool.service.shared:
            # A pool that was idle gets the next turn, but no credit for the time it did not use.
            pool.turn_s = self._turn_s[pool.device] = max(pool.turn_s, self._turn_s[pool.device])
        stuck_s = self._clock.time() + max(self._settings.timeout_s, patience_s)
        pool.set_timer(self._clock.call_at(stuck_s, pool.kill_as_stuck))

    def threads(self, pool: Pool) -> int:
        """The cores that loading pools, classic workers and GPU pools leave."""
        if pool.service.shared or pool.device != "cpu":
            return 1
        taken = sum(
            p is not pool and (p.computing or p.state is State.LOADING) for p in self._pools
        )
        return max(1, self._settings["threads"] - taken)

    def _learn(self, pool: Pool, step: RunningStep, report: Stepped, seconds: float) -> None:
        assert pool.cost
        jobs = step.plan.jobs
        done = [
            max(1, job.footprint.total_work - (o.total_work if isinstance(o, Footprint) else 0))
            for job, o in zip(jobs, report.outcomes, strict=True)
        ]
        useful, padded = sum(done), padding_tokens([job.footprint for job in jobs])
        if report.out_of_memory and len(jobs) > 1:
            pool.work_ceiling = max(1, (useful + padded) // 2)
            _log.warning("%s ran out of memory; its cap is now %d tokens", pool, pool.work_ceiling)
        elif not report.splits and not isinstance(report.outcomes[0], Failure):
            pool.work_ceiling *= _CEILING_RECOVERY
            pool.cost.observe(useful + padded, seconds)
            if step.backlogged:
                high = [
                    w for w, job in zip(done, jobs, strict=True) if job.priority is Priority.HIGH
                ]
                pool.service.backlog.observe(useful, high, seconds)
        model, trigger = step.tickets[0].call.model_id, step.plan.trigger
        self._notify(
            BatchRan(model, pool.device, trigger, len(jobs), useful, padded, seconds, report.splits)
        )

    def _deliver(self, ticket: Ticket, outcome: Outcome, now_s: float) -> None:
        if isinstance(outcome, Footprint):
            ticket.footprint = outcome
            self._ledger.queue(ticket, now_s)
        elif isinstance(outcome, Failure):
            error = InferenceError(f"Model {ticket.call.model_id} failed: {outcome.reason}")
            self._ledger.close(ticket, error, release=False)
        else:
            self._ledger.close(ticket, outcome, release=False)
