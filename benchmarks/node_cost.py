"""The CPU time that the node's own process spends on a request, with the small Timer-XL.

node_cost.py [OTHER_CHECKOUT]

Another checkout, such as an earlier release, is measured in the same rounds.
"""

import contextlib
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

from ainode_batching._bench.rpc_load import Target
from ainode_batching._bench.swarm import swarm
from ainode_batching._bench.workloads import MIXES
from ainode_batching._local.node import LocalNode
from ainode_batching._local.processes import LOOPBACK
from iotdb.ainode.core.inference.hosts.rpc.server import raise_descriptor_limit
from iotdb.ainode.core.inference.hosts.rpc.structs import OK

ROOT, MODEL = Path(__file__).parents[1], "timer_xl"
CALLERS, SECONDS, ROUNDS = (32, 128, 600, 800), 3, 5


def measure(node: LocalNode, callers: int) -> tuple[float, float, float]:
    """Microseconds for each answer, answers a second, and the share that was refused."""
    process = node.process.family()[0]
    cpu_s, began_s = sum(process.cpu_times()[:2]), time.monotonic()
    codes = swarm(Target(LOOPBACK, node.port, MODEL), MIXES["fleet"], callers, SECONDS)
    cpu_s, seconds = sum(process.cpu_times()[:2]) - cpu_s, time.monotonic() - began_s
    return 1e6 * cpu_s / codes[OK], codes[OK] / seconds, 1 - codes[OK] / codes.total()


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
                found = [measure(node, callers) for node in nodes]
                for checkout, figures in zip(checkouts, found, strict=True):
                    results[callers, checkout.name].append((*figures, figures[0] / found[0][0]))
    for (callers, name), rounds in results.items():
        cost, rate, refused, ratio = map(statistics.median, zip(*rounds, strict=True))
        print(
            f"{callers:4} callers, {name:12} {cost:4.0f} µs a request ({ratio:.2f} of the first), "
            f"{rate:6.0f} requests/s, {refused:.1%} refused"
        )
