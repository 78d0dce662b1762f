"""Measures every side in turn, round after round, so that a noisy machine slows all alike."""

from __future__ import annotations

import argparse
import asyncio
import contextlib
import os
import platform
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path

from iotdb.ainode.core.inference.families.benchmark import benchmark_of
from iotdb.ainode.core.inference.families.registry import packed_models, packed_models_that
from iotdb.ainode.core.inference.node.server import raise_descriptor_limit
from iotdb.ainode.core.inference.store.store import has_checkpoint
from iotdb.ainode.core.inference.tuning.gpus import list_gpus
from iotdb.ainode.core.inference.tuning.probe import probe_cpu
from iotdb.ainode.core.inference.wire.structs import OK

from ..._errors import CommandError
from ..local.node import cached_model
from ..local.processes import interrupt_on_sigterm
from . import report, rpc_load, sql_load
from .fleet_load import FleetRoute, fleet_routes
from .makers import Makers
from .meters import cpu_costs, metered
from .peak import needed_flops, peak_flops
from .random_weights import random_model
from .samples import Figures, Sample, figures
from .sides import Side, start_sides
from .workloads import MIXES, Order, first_orders

_WARM_UP_CLIENTS = 4

_Run = tuple[Side, str, Callable[[], Figures]]
_Round = dict[tuple[str, str], Figures]
"""By side and label."""


def run(arguments: argparse.Namespace) -> int:
    interrupt_on_sigterm()
    raise_descriptor_limit()
    _check(arguments)
    gpu_name, gpu_uuid = _gpu(arguments.device)
    arguments.series = arguments.series or (100_000 if gpu_uuid else 400)
    arguments.clients = arguments.clients or ([1, 64, 512] if gpu_uuid else [1, 8, 32])
    fetch = random_model if arguments.random_weights else cached_model
    weights = arguments.weights or fetch(arguments.model)
    if not has_checkpoint(weights):
        raise CommandError(f"{weights} must hold config.json and model.safetensors.")
    with contextlib.ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="ainode-bench-")))
        for _ in range(arguments.busy):
            stack.callback(stack.enter_context(_busy_process()).kill)
        sides = start_sides(arguments, weights, scratch, stack)
        bench = _Bench(arguments, sides, weights, gpu_uuid)
        rows = [row for mix in arguments.mix for row in bench.measure(mix)]
    machine = f"{_cpu_name()}, {bench.cores} cores, device {gpu_name}"
    peak = statistics.median(bench.peaks)
    print(f"\n{arguments.model} over {arguments.via} on {machine}")
    print(f"Matrix-multiply peak {peak / 1e9:.0f} GFLOP/s; medians of {arguments.rounds} rounds\n")
    print(report.table(rows))
    arguments.output.mkdir(parents=True, exist_ok=True)
    stem = arguments.output / f"{arguments.model}-{time.strftime('%Y%m%d-%H%M%S')}"
    setting = {"arguments": sys.argv[1:], "machine": machine, "peak_flops": peak}
    report.write_json(rows, setting, stem.with_suffix(".json"))
    drawn = report.draw(rows, f"{arguments.model} on {machine}", stem.with_suffix(".png"))
    print(f"\nWrote {stem}.json" + (f" and {stem}.png" if drawn else "; the plot needs matplotlib"))
    return 0


def _check(arguments: argparse.Namespace) -> None:
    if "multivariate" in arguments.mix:
        able = [name for name in packed_models() if name not in packed_models_that("univariate")]
        if arguments.model not in able or arguments.via == "sql":
            raise CommandError(
                f"The multivariate mix needs --model {' or '.join(able)} and --via rpc."
            )
        if arguments.load == "fleet":
            raise CommandError(
                "A fleet's series have the same columns: it takes no multivariate mix."
            )
    if arguments.makers:
        able = [name for name in packed_models() if benchmark_of(name).open_library]
        if arguments.model not in able or arguments.load not in ("closed", "fleet"):
            models = " or ".join(able)
            raise CommandError(f"--makers needs --model {models}, and --load closed or fleet.")


def _gpu(device: str) -> tuple[str, str | None]:
    """The device's name, and its UUID if it is a GPU."""
    if device == "cpu":
        return device, None
    gpus = {number: (name, uuid) for number, name, _, uuid in list_gpus()}
    if device not in gpus:
        raise CommandError(
            f"There is no GPU {device}. The devices are: {', '.join(['cpu', *gpus])}."
        )
    return gpus[device]


def _busy_process() -> subprocess.Popen[bytes]:
    """Takes one core, as a DataNode on the same machine may. It ends if we are killed."""
    spin = f"import os\nwhile os.getppid() == {os.getpid()}: sum(range(10**6))"
    return subprocess.Popen([sys.executable, "-c", spin])


