from __future__ import annotations

import itertools
import logging
import math
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, replace
from enum import Enum, auto

from ..api import Capacity, Footprint, Priority, Trigger, Wait
from ..api.errors import describe
from ..api.events import BatchRan, Listener, PoolStarted
from ..api.plan import padding_tokens
from ..api.units import size_text
from ..batching.registry import Strategy
from ..tuning import keys
from ..tuning.settings import Settings
from ..worker import messages
from .backlog import Speed
from .flight import Flight
from .model_queue import ModelQueue
from .pace import Pace, Pressure
from .ports import Clock, Link, StartPool
from .ticket import Part

_log = logging.getLogger(__name__)
_ids = itertools.count(1)

_LOAD_PATIENCE_S = 600
_CALIBRATION_PATIENCE_S = 60
_STUCK_AFTER_STEPS = 5
# Longer than a machine's lease, so that a request is not blamed for a lost machine.
_REMOTE_PATIENCE_S = 8
_FIRST_BACK_OFF_S, _LONGEST_BACK_OFF_S = 0.5, 30
_DEATHS_WHILE_LOADING = 3
# A second step in flight pays once the node's turn-round idles the device for this share of a step.
_IDLE_SHARE = 0.03
_ROUND_STEPS = 4
# Under light load nothing is gained, and what is sent ahead can no longer batch or move elsewhere.
_LEAST_SERIES_TO_SEND_AHEAD = 8
# In overheads. A smaller share of a fleet would end little sooner, and cost more.
_LEAST_SHARE = 4


@dataclass(frozen=True)
class Surroundings:
    """What the engine lends to every device and pool."""

    settings: Settings
    clock: Clock
    launch: StartPool
    notify: Listener
    changed: Callable[[], None]
    remote: bool = False


class State(Enum):
    WAITING = auto()
    """For room on its device."""
    BACKING_OFF = auto()
    LOADING = auto()
    READY = auto()
    STOPPED = auto()


