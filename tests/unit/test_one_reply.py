"""Whatever happens, in whatever order: one reply per request, in time, and nothing left over."""

import contextlib

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule

from iotdb.ainode.core.inference.api import InferenceError
from iotdb.ainode.core.inference.api.events import RequestEnded
from iotdb.ainode.core.inference.batching.models.classic import ClassicFacts
from support.rig import FAILS, HANGS, KILLS, Rig, StubFacts, spec
from support.settings import GIB, MIB, machine

TIMEOUT_S = 5
MODELS = st.sampled_from(
    [
        spec("a", 400 * MIB, StubFacts(layers=4, cache_bytes=20 * MIB)),
        spec("b", 400 * MIB),
        spec("c", 400 * MIB),
        spec("arima", 0, ClassicFacts()),
    ]
)
DEVICES = st.lists(st.sampled_from(["cpu", "0"]), min_size=1, unique=True)


class Node(RuleBasedStateMachine):
    rig = None

    @initialize(scheduler=st.sampled_from(["dynamic", "fifo"]), load_s=st.sampled_from([0, 0.5]))
    def start(self, scheduler, load_s):
        keys = {
            "max_queue_size": 12,
            "max_batch_size": 4,
            "request_timeout_in_ms": TIMEOUT_S * 1000,
        }
        self.rig = Rig(resources=machine(4 * GIB, gpus=[GIB]), scheduler=scheduler, **keys)
        self.rig.load_s = load_s
        self.cancelled = set()

    @rule(
        model=MODELS,
        count=st.integers(1, 6),
        points=st.sampled_from([0, 16, 320, 16_000]),
        horizon=st.sampled_from([1, 200, 960]),
        mark=st.sampled_from([None] * 6 + [FAILS, KILLS, HANGS]),
        priority=st.sampled_from(["high", "normal", "low"]),
        timeout_ms=st.sampled_from([30, 600, 60_000]),
    )
    def arrive(self, count, **request):
        for _ in range(count):
            self.rig.send(**request)

    @rule(seconds=st.sampled_from([0, 0.01, 0.03, 0.6, 3]))
    def wait(self, seconds):
        self.rig.run(seconds)

    @rule(choice=st.integers(0, 100))
    def cancel(self, choice):
        if pending := [caller for caller in self.rig.callers if not caller.replies]:
            caller = pending[choice % len(pending)]
            self.cancelled.add(id(caller))
            self.rig.engine.cancel(caller.ticket)

    @rule(choice=st.integers(0, 100))
    def kill(self, choice):
        if self.rig.alive:
            self.rig.alive[choice % len(self.rig.alive)].kill()

    @rule(model=MODELS, devices=DEVICES)
    def load(self, model, devices):
        with contextlib.suppress(InferenceError):
            self.rig.engine.load(model, devices)

    @rule(model=MODELS, devices=DEVICES)
    def unload(self, model, devices):
        self.rig.engine.unload(model.model_id, devices)

    @rule(model=MODELS)
    def drop(self, model):
        self.rig.engine.drop(model.model_id)

    @rule(failure=st.sampled_from([None, None, "bad weights"]), falls_back=st.sampled_from([0, 2]))
    def change_how_loading_goes(self, failure, falls_back):
        self.rig.load_failure, self.rig.falls_back = failure, falls_back

    @invariant()
    def pools_stay_within_the_budget(self):
        for device, room in ("cpu", 2), ("0", 1):
            pools = [
                p for p in self.rig.alive if p.load.device == device and p.load.spec.weight_bytes
            ]
            assert len(pools) <= room

    def teardown(self):
        if not (rig := self.rig):
            return
        rig.run(TIMEOUT_S + 0.001)
        for caller in rig.callers:
            assert len(caller.replies) == (id(caller) not in self.cancelled)
            if caller.replies:
                assert caller.answered or caller.error
                assert caller.replied_s <= caller.sent_s + TIMEOUT_S
        assert sum(isinstance(event, RequestEnded) for event in rig.events) == len(rig.callers)
        rig.assert_at_rest()
        closed = []
        rig.engine.close(lambda: closed.append(True))
        assert not rig.run(1).alive
        assert closed
        assert not any(model.devices for model in rig.engine.levels())


TestOneReply = Node.TestCase
TestOneReply.settings = settings(max_examples=400, stateful_step_count=50)
