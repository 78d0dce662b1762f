"""Whatever happens, in whatever order: one reply per request, in time, and nothing left over.

A reply must also be deserved. A healthy request is answered unless something happened that the
manual gives as a reason, and once the faults have ended every model answers again.
"""

import contextlib
import logging
import math
import re
from dataclasses import dataclass

import numpy as np
import pytest
from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from iotdb.ainode.core.inference.api import InferenceError
from iotdb.ainode.core.inference.engine.turns import Turns
from iotdb.ainode.core.inference.families.classic import ClassicFacts
from support.rig import FAILS, HANGS, KILLS, Caller, Rig, StubFacts, spec
from support.settings import GIB, MIB, machine

TIMEOUT_S, PLACES = 20, 12
SPECS = {
    "a": spec("a", 400 * MIB, StubFacts(layers=4, cache_bytes=20 * MIB)),
    "b": spec("b", 400 * MIB),
    "c": spec("c", 400 * MIB),
    "arima": spec("arima", 0, ClassicFacts()),
}
MODELS = st.sampled_from(list(SPECS))
DEVICES = st.lists(st.sampled_from(["cpu", "0"]), min_size=1, unique=True)
TERMS = {
    "horizon": st.sampled_from([1, 200, 960]),
    "priority": st.sampled_from(["high", "normal", "low"]),
    "timeout_ms": st.sampled_from([30, 600, 60_000, 60_000]),
}
in_a_storm = precondition(lambda self: self.stormy)


@dataclass
class Sent:
    caller: Caller
    model: str
    horizon: int
    unhealthy: set
    """The indices of the series that should fail."""
    hasty: bool
    crowded: bool
    cancelled: bool = False


