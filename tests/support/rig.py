"""Runs the real engine on a fake clock, with fake pools that compute nothing.

Every value of a test's series is one number, its mark. A fake pool answers with that number, so a
test can tell whose answer a caller got.
"""

import itertools
import math
from collections import defaultdict
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from iotdb.ainode.core.inference.api import Batch, InferenceError, Params
from iotdb.ainode.core.inference.api.call import Answer, Call
from iotdb.ainode.core.inference.api.events import BatchRan, PoolStarted, RequestsEnded
from iotdb.ainode.core.inference.api.plan import sum_footprints
from iotdb.ainode.core.inference.batching.registry import find_batcher
from iotdb.ainode.core.inference.engine.engine import Engine
from iotdb.ainode.core.inference.nn.facts import PackableFacts
from iotdb.ainode.core.inference.store.spec import ModelSpec
from iotdb.ainode.core.inference.worker import messages
from iotdb.ainode.core.inference.worker.channel import encode_message

from .clock import FakeClock
from .settings import GIB, MIB, settings_with

# These marks make a fake pool fail the request, die, never answer, or take 40 s.
FAILS = -1.0
KILLS = -2.0
HANGS = -3.0
SLOW = -4.0


@dataclass(frozen=True, kw_only=True)
class StubFacts(PackableFacts):
    """One pass over the input, and one more token for each further 96 points of horizon."""

    layers: int = 1
    width: int = 1
    heads: int = 1
    token_bytes: int = 1024
    cache_bytes: int = 0

    def passes(self, request):
        later = (request.horizon - 1) // 96
        return (request.targets * self.patches(request.points),) + (request.targets,) * later

    def merge_key(self, request):
        return ()

    def held_bytes(self, request):
        return self.cache_bytes


def spec(model_id="m", weight_bytes=100 * MIB, facts=None):
    """Return the spec of a model that has no files."""
    return ModelSpec(model_id, Path(model_id), (facts or StubFacts(),), weight_bytes)


@dataclass(eq=False)
class Caller:
    """One submitted call, and the replies that it got."""

    mark: float
    sent_s: float
    replies: list = field(default_factory=list)
    replied_s: float | None = None
    cancel: object = None
    failures: dict = field(default_factory=dict)

    @property
    def result(self):
        (result,) = self.replies
        return result

    @property
    def answered(self):
        """Whether it got exactly one reply, which holds its own mark."""
        results = self.replies
        return (
            len(results) == 1
            and isinstance(results[0], np.ndarray)
            and (results[0] == self.mark).all()
        )

    @property
    def error(self):
        assert isinstance(self.result, InferenceError), self.result
        return self.result


@dataclass
class Ran:
    """One step that a fake pool was sent."""

    at_s: float
    pool: "FakePool"
    requests: tuple
    """One for each series."""
    command: messages.Step
    seconds: float = math.inf

    @property
    def threads(self):
        return self.command.threads

    @property
    def rows(self):
        return [request.targets for request in self.requests]

    @property
    def marks(self):
        return [request.series[0, 0] for request in self.requests]