class Pool:
    """One model on one device: its process, its pace and its steps in flight.

    It outlives the processes that serve it. Its device says when it may start and when it may step.
    """

    def __init__(
        self,
        queue: ModelQueue,
        device: str,
        reserved_bytes: int,
        probed: bool,
        around: Surroundings,
    ) -> None:
        self.id, self.queue, self.device = next(_ids), queue, device
        self.reserved_bytes = reserved_bytes
        self.state = State.WAITING
        self.pace: Pace | None = None
        self.working_bytes = self.memory_bytes = self.max_rows = 0
        self.loaded_bytes = 0
        """What it held once it had loaded."""
        self.owed: set[int] | None = None
        """Set when it is to retire: the tickets that it answers first."""
        self.wants_calibration = probed
        self.just_loaded = self.just_calibrated = False
        self.used_s = 0.0
        """Device time, for fair turns."""
        self.last_used_s = self.stepped_s = self.began_s = self.expected_s = -math.inf
        self.last_priority = Priority.NORMAL
        self.token_s = 0.0
        """In a full step."""
        self.flights: deque[Flight] = deque()
        self._probed, self._around = probed, around
        self._link: Link | None = None
        self._offered: tuple[Strategy, ...] = ()
        self._arithmetic, self._accelerate = "", True
        self._held: dict[int, Part] = {}
        """The parts whose state it keeps between their steps."""
        self._calibrating = self._checking = False
        self._sound_after = 0
        """The deaths among its model's pools that its process has shown it survived."""
        self._due_s = math.inf
        """When the back-off ends, or the process counts as stuck."""
        self._deaths_in_a_row = 0
        self._turn_round_s = 0.0

    def __str__(self) -> str:
        return f"{self.queue.name} on {self.device}"

    @property
    def serving(self) -> bool:
        return self.state is State.READY and self.pace is not None

    @property
    def computing(self) -> bool:
        return self._calibrating or bool(self.flights)

    @property
    def staying(self) -> bool:
        return self.owed is None and self.state is not State.STOPPED

    @property
    def gone(self) -> bool:
        return self.state is State.STOPPED and self._link is None

    def parts(self) -> list[Part]:
        """Those that it runs or holds state for. Safe from any thread."""
        flying = [part for flight in list(self.flights) for part in flight.parts]
        return [part for part in {*list(self._held.values()), *flying} if part.live]

    def start(self, threads: int) -> None:
        queue, around = self.queue, self._around
        self.state = State.LOADING
        try:
            self._link = around.launch(self._heard, self._exited)
        except OSError as error:
            self._give_up(describe(error))
            return
        # A strategy that has passed on this device is not checked again after a crash.
        checked = self.device in queue.checked_on
        self._offered = queue.strategies[:1] if checked else queue.strategies
        how = threads, around.settings[keys.PRECISION], self._accelerate
        self._link.send(messages.Load(queue.spec, self.device, self._offered, *how))
        self._due_s = around.clock.time() + _LOAD_PATIENCE_S
        around.notify(PoolStarted(queue.name, self.device, restart=False))

    def stop(self) -> None:
        """At once. Whatever it was running starts again elsewhere."""
        if self.state is not State.STOPPED:
            self._end_process(State.STOPPED)

    def tend(self, now_s: float) -> float:
        """Do what is due, and return when something next is."""
        if self.state is State.READY and self._offered[0] != self.queue.strategy:
            # Another of its model's pools has fallen back, and they share one queue.
            self._start_afresh()
        if now_s >= self._due_s and self.state in (State.LOADING, State.READY):
            self._died("was stuck")
        if self.state is State.BACKING_OFF and now_s >= self._due_s and self._link is None:
            self.start(1)
        if self._held and (dropped := [n for n, part in self._held.items() if not part.live]):
            self._release(dropped)
        if self.owed is not None and not self.computing:
            self.owed &= self.queue.tickets.keys()
            if not self.owed:
                self.stop()
        return self.next_due_s(now_s)

    def next_due_s(self, now_s: float) -> float:
        return self._due_s if self._due_s > now_s else math.inf

    def calibrate(self, threads: int, now_s: float) -> None:
        self._probe(self._around.settings.deadline_s, threads, now_s)

    def step(self, pressure: Pressure, threads: int, now_s: float) -> Wait | None:
        """Send the next step, if the scheduler gives one."""
        assert self._link and self.pace
        if self._sound_after < self.queue.deaths and self.pace.calibrated:
            # What ended another pool may have spoilt this one, and its requests would be blamed.
            if not self.flights:
                self._checking = True
                self._probe(0, threads, now_s)
            return None
        capacity = self.capacity(pressure)
        share = (self.queue.common_end_s - now_s - self.busy_for_s(now_s)) / self.token_s
        share = max(share, _LEAST_SHARE * self.pace.cost.overhead_work, 1)
        shared = share < capacity.max_work
        offered = replace(capacity, max_work=math.ceil(share)) if shared else capacity
        decision = self.queue.plan(offered, now_s)
        if not isinstance(decision, tuple):
            return decision
        at_cap = decision[0].trigger is Trigger.FULL and not shared
        flight = Flight(*decision, self.queue.best_priority is not None, not self.flights, at_cap)
        self._link.send(flight.command(self._held, capacity.max_work, threads))
        for part in flight.parts if self._held else ():
            self._held.pop(part.id, None)
        self.flights.append(flight)
        self.last_priority = flight.plan.jobs[0].priority
        if len(self.flights) == 1:
            self._begin_step(now_s)
        return None

    def busy_for_s(self, now_s: float) -> float:
        if not self.flights:
            return 0.0
        ahead = sum([flight.work for flight in self.flights]) - self.flights[0].work
        return max(0.0, self.began_s + self.expected_s - now_s) + ahead * self.token_s

    def wants_second_step(self) -> bool:
        """Whether the device would otherwise idle, and enough is queued not to thin the batches."""
        if len(self.flights) != 1 or self.wants_calibration:
            return False
        assert self.pace
        (flight,), cost = self.flights, self.pace.cost
        if flight.series < _LEAST_SERIES_TO_SEND_AHEAD:
            return False
        queued = self.queue.work_ahead(high=False, bulk=True)
        if flight.plan.trigger is Trigger.FULL and queued >= flight.work:
            return self._turn_round_s > _IDLE_SHARE * self.expected_s
        # A step that is not full might have been shared, so it must also repay its overhead.
        return self._turn_round_s > cost.overhead_s and queued >= flight.work / 2

    def capacity(self, pressure: Pressure) -> Capacity:
        assert self.pace
        half, cost = self.working_bytes // 2, self.pace.cost
        work = self.pace.max_work(pressure, half)
        self.token_s = cost.seconds(work) / work
        held = [each.footprint.held_bytes for each in self._held.values()]
        free_bytes = half - sum(held) - sum([flight.held_bytes for flight in self.flights])
        return Capacity(self.id, self.max_rows, work, free_bytes, cost.overhead_s)

    def _probe(self, longest_step_s: float, threads: int, now_s: float) -> None:
        assert self._link
        self._calibrating, self._sound_after = True, self.queue.deaths
        patience_s = max(self._around.settings.timeout_s, _CALIBRATION_PATIENCE_S)
        self._begin(messages.CALIBRATION_S, patience_s, now_s)
        self._link.send(messages.Calibrate(threads, longest_step_s, self.working_bytes // 2))

    def _begin_step(self, now_s: float) -> None:
        assert self.pace
        expected_s = self.pace.cost.seconds(self.flights[0].work)
        # Only packed steps are predicted well enough to be given up before their callers do.
        brief = self._around.remote and self.queue.strategy.batcher == "packed"
        least_s = _REMOTE_PATIENCE_S if brief else self._around.settings.timeout_s
        self._begin(expected_s, max(least_s, _STUCK_AFTER_STEPS * expected_s), now_s)

    def _begin(self, expected_s: float, patience_s: float, now_s: float) -> None:
        self.began_s, self.expected_s = now_s, expected_s
        self._due_s = now_s + patience_s

    def _heard(self, report: messages.Report) -> None:
        now_s = self._around.clock.time()
        match report:
            case messages.Stepped():
                self._stepped(report, now_s)
            case messages.Logged():
                _log.log(report.level, "%s", report.text)
                return
            case messages.Loaded():
                self._loaded(report, now_s)
            case messages.Calibrated() if self._checking:
                self._checked(report)
            case messages.Calibrated():
                self._calibrated(report, now_s)
            case messages.LoadFailed():
                self._give_up(report.reason)
            case messages.Broken():
                self._died(f"fails on any input ({report.reason})")
        self._around.changed()

    def _loaded(self, report: messages.Loaded, now_s: float) -> None:
        queue, chosen = self.queue, self._offered[report.strategy]
        if chosen not in queue.strategies:
            self._start_afresh()
            return
        if self._around.remote and queue.would_lose(chosen, report.extras, self.device):
            self._give_up("it failed a self-check there that it passes on other devices")
            return
        queue.adopt(chosen, report.extras)
        queue.checked_on.add(self.device)
        self.state, self._offered, self._due_s = State.READY, (chosen,), math.inf
        self.memory_bytes, self.last_used_s = report.memory_bytes, now_s
        self._arithmetic, self._sound_after = report.arithmetic, queue.deaths
        self.loaded_bytes, self.just_loaded = report.memory_bytes, True
        if not (self._probed or self.pace):
            self.pace = Pace(self._around.settings, chosen.facts, (), 1, now_s)

    def _checked(self, report: messages.Calibrated) -> None:
        self._calibrating = self._checking = False
        self._due_s = math.inf
        if not report.timings:
            self._died("fails on input that it has answered before")

    def _calibrated(self, report: messages.Calibrated, now_s: float) -> None:
        first, (batcher, facts) = self.pace is None, self.queue.strategy
        self.pace = Pace(self._around.settings, facts, report.timings, report.token_bytes, now_s)
        self._calibrating = self.wants_calibration = False
        self._due_s, self.just_calibrated = math.inf, True
        self.queue.backlog.forget_speed()
        work = self.capacity(Pressure.NONE).max_work
        if first:
            strategy = ", ".join(filter(None, (batcher, self._arithmetic)))
            _log.info(
                "Pool ready: %s, strategy %s, %s; cap %d tokens (%d points, %.0f ms) or %d series",
                *(self, strategy, size_text(self.memory_bytes), work, work * facts.patch_points),
                *(1000 * self.pace.cost.seconds(work), self.max_rows),
            )

    def _stepped(self, report: messages.Stepped, now_s: float) -> None:
        flight = self.flights.popleft()
        self._learn(flight, report, now_s)
        self.used_s += report.seconds
        self.stepped_s = self.last_used_s = now_s
        self.memory_bytes, self._deaths_in_a_row, self._due_s = report.memory_bytes, 0, math.inf
        if self.flights:
            self._begin_step(now_s)
        for part, outcome in zip(flight.parts, report.outcomes, strict=True):
            if isinstance(outcome, Footprint):
                self._held[part.id] = part
        outcomes = zip(flight.parts, report.unpack(), strict=True)
        self.queue.settle(flight.plan, outcomes, self.device, report.seconds, now_s)

    def _learn(self, flight: Flight, report: messages.Stepped, now_s: float) -> None:
        assert self.pace
        plan, done, taken_s = flight.plan, flight.work_done(report), now_s - self.began_s
        useful, padded = sum(done), padding_tokens([job.footprint for job in plan.jobs])
        series = flight.series
        if report.out_of_memory and series > 1:
            cap = self.pace.ran_out_of_memory(useful + padded)
            _log.warning("%s ran out of memory; its cap is now %d tokens", self, cap)
        elif not report.splits and not isinstance(report.outcomes[0], messages.Failure):
            self.pace.observe(useful + padded, report.seconds, flight.at_cap, now_s)
            if flight.found_it_idle:
                self._turn_round_s += (taken_s - report.seconds - self._turn_round_s) / _ROUND_STEPS
            if flight.backlogged:
                high = [
                    w for w, j in zip(done, plan.jobs, strict=True) if j.priority is Priority.HIGH
                ]
                taken_s = max(taken_s, report.seconds)
                overhead_s = taken_s - max(0.0, report.seconds - self.pace.cost.overhead_s)
                speed = Speed(taken_s / useful, overhead_s / useful, series / useful)
                self.queue.backlog.observe(useful, high, speed, now_s)
        model = flight.parts[0].ticket.call.model_id
        self._around.notify(
            BatchRan(
                model,
                self.device,
                plan.trigger,
                series,
                useful,
                padded,
                report.seconds,
                report.splits,
            )
        )

    def _release(self, ids: list[int]) -> None:
        assert self._link
        for part_id in ids:
            del self._held[part_id]
        self._link.send(messages.Release(ids))

    def _exited(self, how: str) -> None:
        self._link, self.memory_bytes = None, 0
        if self.state in (State.LOADING, State.READY):
            self._died(f"ended with {how}")
        self._around.changed()

    def _died(self, cause: str) -> None:
        now_s, was_serving = self._around.clock.time(), self.serving
        self._deaths_in_a_row += 1
        if not was_serving and self._deaths_in_a_row >= _DEATHS_WHILE_LOADING:
            self._give_up(f"its process {cause}")
            return
        if self.state is State.LOADING and self._accelerate and self._probed:
            self._accelerate = False
            _log.warning(
                "%s runs without accelerations from now on, in case one was to blame", self
            )
        if self.flights:
            self.queue.blame(self.flights[0].parts, cause)
        self._end_process(State.BACKING_OFF)
        repeats = min(self._deaths_in_a_row, 16) - 2
        delay_s = 0 if repeats < 0 else min(_FIRST_BACK_OFF_S * 2**repeats, _LONGEST_BACK_OFF_S)
        self._due_s = now_s + delay_s
        _log.warning("The pool of %s %s; it restarts in %g s", self, cause, delay_s)
        self._around.notify(PoolStarted(self.queue.name, self.device, restart=True))

    def _start_afresh(self) -> None:
        self._end_process(State.BACKING_OFF)
        self.pace, self.wants_calibration, self._due_s = None, self._probed, -math.inf

    def _give_up(self, reason: str) -> None:
        message = f"Model {self.queue.name} cannot be loaded on {self.device}: {reason}"
        _log.error("%s", message)
        self.queue.unusable[self.device] = self._around.clock.time(), message
        self.stop()

    def _end_process(self, state: State) -> None:
        parts, flights = self.parts(), list(self.flights)
        self.state, self._due_s = state, math.inf
        self._calibrating = self._checking = False
        self.flights.clear()
        self._held.clear()
        if self._link:
            self._link.kill()
        self.queue.restart(parts, [flight.plan for flight in flights], self._around.clock.time())
        self._around.changed()
