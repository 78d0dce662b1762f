"""A faulty scheduler costs no request its answer: fifo stands in, and the log says why."""

import pytest

from iotdb.ainode.core.inference.engine.queue.guard import FALLBACK_S
from support.faulty_schedulers import BAD_ROWS
from support.rig import Rig

CAUSES = {
    "CannotBeBuilt": "built badly",
    "RaisesAlways": "never plans",
    "RaisesWhenAdding": "added badly",
    "RaisesWhenRemoving": "removed badly",
    "RaisesOnAReport": "counted badly",
    "NewestFirst": "planned badly",
    "PlansAJobTwice": "the same job twice",
    "PlansNothing": "no job",
    "PlansACopy": "a job that is not queued",
    "MixesKeys": "may not share a batch",
    "InventsATrigger": "'whim' is not a valid Trigger",
    "ReturnsAList": "a Plan, a Wait or None, but returned list",
    "WaitsForNoTime": "NaN",
}


def rig_with(scheduler, **keys):
    return Rig(0.001, 1e-5, scheduler=f"support.faulty_schedulers:{scheduler}", **keys).loaded()


@pytest.mark.parametrize(("scheduler", "cause"), CAUSES.items())
def test_every_request_is_answered_and_the_log_names_the_cause_once(scheduler, cause, caplog):
    rig = rig_with(scheduler, batcher="exact")
    callers = [rig.send(rows=BAD_ROWS if number == 40 else 1) for number in range(70)]
    callers.append(rig.send_fleet(9))
    rig.send().cancel()
    rig.run(1)
    assert all(caller.answered for caller in callers)
    (error,) = [record.getMessage() for record in caplog.records if record.levelname == "ERROR"]
    assert f"scheduler {scheduler} failed for model m" in error
    assert cause in error
    rig.assert_at_rest()


def test_fifo_keeps_the_order_of_arrival_and_started_requests_go_on():
    rig = rig_with("NewestFirst", max_batch_size=1)
    started = rig.send(horizon=96 * 20)
    rig.run(0.005)
    callers = [rig.send(), rig.send(), rig.send(rows=BAD_ROWS)]
    rig.run(1)
    assert started.answered
    assert sorted(callers, key=rig.started_s) == callers


def test_the_users_scheduler_gets_the_queue_back_even_if_that_never_empties():
    rig = rig_with("NewestFirst", max_batch_size=1)
    rig.step_s = lambda work: FALLBACK_S / 10
    rig.send(rows=BAD_ROWS)
    rig.run()
    callers = [rig.send() for _ in range(15)]
    rig.run(2 * FALLBACK_S)
    assert all(caller.answered for caller in callers)
    assert sorted(callers, key=rig.started_s) == callers[:9] + callers[9:][::-1]


def test_a_scheduler_that_always_fails_does_not_flood_the_log(caplog):
    rig = rig_with("RaisesAlways")
    callers = [rig.run(FALLBACK_S / 40).send() for _ in range(100)]
    rig.run(1)
    assert all(caller.answered for caller in callers)
    assert sum(record.levelname == "ERROR" for record in caplog.records) == 3
