"""Measures every side in turn, round after round, so that a noisy machine slows all alike."""

from __future__ import annotations

import argparse
import asyncio
import contextlib
import platform
import re
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

from iotdb.ainode.core.inference.hosts.rpc.server import raise_descriptor_limit
from iotdb.ainode.core.inference.hosts.rpc.structs import OK
from iotdb.ainode.core.inference.hosts.store import has_checkpoint
from iotdb.ainode.core.inference.tuning.probe import probe_cpu

from .._local.node import cached_model
from .._local.processes import LocalError, interrupt_on_sigterm
from . import report, rpc_load, sql_load
from .peak import needed_flops, peak_flops
from .samples import Figures, Sample, figures
from .sides import Side, start_sides
from .workloads import MIXES

_CAPACITY_CLIENTS = 64


def run(arguments: argparse.Namespace) -> int:
    interrupt_on_sigterm()
    raise_descriptor_limit()
    weights = arguments.weights or cached_model(arguments.model)
    if not has_checkpoint(weights):
        raise LocalError(f"{weights} must hold config.json and model.safetensors.")
    if "multivariate" in arguments.mix and (
        arguments.model != "chronos2" or arguments.via == "sql"
    ):
        raise LocalError("The multivariate mix needs --model chronos2 and --via rpc.")
    if arguments.makers and (arguments.model, arguments.load) != ("chronos2", "fleet"):
        raise LocalError("--makers needs --model chronos2 and --load fleet.")
    cores = probe_cpu()[1]
    with contextlib.ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="ainode-bench-")))
        sides = start_sides(arguments, weights, scratch, stack)
        peak = peak_flops(arguments.device, cores)
        bench = _Bench(arguments, sides, weights, peak)
        rows = [row for mix in arguments.mix for row in bench.measure(mix)]
    machine = f"{_cpu_name()}, {cores} cores, device {arguments.device}"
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


class _Bench:
    def __init__(
        self, arguments: argparse.Namespace, sides: list[Side], weights: Path, peak: float
    ) -> None:
        self._arguments, self._sides, self._weights, self._peak = arguments, sides, weights, peak

    def measure(self, mix: str) -> list[report.Row]:
        arguments = self._arguments
        if arguments.load == "fleet":
            from .fleet_load import measure_fleet

            return measure_fleet(arguments, mix, self._sides, self._weights, self._peak)
        for side in self._sides:
            # A JVM takes longer to warm up.
            self._closed(side, mix, 4, min(arguments.seconds, 5 if side.cluster else 1))
        runs = self._closed_runs() if arguments.load == "closed" else self._open_runs(mix)
        rounds: defaultdict[tuple[str, str], list[Figures]] = defaultdict(list)
        for number in range(1, arguments.rounds + 1):
            found = {}
            for side, label, amount in runs:
                found[side.name, label] = result = self._run(side, mix, amount)
                progress = f"[{mix}, round {number}/{arguments.rounds}] {side.name}, {label}"
                print(f"{progress}: {result['per_second']:.1f} requests/s", flush=True)
            for (name, label), result in found.items():
                # A side with a client count of its own is compared at its last.
                first = [key for key in found if key[0] == self._sides[0].name]
                baseline = found.get((first[0][0], label), found[first[-1]])
                if baseline["per_second"] and result["per_second"] and len(self._sides) > 1:
                    result["speed_ratio"] = result["per_second"] / baseline["per_second"]
                    result["p50_ratio"] = result["p50_ms"] / baseline["p50_ms"]
                rounds[name, label].append(result)
        return [report.Row(mix, name, label, results) for (name, label), results in rounds.items()]

    def _closed_runs(self) -> list[tuple[Side, str, float]]:
        return [
            (side, f"{clients} client{'s' * (clients > 1)}", clients)
            for side in self._sides
            for clients in sorted({min(n, side.clients or n) for n in self._arguments.clients})
        ]

    def _open_runs(self, mix: str) -> list[tuple[Side, str, float]]:
        capacity = 0.0
        if any(rate.endswith("x") for rate in self._arguments.rate):
            seconds = min(self._arguments.seconds, 10)
            capacity = figures(self._closed(self._sides[-1], mix, _CAPACITY_CLIENTS, seconds))[
                "per_second"
            ]
            print(
                f"[{mix}] capacity at {_CAPACITY_CLIENTS} clients: {capacity:.1f} requests/s",
                flush=True,
            )
            if not capacity:
                raise LocalError(f"{self._sides[-1].name} answered nothing.")
        rates = [
            float(r[:-1]) * capacity if r.endswith("x") else float(r) for r in self._arguments.rate
        ]
        return [(side, f"{rate:.1f}/s", rate) for side in self._sides for rate in rates]

    def _run(self, side: Side, mix: str, amount: float) -> Figures:
        arguments, before = self._arguments, side.counters()
        if arguments.load == "closed":
            samples = self._closed(side, mix, int(amount), arguments.seconds)
            found = figures(samples)
            found.pop("p100_ms", None)
        else:
            samples, found = self._open(side, mix, amount)
        found |= side.figures_since(before)
        if served := [sample.order for sample in samples if sample.code == OK]:
            flops = needed_flops(arguments.model, self._weights, served) * found["per_second"]
            found["share_of_peak"] = flops / self._peak
        if arguments.load != "closed" and found["refused"]:
            found["p50_after_ms"] = figures(self._closed(side, mix, 1, 2)).get("p50_ms", 0)
        return found

    def _closed(self, side: Side, mix: str, clients: int, seconds: float) -> list[Sample]:
        if side.cluster:
            return sql_load.closed_loop(
                side.cluster, side.target.model, MIXES[mix], clients, seconds
            )
        return asyncio.run(rpc_load.closed_loop(side.target, MIXES[mix], clients, seconds))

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
