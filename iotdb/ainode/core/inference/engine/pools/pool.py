"""The node's side of a pool: its state, and what it is sent when it gets a turn."""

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

_CALIBRATION_TIMEOUT_S = 60
# A pool is stuck once it has been silent for this many times a step's predicted time, and for at
# least the request timeout.
_STUCK_AFTER_STEPS = 5
# On a remote device, this takes the place of the request timeout. It is longer than it takes to
# notice a lost machine (`_LEASE_S` in remote/devices.py), so that no request is blamed for that.
_REMOTE_STEP_TIMEOUT_S = 8
# A pool's share of a fleet is at least this many times a step's overhead. A smaller share would end
# little sooner, and cost more.
_MIN_SHARE_IN_OVERHEADS = 4


class State(Enum):
    """Whether a pool takes new work, whatever its process is doing."""

    ACTIVE = auto()
    DRAINING = auto()
    """The pool answers the tickets that it owes, and then stops."""
    STOPPED = auto()


class Probe(Enum):
    """The purpose of a run on made-up input."""

    CALIBRATION = auto()
    """Measure the time and memory of steps."""
    CHECK = auto()
    """Test that the pool still works after another has died.

    The same fault may have broken this pool too, and its requests would be blamed for that.
    """


class Pool:
    """One model on one device. It outlives the processes that serve it.

    Its deployment starts those processes, and handles their reports and this object's exceptions.
    Its device decides when it may run a step.
    """

    def __init__(
        self,
        spec: ModelSpec,
        queue: ModelQueue,
        limits: DeviceBudget,
        settings: Settings,
        start_pool: StartPool,
        notify: Listener,
        on_report: Callable[[Pool, messages.Report | Exited | Exception], None],
    ) -> None:
        self.id = next(_ids)
        self.spec = spec
        self.queue = queue
        self._limits = limits
        self._settings = settings
        self._on_report = partial(on_report, self)
        self.process = Supervisor(start_pool, self._on_report)
        self.steps = Steps(queue, self.process, limits.device.id, notify)
        self.step_size: StepSize | None = None
        """None until the pool has loaded and been calibrated."""
        self.state = State.ACTIVE
        self.pinned = False
        self.working_bytes = 0
        """The memory for its steps. Half is for activations, and half for state between steps."""
        self.loaded_bytes = 0
        self.used_s = 0.0
        """The total time of its steps."""
        self.last_used_s = -math.inf
        self.last_priority = Priority.NORMAL
        self.wanted_probe: Probe | None = None
        self.probe: Probe | None = None
        """The probe that is running."""
        self._owed_tickets: set[int] = set()
        self._fleet_end_s = math.inf

    def __str__(self) -> str:
        return f"{self.spec.model_id} on {self._limits.device.id}"

    @property
    def activation_bytes(self) -> int:
        """The half of `working_bytes` that one step's activations may take."""
        return self.working_bytes // 2

    @property
    def serving(self) -> bool:
        """Whether the model is loaded, and the pool can take steps."""
        return self.process.phase is Phase.READY and self.step_size is not None

    @property
    def computing(self) -> bool:
        """Whether a step or a probe is running."""
        return bool(self.steps.in_flight or self.probe)

    @property
    def wants_a_turn(self) -> bool:
        """Whether the pool has something to run: queued work, or a calibration."""
        return (
            self.wanted_probe is Probe.CALIBRATION or self.queue.backlog.best_priority is not None
        )

    @property
    def wants_second_step(self) -> bool:
        """Whether to send a step ahead. A draining pool is sent none, or it would never be idle."""
        active = self.state is State.ACTIVE and not self.wanted_probe
        return (
            active and self.step_size is not None and self.steps.wants_second_step(self.step_size)
        )

    def step_left_s(self, now_s: float) -> float:
        """Predict how much longer the running step takes."""
        if not self.steps.in_flight:
            return 0
        return max(0.0, self.process.began_s + self.process.expected_s - now_s)

    def busy_for_s(self, now_s: float) -> float:
        """Predict how much longer all the steps in flight take."""
        later_steps = itertools.islice(self.steps.in_flight, 1, None)
        later_work = sum([step.work for step in later_steps])
        return self.step_left_s(now_s) + (
            later_work * self.step_size.token_s if self.step_size else 0
        )

    def is_stale(self, now_s: float) -> bool:
        """Return whether its measurements are too old to justify refusing a call."""
        at_s = self.process.began_s if self.steps.in_flight else now_s
        return (
            self.step_size is not None
            and self.step_size.calibrated
            and self.step_size.is_stale(at_s)
        )

    def pin(self) -> None:
        """Mark it as placed by LOAD MODEL, so that it is never evicted."""
        self.pinned = True

    def set_memory(self, working_bytes: int, limit_bytes: int) -> None:
        """Set the memory for its steps, and the limit on all that its process may hold."""
        self.working_bytes = working_bytes
        self.process.set_memory_limit(limit_bytes)

    def set_fleet_end(self, when_s: float) -> None:
        """Set when the model's pools should finish a fleet together. No step is sized past that."""
        self._fleet_end_s = when_s

    def request_probe(self, probe: Probe) -> None:
        """Run this probe at the next turn. A calibration that is waiting takes precedence."""
        if self.wanted_probe is not Probe.CALIBRATION:
            self.wanted_probe = probe

    def drain(self, owed_tickets: Iterable[int]) -> None:
        """Stop the pool once the tickets with these ids are closed."""
        self.state = State.DRAINING
        self._owed_tickets = set(owed_tickets)

    def stop(self, now_s: float) -> None:
        """Stop at once. Whatever it was running starts again elsewhere."""
        self.state = State.STOPPED
        self.end_process(math.inf, now_s)

    def end_process(self, restart_s: float, now_s: float, recalibrate: bool = False) -> None:
        """Kill the process and queue its jobs again. A new one may start at `restart_s`."""
        self.process.kill(restart_s)
        if recalibrate:
            self.step_size = None
        self.probe = None
        self.wanted_probe = None
        self.steps.start_over(now_s)

    def is_drained(self) -> bool:
        """Return whether the pool is draining, and has finished all that it owes."""
        if self.state is not State.DRAINING or self.computing:
            return False
        return self._owed_tickets.isdisjoint(self.queue.tickets)

    def handle_loaded(self, memory_bytes: int, calibrate: bool, now_s: float) -> None:
        """Handle the report that the model is loaded."""
        self.process.record_loaded(memory_bytes, now_s)
        self.loaded_bytes = memory_bytes
        self.last_used_s = now_s
        if not self.step_size and calibrate:
            self.wanted_probe = Probe.CALIBRATION
        elif not self.step_size:
            self.step_size = StepSize(
                self._settings, self.queue.intake.facts, timings=(), token_bytes=1, now_s=now_s
            )

    def handle_probed(self, report: messages.Calibrated, now_s: float) -> None:
        """Handle the result of a probe."""
        if self.probe is Probe.CALIBRATION:
            facts = self.queue.intake.facts
            self.wanted_probe = None
            self.step_size = StepSize(
                self._settings, facts, report.timings, report.token_bytes, now_s
            )
            # This sets the step size on which `token_s` is based until the first step.
            self.step_size.choose(Pressure.NONE, self.activation_bytes)
        self.probe = None
        self.process.stop_timer()

    def take_turn(self, pressure: Pressure, threads: int, now_s: float) -> Wait | None:
        """Send the probe that is due, or else the next step if the scheduler gives one.

        Return the scheduler's `Wait`, if it prefers to wait.
        """
        try:
            if self.wanted_probe:
                self._send_probe(threads, now_s)
                return None
            return self._send_step(pressure, threads, now_s)
        except Exception as error:
            self._on_report(error)
            return None

    def handle_stepped(self, report: messages.Stepped | messages.Interrupted, now_s: float) -> None:
        """Handle the end of the oldest step in flight."""
        assert self.step_size
        if isinstance(report, messages.Stepped):
            self.steps.receive(report, self.id, self.step_size, now_s)
            self.process.record_stepped(report.memory_bytes)
            self.used_s += report.seconds
        else:
            self.steps.handle_interrupted(now_s)
            self.process.stop_timer()
        self.last_used_s = now_s
        if self.steps.in_flight:
            self._start_step_timer(self.step_size, now_s)

    def _send_step(self, pressure: Pressure, threads: int, now_s: float) -> Wait | None:
        size = self.step_size
        assert size
        # `estimates.common_end_s` used this `token_s`, so read it before `choose` changes it.
        time_left_s = self._fleet_end_s - now_s - self.busy_for_s(now_s)
        fleet_share = time_left_s / size.token_s
        full_work = size.choose(pressure, self.activation_bytes)
        max_work = full_work
        if fleet_share < math.inf:
            min_share = _MIN_SHARE_IN_OVERHEADS * size.cost.overhead_work
            max_work = min(full_work, math.ceil(max(fleet_share, min_share, 1)))
        free_bytes = self.working_bytes // 2 - self.steps.held_bytes
        capacity = Capacity(
            self.id, self._limits.max_batch_size, max_work, free_bytes, size.cost.overhead_s
        )
        decision = self.steps.send(capacity, full_work, threads, now_s)
        if not isinstance(decision, Plan):
            return decision
        self.last_priority = decision.jobs[0].priority
        if len(self.steps.in_flight) == 1:
            self._start_step_timer(size, now_s)
        return None

    def _start_step_timer(self, size: StepSize, now_s: float) -> None:
        expected_s = size.cost.seconds(self.steps.in_flight[0].work)
        # Only our own executors are predictable enough to give up on before the request times out.
        gives_up_early = self._limits.device.remote_location and self.queue.intake.is_packed
        min_timeout_s = _REMOTE_STEP_TIMEOUT_S if gives_up_early else self._settings.timeout_s
        self.process.start_timer(
            expected_s, max(min_timeout_s, _STUCK_AFTER_STEPS * expected_s), now_s
        )

    def _send_probe(self, threads: int, now_s: float) -> None:
        self.probe = self.wanted_probe
        self.wanted_probe = None
        longest_s = self._settings.deadline_s if self.probe is Probe.CALIBRATION else 0
        timeout_s = max(self._settings.timeout_s, _CALIBRATION_TIMEOUT_S)
        self.process.start_timer(messages.CALIBRATION_S, timeout_s, now_s)
        self.process.send(messages.Calibrate(threads, longest_s, self.activation_bytes))
