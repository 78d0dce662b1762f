import os
import sysconfig
from pathlib import Path

import pytest
from hypothesis import settings

import support  # noqa: F401
from ainode_batching._harness.local import processes
from ainode_batching._harness.local.node import cached_model
from iotdb.ainode.core.inference.tuning.gpus import list_gpus

# Seeded, and with no timing: the same examples on every machine.
settings.register_profile("suite", derandomize=True, deadline=None, database=None)
settings.load_profile("suite")

# Where `make test` links the programs that it had to fetch.
os.environ["PATH"] += os.pathsep + sysconfig.get_path("scripts")

# Before anything imports Triton. Without a GPU, its kernels run in its interpreter.
if not list_gpus():
    os.environ["TRITON_INTERPRET"] = "1"

GOLDEN = Path(__file__).parent / "data" / "golden"


def pytest_configure(config):
    # For the workers, which must all list the cases that come from a set in one order.
    os.environ.setdefault("PYTHONHASHSEED", "0")
    if worker := getattr(config, "workerinput", None):
        # A port stays free until its server has started, so two workers could be given the same.
        number = int(worker["workerid"].removeprefix("gw"))
        processes._PORTS = processes._PORTS[number :: worker["workercount"]]
        # As in the pools: OpenMP's threads would spin on the cores that the other worker needs.
        os.environ.setdefault("GOMP_SPINCOUNT", "20000")
        # Not by OMP_NUM_THREADS, which the nodes would inherit.
        import torch

        torch.set_num_threads(max(1, torch.get_num_threads() // worker["workercount"]))


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Tests that share nodes go to one worker: those of a file, and all that use IoTDB."""
    for item in items:
        group = "iotdb" if "current_jars" in item.fixturenames else item.path.stem
        item.add_marker(pytest.mark.xdist_group(group))


@pytest.fixture(scope="session")
def weights():
    """The real Chronos-2, and small random checkpoints of the other two."""
    return {
        "chronos2": cached_model("chronos2"),
        "timer_xl": GOLDEN / "timer_xl",
        "sundial": GOLDEN / "sundial",
    }


@pytest.fixture(scope="session")
def stock_python():
    python = os.environ.get("AINODE_STOCK_PYTHON")
    if not python:
        pytest.skip("AINODE_STOCK_PYTHON does not name an interpreter that has stock AINode")
    return python
