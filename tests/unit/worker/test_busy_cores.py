"""Beside other busy processes, a pool uses fewer threads and no smaller batches."""

import math
import random
from pathlib import Path

import pytest
import torch

from iotdb.ainode.core.inference.nn.lanes import Lanes
from iotdb.ainode.core.inference.worker import cores as cores_module
from iotdb.ainode.core.inference.worker.cores import Cores, CpuUsage, SpareCores
from support.rig import Rig


def spare_cores(cpus, ours, others):
    """Return the estimate after we and others have used so many cores for two seconds."""
    busy = dict.fromkeys(range(cpus), 2 * (ours + others) / cpus)
    return SpareCores.between(CpuUsage(0, 0, dict.fromkeys(busy, 0)), CpuUsage(2, 2 * ours, busy))


@pytest.mark.parametrize(
    ("cpus", "ours", "others", "threads", "lanes"),
    [
        (2, 1.95, 0.05, 2, 2),
        (2, 0, 0, 2, 2),
        (2, 1.3, 0.7, 1, 2),
        # A DataNode's short bursts leave time to spare. The same share on full cores does not.
        (2, 1.25, 0.6, 2, 2),
        (2, 1.4, 0.6, 1, 2),
        (2, 0.85, 1, 1, 2),
        (2, 0.29, 1.71, 1, 1),
        (2, 0, 2, 1, 1),
        (32, 0, 4, 28, 32),
        (32, 28, 4, 24, 32),
        (32, 1, 31, 1, 16),
    ],
)
def test_threads_take_the_free_cores_and_lanes_a_fair_share(
    cpus, ours, others, threads, lanes, monkeypatch
):
    thread_counts = []
    cores = Cores()
    monkeypatch.setattr(torch, "get_num_threads", lambda: 0)
    monkeypatch.setattr(torch, "set_num_threads", thread_counts.append)
    monkeypatch.setattr(Lanes, "max_lanes", 0)
    monkeypatch.setattr(cores_module, "_other_running_threads", lambda: math.ceil(others))
    cores._spare = spare_cores(cpus, ours, others)
    cores.use(cpus)
    assert (thread_counts, Lanes.max_lanes, cores.contended) == ([threads], lanes, threads < cpus)


@pytest.mark.parametrize(("running_and_all", "lanes"), [("1/90", 2), ("2/90", 2), ("3/90", 1)])
def test_lanes_return_as_soon_as_the_other_load_has_ended(running_and_all, lanes, monkeypatch):
    monkeypatch.setattr(torch, "set_num_threads", lambda _: None)
    monkeypatch.setattr(Lanes, "max_lanes", 0)
    monkeypatch.setattr(Path, "read_text", lambda _: f"2.00 1.00 0.50 {running_and_all} 1234\n")
    cores = Cores()
    cores._spare = spare_cores(2, ours=0, others=2)
    cores.use(2)
    assert Lanes.max_lanes == lanes


@pytest.mark.parametrize("seed", range(5))
def test_slow_and_erratic_steps_do_not_shrink_a_fleets_batches(seed):
    draw, rig = random.Random(seed), Rig()
    # A calibration that shows no overhead, and a larger batch as dearer.
    rig.contended, rig.timings = True, ((15, 0.1), (60, 0.9))
    rig.step_s = lambda work: (0.03 + 0.001 * work) * draw.uniform(5, 9)
    rig.loaded()
    for _ in range(12):
        fleet = rig.send_fleet(96, points=240)
        while not fleet.replies:
            rig.run(0.1)
    assert 12 * 96 / len(rig.steps) > 25
