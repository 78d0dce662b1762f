"""Pools on Ray workers of this machine, in network namespaces with no route out. Run it as root.

remote.py pool              a remote pool of real Chronos-2 against a local one
remote.py scale [MS [N]]    1 to N (8) workers, whose stand-in model sleeps MS (5) for each series
remote.py faults            how soon work moves from a worker that is killed, cut off or hung
"""

import contextlib
import shutil
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd
from safetensors.numpy import save_file

from ainode_batching._harness.bench.meters import cpu_costs, metered
from ainode_batching._harness.bench.workloads import MIXES, as_frame, first_orders
from ainode_batching._harness.local.node import LocalNode, cached_model
from ainode_batching._harness.local.processes import LOOPBACK, interrupt_on_sigterm
from ainode_batching.client import fleet_forecast
from iotdb.ainode.core.inference.tuning.probe import probe_cpu
from iotdb.ainode.core.inference.wire.structs import PlacementRequest

sys.path.append(str(Path(__file__).resolve().parents[1] / "tests"))
from support.network import Namespaces
from support.ray_cluster import LocalRay

MODEL, HORIZON, ROUNDS, SECONDS, MOST_SERIES = "chronos2", 24, 3, 10, 100_000


class Lab:
    """A node that has joined Ray, and has its model on these workers only."""

    def __init__(self, stack: contextlib.ExitStack, workers: int, series_ms: float | None) -> None:
        self.names = [f"w{number}" for number in range(workers)]
        self.folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        self.network = stack.enter_context(Namespaces(*self.names))
        stack.enter_context(self.network.entered())
        self.ray = stack.enter_context(LocalRay(self.network.ips["node"]))
        self.ray.start_head()
        weights, self._env, self._cores = cached_model(MODEL), {}, probe_cpu()[1]
        if series_ms:
            weights, self._env, self._cores = *stand_in(self.folder, weights, series_ms), 1
        keys = {"ain_inference_ray_address": self.ray.address}
        node = LocalNode(self.folder / "home", {MODEL: weights}, keys, env=self.ray.client_env)
        self.node = stack.enter_context(node)
        self.ids = {name: self.add(name) for name in self.names}

    def add(self, name: str) -> str:
        network = self.network
        self.ray.add_worker(name, self._cores, network.ips[name], network.on(name), self._env)
        self.node.process.wait_until(lambda: self.id_of(name))
        self.node.load(MODEL, device := self.id_of(name))
        return device

    def id_of(self, name: str) -> str:
        with self.node.client() as client:
            kinds = client.call("showAIDevices").types
        return next((device for device, kind in kinds.items() if kind == f"cpu on {name}"), "")

    def place_on(self, count: int) -> None:
        ids = list(self.ids.values())
        with self.node.client() as client:
            client.call("unloadModel", PlacementRequest(MODEL, ids[count:]))
        for device in ids[:count]:
            self.node.load(MODEL, device)


def stand_in(folder: Path, real: Path, series_ms: float) -> tuple[Path, dict[str, str]]:
    """A model's folder with no weights to speak of, and the workers' environment."""
    (weights := folder / "stand-in").mkdir()
    shutil.copy(real / "config.json", weights)
    save_file({"unused": np.zeros(1)}, weights / "model.safetensors")
    (package := folder / "site/stand_in-1.dist-info").mkdir(parents=True)
    (package / "entry_points.txt").write_text(
        "[ainode_batching.models]\nnone = stand_in_worker:FAMILIES"
    )
    path = f"{package.parent}:{Path(__file__).resolve().parent}"
    return weights, {"PYTHONPATH": path, "STAND_IN_SERIES_US": str(1000 * series_ms)}


def fleet_of(count: int) -> pd.DataFrame:
    return as_frame(first_orders(MIXES["fleet"], count))


