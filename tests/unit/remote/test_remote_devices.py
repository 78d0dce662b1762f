import importlib.util
import json

import pytest

from iotdb.ainode.core.inference.api.events import PoolStarted
from iotdb.ainode.core.inference.remote import messages
from iotdb.ainode.core.inference.tuning.describe import describe_device_type
from iotdb.ainode.core.inference.tuning.file import SettingsError
from support.fake_relay import RemoteRig
from support.rig import KILLS
from support.settings import GIB, machine, settings_with

IDS = "data/ainode/system/remote_devices.json"


@pytest.fixture
def rig(tmp_path):
    return RemoteRig(tmp_path)


def kinds(rig):
    return {
        name: describe_device_type(budget.device)
        for name, budget in rig.engine.devices().items()
        if name != "cpu"
    }


def working_on(rig, *names):
    machines = [rig.add_machine(name) for name in names]
    rig.loaded(devices=list(kinds(rig))).run(1)
    return machines


def sizes(rig):
    return [len(step.requests) for step in rig.steps]


def used(rig):
    return {event.device for event in rig.batch_events}


def test_ids_are_kept_across_restarts_whatever_the_order_of_joining(tmp_path):
    first = RemoteRig(tmp_path)
    first.add_machine("a"), first.add_machine("box", gpus=2), first.add_machine("a")
    assert kinds(first) == {
        "1000": "cpu on a",
        "1001": "cuda:0 on box",
        "1002": "cuda:1 on box",
        "1003": "cpu on a#2",
    }
    second = RemoteRig(tmp_path)
    second.add_machine("new"), second.add_machine("box", gpus=1), second.add_machine("a")
    assert kinds(second) == {"1004": "cpu on new", "1001": "cuda:0 on box", "1000": "cpu on a"}
    assert second.joined == ["1004", "1001", "1000"]


@pytest.mark.parametrize(
    ("ids", "expected", "set_aside"),
    [
        ({"a/cpu": 0}, ["1000", "1001"], True),
        ({"a/cpu": 1005, "b/cpu": 1005}, ["1005", "1006"], False),
    ],
)
def test_an_edited_file_never_gives_two_devices_one_id(ids, expected, set_aside, tmp_path):
    (file := tmp_path / IDS).parent.mkdir(parents=True)
    file.write_text(json.dumps({"version": 1, "ids": ids}))
    rig = RemoteRig(tmp_path)
    rig.add_machine("a"), rig.add_machine("b")
    assert sorted(kinds(rig)) == expected
    assert file.with_suffix(".unreadable").exists() == set_aside


def test_a_device_has_its_own_threads_and_budget(tmp_path):
    rig = RemoteRig(tmp_path, resources=machine(cores=2))
    rig.add_machine("a", cores=8), rig.add_machine("box", gpus=1)
    rig.loaded(devices=["cpu", "1000", "1001"]).run(1).send_fleet(5000)
    rig.run(10)
    assert {step.pool.load.device: step.threads for step in rig.steps} == {
        "cpu": 2,
        "1000": 8,
        "1001": 1,
    }
    budgets = {name: budget.budget_bytes for name, budget in rig.engine.devices().items()}
    assert (budgets["1000"], budgets["1001"]) == (4 * GIB, int(0.55 * 16 * GIB))


@pytest.mark.parametrize("after_s", [0.05, 0.4, 0.99, 2.3])
def test_work_moves_within_ten_seconds_and_a_late_result_is_discarded(rig, after_s):
    _, b = working_on(rig, "a", "b")
    fleet = rig.send_fleet(2000, points=64, horizon=200)
    rig.run(after_s)
    b.cut_off()
    cut_s, lost = rig.clock.now, next(step for step in reversed(rig.steps) if step.pool in b.pools)
    rig.run(10)
    again = [step for step in rig.steps if step.pool not in b.pools and lost.marks[0] in step.marks]
    assert cut_s < again[-1].at_s and "1001" not in kinds(rig)
    assert any(isinstance(message, messages.PoolMessage) for message in b.held_back)
    counted = sum(event.device == "1001" for event in rig.batch_events)
    b.reconnect()
    rig.run(30)
    assert fleet.answered and not fleet.failures and "1001" in kinds(rig)
    assert sum(event.device == "1001" for event in rig.batch_events) == counted


def test_a_request_is_not_blamed_for_the_machines_that_were_lost_under_it(rig):
    machines, caller = working_on(rig, "a", "b", "c"), rig.send()
    for _ in machines:
        (running,) = (machine for machine in machines if rig.run().steps[-1].pool in machine.pools)
        running.cut_off()
        rig.run(0.001)
        rig.relay.on_message(messages.MachineLost(running.id, "killed"))
    assert rig.run(5) and caller.answered and used(rig) == {"cpu"}


