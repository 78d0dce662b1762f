"""Whether the node and the client can feed a GPU, on a machine that has none.

stand_in_gpu.py [MICROSECONDS_A_SERIES [LOAD ...]]

The client, the node and the pool's process are real. The executor sleeps for 1 ms a step and, by
default, 13 µs for each Chronos-2 `fleet` series: a card that could do 77,000 a second.
"""

import statistics
import sys
import tempfile
from functools import cache, partial
from pathlib import Path

import numpy as np
import pandas as pd

from ainode_batching._harness.bench.meters import cpu_costs, metered
from ainode_batching._harness.bench.random_weights import random_model
from ainode_batching._harness.bench.rpc_load import Target, swarm
from ainode_batching._harness.bench.samples import Figures, figures
from ainode_batching._harness.bench.workloads import MIXES, as_frame, first_orders
from ainode_batching._harness.local.node import LocalNode
from ainode_batching._harness.local.processes import LOOPBACK
from ainode_batching.client import fleet_forecast
from iotdb.ainode.core.inference.node.rpc.server import raise_descriptor_limit

MODEL, HORIZON, SECONDS, ROUNDS = "chronos2", 24, 3, 5
SERIES = {"fleet": 60_000, "mixed": 15_000}


@cache
def tidy(mix: str) -> pd.DataFrame:
    return as_frame(first_orders(MIXES[mix], SERIES[mix]))


def by_time(frame: pd.DataFrame) -> pd.DataFrame:
    return frame.sort_values("time", kind="stable")


def shuffled(frame: pd.DataFrame) -> pd.DataFrame:
    return frame.sample(frac=1, random_state=0)


def with_gaps(frame: pd.DataFrame) -> pd.DataFrame:
    return frame[np.random.default_rng(0).random(len(frame)) > 0.02]


def with_jitter(frame: pd.DataFrame) -> pd.DataFrame:
    jitter_ms = np.random.default_rng(0).integers(-900, 900, len(frame))
    return with_gaps(frame.assign(time=frame["time"] + jitter_ms))


def fleet(node: LocalNode, mix: str, form=pd.DataFrame) -> list[Figures]:
    frame, rounds = form(tidy(mix)), []
    arguments = {"model_id": MODEL, "keys": "id", "output_length": HORIZON, "progress": False}
    for _ in range(ROUNDS):
        with metered(node, None) as found:
            result = fleet_forecast(frame, f"{LOOPBACK}:{node.port}", **arguments)
        assert (result["status"] == "ok").sum() == SERIES[mix] * HORIZON
        rounds.append(found | {"per_second": SERIES[mix] / found["seconds"]})
    return rounds


def single_calls(node: LocalNode, clients: int) -> list[Figures]:
    call, rounds = partial(swarm, Target(LOOPBACK, node.port, MODEL), MIXES["fleet"], clients), []
    call(0.5)
    for _ in range(ROUNDS):
        with metered(node, None) as found:
            samples = call(SECONDS)
        rounds.append(found | figures(samples))
        assert rounds[-1]["served"] == len(samples)
    return rounds


LOADS = {
    "fleet": partial(fleet, mix="fleet"),
    "fleet-by-time": partial(fleet, mix="fleet", form=by_time),
    "fleet-shuffled": partial(fleet, mix="fleet", form=shuffled),
    "fleet-with-gaps": partial(fleet, mix="fleet", form=with_gaps),
    "fleet-with-jitter": partial(fleet, mix="fleet", form=with_jitter),
    "mixed": partial(fleet, mix="mixed"),
    "1-caller": partial(single_calls, clients=1),
    "64-callers": partial(single_calls, clients=64),
    "512-callers": partial(single_calls, clients=512),
}


def line(name: str, rounds: list[Figures]) -> str:
    rounds = [found | cpu_costs(found) for found in rounds]
    m = {key: statistics.median(found[key] for found in rounds) for key in rounds[0]}
    return (
        f"{name:18} {m['per_second']:6.0f} series/s, {m['busy']:4.0%} in steps of "
        f"{m['batch_size']:4.0f}; CPU µs a series: node {m['node_us']:5.1f}, "
        f"client {m['client_us']:5.1f}" + (f"; p50 {m['p50_ms']:.1f} ms" if "p50_ms" in m else "")
    )


if __name__ == "__main__":
    series_us, *chosen = sys.argv[1:] or ["13"]
    if not series_us.replace(".", "", 1).isdigit() or not LOADS.keys() >= set(chosen):
        sys.exit(f"{__doc__}\nThe loads are {', '.join(LOADS)}.")
    raise_descriptor_limit()
    script = str(Path(__file__).resolve().with_name("stand_in_device.py"))
    command = sys.executable, script, "start", "--standalone"
    models, env = {MODEL: random_model(MODEL)}, {"STAND_IN_SERIES_US": series_us}
    with (
        tempfile.TemporaryDirectory() as home,
        LocalNode(Path(home), models, command=command, env=env) as node,
    ):
        node.load(MODEL, "0")
        for name in chosen or LOADS:
            print(line(name, LOADS[name](node)), flush=True)
