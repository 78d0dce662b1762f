"""A call holds many series, and each has its own outcome."""

from dataclasses import replace

import numpy as np
import pytest

from iotdb.ainode.core.inference.api import InvalidRequest
from iotdb.ainode.core.inference.api.batch import Batch, Params
from iotdb.ainode.core.inference.api.call import Call
from iotdb.ainode.core.inference.api.errors import TimedOut
from support.rig import FAILS, HANGS, KILLS, Rig, StubFacts, spec
from support.settings import GIB, MIB, machine

ANY_WAY = pytest.mark.parametrize(
    "keys",
    [{}, {"scheduler": "fifo"}, {"batcher": "exact"}, {"batcher": "padded"}],
    ids=lambda keys: "-".join(keys.values()) or "default",
)


def assert_only_these_failed(caller, indices, horizon=1):
    expected = caller.mark.reshape(-1, horizon).copy()
    expected[indices] = np.nan
    np.testing.assert_array_equal(caller.result, expected.reshape(1, -1))
    assert sorted(caller.failures) == indices


@ANY_WAY
def test_each_series_gets_its_own_answer_at_its_own_horizon(keys):
    rig = Rig(**keys)
    caller = rig.send_fleet(300, points=[16, 160, 33], horizon=[1, 300, 24, 97])
    assert rig.run(30) and caller.answered
    assert rig.outcomes() == 1
    rig.assert_at_rest()


def test_jobs_are_ranges_that_fill_a_step_and_travel_as_one_array():
    rig = Rig().loaded()
    rig.send_fleet(1000, points=160)
    (step,) = rig.run().steps
    # A fleet has no deadline to keep, so the first step is already two deadlines long.
    assert (len(step.requests), len(step.command.batches)) == (98, 1)
    assert len(step.command.ids) <= 5


def test_later_steps_carry_only_ids():
    rig = Rig().loaded()
    rig.send(horizon=300), rig.send_fleet(5, horizon=300)
    steps = [step.command for step in rig.run(1).steps]
    assert [sum(len(batch) for batch, _ in step.batches) for step in steps] == [6, 0, 0, 0]


@ANY_WAY
def test_bad_series_fail_alone(keys):
    rig = Rig(**keys).loaded()
    points = [16] * 100
    points[0] = points[50] = 0
    caller = rig.send_fleet(100, points, marks={7: np.nan, 8: np.inf, 30: FAILS, 99: FAILS})
    assert_only_these_failed(rig.run(30) and caller, [0, 7, 8, 30, 50, 99])
    texts = {0: "no rows", 7: "only NULL", 8: "inf in row 1", 30: "marked to fail"}
    assert all(text in str(caller.failures[index]) for index, text in texts.items())
    assert rig.outcomes("ok") == 1


def test_a_series_that_is_too_large_or_too_far_ahead_fails_alone():
    rig = Rig().loaded()
    large = rig.send_fleet(3, points=[16, 16 * 30_000, 16])
    far = rig.send_fleet(2, horizon=[2881, 5])
    assert_only_these_failed(rig.run(1) and large, [1])
    assert "between 1 and 2880, got 2881" in str(far.failures[0])
    np.testing.assert_array_equal(far.result[0, -5:], far.mark[-5:])


def test_a_series_that_kills_its_pool_fails_alone():
    rig = Rig().loaded()
    caller = rig.send_fleet(100, marks={41: KILLS})
    assert_only_these_failed(rig.run(20) and caller, [41])


@pytest.mark.parametrize("link_s", [0, 0.05])
def test_killing_the_pool_midway_loses_no_series(link_s):
    rig = Rig().loaded()
    rig.link_s = link_s
    caller = rig.send_fleet(500, points=160, horizon=200)
    for _ in range(2):
        rig.run(2.2).alive[0].kill()
    assert rig.run(30) and caller.answered


@pytest.mark.parametrize("scheduler", ["dynamic", "fifo"])
def test_a_single_call_overtakes_fleets_and_is_not_refused_for_them(scheduler):
    rig = Rig(scheduler=scheduler).loaded()
    fleets = [rig.send_fleet(n, points=160) for n in (1500, 2500)]
    singles = [rig.run(1.7).send(points=160) for _ in range(20)]
    assert rig.run(20) and all(caller.answered for caller in fleets + singles)
    longest_step_s = max(event.seconds for event in rig.batch_events)
    assert max(rig.started_s(caller) - caller.sent_s for caller in singles) <= longest_step_s


def test_a_fleet_that_is_cancelled_or_times_out_stops_at_once():
    rig = Rig().loaded()
    gone = rig.send_fleet(500, points=160, horizon=200)
    late = rig.send_fleet(500, points=160, horizon=200, timeout_ms=1200)
    rig.run(0.7), gone.cancel(), rig.run(30)
    assert (gone.replies, type(late.error)) == ([], TimedOut)
    assert rig.steps[-1].at_s < 1.2
    rig.assert_at_rest()


def call_with(count=2, covariates=0, future=None, quantiles=()):
    values = np.arange(1.0, 1 + 16 * count) * np.ones((1 + covariates, 1))
    params = Params("m", 1, covariates, quantiles=quantiles)
    return Call(Batch.from_arrays(params, values, [16] * count, [3] * count, future))


def test_covariates_and_quantiles_reach_the_pool():
    rig = Rig()
    model = spec(facts=StubFacts(takes_covariates=True, gives_quantiles=True))
    future = np.arange(12.0).reshape(2, 6)
    caller = rig.submit(call_with(covariates=2, future=future, quantiles=(0.1, 0.9)), 0, model)
    second = rig.run(1).steps[0].requests[1]
    assert (second.targets, second.columns, second.quantiles) == (1, 3, (0.1, 0.9))
    np.testing.assert_array_equal(second.future_covariates, future[:, 3:])
    assert caller.result.shape == (3, 6)


@pytest.mark.parametrize("count", [0, 2])
@pytest.mark.parametrize(
    ("more", "message"),
    [({"covariates": 1}, "takes no covariates"), ({"quantiles": (0.5,)}, "gives no quantiles")],
)
def test_what_the_model_does_not_declare_fails_the_call_at_once(count, more, message):
    error = Rig().submit(call_with(count, **more), 0, spec()).error
    assert isinstance(error, InvalidRequest) and message in str(error)


def test_quantiles_that_failed_the_self_check_are_refused_and_points_still_served():
    rig = Rig()
    model = spec(facts=StubFacts(gives_quantiles=True))
    rig.takes_extras = False
    banded = rig.submit(call_with(quantiles=(0.5,)), 0, model)
    plain = rig.send(model=model)
    assert rig.run(1) and plain.answered
    assert "failed its self-check on quantiles" in str(banded.error)


def test_a_fleets_jobs_keep_their_caches_within_the_pools_memory():
    rig = Rig(resources=machine(4 * GIB))
    caller = rig.send_fleet(200, horizon=300, model=spec(facts=StubFacts(cache_bytes=40 * MIB)))
    assert rig.run(20) and caller.answered
    # Half of the 924 MiB that the weights leave of the budget.
    assert 5 < max(len(step.requests) for step in rig.steps) <= 462 // 40


def test_a_timeout_that_began_earlier_is_named_in_full():
    rig = Rig().loaded().run(5)
    call = Call.single("m", np.full((1, 16), HANGS), 1, {"timeout_ms": "3000"})
    caller = rig.submit(replace(call, began_s=3), HANGS, rig.model)
    assert str(rig.run(2) and caller.error).startswith("Timed out after 3000 ms")
    assert caller.replied_s == 6
