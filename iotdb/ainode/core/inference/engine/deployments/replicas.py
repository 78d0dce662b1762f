from __future__ import annotations

import logging
import math
from collections.abc import Callable

from ...api.errors import describe
from ...api.events import Listener, PoolStarted
from ...api.units import size_text
from ...batching.registry import ladder
from ...store.spec import ModelSpec, record_file
from ...tuning import keys
from ...tuning.settings import Settings
from ...worker import messages
from ..devices.device import Device
from ..pools.pool import Pool, Probe, State
from ..pools.step_size import Pressure
from ..pools.supervisor import Exited, Phase
from ..queue.queue import ModelQueue
from ..tickets.intake import Intake
from ..tickets.outbox import Outbox
from .strategies import Strategies

_log = logging.getLogger(__name__)

IDLE_EVICTION_S = 600
_DEATHS_WHILE_LOADING = 3


class Replicas:
    """One model's pools, from their start to their end, on the strategy that all of them passed."""

    def __init__(
        self,
        spec: ModelSpec,
        settings: Settings,
        outbox: Outbox,
        notify: Listener,
        report: Callable[[Pool, messages.Report | Exited | Exception], None],
    ) -> None:
        self.spec = spec
        self._settings = settings
        self._notify = notify
        self._report = report
        self._strategies = Strategies(ladder(spec.readings, settings[keys.BATCHER]))
        self.queue = ModelQueue(spec.model_id, self._intake(), settings, outbox, notify)
        self.pools: dict[Pool, Device] = {}
        """The pools that have not stopped, and their devices."""
        self.failures: dict[str, tuple[float, str]] = {}
        """When and why it could not be loaded, by device."""
        self._arithmetic: dict[str, str] = {}
        self._accelerations: dict[Pool, tuple[str, ...]] = {}
        """What each pool's process uses, in the order in which they are dropped."""
        self._without: dict[Pool, frozenset[str]] = {}

    def on(self, device: Device, state: State | None = None) -> list[Pool]:
        on_device = (pool for pool in self.pools if self.pools[pool] is device)
        return [pool for pool in on_device if state is None or pool.state is state]

    def serving(self) -> dict[Pool, Device]:
        return {pool: device for pool, device in self.pools.items() if pool.serving}

    def add(self, device: Device) -> Pool:
        pool = Pool(
            self.spec,
            self.queue,
            device.limits,
            self._settings,
            device.start_pool,
            self._notify,
            self._report,
        )
        self.failures.pop(device.id, None)
        self.pools[pool] = device
        off = self._settings[keys.ACCELERATIONS] == "off"
        self._without[pool] = frozenset(messages.ACCELERATIONS if off else ())
        device.add(pool)
        return pool

    def stop(self, pool: Pool, now_s: float) -> None:
        del self.pools[pool]
        self._accelerations.pop(pool, None)
        del self._without[pool]
        pool.stop(now_s)

    def remove_device(self, device: Device, now_s: float) -> None:
        for pool in self.on(device):
            self.stop(pool, now_s)
        # What comes back under this id may have been changed.
        self._strategies.forget(device.id)
        self.failures.pop(device.id, None)

    def update(self, pool: Pool, now_s: float) -> bool:
        """Start, stop or restart the pool, as is due. Returns whether it did any of these."""
        process = pool.process
        device = self.pools[pool]
        if pool.is_drained() or now_s >= self._eviction_s(pool):
            self.stop(pool, now_s)
        elif process.is_stuck(now_s):
            self._died(pool, "was stuck", now_s)
        elif process.may_restart(now_s):
            self._start(pool, 1, now_s)
        elif process.phase is Phase.WAITING and device.may_start(pool):
            self._start(pool, device.threads() if len(device.pools) == 1 else 1, now_s)
        else:
            pool.steps.release_unwanted()
            if pool.steps.are_abandoned:
                process.abandon(device.runs_fits, now_s)
            return False
        return True

    def next_due_s(self, now_s: float) -> float:
        due = [min(pool.process.next_due_s(now_s), self._eviction_s(pool)) for pool in self.pools]
        return min(due, default=math.inf)

    def handle_report(self, pool: Pool, report: messages.Report | Exited, now_s: float) -> None:
        match report:
            case messages.Stepped() | messages.Interrupted():
                pool.stepped(report, now_s)
            case messages.Loaded():
                self._loaded(pool, report, now_s)
            case messages.Calibrated():
                self._probed(pool, report, now_s)
            case messages.LoadFailed():
                self._give_up(pool, report.reason, now_s)
            case messages.Broken():
                self._died(pool, report.reason, now_s, report.culprit)
            case Exited() if pool.process.running:
                self._died(pool, f"ended with {report.how}", now_s)

    def _intake(self) -> Intake:
        return Intake(self._strategies.remaining[0], self._strategies.extras, self._settings)

    def _eviction_s(self, pool: Pool) -> float:
        idle = not (self.queue.tickets or pool.pinned) and pool.serving
        return pool.last_used_s + IDLE_EVICTION_S if idle else math.inf

    def _start(self, pool: Pool, threads: int, now_s: float) -> None:
        device = self.pools[pool]
        system_folder = self._settings.path("ain_system_dir")
        strategies = self._strategies.to_try_on(device.id)
        load = messages.Load(
            self.spec,
            device.id,
            strategies,
            threads,
            precision=self._settings[keys.PRECISION],
            without=self._without[pool],
            record=record_file(system_folder, self.spec.model_id, device.id),
            memory_bytes=device.loading_bytes(pool) if strategies[0].packed else 0,
        )
        try:
            pool.process.start(load, now_s)
        except OSError as error:
            self._give_up(pool, describe(error), now_s)
        else:
            self._notify(PoolStarted(self.spec.model_id, device.id, restart=False))

    def _loaded(self, pool: Pool, report: messages.Loaded, now_s: float) -> None:
        device = self.pools[pool]
        strategies = self._strategies
        result = pool.process.load.strategies[report.strategy], report.extras, device.id
        if result[0] not in strategies.remaining:
            pool.end_process(now_s, now_s, forget=True)
        elif device.home and strategies.would_set_back_others(*result):
            reason = "it failed a self-check there that it passes on other devices"
            self._give_up(pool, reason, now_s)
        else:
            if strategies.adopt(*result):
                self.queue.reset(self._intake())
                # They share one queue, and so one strategy.
                for other in list(self.pools):
                    if other.process.phase is Phase.READY:
                        other.end_process(now_s, now_s, forget=True)
            pool.loaded(report.memory_bytes, not device.runs_fits, now_s)
            self._arithmetic[device.id] = report.arithmetic
            self._accelerations[pool] = report.accelerations
            device.make_room_for(pool)

    def _probed(self, pool: Pool, report: messages.Calibrated, now_s: float) -> None:
        checked = pool.probe is Probe.CHECK
        first = pool.size is None
        pool.probed(report, now_s)
        if checked and not report.timings:
            self._died(pool, "fails on input that it has answered before", now_s)
        elif first and (size := pool.size):
            device = self.pools[pool]
            batcher, facts = self._strategies.remaining[0]
            work = size.choose(Pressure.NONE, pool.working_bytes // 2)
            _log.info(
                "Pool ready: %s, strategy %s, %s; cap %d tokens (%d points, %.0f ms) or %d series",
                pool,
                ", ".join(filter(None, (batcher, self._arithmetic[device.id]))),
                size_text(pool.loaded_bytes),
                work,
                work * facts.patch_points,
                1000 * size.cost.seconds(work),
                device.limits.max_batch_size,
            )

    def _died(self, pool: Pool, cause: str, now_s: float, culprit: str | None = None) -> None:
        device = self.pools[pool]
        pause_s = pool.process.count_death()
        if not pool.serving and pool.process.deaths_in_a_row >= _DEATHS_WHILE_LOADING:
            self._give_up(pool, f"its process {cause}", now_s)
            return
        explained = not device.runs_fits and self._drop_accelerations(pool, culprit)
        if pool.steps.in_flight:
            if not explained:
                self.queue.blame(pool.steps.in_flight[0].plan.jobs, cause)
            for other in self.serving():
                if other.size and other.size.calibrated:
                    other.request_probe(Probe.CHECK)
        pool.end_process(now_s + pause_s, now_s)
        _log.warning("The pool of %s %s; it restarts in %g s", pool, cause, pause_s)
        self._notify(PoolStarted(self.spec.model_id, device.id, restart=True))

    def _drop_accelerations(self, pool: Pool, culprit: str | None) -> bool:
        """Drop the accelerations that may have ended the process, and return whether it had any.

        A failed step costs one. A failed load costs all, because a load gets only a few tries.
        """
        suspects: tuple[str, ...] = ()
        if pool.process.phase is Phase.LOADING:
            suspects = (culprit,) if culprit else messages.ACCELERATIONS
        elif pool.computing:
            suspects = self._accelerations.get(pool, ())[:1]
        if lost := not self._without[pool].issuperset(suspects):
            self._without[pool] |= {*suspects}
            what = suspects[0] if len(suspects) == 1 else "accelerations"
            _log.warning("%s runs without %s from now on, in case that was to blame", pool, what)
        return lost

    def _give_up(self, pool: Pool, reason: str, now_s: float) -> None:
        device_id = self.pools[pool].id
        message = f"Model {self.spec.model_id} cannot be loaded on {device_id}: {reason}"
        _log.error("%s", message)
        self.failures[device_id] = now_s, message
        self.stop(pool, now_s)
