"""Starts, restarts and stops one model's pools, and handles their reports."""

from __future__ import annotations

import logging
import math
from collections.abc import Callable

from ...api.errors import describe
from ...api.events import Listener, PoolStarted
from ...api.units import size_text
from ...batching.registry import strategies_to_try
from ...store.spec import ModelSpec, record_file
from ...tuning import keys
from ...tuning.settings import Settings
from ...worker import messages
from ..devices.device import Device
from ..pools.pool import Pool, Probe, State
from ..pools.step_size import Pressure, StepSize
from ..pools.supervisor import Exited, Phase
from ..queue.queue import ModelQueue
from ..tickets.intake import Intake
from ..tickets.outbox import Outbox
from .strategies import Strategies

_log = logging.getLogger(__name__)

# A pool that was started on first use stops after this long without a call.
IDLE_EVICTION_S = 600
# A device is given up once the process has died this often in a row without serving.
_MAX_DEATHS_WHILE_LOADING = 3


class Replicas:
    """One model's pools, from their start to their end.

    They share one queue, so all of them use the best strategy that none has seen fail a self-check.
    """

    def __init__(
        self,
        spec: ModelSpec,
        settings: Settings,
        outbox: Outbox,
        notify: Listener,
        on_report: Callable[[Pool, messages.Report | Exited | Exception], None],
    ) -> None:
        self.spec = spec
        self._settings = settings
        self._notify = notify
        self._on_report = on_report
        self._strategies = Strategies(
            strategies_to_try(spec.candidate_facts, settings[keys.BATCHER])
        )
        self.queue = ModelQueue(spec.model_id, self._new_intake(), settings, outbox, notify)
        self.pools: dict[Pool, Device] = {}
        """The pools that have not stopped, and their devices."""
        self.failures: dict[str, tuple[float, str]] = {}
        """When and why the model could not be loaded, by device id."""
        self._arithmetic: dict[str, str] = {}
        """Each device's `Loaded.arithmetic`, by id, kept for the log line after calibration."""
        self._accelerations: dict[Pool, tuple[str, ...]] = {}
        """The accelerations that each pool uses, in the order in which to drop them."""
        self._disabled_accelerations: dict[Pool, frozenset[str]] = {}

    def pools_on(self, device: Device, state: State | None = None) -> list[Pool]:
        """Return the pools on this device, or only those in this state."""
        on_device = (pool for pool in self.pools if self.pools[pool] is device)
        return [pool for pool in on_device if state is None or pool.state is state]

    def serving_pools(self) -> dict[Pool, Device]:
        """Return the pools that can take steps, and their devices."""
        return {pool: device for pool, device in self.pools.items() if pool.serving}

    def add(self, device: Device) -> Pool:
        """Create a pool on the device. `update` starts its process once there is room."""
        pool = Pool(
            self.spec,
            self.queue,
            device.limits,
            self._settings,
            device.start_pool,
            self._notify,
            self._on_report,
        )
        self.failures.pop(device.id, None)
        self.pools[pool] = device
        all_disabled = self._settings[keys.ACCELERATIONS] == "off"
        self._disabled_accelerations[pool] = frozenset(
            messages.ACCELERATIONS if all_disabled else ()
        )
        device.add(pool)
        return pool

    def stop(self, pool: Pool, now_s: float) -> None:
        """Stop the pool at once. Its jobs return to the queue."""
        del self.pools[pool]
        self._accelerations.pop(pool, None)
        del self._disabled_accelerations[pool]
        pool.stop(now_s)

    def remove_device(self, device: Device, now_s: float) -> None:
        """Stop the pools on a device that has gone, and forget what was learnt of it."""
        for pool in self.pools_on(device):
            self.stop(pool, now_s)
        # A device that later gets this id may be a different one.
        self._strategies.forget(device.id)
        self.failures.pop(device.id, None)

    def update(self, pool: Pool, now_s: float) -> bool:
        """Start, stop or restart the pool, as is due. Return whether any of these happened."""
        process = pool.process
        device = self.pools[pool]
        if pool.is_drained() or now_s >= self._eviction_s(pool):
            self.stop(pool, now_s)
        elif process.is_stuck(now_s):
            self._handle_death(pool, "was stuck", now_s)
        elif process.may_restart(now_s):
            self._start_process(pool, 1, now_s)
        elif process.phase is Phase.WAITING and device.may_start(pool):
            # A load runs beside the other pools' steps, so it gets all threads only when alone.
            threads = device.threads() if len(device.pools) == 1 else 1
            self._start_process(pool, threads, now_s)
        else:
            pool.steps.release_unwanted()
            if pool.steps.are_abandoned:
                process.abandon(device.runs_fits, now_s)
            return False
        return True

    def next_due_s(self, now_s: float) -> float:
        """Return when one of the pools next needs an `update`, or infinity."""
        due = [min(pool.process.next_due_s(now_s), self._eviction_s(pool)) for pool in self.pools]
        return min(due, default=math.inf)

    def handle_report(self, pool: Pool, report: messages.Report | Exited, now_s: float) -> None:
        """Act on a message from the pool's process, or on its exit."""
        match report:
            case messages.Stepped() | messages.Interrupted():
                pool.handle_stepped(report, now_s)
            case messages.Loaded():
                self._handle_loaded(pool, report, now_s)
            case messages.Calibrated():
                self._handle_probed(pool, report, now_s)
            case messages.LoadFailed():
                self._give_up(pool, report.reason, now_s)
            case messages.Broken():
                self._handle_death(pool, report.reason, now_s, report.culprit)
            case Exited() if pool.process.running:
                self._handle_death(pool, f"ended with {report.how}", now_s)

    def _new_intake(self) -> Intake:
        return Intake(self._strategies.remaining[0], self._strategies.takes_extras, self._settings)

    def _eviction_s(self, pool: Pool) -> float:
        idle = not (self.queue.tickets or pool.pinned) and pool.serving
        return pool.last_used_s + IDLE_EVICTION_S if idle else math.inf

    def _start_process(self, pool: Pool, threads: int, now_s: float) -> None:
        device = self.pools[pool]
        system_folder = self._settings.path("ain_system_dir")
        strategies = self._strategies.to_try_on(device.id)
        load = messages.Load(
            self.spec,
            device.id,
            strategies,
            threads,
            precision=self._settings[keys.PRECISION],
            without=self._disabled_accelerations[pool],
            record=record_file(system_folder, self.spec.model_id, device.id),
            memory_bytes=device.loading_bytes(pool) if strategies[0].packed else 0,
        )
        try:
            pool.process.start(load, now_s)
        except OSError as error:
            self._give_up(pool, describe(error), now_s)
        else:
            self._notify(PoolStarted(self.spec.model_id, device.id, restart=False))

    def _handle_loaded(self, pool: Pool, report: messages.Loaded, now_s: float) -> None:
        device = self.pools[pool]
        strategies = self._strategies
        passed = pool.process.load.strategies[report.strategy]
        if passed not in strategies.remaining:
            # Another pool saw this strategy fail while this one was loading.
            pool.end_process(now_s, now_s, recalibrate=True)
            return
        is_remote = device.remote_location is not None
        if is_remote and strategies.would_set_back_others(passed, report.takes_extras, device.id):
            reason = "it failed a self-check there that it passes on other devices"
            self._give_up(pool, reason, now_s)
            return
        if strategies.adopt(passed, report.takes_extras, device.id):
            self.queue.reset(self._new_intake())
            # The pools share one queue, so the others must load the new strategy too.
            for other in list(self.pools):
                if other.process.phase is Phase.READY:
                    other.end_process(now_s, now_s, recalibrate=True)
        pool.handle_loaded(report.memory_bytes, calibrate=not device.runs_fits, now_s=now_s)
        self._arithmetic[device.id] = report.arithmetic
        self._accelerations[pool] = report.accelerations
        device.make_room_for(pool)

    def _handle_probed(self, pool: Pool, report: messages.Calibrated, now_s: float) -> None:
        was_check = pool.probe is Probe.CHECK
        was_uncalibrated = pool.step_size is None
        pool.handle_probed(report, now_s)
        if was_check and not report.timings:
            self._handle_death(pool, "fails on input that it has answered before", now_s)
        elif was_uncalibrated and pool.step_size:
            self._log_ready(pool, pool.step_size)

    def _log_ready(self, pool: Pool, size: StepSize) -> None:
        device = self.pools[pool]
        batcher, facts = self._strategies.remaining[0]
        arithmetic = self._arithmetic[device.id]
        work = size.choose(Pressure.NONE, pool.activation_bytes)
        _log.info(
            "Pool ready: %s, strategy %s, %s; cap %d tokens (%d points, %.0f ms) or %d series",
            pool,
            f"{batcher}, {arithmetic}" if arithmetic else batcher,
            size_text(pool.loaded_bytes),
            work,
            work * facts.patch_points,
            1000 * size.cost.seconds(work),
            device.limits.max_batch_size,
        )

    def _handle_death(
        self, pool: Pool, cause: str, now_s: float, culprit: str | None = None
    ) -> None:
        """Restart a pool whose process has died, hung or broken, or give its device up.

        An acceleration is blamed first, and the running requests only if none is left. `culprit` is
        the acceleration that the process itself has named.
        """
        device = self.pools[pool]
        pause_s = pool.process.count_death()
        if not pool.serving and pool.process.deaths_in_a_row >= _MAX_DEATHS_WHILE_LOADING:
            self._give_up(pool, f"its process {cause}", now_s)
            return
        blamed_acceleration = not device.runs_fits and self._drop_accelerations(pool, culprit)
        if pool.steps.in_flight:
            if not blamed_acceleration:
                self.queue.blame_for_crash(pool.steps.in_flight[0].plan.jobs, cause)
            for other in self.serving_pools():
                if other.step_size and other.step_size.calibrated:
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
        if self._disabled_accelerations[pool].issuperset(suspects):
            return False
        self._disabled_accelerations[pool] |= {*suspects}
        dropped = suspects[0] if len(suspects) == 1 else "accelerations"
        _log.warning("%s runs without %s from now on, in case that was to blame", pool, dropped)
        return True

    def _give_up(self, pool: Pool, reason: str, now_s: float) -> None:
        device_id = self.pools[pool].id
        message = f"Model {self.spec.model_id} cannot be loaded on {device_id}: {reason}"
        _log.error("%s", message)
        self.failures[device_id] = now_s, message
        self.stop(pool, now_s)
