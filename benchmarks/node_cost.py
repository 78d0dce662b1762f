"""Measure the CPU time that the node's main process spends per single call and per fleet series.

python benchmarks/node_cost.py [CHECKOUT ...]

It serves the tests' small model. Another checkout, such as an earlier release, is measured in the
same rounds, and is sent its fleet by its own client.
"""

import argparse
import contextlib
import itertools
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

from ainode_batching._harness.bench.rpc_load import Target, closed_loop
from ainode_batching._harness.bench.workloads import MIXES, as_frame, first_orders
from ainode_batching._harness.local.node import LocalNode
from ainode_batching._harness.local.processes import LOOPBACK
from iotdb.ainode.core.inference.node.rpc.server import raise_descriptor_limit
from iotdb.ainode.core.inference.wire.structs import OK

ROOT = Path(__file__).resolve().parents[1]
MODEL = "timer_xl"
CALLERS = (1, 32, 128, 600, 800)
SEND_FLEET = f"""
import sys, time, pandas
from ainode_batching.client import fleet_forecast
fleet, began_s = pandas.read_pickle(sys.argv[1]), time.monotonic()
rows = fleet_forecast(
    fleet, sys.argv[2], model_id="{MODEL}", keys="id", output_length=24, progress=False
)
seconds = time.monotonic() - began_s
print((rows["status"] == "ok").sum() // 24, rows["id"].nunique(), seconds)
"""

Counts = tuple[float, ...]
"""Series answered, series sent, and seconds."""


def single_calls(callers: int, seconds: float, node: LocalNode, _: Path) -> Counts:
    """Send single calls in a closed loop."""
    began_s = time.monotonic()
    samples = closed_loop(Target(LOOPBACK, node.port, MODEL), MIXES["fleet"], callers, seconds)
    return sum(sample.code == OK for sample in samples), len(samples), time.monotonic() - began_s


def whole_fleet(file: Path, node: LocalNode, checkout: Path) -> Counts:
    """Send the pickled fleet in `file` with the checkout's own Python client."""
    command = [sys.executable, "-c", SEND_FLEET, str(file), f"{LOOPBACK}:{node.port}"]
    env = os.environ | {"PYTHONPATH": str(checkout)}
    return tuple(map(float, subprocess.check_output(command, cwd=checkout, env=env).split()))


def untidy(fleet: pd.DataFrame) -> pd.DataFrame:
    """Return the fleet with some rows lost, some sent twice, and all a little early or late."""
    rng = np.random.default_rng(0)
    step = fleet["time"][1] - fleet["time"][0]
    rows = fleet.loc[fleet.index.repeat(rng.choice(3, len(fleet), p=[0.03, 0.95, 0.02]))]
    return rows.assign(time=rows["time"] + step // 1000 * rng.integers(-25, 26, len(rows)))


def measure(node: LocalNode, load: Callable[[], Counts]) -> tuple[float, float, float]:
    """Return the CPU microseconds per answer, the answers a second, and the share refused."""
    process = node.process.process_tree()[0]
    before_s = sum(process.cpu_times()[:2])
    answered, sent, seconds = load()
    cpu_s = sum(process.cpu_times()[:2]) - before_s
    return 1e6 * cpu_s / answered, answered / seconds, 1 - answered / sent


def start_node(stack: contextlib.ExitStack, checkout: Path) -> LocalNode:
    """Start a node from the checkout, and load the model."""
    home = Path(stack.enter_context(tempfile.TemporaryDirectory()))
    models = {MODEL: ROOT / "tests/data/golden" / MODEL}
    env = {"PYTHONPATH": str(checkout)}
    node = stack.enter_context(LocalNode(home, models, env=env))
    node.load(MODEL)
    return node


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("other", nargs="*", type=Path, metavar="CHECKOUT")
    parser.add_argument("--rounds", type=int, default=5, help="default: %(default)s")
    parser.add_argument("--seconds", type=float, default=3.0, help="default: %(default)s")
    parser.add_argument("--series", type=int, default=30_000, help="default: %(default)s")
    arguments = parser.parse_args()
    checkouts = [*(path.resolve() for path in arguments.other), ROOT]
    results = defaultdict(list)
    # Python would skip a folder without the source, and compare this checkout with itself.
    if not all((checkout / "ainode_batching").is_dir() for checkout in checkouts):
        parser.error("Each CHECKOUT must be a folder that holds this project's source.")
    raise_descriptor_limit()
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        fleet = as_frame(first_orders(MIXES["fleet"], arguments.series))
        loads = {
            f"{count} callers": partial(single_calls, count, arguments.seconds) for count in CALLERS
        }
        for name, rows in ("a fleet", fleet), ("an untidy one", untidy(fleet)):
            rows.to_pickle(folder / name)
            loads[name] = partial(whole_fleet, folder / name)
        sides = [(start_node(stack, checkout), checkout) for checkout in checkouts]
        for side, warm_up in itertools.product(sides, ("32 callers", "a fleet")):
            loads[warm_up](*side)
        for _ in range(arguments.rounds):
            for (name, load), (node, checkout) in itertools.product(loads.items(), sides):
                results[name, checkout].append(measure(node, partial(load, node, checkout)))
            sides.reverse()
    for (name, checkout), rounds in results.items():
        pairs = zip(rounds, results[name, checkouts[0]], strict=True)
        ratios = sorted(current[0] / first[0] for current, first in pairs)
        cost, rate, refused = map(statistics.median, zip(*rounds, strict=True))
        print(
            f"{name:13} {checkout.name:12} {cost:6.1f} µs a series ({statistics.median(ratios):.3f}"
            f" of the first; {ratios[0]:.2f} to {ratios[-1]:.2f} by round), "
            f"{rate:6.0f} series/s, {refused:.1%} refused"
        )