class FakePool:
    """Handles its commands one after another, as a real pool does."""

    def __init__(self, rig, on_report, on_exit):
        self.rig = rig
        self._on_report = on_report
        self._on_exit = on_exit
        self.alive = True
        self.started_s = rig.clock.now
        self.ended_s = math.inf
        self.slowness = 1.0
        self.broken = False
        self.calibrations = 0
        self.states = {}
        self._series = {}
        self.free_s = 0.0
        self._slow_report = None

    def send(self, command):
        rig = self.rig
        match command:
            case messages.Load():
                self.load = command
                self.model = command.spec.model_id
                encode_message(command)  # Raises for what could not reach a real pool.
                choice = min(rig.falls_back, len(command.strategies) - 1)
                self.strategy = command.strategies[choice]
                failure = rig.load_failure or rig.failing_devices.get(command.device)
                used = tuple(name for name in rig.accelerations if name not in command.without)
                loaded = messages.Loaded(
                    choice, rig.held_bytes, rig.takes_extras, rig.arithmetic, used
                )
                self.limit_bytes = command.memory_bytes
                self._later(rig.load_s, messages.LoadFailed(failure) if failure else loaded)
            case messages.Calibrate() if self.broken:
                self._later(0, messages.Calibrated((), self.strategy.facts.token_bytes))
            case messages.Calibrate():
                self.calibrations += 1
                timings = rig.timings or tuple((work, rig.step_s(work)) for work in (1, 1000))
                self._later(0, messages.Calibrated(timings, self.strategy.facts.token_bytes))
            case messages.Limit():
                self.limit_bytes = command.memory_bytes
            case messages.Release():
                for job in command.ids:
                    self.states.pop(job, None)
            case messages.Step():
                self._step(command)

    def interrupt(self):
        if self._slow_report and self.free_s > self.rig.clock.now:
            self._slow_report.cancel()
            self.free_s = self.rig.clock.now
            self._later(self.rig.link_s, messages.Interrupted())

    def kill(self):
        if self.alive:
            self.alive = False
            self.ended_s = self.rig.clock.now
            self.rig.clock.call_soon(self._on_exit, "signal 9")

    def _step(self, command):
        rig = self.rig
        for batch, counts in command.batches:
            encode_message(batch.params.options)
            for job, job_batch in zip(counts, batch.split([*counts.values()]), strict=True):
                assert job not in self.states, "a series was sent twice"
                self._series[job] = [
                    job_batch.request(job + index, index) for index in range(len(job_batch))
                ]
        began_s = max(rig.clock.now + rig.link_s, self.free_s)
        requests = tuple(request for job in command.ids for request in self._series[job])
        ran = Ran(began_s, self, requests, command)
        rig.steps.append(ran)
        if KILLS in ran.marks:
            rig.clock.call_at(began_s, self.kill)
        if KILLS in ran.marks or HANGS in ran.marks:
            self.free_s = math.inf
            return
        if self.broken:
            self._later(began_s - rig.clock.now, messages.Broken("marked as broken"))
            return
        works, outcomes = zip(*(self._advance(job, command) for job in command.ids), strict=True)
        exhausted = sum(works) > rig.out_of_memory_above
        seconds = rig.step_s(sum(works))
        seconds = 40 if SLOW in ran.marks else seconds * self.slowness
        self.free_s = began_s + seconds
        ran.seconds = seconds
        shapes, answers = messages.Stepped.pack(outcomes)
        state = int(exhausted), exhausted, 100 * MIB, rig.contended
        report = messages.Stepped(shapes, answers, seconds, *state)
        timer = self._later(self.free_s - rig.clock.now + rig.link_s, report)
        self._slow_report = timer if SLOW in ran.marks else None

    def _advance(self, job, command):
        """Run one step of the job. Return the work done, and the job's outcome."""
        name, facts = self.strategy
        requests = self._series[job]
        initial = sum_footprints(
            [find_batcher(name).footprint(facts, request) for request in requests]
        )
        before = self.states.pop(job, None) or initial
        done = before.work if before.slices == 1 else min(before.work, command.max_work)
        remaining = tuple(filter(None, (before.work - done, *before.passes[1:])))
        if any(request.series[0, 0] == FAILS for request in requests):
            return done, messages.Failure("marked to fail")
        if remaining:
            key = None if done < before.work else before.key
            return done, self.states.setdefault(job, replace(before, passes=remaining, key=key))
        rows = requests[0].targets * (1 + len(requests[0].quantiles))
        return done, np.hstack(
            [np.full((rows, request.horizon), request.series[0, 0]) for request in requests]
        )

    def _later(self, seconds, report):
        clock = self.rig.clock
        return clock.call_at(clock.now + seconds, lambda: self.alive and self._on_report(report))


