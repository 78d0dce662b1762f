import os
import sysconfig
from pathlib import Path

import pytest
from hypothesis import settings

import support  # noqa: F401
from ainode_batching._local.node import cached_model

# Seeded, and with no timing: the same examples on every machine.
settings.register_profile("suite", derandomize=True, deadline=None, database=None)
settings.load_profile("suite")

# Where `make test` links the programs that it had to fetch.
os.environ["PATH"] += os.pathsep + sysconfig.get_path("scripts")

GOLDEN = Path(__file__).parent / "data" / "golden"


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
