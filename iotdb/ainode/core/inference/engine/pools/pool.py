from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable
from enum import Enum, auto
from functools import partial

from ...api import Capacity, Plan, Priority, Wait
from ...api.events import Listener
from ...store.spec import ModelSpec
from ...tuning.settings import DeviceBudget, Settings
from ...worker import messages
from ..ports import StartPool
from ..queue.queue import ModelQueue
from .step_size import Pressure, StepSize
from .steps import Steps
from .supervisor import Exited, Phase, Supervisor

_ids = itertools.count(1)

_CALIBRATION_PATIENCE_S = 60
_STUCK_AFTER_STEPS = 5
# Longer than a machine's lease, so that a request is not blamed for a lost machine.
_REMOTE_PATIENCE_S = 8
# In overheads. A smaller share of a fleet would end little sooner, and cost more.
_LEAST_SHARE = 4


class State(Enum):
    ACTIVE = auto()
    DRAINING = auto()
    """It answers the tickets that it owes, and then stops."""
    STOPPED = auto()


class Probe(Enum):
    """A run on made-up input."""

    CALIBRATION = auto()
    CHECK = auto()
    """What ended another pool may have spoilt this one, and its requests would be blamed."""


class Pool:
    """One model on one device. It outlives the processes that serve it.

    Its deployment starts those, and handles their reports and its own exceptions. Its device says
    when it may step.
    """

    def __init__(
        self,
        spec: ModelSpec,
        queue: ModelQueue,
        limits: DeviceBudget,
        settings: Settings,
        start_pool: StartPool,
        notify: Listener,
        report: Callable[[Pool, messages.Report | Exited | Exception], None],
    ) -> None:
        self.id = next(_ids)
        self.spec = spec
        self.queue = queue
        self._limits = limits
        self._settings = settings
        self._report = partial(report, self)
        self.process = Supervisor(start_pool, self._report)
        self.steps = Steps(queue, self.process, limits.device.id, notify)
        self.size: StepSize | None = None
        self.state = State.ACTIVE
        self.pinned = False
        self.working_bytes = 0
        self.loaded_bytes = 0
        self.used_s = 0.0
        self.last_used_s = -math.inf
        self.last_priority = Priority.NORMAL
        self.wanted_probe: Probe | None = None
        self.probe: Probe | None = None
        self._owed: set[int] = set()
        self._fleet_end_s = math.inf

    def __str__(self) -> str:
        return f"{self.spec.model_id} on {self._limits.device.id}"

    @property
    def serving(self) -> bool:
        return self.process.phase is Phase.READY and self.size is not None

    @property
    def computing(self) -> bool:
        return bool(self.steps.in_flight or self.probe)

    @property
    def wants_a_turn(self) -> bool:
        return (
            self.wanted_probe is Probe.CALIBRATION or self.queue.backlog.best_priority is not None
        )

    @property
    def wants_second_step(self) -> bool:
        """A draining pool never does, or it would never be between steps."""
        active = self.state is State.ACTIVE and not self.wanted_probe
        return active and self.size is not None and self.steps.wants_second(self.size)

    def step_left_s(self, now_s: float) -> float:
        process = self.process
        return max(0.0, process.began_s + process.expected_s - now_s) if self.steps.in_flight else 0

    def busy_for_s(self, now_s: float) -> float:
        ahead = sum([sent.work for sent in itertools.islice(self.steps.in_flight, 1, None)])
        return self.step_left_s(now_s) + (ahead * self.size.token_s if self.size else 0)

    def is_stale(self, now_s: float) -> bool:
        """Whether its measurements are too old to refuse anybody on."""
        at_s = self.process.began_s if self.steps.in_flight else now_s
        return self.size is not None and self.size.calibrated and self.size.is_stale(at_s)

    def pin(self) -> None:
        """Mark it as placed by LOAD MODEL, so that it is never evicted."""
        self.pinned = True

    def set_memory(self, working_bytes: int, limit_bytes: int) -> None:
        self.working_bytes = working_bytes
        self.process.limit(limit_bytes)

    def set_fleet_end(self, when_s: float) -> None:
        """Set when the model's pools would end a fleet together. No step is planned past that."""
        self._fleet_end_s = when_s

    def request_probe(self, probe: Probe) -> None:
        if self.wanted_probe is not Probe.CALIBRATION:
            self.wanted_probe = probe

    def drain(self, owed: Iterable[int]) -> None:
        self.state = State.DRAINING
        self._owed = set(owed)

    def stop(self, now_s: float) -> None:
        """Stop at once. Whatever it was running starts again elsewhere."""
        self.state = State.STOPPED
        self.end_process(math.inf, now_s)

    def end_process(self, restart_s: float, now_s: float, forget: bool = False) -> None:
        self.process.kill(restart_s)
        if forget:
            self.size = None
        self.probe = None
        self.wanted_probe = None
        self.steps.start_over(now_s)

    def is_drained(self) -> bool:
        if self.state is not State.DRAINING or self.computing:
            return False
        return self._owed.isdisjoint(self.queue.tickets)

    def loaded(self, memory_bytes: int, calibrate: bool, now_s: float) -> None:
        self.process.loaded(memory_bytes, now_s)
        self.loaded_bytes = memory_bytes
        self.last_used_s = now_s
        if not self.size and calibrate:
            self.wanted_probe = Probe.CALIBRATION
        elif not self.size:
            self.size = StepSize(self._settings, self.queue.intake.facts, (), 1, now_s)

    def probed(self, report: messages.Calibrated, now_s: float) -> None:
        if self.probe is Probe.CALIBRATION:
            facts = self.queue.intake.facts
            self.wanted_probe = None
            self.size = StepSize(self._settings, facts, report.timings, report.token_bytes, now_s)
            self.size.choose(Pressure.NONE, self.working_bytes // 2)
        self.probe = None
        self.process.clear_deadline()

    def take_turn(self, pressure: Pressure, threads: int, now_s: float) -> Wait | None:
        """Send the probe that is due, or else the next step if the scheduler gives one."""
        try:
            if self.wanted_probe:
                self._send_probe(threads, now_s)
                return None
            return self._send_step(pressure, threads, now_s)
        except Exception as error:
            self._report(error)
            return None

    def stepped(self, report: messages.Stepped | messages.Interrupted, now_s: float) -> None:
        assert self.size
        if isinstance(report, messages.Stepped):
            self.steps.receive(report, self.id, self.size, now_s)
            self.process.stepped(report.memory_bytes)
            self.used_s += report.seconds
        else:
            self.steps.interrupted(now_s)
            self.process.clear_deadline()
        self.last_used_s = now_s
        if self.steps.in_flight:
            self._expect_step(self.size, now_s)

    def _send_step(self, pressure: Pressure, threads: int, now_s: float) -> Wait | None:
        size = self.size
        half_bytes = self.working_bytes // 2
        assert size
        # This comes first, because choosing a size changes the speed by which that end was set.
        share = (self._fleet_end_s - now_s - self.busy_for_s(now_s)) / size.token_s
        work = full_work = size.choose(pressure, half_bytes)
        if share < math.inf:
            work = min(work, math.ceil(max(share, _LEAST_SHARE * size.cost.overhead_work, 1)))
        free_bytes = half_bytes - self.steps.held_bytes
        capacity = Capacity(
            self.id, self._limits.max_batch_size, work, free_bytes, size.cost.overhead_s
        )
        if not isinstance(plan := self.steps.send(capacity, full_work, threads, now_s), Plan):
            return plan
        self.last_priority = plan.jobs[0].priority
        if len(self.steps.in_flight) == 1:
            self._expect_step(size, now_s)
        return None

    def _expect_step(self, size: StepSize, now_s: float) -> None:
        expected_s = size.cost.seconds(self.steps.in_flight[0].work)
        # Only our own executors are predicted well enough to be given up before their callers do.
        gives_up_early = self._limits.device.home and self.queue.intake.takes_ranges
        least_s = _REMOTE_PATIENCE_S if gives_up_early else self._settings.timeout_s
        self.process.expect(expected_s, max(least_s, _STUCK_AFTER_STEPS * expected_s), now_s)

    def _send_probe(self, threads: int, now_s: float) -> None:
        self.probe = self.wanted_probe
        self.wanted_probe = None
        longest_s = self._settings.deadline_s if self.probe is Probe.CALIBRATION else 0
        patience_s = max(self._settings.timeout_s, _CALIBRATION_PATIENCE_S)
        self.process.expect(messages.CALIBRATION_S, patience_s, now_s)
        self.process.send(messages.Calibrate(threads, longest_s, self.working_bytes // 2))