class Rig:
    """An engine and its fake surroundings. Set the attributes to change how pools behave.

    A step takes `overhead_s`, plus `token_s` for each token. `keys` override the settings.
    """

    def __init__(self, overhead_s=0.02, token_s=0.001, resources=None, free_bytes=64 * GIB, **keys):
        self.clock = FakeClock()
        self.settings = settings_with(resources, **keys)
        self.overhead_s = overhead_s
        self.token_s = token_s
        self.load_s = 0.0
        self.load_failure = None
        self.falls_back = 0
        self.out_of_memory_above = float("inf")
        self.failing_devices = {}
        self.takes_extras = True
        self.timings = None
        self.arithmetic = ""
        self.held_bytes = 100 * MIB
        self.accelerations = ()
        self.contended = False
        self.on_reply = lambda: None
        self.link_s = 0.0
        """How long a message takes between the node and a pool."""
        self.free_bytes = defaultdict(lambda: free_bytes)
        self.pools = []
        self.steps = []
        self.events = []
        self.callers = []
        self.crashes = []
        self.model = spec()
        self._marks = itertools.count(1)
        self.engine = Engine(
            self.settings, self.clock, self._launch, self._notify, self.free_bytes.__getitem__
        )

    def step_s(self, work):
        return self.overhead_s + self.token_s * work

    def loaded(self, model=None, devices=("cpu",)):
        """Load the model, wait until it serves, and return the rig."""
        self.engine.load(model or self.model, list(devices))
        self.clock.advance(self.load_s)
        return self

    def send(self, rows=1, points=16, horizon=1, mark=None, model=None, then=None, **options):
        """Submit a call of one series. `then` is called just after its reply."""
        model = model or self.model
        mark = mark or float(next(self._marks))
        call = Call.single(model.model_id, np.full((rows, points), mark), horizon, _texts(options))
        return self.submit(call, mark, model, then)

    def send_fleet(self, count, points=16, horizon=1, marks=None, model=None, then=None, **options):
        """Submit a call of `count` series. `marks` overrides some series' marks, by index."""
        model = model or self.model
        series_marks = np.array([float(next(self._marks)) for _ in range(count)])
        for index, mark in (marks or {}).items():
            series_marks[index] = mark
        points, horizons = (np.resize(lengths, count).tolist() for lengths in (points, horizon))
        params = Params(model.model_id, options=_texts(options))
        call = Call(Batch.from_arrays(params, series_marks.repeat(points)[None], points, horizons))
        return self.submit(call, series_marks.repeat(horizons), model, then)

    def submit(self, call, mark, model, then=None):
        caller = Caller(mark, self.clock.now)

        def reply(result):
            if isinstance(result, Answer):
                caller.failures = result.failures
                lone = len(call.points) == 1
                result = result.failures.get(0, result.values) if lone else result.values
            caller.replies.append(result)
            caller.replied_s = self.clock.now
            self.on_reply()
            if then:
                self.clock.call_at(self.clock.now + 0.0005, then)

        caller.cancel = self.engine.submit(model, call, reply)
        self.callers.append(caller)
        return caller

    def closed_loop(self, clients, until_s, **request):
        """Start callers that each send again as soon as they are answered, until this time."""

        def again():
            if self.clock.now < until_s:
                self.send(then=again, **request)

        for _ in range(clients):
            again()

    def run(self, seconds=0.0):
        """Advance the clock, and return the rig."""
        self.clock.advance(seconds)
        return self

    @property
    def alive(self):
        return [pool for pool in self.pools if pool.alive]

    @property
    def batches(self):
        """(rows of each request, start time) for each step."""
        return [(step.rows, round(step.at_s, 2)) for step in self.steps]

    @property
    def batch_events(self):
        return [event for event in self.events if isinstance(event, BatchRan)]

    def outcomes(self, outcome=None):
        """Count the requests that ended with this outcome, or with any."""
        ended = (event for event in self.events if isinstance(event, RequestsEnded))
        return sum(len(event.totals_s) for event in ended if outcome in (event.outcome, None))

    def started_s(self, caller):
        return next(step.at_s for step in self.steps if caller.mark in step.marks)

    def assert_at_rest(self):
        """Assert that nothing is queued or running, and that no pool holds state."""
        for model in self.engine.gauges():
            assert model.queue_depth == 0
            assert all(device.running_requests == 0 for device in model.devices)
        assert all(pool.free_s <= self.clock.now for pool in self.alive), "a step is still running"
        assert not any(pool.states for pool in self.alive)

    def _notify(self, event):
        self.events.append(event)
        if isinstance(event, PoolStarted) and event.restart:
            self.crashes.append((event.model, event.device, self.clock.now))

    def _launch(self, on_report, on_exit):
        self.pools.append(FakePool(self, on_report, on_exit))
        return self.pools[-1]


def _texts(options):
    return {name: str(value) for name, value in options.items()}
