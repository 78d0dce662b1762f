"""100,000 small requests, a tenth of them bad or abandoned, while the pool is killed 20 times.

Exits 1 on any wrong, lost or double reply. Prints what the node and its pool hold as it goes.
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
from iotdb.ainode.core.inference.api.bound import error_in_bounds
from iotdb.ainode.core.inference.wire.client import Refused, forecast_request

ROOT, REQUESTS_PER_KILL, CLIENTS, MODEL = Path(__file__).parents[1], 5000, 16, "timer_xl"
WEIGHTS = ROOT / "tests/data/golden" / MODEL
CASES = [(sensor(n, 96 + 9 * n)[None], (24, 96, 200)[n % 3]) for n in range(64)]


class Soak:
    def __init__(self, node: LocalNode, requests: int) -> None:
        self._requests = requests
        self._node, self._numbers, self._lock = node, itertools.count(1), threading.Lock()
        with node.client() as client:
            self._alone = [client.forecast(MODEL, *case) for case in CASES]

    def client(self, seed: int) -> Counter[str]:
        draw, tally = random.Random(seed), Counter[str]()
        with self._node.client() as client:
            while (number := next(self._numbers)) <= self._requests:
                if number % REQUESTS_PER_KILL == REQUESTS_PER_KILL // 2:
                    self._kill_the_pool(number)
                case, kind = draw.randrange(len(CASES)), draw.random()
                series, horizon = CASES[case]
                if kind < 0.05:
                    with self._node.client() as leaver:
                        leaver.send("forecast", forecast_request(MODEL, series, 2880))
                    tally["abandoned"] += 1
                    continue
                bad = kind < 0.1
                try:
                    # A second reply would be read here in place of the next answer.
                    answer = client.forecast(MODEL, series * np.inf if bad else series, horizon)
                    right = not bad and error_in_bounds(series, answer, self._alone[case]) <= 1
                    tally["answered" if right else "WRONG"] += 1
                except Refused as refusal:
                    tally["refused as bad" if bad else f"FAILED {refusal}"] += 1
        return tally

    def _kill_the_pool(self, number: int) -> None:
        with self._lock:
            node, pool = self._node.process.family()
            held = (
                f"{name} {p.memory_info().rss // 1024**2} MiB, "
                f"{p.num_threads()} threads, {p.num_fds()} descriptors"
                for name, p in (("node", node), ("pool", pool))
            )
            print(f"{number:7}:", "; ".join(held), flush=True)
            pool.kill()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkout", nargs="?", type=Path, default=ROOT, help="whose node to run")
    parser.add_argument("--kills", type=int, default=20, help="each among 5,000 requests")
    arguments = parser.parse_args()
    if not (arguments.checkout / "ainode_batching").is_dir():
        parser.error("the checkout is a folder that holds this project's source")
    kills, env = arguments.kills, {"PYTHONPATH": str(arguments.checkout.resolve())}
    requests = kills * REQUESTS_PER_KILL
    with (
        tempfile.TemporaryDirectory() as home,
        LocalNode(Path(home), {MODEL: WEIGHTS}, env=env) as node,
    ):
        with ThreadPoolExecutor(CLIENTS) as threads:
            total = sum(threads.map(Soak(node, requests).client, range(CLIENTS)), Counter[str]())
        time.sleep(1)
        ended, restarts = (
            node.metric("requests_total") - len(CASES),
            node.metric("pool_restarts_total"),
        )
        left = node.metric("queue_depth") + node.metric("running_requests")
    print(dict(total), f"ended {ended:.0f}, restarts {restarts:.0f}, still open {left:.0f}")
    sound = set(total) == {"answered", "abandoned", "refused as bad"}
    sys.exit(not (sound and (ended, restarts, left) == (requests, kills, 0)))