def test_a_request_that_kills_its_remote_pool_fails_alone(rig):
    working_on(rig, "a")
    fleet = rig.send_fleet(40, marks={7: KILLS})
    rig.run(40)
    assert list(fleet.failures) == [7] and used(rig) == {"1000"}


@pytest.mark.parametrize(
    ("batcher", "given_up"),
    [("packed", True), ("exact", False), ("support.made_up_batchers:TakesRanges", False)],
)
def test_a_hung_step_is_given_up_early_only_where_steps_are_predictable(
    batcher, given_up, tmp_path
):
    rig = RemoteRig(tmp_path, batcher=batcher)
    a, _ = working_on(rig, "a", "b")
    a.pools[0].slowness = 1000
    caller = rig.send()
    rig.run(10)
    restarted = any(isinstance(event, PoolStarted) and event.restart for event in rig.events)
    assert (restarted, caller.answered) == (given_up, given_up)


@pytest.mark.parametrize("fault", [{"falls_back": 1}, {"takes_extras": False}])
def test_a_worker_that_fails_its_self_check_sets_nobody_back(rig, fault, caplog):
    rig.add_machine("a")
    rig.loaded().run(1)
    vars(rig).update(fault)
    rig.loaded(devices=["1000"]).run(1).send_fleet(2000)
    assert rig.run(10) and used(rig) == {"cpu"} and len(rig.pools) == 1
    assert "cannot be loaded on 1000: it failed a self-check" in caplog.text


def test_a_backlog_spreads_a_model_to_other_machines_and_to_those_that_join(rig):
    rig.add_machine("a"), rig.add_machine("here", is_node_machine=True)
    rig.closed_loop(4, until_s=20)
    assert rig.run(21) and used(rig) == {"cpu"}
    fleet = rig.send_fleet(40_000)
    assert rig.run(8) and used(rig) == {"cpu", "1000"}
    rig.add_machine("late")
    assert rig.run(30) and used(rig) == {"cpu", "1000", "1002"} and fleet.answered


def test_a_small_fleet_is_shared_among_idle_pools_unless_that_is_mostly_overhead(rig):
    working_on(rig, "a", "b", "c", "d")
    assert rig.send_fleet(400) and sizes(rig.run(1)) == pytest.approx([100] * 4, abs=3)
    rig.steps.clear()
    assert rig.send_fleet(30) and sizes(rig.run(1)) == [30]


def test_pools_of_unlike_speed_end_a_fleet_together(rig):
    machines = working_on(rig, "a", "b", "c")
    for worker, slowness in zip(machines, (1, 1.7, 4), strict=True):
        worker.pools[0].slowness = slowness
    for count in 12_000, 300, 2500:
        fleet = rig.send_fleet(count)
        assert rig.run(9) and fleet.answered
        assert max(fleet.replied_s - worker.pools[0].free_s for worker in machines) < 0.25


def test_a_model_stays_where_it_was_loaded(rig):
    rig.add_machine("a")
    rig.loaded().send_fleet(20_000)
    assert rig.run(30) and used(rig) == {"cpu"}


def test_a_relay_that_ends_or_falls_silent_is_replaced(rig, caplog):
    (a,) = working_on(rig, "a")
    rig.relay.kill()
    caller = rig.send()
    assert rig.run(0.5) and caller.answered and not kinds(rig)
    assert rig.run(3) and kinds(rig) and len(rig.relay_starts) == 2
    a.cut_off()
    assert rig.run(70) and len(rig.relay_starts) == 3
    assert "it has not answered for 60 s" in caplog.text


@pytest.mark.parametrize("text", ["ray://head:10001", "http://head:8265", "head", "local", "a:0"])
def test_an_address_that_ray_start_would_not_take_is_refused(text):
    with pytest.raises(SettingsError, match="the host:port that `ray start --address` takes"):
        settings_with(ray_address=text)


def test_the_key_needs_the_extra(monkeypatch):
    assert settings_with(ray_address="Auto")["ain_inference_ray_address"] == "auto"
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(SettingsError, match="Ray is not installed"):
        settings_with(ray_address="auto")


def test_a_device_whose_id_cannot_be_saved_waits_until_it_can(tmp_path, caplog):
    rig = RemoteRig(tmp_path)
    known = rig.add_machine("known")
    (obstacle := (tmp_path / IDS).with_suffix(".tmp")).mkdir()
    rig.add_machine("new"), rig.relay.on_message(messages.MachineLost(known.id, "killed"))
    assert kinds(rig.run(5)) == {"1000": "cpu on known"}
    assert caplog.text.count("Ray worker new is refused: its devices' ids cannot be saved") == 1
    obstacle.rmdir()
    assert kinds(rig.run(2)) == {"1000": "cpu on known", "1001": "cpu on new"}
    assert json.loads((tmp_path / IDS).read_text())["ids"] == {"known/cpu": 1000, "new/cpu": 1001}
