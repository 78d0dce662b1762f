"""The CPU time that the node's own process spends on a request, with the small Timer-XL.

node_cost.py [OTHER_CHECKOUT]

Another checkout, such as an earlier release, is measured in the same rounds. So is a series of a
tidy fleet, in this checkout only.
"""

import contextlib
import itertools
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

from ainode_batching._harness.bench.frames import as_frame
from ainode_batching._harness.bench.rpc_load import Target
from ainode_batching._harness.bench.swarm import swarm
from ainode_batching._harness.bench.workloads import MIXES, orders
from ainode_batching._harness.local.node import LocalNode
from ainode_batching._harness.local.processes import LOOPBACK
from ainode_batching.client import fleet_forecast
from iotdb.ainode.core.inference.node.server import raise_descriptor_limit
from iotdb.ainode.core.inference.wire.structs import OK

ROOT, MODEL = Path(__file__).parents[1], "timer_xl"
CALLERS, BASELINE, SECONDS, ROUNDS = (32, 128, 600, 800), 600, 3, 5
FLEET = as_frame(list(itertools.islice(orders(MIXES["fleet"], 0), 30_000)))


def measure(node: LocalNode, callers: int | None) -> tuple[float, float, float]:
    """Microseconds for each answer, answers a second, and the share that was refused."""
    process = node.process.family()[0]
    cpu_s, began_s = sum(process.cpu_times()[:2]), time.monotonic()
    if callers:
        samples = swarm(Target(LOOPBACK, node.port, MODEL), MIXES["fleet"], callers, SECONDS)
        answered, sent = sum(sample.code == OK for sample in samples), len(samples)
    else:
        arguments = {"model_id": MODEL, "keys": "id", "output_length": 24, "progress": False}
        rows = fleet_forecast(FLEET, f"{LOOPBACK}:{node.port}", **arguments)
        answered, sent = (rows["status"] == "ok").sum() // 24, rows["id"].nunique()
    cpu_s, seconds = sum(process.cpu_times()[:2]) - cpu_s, time.monotonic() - began_s
    return 1e6 * cpu_s / answered, answered / seconds, 1 - answered / sent


def start(stack: contextlib.ExitStack, checkout: Path) -> LocalNode:
    home = Path(stack.enter_context(tempfile.TemporaryDirectory()))
    models, env = {MODEL: ROOT / "tests/data/golden" / MODEL}, {"PYTHONPATH": str(checkout)}
    node = stack.enter_context(LocalNode(home, models, env=env))
    node.load(MODEL)
    measure(node, CALLERS[0])
    return node


if __name__ == "__main__":
    raise_descriptor_limit()
    checkouts = [*(Path(name).resolve() for name in sys.argv[1:]), ROOT]
    results = defaultdict(list)
    with contextlib.ExitStack() as stack:
        nodes = [start(stack, checkout) for checkout in checkouts]
        for _ in range(ROUNDS):
            for callers in CALLERS:
                for checkout, node in zip(checkouts, nodes, strict=True):
                    results[f"{callers} callers", checkout].append(measure(node, callers))
            results["a fleet", ROOT].append(measure(nodes[-1], None))
    for (load, checkout), rounds in results.items():
        first = results[f"{BASELINE} callers" if load == "a fleet" else load, checkouts[0]]
        ratio = statistics.median(own[0] / base[0] for own, base in zip(rounds, first, strict=True))
        cost, rate, refused = map(statistics.median, zip(*rounds, strict=True))
        print(
            f"{load:12} {checkout.name:12} {cost:5.1f} µs a series ({ratio:.3f} of the first), "
            f"{rate:6.0f} series/s, {refused:.1%} refused"
        )
