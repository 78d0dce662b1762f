"""Chronos-2 loaded beside bursts of other work, against the same loaded in quiet.

after_bursts.py [CHECKOUT]

Callers arrive when the bursts end. Ten seconds later, both nodes are measured in turn.
"""

import contextlib
import multiprocessing
import random
import statistics
import sys
import tempfile
import time
from pathlib import Path

from ainode_batching._harness.bench.rpc_load import Target, swarm
from ainode_batching._harness.bench.samples import figures
from ainode_batching._harness.bench.workloads import MIXES
from ainode_batching._harness.local.node import LocalNode, cached_model
from ainode_batching._harness.local.processes import LOOPBACK

MODEL, CLIENTS, SETTLE_S, SECONDS, ROUNDS, TRIALS = "chronos2", 32, 10, 3, 3, 3
BURSTERS = 4 * multiprocessing.cpu_count()
CHECKOUT = Path(sys.argv[1]).resolve() if sys.argv[1:] else Path(__file__).parents[1]


def burst(seed: int) -> None:
    """All bursters draw the same times, so the machine is either free or swamped."""
    draw, edge_s = random.Random(seed), time.monotonic()
    while True:
        edge_s += draw.uniform(0.3, 1.2)
        while time.monotonic() < edge_s:
            pass
        edge_s += draw.uniform(0.2, 0.6)
        time.sleep(max(0, edge_s - time.monotonic()))


def start(stack: contextlib.ExitStack) -> LocalNode:
    home = Path(stack.enter_context(tempfile.TemporaryDirectory()))
    env = {"PYTHONPATH": str(CHECKOUT)}
    return stack.enter_context(LocalNode(home, {MODEL: cached_model(MODEL)}, env=env))


def rate(node: LocalNode, seconds: float) -> float:
    samples = swarm(Target(LOOPBACK, node.port, MODEL), MIXES["fleet"], CLIENTS, seconds)
    return figures(samples)["per_second"]


def trial(quiet: LocalNode, seed: int) -> None:
    with contextlib.ExitStack() as stack:
        node = start(stack)
        with multiprocessing.Pool(BURSTERS) as bursters:
            bursters.map_async(burst, [seed] * BURSTERS, chunksize=1)
            node.load(MODEL)
        rate(node, SETTLE_S - 1)
        ratios = [rate(node, SECONDS) / rate(quiet, SECONDS) for _ in range(ROUNDS)]
        cap = node.log().partition("; cap ")[2].partition(" (")[0]
        print(f"Calibrated to {cap}; then {statistics.median(ratios):.2f} of the quiet node's rate")


if __name__ == "__main__":
    with contextlib.ExitStack() as stack:
        quiet = start(stack)
        quiet.load(MODEL)
        rate(quiet, SECONDS)
        for seed in range(TRIALS):
            trial(quiet, seed)
