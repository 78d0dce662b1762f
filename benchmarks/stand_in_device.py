"""The node and the pools of the stand-in benchmarks. Only the device and executor are not real.

stand_in_gpu.py starts this file as its node, and the node starts it again for each pool.
"""

import os
import sys
import time
from dataclasses import replace

import numpy as np

from ainode_batching import _start, cli
from iotdb.ainode.core.inference.api import Ragged
from iotdb.ainode.core.inference.engine import process
from iotdb.ainode.core.inference.nn.executor import Executor, PassResult
from iotdb.ainode.core.inference.tuning.probe import DeviceInfo, probe
from iotdb.ainode.core.inference.worker.main import main as serve_as_a_pool

GPU = DeviceInfo("0", "stand-in", 80 * 1024**3, 80 * 1024**3)
STEP_S = 0.001
TOKENS_OF_A_FLEET_SERIES = 15
PATCH_POINTS = 16


class Sleeper(Executor):
    """Repeats each series' last value, and takes as long as the card would."""

    def __init__(self, *_, **__):
        self._token_s = float(os.environ["STAND_IN_SERIES_US"]) / 1e6 / TOKENS_OF_A_FLEET_SERIES

    def run_pass(self, groups):
        # This makes it a generator that never pauses.
        yield from ()
        end_s = time.perf_counter() + STEP_S
        results = []
        for batch in (group.inputs for group in groups):
            points = np.array(batch.points)
            horizons = np.array(batch.horizons)
            tokens = 1 + np.ceil(points / PATCH_POINTS) + np.ceil(horizons / PATCH_POINTS)
            end_s += len(batch.values) * tokens.sum() * self._token_s
            last = np.nan_to_num(batch.values[: batch.params.targets, points.cumsum() - 1])
            predicted = last.repeat(1 + len(batch.params.quantiles), 0).repeat(horizons, 1)
            results.append(PassResult(Ragged(predicted, batch.future.offsets)))
        time.sleep(max(0, end_s - time.perf_counter()))
        return results


def make_pools_sleep() -> None:
    """Patch this process, so that it loads a `Sleeper` on the CPU in place of any model."""
    from iotdb.ainode.core.inference.nn import checkpoint
    from iotdb.ainode.core.inference.worker.worker import Worker

    def load(worker, command):
        # Without a reference pipeline, the self-check compares the executor with itself.
        spec = replace(command.spec, loader=None)
        return real_load(worker, replace(command, spec=spec, device="cpu"))

    real_load = Worker.load
    Worker.load = load
    checkpoint.open_executor = Sleeper


def run_pool(descriptor: int) -> None:
    """Serve as a stand-in pool on the socket with this file descriptor."""
    make_pools_sleep()
    serve_as_a_pool(descriptor)


def run_node(arguments: list[str]) -> None:
    """Run a node that believes it has a GPU, and that starts stand-in pools."""
    _start.probe = lambda: replace(probe(), gpus=(GPU,))
    process.POOL_ENTRY = "stand_in_device"
    cli.main(arguments)


if __name__ == "__main__":
    if sys.argv[1].isdigit():
        run_pool(int(sys.argv[1]))
    else:
        run_node(sys.argv[1:])
