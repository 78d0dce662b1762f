"""The classic models share one queue and its workers, but not their facts."""

from iotdb.ainode.core.inference.families.classic import ClassicFacts
from support.rig import HANGS, Rig, spec
from support.settings import GIB, MIB, machine

EASY = spec("easy", 0, ClassicFacts())
FUSSY = spec("fussy", 0, ClassicFacts(min_points=20))


def test_each_model_is_held_to_its_own_facts():
    rig = Rig()
    callers = [rig.send(points=16, model=model) for model in (EASY, FUSSY, EASY)]
    assert rig.engine.facts(FUSSY).min_points == 20
    rig.run(1)
    assert callers[0].answered and callers[2].answered
    assert "at least 20 for model fussy" in str(callers[1].error)


def test_a_fleet_gets_a_worker_for_each_core_and_a_lone_caller_two():
    rig = Rig(resources=machine(cores=12)).loaded(EASY)
    rig.load_s = 3
    rig.closed_loop(1, until_s=10, model=EASY)
    assert len(rig.run(11).pools) == 2

    fleet = rig.send_fleet(8000, model=EASY)
    assert len(rig.run(40).pools) == 12 and fleet.answered
    starts = [step.at_s for step in rig.steps[-400:]]
    assert max(sum(0 <= start - at < rig.overhead_s for start in starts) for at in starts) == 12
    assert len(rig.run(700).alive) == 2


def test_workers_are_added_only_while_there_is_memory():
    small_budget = Rig(resources=machine(4 * GIB, cores=12), memory_usage_ratio=0.25)
    nothing_free = Rig(resources=machine(cores=12), free_bytes=100 * MIB)
    for rig, workers in (small_budget, 4), (nothing_free, 2):
        fleet = rig.send_fleet(2000, model=EASY)
        assert len(rig.run(40).pools) == workers and fleet.answered


def test_slow_fits_on_every_worker_bring_in_more():
    rig = Rig(resources=machine(cores=12)).loaded(EASY)
    for _ in range(2):
        rig.send(mark=HANGS, model=EASY)
    waiting = rig.run(5).send(model=EASY)
    assert len(rig.run(1).pools) == 4 and waiting.answered
