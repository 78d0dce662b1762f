"""The real engine on a fake clock, with pools that are only bookkeeping."""

import itertools
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from iotdb.ainode.core.inference.api import InferenceError
from iotdb.ainode.core.inference.api.events import BatchRan, RequestEnded
from iotdb.ainode.core.inference.batching.models.packable import PackableFacts
from iotdb.ainode.core.inference.batching.registry import find_batcher
from iotdb.ainode.core.inference.engine import messages
from iotdb.ainode.core.inference.engine.engine import Engine
from iotdb.ainode.core.inference.engine.validation import Call

from .clock import FakeClock
from .settings import GIB, MIB, settings_with

FAILS, KILLS, HANGS = -1.0, -2.0, -3.0
"""Marks that make a fake pool fail the request, die, or never answer."""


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
    return messages.ModelSpec(model_id, Path(model_id), (facts or StubFacts(),), weight_bytes)


@dataclass
class Caller:
    mark: float
    sent_s: float
    replies: list = field(default_factory=list)
    replied_s: float | None = None
    ticket: object = None

    @property
    def result(self):
        (result,) = self.replies
        return result

    @property
    def answered(self):
        """With its own rows, and once."""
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


@dataclass(frozen=True)
class Ran:
    at_s: float
    pool: "FakePool"
    requests: tuple
    threads: int

    @property
    def rows(self):
        return [request.targets for request in self.requests]

    @property
    def marks(self):
        return [request.series[0, 0] for request in self.requests]


class FakePool:
    def __init__(self, rig, on_report, on_exit):
        self.rig, self._on_report, self._on_exit = rig, on_report, on_exit
        self.alive, self.started_s = True, rig.clock.now
        self.slowness = 1.0
        self.states = {}

    def send(self, command):
        rig = self.rig
        match command:
            case messages.Load():
                self.load = command
                choice = min(rig.falls_back, len(command.strategies) - 1)
                self.strategy = command.strategies[choice]
                failure = rig.load_failure and messages.LoadFailed(rig.load_failure)
                self._later(rig.load_s, failure or messages.Loaded(choice, 100 * MIB))
            case messages.Calibrate():
                timings = tuple((work, rig.step_s(work)) for work in (1, 1000))
                self._later(0, messages.Calibrated(timings, self.strategy.facts.token_bytes))
            case messages.Release():
                self.states.pop(command.request_id, None)
            case messages.Step():
                self._step(command)

    def kill(self):
        if self.alive:
            self.alive = False
            self.rig.clock.call_soon(self._on_exit, "signal 9")

    def _step(self, command):
        rig, (name, facts) = self.rig, self.strategy
        rig.steps.append(ran := Ran(rig.clock.now, self, command.requests, command.threads))
        if KILLS in ran.marks:
            self.kill()
        if KILLS in ran.marks or HANGS in ran.marks:
            return
        work, outcomes = 0, []
        for request in command.requests:
            before = self.states.pop(request.id, None) or find_batcher(name).footprint(
                facts, request
            )
            done = before.work if before.slices == 1 else min(before.work, command.max_work)
            work += done
            left = tuple(filter(None, (before.work - done, *before.passes[1:])))
            if request.series[0, 0] == FAILS:
                outcomes.append(messages.Failure("marked to fail"))
            elif left:
                key = None if done < before.work else before.key
                outcomes.append(
                    self.states.setdefault(request.id, replace(before, passes=left, key=key))
                )
            else:
                outcomes.append(np.full((request.targets, request.horizon), request.series[0, 0]))
        exhausted = work > rig.out_of_memory_above
        report = messages.Stepped(tuple(outcomes), int(exhausted), exhausted, 100 * MIB)
        self._later(self.slowness * rig.step_s(work), report)

    def _later(self, seconds, report):
        clock = self.rig.clock
        clock.call_at(clock.now + seconds, lambda: self.alive and self._on_report(report))


class Rig:
    def __init__(self, overhead_s=0.02, token_s=0.001, resources=None, free_bytes=64 * GIB, **keys):
        self.clock, self.settings = FakeClock(), settings_with(resources, **keys)
        self.overhead_s, self.token_s = overhead_s, token_s
        self.load_s, self.load_failure, self.falls_back = 0.0, None, 0
        self.out_of_memory_above = float("inf")
        self.pools, self.steps, self.events, self.callers = [], [], [], []
        self.model = spec()
        self._marks = itertools.count(1)
        self.engine = Engine(
            self.settings, self.clock, self._launch, self.events.append, lambda _: free_bytes
        )

    def step_s(self, work):
        return self.overhead_s + self.token_s * work

    def loaded(self, model=None, devices=("cpu",)):
        self.engine.load(model or self.model, list(devices))
        self.clock.advance(self.load_s)
        return self

    def send(self, rows=1, points=16, horizon=1, mark=None, model=None, then=None, **options):
        model = model or self.model
        caller = Caller(mark or float(next(self._marks)), self.clock.now)

        def reply(result):
            caller.replies.append(result)
            caller.replied_s = self.clock.now
            if then:
                self.clock.call_at(self.clock.now + 0.0005, then)

        texts = {name: str(value) for name, value in options.items()}
        call = Call(model.model_id, np.full((rows, points), caller.mark), horizon, texts)
        caller.ticket = self.engine.submit(model, call, reply)
        self.callers.append(caller)
        return caller

    def closed_loop(self, clients, until_s, **request):
        def again():
            if self.clock.now < until_s:
                self.send(then=again, **request)

        for _ in range(clients):
            again()

    def run(self, seconds=0.0):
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

    def outcomes(self, outcome):
        return sum(isinstance(e, RequestEnded) and e.outcome == outcome for e in self.events)

    def started_s(self, caller):
        return next(step.at_s for step in self.steps if caller.mark in step.marks)

    def assert_at_rest(self):
        for model in self.engine.levels():
            assert model.queue_depth == 0
            assert all(device.running_requests == 0 for device in model.devices)
        assert not any(pool.states for pool in self.alive)

    def _launch(self, on_report, on_exit):
        self.pools.append(FakePool(self, on_report, on_exit))
        return self.pools[-1]
