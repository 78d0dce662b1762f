"""A family's own code is honoured, and when it is faulty only that model fails."""

from dataclasses import dataclass

import numpy as np
import pytest

from iotdb.ainode.core.inference import families
from iotdb.ainode.core.inference.api import InvalidRequest, ModelFacts
from iotdb.ainode.core.inference.api.batch import Batch, Params
from iotdb.ainode.core.inference.api.call import Call
from support.faulty_facts import FAULTY
from support.rig import Rig, spec


@pytest.mark.parametrize("facts", FAULTY.values(), ids=FAULTY)
@pytest.mark.parametrize("falls_back", [0, 1])
def test_a_faulty_family_fails_at_once_and_alone(facts, falls_back):
    rig = Rig().loaded()
    faulty = spec("faulty", facts=facts)
    rig.falls_back = falls_back
    rig.closed_loop(4, until_s=3)
    bad = [rig.send(model=faulty, colour="red"), rig.run(1).send_fleet(5, model=faulty, colour="x")]
    rig.run(4)
    assert all(caller.answered for caller in rig.callers if caller not in bad)
    for caller in bad:
        (error, *_) = caller.failures.values() or [caller.error]
        assert "faulty" in str(error) and caller.replied_s < caller.sent_s + 1
    assert rig.outcomes() == len(rig.callers)
    rig.assert_at_rest()


@dataclass(frozen=True)
class Thinned(ModelFacts):
    def context(self, series, options):
        return series[:, ::4]


@dataclass(frozen=True)
class KnowsRamps(ModelFacts):
    def known_answer(self, request):
        (row,) = request.series
        if (np.diff(row) == 1).all():
            return row[-1:, None] + np.arange(1, request.horizon + 1)
        return None


@dataclass(frozen=True)
class Positive(ModelFacts):
    def check(self, request):
        if request.series.min() <= 0:
            raise InvalidRequest("Values must be above zero.")


@dataclass(frozen=True)
class StaysAtItsLastZero(ModelFacts):
    def constant_targets(self, series, options):
        return np.where(series[:, -1] == 0, 0, np.nan)


@pytest.fixture(params=["in another package", "built in"])
def origin(request, monkeypatch):
    """Makes the hooks above look as they would in a folder of families/."""
    if request.param == "built in":
        for hook in (
            Thinned.context,
            KnowsRamps.known_answer,
            Positive.check,
            StaysAtItsLastZero.constant_targets,
        ):
            monkeypatch.setattr(hook, "__module__", f"{families.__name__}.newcomer")


def ask(facts, *series):
    rig = Rig()
    points = [len(values) for values in series]
    values = np.concatenate(series, dtype=float)[None]
    call = Call(Batch.from_arrays(Params("m"), values, points, [2] * len(series)))
    caller = rig.submit(call, 0, spec(facts=facts))
    sent = [request.series[0].tolist() for step in rig.run(1).steps for request in step.requests]
    return caller, sent


@pytest.mark.parametrize("count", [1, 3])
def test_the_model_reads_what_context_returns(count, origin):
    _, sent = ask(Thinned(), *[[1, 2, np.inf, 4, 5, 6, 7, 8, 9, 10]] * count)
    assert sent == [[1, 5, 9]] * count


def test_a_known_answer_needs_no_model(origin):
    lone, sent = ask(KnowsRamps(), [1, 2, 3])
    assert (lone.result.tolist(), sent) == ([[4, 5]], [])
    fleet, sent = ask(KnowsRamps(), [1, 2, 3], [7, 9, 8], [5, 6])
    assert (fleet.result.tolist(), sent) == ([[4, 5, 7, 7, 7, 8]], [[7, 9, 8]])


def test_check_sees_the_values(origin):
    caller, sent = ask(Positive(), [1, 2], [3, -1], [5, 6])
    assert sent == [[1, 2], [5, 6]]
    assert {n: str(error) for n, error in caller.failures.items()} == {
        1: "Values must be above zero."
    }


def test_constant_targets_is_asked_of_every_series(origin):
    caller, sent = ask(StaysAtItsLastZero(), [3, 0], [4, 5])
    assert (caller.result.tolist(), sent) == ([[0, 0, 4, 4]], [[4, 5]])