def forecast(node: LocalNode, fleet: pd.DataFrame) -> tuple[np.ndarray, dict[str, float]]:
    arguments = {"model_id": MODEL, "keys": "id", "output_length": HORIZON, "progress": False}
    with metered(node, None) as found:
        result = fleet_forecast(fleet, f"{LOOPBACK}:{node.port}", **arguments)
    count = fleet["id"].nunique()
    assert (result["status"] == "ok").sum() == len(result) == count * HORIZON
    found["per_second"] = count / found["seconds"]
    return result["value"].to_numpy().reshape(count, HORIZON), found | cpu_costs(found)


def pool(stack: contextlib.ExitStack) -> None:
    lab, fleet, ratios = Lab(stack, 1, None), fleet_of(400), []
    local = stack.enter_context(LocalNode(lab.folder / "local", {MODEL: cached_model(MODEL)}))
    local.load(MODEL)
    spread = fleet.groupby("id")["value"].std().to_numpy()[:, None]
    for _ in range(5):
        (here, own), (there, other) = (forecast(node, fleet) for node in (local, lab.node))
        ratios.append(other["per_second"] / own["per_second"])
        print(
            f"local {own['per_second']:.1f} series/s, remote {other['per_second']:.1f}; "
            f"answers differ by {(np.abs(here - there) / spread).max():.1e} standard deviations"
        )
    print(f"remote / local: {statistics.median(ratios):.2f}")


def scale(stack: contextlib.ExitStack, series_ms: str = "5", workers: str = "8") -> None:
    lab, rates = Lab(stack, int(workers), float(series_ms)), {}
    relay = lab.node.process.family()[1]
    for count in sorted({1, int(workers) // 2 or 1, int(workers)}, reverse=True):
        lab.place_on(count)
        fleet = fleet_of(min(int(SECONDS * count * 1000 / float(series_ms)), MOST_SERIES))
        relay_s = sum(relay.cpu_times()[:2])
        rounds = [forecast(lab.node, fleet)[1] for _ in range(ROUNDS)]
        relay_us = 1e6 * (sum(relay.cpu_times()[:2]) - relay_s) / ROUNDS / fleet["id"].nunique()
        m = {key: statistics.median(found[key] for found in rounds) for key in rounds[0]}
        rates[count] = m["per_second"]
        print(
            f"{count} workers: {m['per_second']:6.0f} series/s, {m['busy'] / count:4.0%} in steps "
            f"of {m['batch_size']:4.0f}; CPU µs a series: node {m['node_us']:.1f}, "
            f"relay {relay_us:.1f}, client {m['client_us']:.1f}"
        )
    print(", ".join(f"{count} workers: {rate / rates[1]:.2f}x" for count, rate in rates.items()))


def faults(stack: contextlib.ExitStack) -> None:
    lab, fleet = Lab(stack, 4, 20), fleet_of(2000)
    threads = stack.enter_context(ThreadPoolExecutor(1))
    for victim, (name, strike) in zip(lab.names, strikes(lab), strict=False):
        device, running = lab.ids[victim], threads.submit(forecast, lab.node, fleet)
        time.sleep(3)
        assert lab.node.metric("running_requests", device=device)
        began_s = time.monotonic()
        strike(victim)
        lab.node.process.wait_until(lambda: not lab.node.metric("running_requests", device=device))  # noqa: B023
        moved_s = time.monotonic() - began_s
        running.result()
        print(f"{name}: its series moved after {moved_s:.1f} s, and all 2,000 were answered")


def strikes(lab: Lab) -> Iterator[tuple[str, Callable[[str], None]]]:
    def hang(name: str) -> None:
        family = lab.ray.processes[name].family()
        next(each for each in family if "PoolActor" in " ".join(each.cmdline())).suspend()

    yield "its pool hung", hang
    yield "killed", lab.ray.kill
    yield "cut off", lambda name: lab.network.set_link(name, up=False)


if __name__ == "__main__":
    chosen = {"pool": pool, "scale": scale, "faults": faults}.get("".join(sys.argv[1:2]))
    if not chosen:
        sys.exit(__doc__)
    interrupt_on_sigterm()
    with contextlib.ExitStack() as cleanups:
        chosen(cleanups, *sys.argv[2:])