class _Bench:
    def __init__(
        self, arguments: argparse.Namespace, sides: list[Side], weights: Path, gpu_uuid: str | None
    ) -> None:
        self._arguments, self._sides, self._weights = arguments, sides, weights
        self._gpu_uuid = gpu_uuid
        makers = arguments.model, weights, arguments.device, gpu_uuid
        self._makers = Makers(*makers) if arguments.makers else None
        self.cores = probe_cpu()[1]
        self.peaks: list[float] = []
        """One for each round."""

    def measure(self, mix: str) -> list[report.Row]:
        arguments = self._arguments
        fleet = first_orders(MIXES[mix], arguments.series)
        runs = self._fleet_runs(mix, fleet) if arguments.load == "fleet" else self._call_runs(mix)
        rounds: defaultdict[tuple[str, str], list[Figures]] = defaultdict(list)
        for number in range(1, arguments.rounds + 1):
            self.peaks.append(peak_flops(arguments.device, self.cores))
            found: _Round = {}
            for name, label, result in self._round(runs, fleet):
                found[name, label] = result
                progress = f"[{mix}, round {number}/{arguments.rounds}] {name}, {label}"
                print(f"{progress}: {result['per_second']:.1f} series/s")
            self._add_ratios(found)
            for key, result in found.items():
                rounds[key].append(result)
        return [report.Row(mix, name, label, results) for (name, label), results in rounds.items()]

    def _round(
        self, runs: Sequence[_Run], fleet: Sequence[Order]
    ) -> Iterator[tuple[str, str, Figures]]:
        for side, label, measure in runs:
            found = measure()
            yield side.name, label, found | cpu_costs(found)
        if makers := self._makers:
            for label, found in makers.measure(fleet).items():
                yield makers.name, label, self._with_share_of_peak(found, fleet)

    def _add_ratios(self, found: _Round) -> None:
        first = [key for key in found if key[0] == self._sides[0].name]
        is_fleet = self._arguments.load == "fleet"
        if not is_fleet and len(first) == len(found):
            return
        for (_, label), result in found.items():
            # A side with a client count of its own is compared at its last.
            like = found.get((first[0][0], label), found[first[-1]])
            baseline = found[first[0]] if is_fleet else like
            if baseline["per_second"] and result["per_second"]:
                result["speed_ratio"] = result["per_second"] / baseline["per_second"]
                if "p50_ms" in result:
                    result["p50_ratio"] = result["p50_ms"] / baseline["p50_ms"]

    def _with_share_of_peak(self, found: Figures, served: Sequence[Order]) -> Figures:
        flops = needed_flops(self._arguments.model, self._weights, served) if served else 0
        return found | {"share_of_peak": flops * found["per_second"] / self.peaks[-1]}

    def _fleet_runs(self, mix: str, fleet: Sequence[Order]) -> list[_Run]:
        def measure(route: FleetRoute) -> Figures:
            return self._with_share_of_peak(route.measure(fleet, self._gpu_uuid), fleet)

        routes = fleet_routes(self._sides, mix, fleet)
        return [(route.side, route.label, partial(measure, route)) for route in routes]

    def _call_runs(self, mix: str) -> list[_Run]:
        arguments = self._arguments
        for side in self._sides:
            # A JVM takes longer to warm up.
            seconds = min(arguments.seconds, 5 if side.cluster else 1)
            self._closed(side, mix, _WARM_UP_CLIENTS, seconds)
        runs = self._closed_runs() if arguments.load == "closed" else self._open_runs(mix)
        return [(side, label, partial(self._run, side, mix, n)) for side, label, n in runs]

    def _closed_runs(self) -> list[tuple[Side, str, float]]:
        return [
            (side, f"{clients} client{'s' * (clients > 1)}", clients)
            for side in self._sides
            for clients in sorted({min(n, side.clients or n) for n in self._arguments.clients})
        ]

    def _open_runs(self, mix: str) -> list[tuple[Side, str, float]]:
        capacity = 0.0
        if any(rate.endswith("x") for rate in self._arguments.rate):
            seconds, clients = min(self._arguments.seconds, 10), 512 if self._gpu_uuid else 64
            capacity = figures(self._closed(self._sides[-1], mix, clients, seconds))["per_second"]
            print(f"[{mix}] capacity at {clients} clients: {capacity:.1f} requests/s")
            if not capacity:
                raise CommandError(f"{self._sides[-1].name} answered nothing.")
        rates = [
            float(r[:-1]) * capacity if r.endswith("x") else float(r) for r in self._arguments.rate
        ]
        return [(side, f"{rate:.1f}/s", rate) for side in self._sides for rate in rates]

    def _run(self, side: Side, mix: str, amount: float) -> Figures:
        arguments = self._arguments
        with metered(side.node, self._gpu_uuid) as found:
            if arguments.load == "closed":
                samples, seen = self._closed(side, mix, int(amount), arguments.seconds), None
            else:
                samples, seen = self._open(side, mix, amount)
        found |= seen or {k: v for k, v in figures(samples).items() if k != "p100_ms"}
        found = self._with_share_of_peak(found, [s.order for s in samples if s.code == OK])
        if arguments.load != "closed" and found["refused"]:
            found["p50_after_ms"] = figures(self._closed(side, mix, 1, 2)).get("p50_ms", 0)
        return found

    def _closed(self, side: Side, mix: str, clients: int, seconds: float) -> list[Sample]:
        if side.cluster:
            return sql_load.closed_loop(
                side.cluster, side.target.model, MIXES[mix], clients, seconds
            )
        return rpc_load.swarm(side.target, MIXES[mix], clients, seconds)

    def _open(self, side: Side, mix: str, rate: float) -> tuple[list[Sample], Figures]:
        arguments = self._arguments
        load = MIXES[mix], rate, arguments.seconds, arguments.load == "bursts"
        end_s = time.monotonic() + arguments.seconds
        if side.cluster:
            samples = sql_load.open_loop(side.cluster, side.target.model, *load)
            return samples, figures(samples, end_s)
        samples, heartbeats = asyncio.run(
            rpc_load.open_loop(side.target, *load, arguments.priorities)
        )
        return samples, figures(samples, end_s) | {"heartbeat_max_ms": 1000 * max(heartbeats)}


def _cpu_name() -> str:
    with contextlib.suppress(OSError):
        if named := re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text()):
            return named[1]
    return platform.processor() or platform.machine()
