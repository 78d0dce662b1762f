"""Send 100,000 small requests, a tenth bad or abandoned, while the pool is killed 20 times.

python benchmarks/soak.py [CHECKOUT] [--kills 20]

It exits with status 1 on any wrong, lost or double reply. As it goes, it prints the memory, threads
and descriptors that the node and its pool hold.
"""

import argparse
import itertools
import random
import sys
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from ainode_batching._harness.local.fleet import sensor
from ainode_batching._harness.local.node import LocalNode
from iotdb.ainode.core.inference.api.bound import error_over_bound
from iotdb.ainode.core.inference.wire.client import Refused, forecast_request

ROOT = Path(__file__).parents[1]
REQUESTS_PER_KILL = 5000
CLIENTS = 16
MODEL = "timer_xl"
WEIGHTS = ROOT / "tests/data/golden" / MODEL
ABANDONED_SHARE = 0.05
BAD_SHARE = 0.05
# Each case is a series and a horizon.
CASES = [(sensor(i, 96 + 9 * i)[None], (24, 96, 200)[i % 3]) for i in range(64)]


class Soak:
    """Sends the requests, and checks each answer against the one that its case gets alone."""

    def __init__(self, node: LocalNode, requests: int) -> None:
        self._requests = requests
        self._node = node
        self._numbers = itertools.count(1)
        self._lock = threading.Lock()
        with node.client() as client:
            self._alone = [client.forecast(MODEL, *case) for case in CASES]

    def client(self, seed: int) -> Counter[str]:
        """Send requests until all are sent, and return how many had each outcome."""
        rng = random.Random(seed)
        tally = Counter[str]()
        with self._node.client() as client:
            while (number := next(self._numbers)) <= self._requests:
                if number % REQUESTS_PER_KILL == REQUESTS_PER_KILL // 2:
                    self._kill_the_pool(number)
                case = rng.randrange(len(CASES))
                roll = rng.random()
                series, horizon = CASES[case]
                if roll < ABANDONED_SHARE:
                    with self._node.client() as abandoning_client:
                        abandoning_client.send("forecast", forecast_request(MODEL, series, 2880))
                    tally["abandoned"] += 1
                    continue
                is_bad = roll < ABANDONED_SHARE + BAD_SHARE
                try:
                    # A second reply would be read here in place of the next answer.
                    answer = client.forecast(MODEL, series * np.inf if is_bad else series, horizon)
                    is_right = (
                        not is_bad and error_over_bound(series, answer, self._alone[case]) <= 1
                    )
                    tally["answered" if is_right else "WRONG"] += 1
                except Refused as refusal:
                    tally["refused as bad" if is_bad else f"FAILED {refusal}"] += 1
        return tally

    def _kill_the_pool(self, number: int) -> None:
        with self._lock:
            node, pool = self._node.process.process_tree()
            held = (
                f"{name} {process.memory_info().rss // 1024**2} MiB, "
                f"{process.num_threads()} threads, {process.num_fds()} descriptors"
                for name, process in (("node", node), ("pool", pool))
            )
            print(f"{number:7}:", "; ".join(held), flush=True)
            pool.kill()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkout", nargs="?", type=Path, default=ROOT, help="whose node to run")
    parser.add_argument("--kills", type=int, default=20, help="each kill adds 5,000 requests")
    arguments = parser.parse_args()
    if not (arguments.checkout / "ainode_batching").is_dir():
        parser.error(f"{arguments.checkout} is not a folder that holds this project's source.")
    kills = arguments.kills
    env = {"PYTHONPATH": str(arguments.checkout.resolve())}
    requests = kills * REQUESTS_PER_KILL
    with (
        tempfile.TemporaryDirectory() as home,
        LocalNode(Path(home), {MODEL: WEIGHTS}, env=env) as node,
    ):
        with ThreadPoolExecutor(CLIENTS) as threads:
            total = sum(threads.map(Soak(node, requests).client, range(CLIENTS)), Counter[str]())
        time.sleep(1)
        ended = node.metric("requests_total") - len(CASES)
        restarts = node.metric("pool_restarts_total")
        still_open = node.metric("queue_depth") + node.metric("running_requests")
    print(dict(total), f"ended {ended:.0f}, restarts {restarts:.0f}, still open {still_open:.0f}")
    only_expected = set(total) == {"answered", "abandoned", "refused as bad"}
    sys.exit(not (only_expected and (ended, restarts, still_open) == (requests, kills, 0)))