class Node(RuleBasedStateMachine):
    rig = None

    @initialize(
        scheduler=st.sampled_from(["dynamic", "fifo"]),
        load_s=st.sampled_from([0, 0.5]),
        link_s=st.sampled_from([0, 0.005]),
        stormy=st.booleans(),
    )
    def start(self, scheduler, load_s, link_s, stormy):
        keys = {"max_queue_size": PLACES, "max_batch_size": 8, "scheduler": scheduler}
        keys["request_timeout_in_ms"] = TIMEOUT_S * 1000
        resources = machine(4 * GIB, gpus=[GIB])
        self.rig = Rig(0.005, 0.0001, resources, **keys)
        self.rig.load_s, self.rig.link_s, self.stormy = load_s, link_s, stormy
        self.sent, self.dropped, self.loads = [], set(), False

    def send(self, model, series, marks, **request):
        earlier = [each for each in self.sent if each.model == model and not each.caller.replies]
        caller = self.rig.send_fleet(series, marks=marks, model=SPECS[model], **request)
        unhealthy = set(marks) if request["points"] else set(range(series))
        hasty, crowded = request["timeout_ms"] < 1000, len(earlier) >= PLACES - 1
        self.sent.append(Sent(caller, model, request["horizon"], unhealthy, hasty, crowded))

    @rule(
        model=MODELS,
        count=st.integers(1, 6),
        series=st.sampled_from([1, 1, 2, 7]),
        points=st.sampled_from([0, 16, 16, 320]),
        marks=st.sampled_from([{}, {}, {0: FAILS}]),
        **TERMS,
    )
    def arrive(self, count, **request):
        for _ in range(count):
            self.send(**request)

    @in_a_storm
    @rule(
        model=MODELS,
        series=st.sampled_from([1, 7]),
        points=st.sampled_from([16, 160_000]),
        marks=st.sampled_from([{}, {0: KILLS}, {0: HANGS}]),
        **TERMS,
    )
    def arrive_with_trouble(self, **request):
        self.send(**request)

    @rule(seconds=st.sampled_from([0, 0.01, 0.03, 0.6, 3, 12]))
    def wait(self, seconds):
        self.rig.run(seconds)

    @rule(choice=st.integers(0, 100))
    def cancel(self, choice):
        if pending := [each for each in self.sent if not each.caller.replies]:
            each = pending[choice % len(pending)]
            each.cancelled = True
            each.caller.cancel()

    @in_a_storm
    @rule(choice=st.integers(0, 100), sticks=st.booleans())
    def break_a_pool(self, choice, sticks):
        if self.rig.alive:
            pool = self.rig.alive[choice % len(self.rig.alive)]
            setattr(pool, "broken", True) if sticks else pool.kill()

    @rule(model=MODELS, devices=DEVICES)
    def load(self, model, devices):
        self.loads = True
        with contextlib.suppress(InferenceError):
            self.rig.engine.load(SPECS[model], devices)

    @rule(model=MODELS, devices=DEVICES)
    def unload(self, model, devices):
        self.rig.engine.unload(model, devices)

    @rule(model=MODELS)
    def drop(self, model):
        self.dropped.add(model)
        self.rig.engine.drop(model)

    @rule(failure=st.sampled_from([None, None, "bad weights"]), falls_back=st.sampled_from([0, 2]))
    def change_how_loading_goes(self, failure, falls_back):
        self.rig.load_failure, self.rig.falls_back = self.stormy and failure, falls_back

    @invariant()
    def pools_stay_within_the_budget(self):
        for device, room in ("cpu", 2), ("0", 1):
            pools = [
                p for p in self.rig.alive if p.load.device == device and p.load.spec.weight_bytes
            ]
            assert len(pools) <= room

    def assert_deserved(self, each):
        caller = each.caller
        errors = {0: caller.result} if isinstance(caller.result, Exception) else caller.failures
        reasons = {
            "Timed out": each.hasty or self.stormy,
            "Overloaded": each.crowded or self.stormy,
            "was dropped": each.model in self.dropped,
            "is left beside": self.loads,
            "failed twice|cannot be loaded|too large": self.stormy,
        }
        for index, error in errors.items():
            excused = any(true and re.search(text, str(error)) for text, true in reasons.items())
            assert excused or index in each.unhealthy, f"a healthy request got: {error}"
        if isinstance(caller.result, np.ndarray):
            assert each.unhealthy <= set(errors)
            expected = caller.mark.reshape(-1, each.horizon).copy()
            expected[list(errors)] = np.nan
            np.testing.assert_array_equal(caller.result, expected.reshape(1, -1))

    def assert_it_recovers(self):
        rig = self.rig
        rig.load_failure = None
        for pool in rig.alive:
            pool.broken = False
        for model in SPECS:
            rig.engine.unload(model, ["cpu", "0"])
        rig.run(100)
        for model in SPECS.values():
            caller = rig.send(model=model)
            assert rig.run(2) and caller.answered, f"a healthy request got: {caller.replies}"

    def teardown(self):
        if not (rig := self.rig):
            return
        rig.run(TIMEOUT_S + 0.001)
        for each in self.sent:
            # A reply that was already on its way is still given.
            assert len(each.caller.replies) == 1 or (each.cancelled and not each.caller.replies)
            if each.caller.replies:
                assert each.caller.replied_s <= each.caller.sent_s + TIMEOUT_S
                self.assert_deserved(each)
        assert rig.outcomes() == len(rig.callers)
        # A step cannot be recalled, and one that began at the last moment may hang as long again.
        rig.run(TIMEOUT_S + 2).assert_at_rest()
        self.assert_it_recovers()
        closed = []
        rig.engine.close(lambda: closed.append(True))
        assert not rig.run(1).alive
        assert closed
        assert not any(model.devices for model in rig.engine.levels())


@pytest.fixture(autouse=True)
def _quiet(caplog):
    caplog.set_level(logging.CRITICAL)


def test_one_reply():
    # Shrinking a failure would outlast the test's timeout and hide it.
    many = settings(max_examples=400, stateful_step_count=50, phases=[Phase.generate])
    run_state_machine_as_test(Node, settings=many)


def test_the_property_fails_when_nothing_is_dispatched(monkeypatch):
    monkeypatch.setattr(Turns, "dispatch", lambda *_: math.inf)
    once = settings(max_examples=10, phases=[Phase.generate], report_multiple_bugs=False)
    with pytest.raises(AssertionError, match="a healthy request got"):
        run_state_machine_as_test(Node, settings=once)
