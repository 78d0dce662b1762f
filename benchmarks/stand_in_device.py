"""The node and the pools of the stand-in benchmarks. Only the device and executor are not real."""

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
TOKENS_OF_A_FLEET_SERIES, PATCH_POINTS = 15, 16


class Sleeper(Executor):
    """Repeats each series' last value, and takes as long as the card would."""

    def __init__(self, *_, **__):
        self._token_s = float(os.environ["STAND_IN_SERIES_US"]) / 1e6 / TOKENS_OF_A_FLEET_SERIES

    def run_pass(self, groups):
        yield from ()
        end_s, results = time.perf_counter() + STEP_S, []
        for batch in (group.inputs for group in groups):
            points, horizons = np.array(batch.points), np.array(batch.horizons)
            tokens = 1 + np.ceil(points / PATCH_POINTS) + np.ceil(horizons / PATCH_POINTS)
            end_s += len(batch.values) * tokens.sum() * self._token_s
            last = np.nan_to_num(batch.values[: batch.params.targets, points.cumsum() - 1])
            predicted = last.repeat(1 + len(batch.params.quantiles), 0).repeat(horizons, 1)
            results.append(PassResult(Ragged(predicted, batch.future.offsets)))
        time.sleep(max(0, end_s - time.perf_counter()))
        return results


def make_pools_sleep() -> None:
    from iotdb.ainode.core.inference.nn import checkpoint
    from iotdb.ainode.core.inference.worker.worker import Worker

    def load(worker, command):
        # With no pipeline of the host's, the self-check compares the executor with itself.
        spec = replace(command.spec, loader=None)
        return real_load(worker, replace(command, spec=spec, device="cpu"))

    real_load, Worker.load, checkpoint.open_executor = Worker.load, load, Sleeper


def run_pool(descriptor: int) -> None:
    make_pools_sleep()
    serve_as_a_pool(descriptor)


def run_node(arguments: list[str]) -> None:
    _start.probe = lambda: replace(probe(), gpus=(GPU,))
    process.POOL_ENTRY = "stand_in_device"
    cli.main(arguments)


if __name__ == "__main__":
    run_pool(int(sys.argv[1])) if sys.argv[1].isdigit() else run_node(sys.argv[1:])
