"""Measures every side in turn, round after round, so that a noisy machine slows all alike."""

from __future__ import annotations

import argparse
import contextlib
import json
import platform
import re
import statistics
import sys
import tempfile
import time
from collections.abc import Mapping
from dataclasses import asdict
from functools import partial
from pathlib import Path

from iotdb.ainode.core.inference.families.benchmark import get_benchmark
from iotdb.ainode.core.inference.families.registry import packed_models, packed_models_with
from iotdb.ainode.core.inference.node.rpc.server import raise_descriptor_limit
from iotdb.ainode.core.inference.store.store import has_checkpoint
from iotdb.ainode.core.inference.tuning.gpus import list_gpus
from iotdb.ainode.core.inference.tuning.probe import probe_cpu
from iotdb.ainode.core.inference.wire.structs import OK

from ..._errors import CommandError
from ..local.node import cached_model
from ..local.processes import interrupt_on_sigterm
from . import report, rpc_load, sql_load
from .detect_load import detect_runs
from .fleet_load import fleet_runs
from .makers import makers_runs
from .meters import cpu_costs, metered
from .overview.command import run_overview
from .peak import needed_flops, peak_flops
from .random_weights import random_model
from .restart_load import restart_runs
from .samples import Figures, Measured, Runs, Sample, figures
from .sides import Side, busy_processes, start_sides
from .workloads import MIXES, first_orders

_WARM_UP_CLIENTS = 4


def run(arguments: argparse.Namespace) -> int:
    """Run `ainode-batching bench`, and return the exit status."""
    interrupt_on_sigterm()
    raise_descriptor_limit()
    _check_arguments(arguments)
    gpu_name, gpu_uuid = _find_device(arguments.device)
    machine = f"{_cpu_name()}, {probe_cpu()[1]} cores, device {gpu_name}"
    if arguments.all:
        return run_overview(arguments, machine)
    arguments.series = arguments.series or (100_000 if gpu_uuid else 400)
    arguments.clients = arguments.clients or ([1, 64, 512] if gpu_uuid else [1, 8, 32])
    fetch = random_model if arguments.random_weights else cached_model
    weights = arguments.weights or fetch(arguments.model)
    if not has_checkpoint(weights):
        raise CommandError(f"{weights} must hold config.json and model.safetensors.")
    with contextlib.ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="ainode-bench-")))
        sides = start_sides(arguments, weights, scratch, stack)
        bench = _Bench(arguments, sides, weights, gpu_uuid)
        rows = [row for mix in arguments.mix for row in bench.measure(mix)]
    _present_results(arguments, machine, rows, statistics.median(bench.peaks))
    return 0


def _present_results(
    arguments: argparse.Namespace, machine: str, rows: list[report.Row], peak: float
) -> None:
    """Print the table, and write the JSON file and the plot."""
    print(f"\n{arguments.model} over {arguments.via} on {machine}")
    print(f"Matrix-multiply peak {peak / 1e9:.0f} GFLOP/s; medians of {arguments.rounds} rounds\n")
    print(report.table(rows))
    arguments.output.mkdir(parents=True, exist_ok=True)
    stem = arguments.output / f"{arguments.model}-{time.strftime('%Y%m%d-%H%M%S')}"
    setting = {"arguments": sys.argv[1:], "machine": machine, "peak_flops": peak}
    results = {**setting, "results": [asdict(row) for row in rows]}
    stem.with_suffix(".json").write_text(json.dumps(results, indent=2))
    drawn = report.draw(rows, f"{arguments.model} on {machine}", stem.with_suffix(".png"))
    print(f"\nWrote {stem}.json" + (f" and {stem}.png" if drawn else "; the plot needs matplotlib"))


def _check_arguments(arguments: argparse.Namespace) -> None:
    """Refuse options that do not go together."""
    if arguments.only and not arguments.all:
        raise CommandError("--only chooses rows of the overview, so it needs --all.")
    other_nodes = arguments.against + arguments.checkout + arguments.side
    settings = arguments.profile + arguments.batcher + arguments.precision
    if arguments.all and (other_nodes or settings or arguments.makers or arguments.plugin):
        raise CommandError(
            "--all times one standalone node at its defaults, so it takes none of the options "
            "that --help lists under 'what to compare'."
        )
    if "multivariate" in arguments.mix:
        supported = [
            name for name in packed_models() if name not in packed_models_with("univariate")
        ]
        if arguments.model not in supported or arguments.via == "sql":
            raise CommandError(
                f"The multivariate mix needs --model {' or '.join(supported)} and --via rpc."
            )
        if arguments.load == "fleet":
            raise CommandError(
                "--load fleet cannot take --mix multivariate, because all series of a fleet must "
                "have the same columns. Choose another mix or load."
            )
    if arguments.load == "restart" and (arguments.against or arguments.via == "sql"):
        raise CommandError("--load restart takes neither --against nor --via sql.")
    if arguments.makers:
        supported = [name for name in packed_models() if get_benchmark(name).open_library]
        if arguments.model not in supported or arguments.load not in ("closed", "fleet"):
            models = " or ".join(supported)
            raise CommandError(f"--makers needs --model {models}, and --load closed or fleet.")


def _find_device(device: str) -> tuple[str, str | None]:
    """Return the device's name, and its UUID if it is a GPU."""
    if device == "cpu":
        return device, None
    gpus = {number: (name, uuid) for number, name, _, uuid in list_gpus(print)}
    if device not in gpus:
        raise CommandError(
            f"There is no GPU {device}. The devices are: {', '.join(['cpu', *gpus])}."
        )
    return gpus[device]


class _Bench:
    """Runs the chosen load on every side."""

    def __init__(
        self, arguments: argparse.Namespace, sides: list[Side], weights: Path, gpu_uuid: str | None
    ) -> None:
        self._arguments = arguments
        self._sides = sides
        self._weights = weights
        self._gpu_uuid = gpu_uuid
        self.cores = probe_cpu()[1]
        self.peaks: list[float] = []
        """The matrix-multiply peak in FLOP/s, measured before each round."""

    def measure(self, mix: str) -> list[report.Row]:
        """Run all rounds of one mix, and return a row for each side and load."""
        runs = self._make_runs(mix)
        rounds = [
            self._run_round(mix, runs, number) for number in range(1, self._arguments.rounds + 1)
        ]
        return [report.Row(mix, *key, [results[key] for results in rounds]) for key in runs]

    def _make_runs(self, mix: str) -> Runs:
        arguments = self._arguments
        gpu_uuid = self._gpu_uuid
        fleet = first_orders(MIXES[mix], arguments.series)
        makers: Runs = {}
        if arguments.makers:
            makers = makers_runs(arguments.model, self._weights, arguments.device, gpu_uuid, fleet)
        if arguments.load == "fleet":
            return fleet_runs(self._sides, mix, gpu_uuid, fleet, arguments.routes) | makers
        if arguments.load == "detect":
            return detect_runs(self._sides, arguments.series, gpu_uuid)
        if arguments.load == "restart":
            return restart_runs(self._sides, fleet[0])
        return self._call_runs(mix) | makers

    def _run_round(self, mix: str, runs: Runs, number: int) -> dict[tuple[str, str], Figures]:
        arguments = self._arguments
        busy_by_side = {side.name: side.busy for side in self._sides}
        peak = peak_flops(arguments.device, self.cores)
        self.peaks.append(peak)
        results = {}
        for (name, label), measure in runs.items():
            with busy_processes(busy_by_side.get(name, 0)):
                result, served = measure()
            flops = needed_flops(arguments.model, self._weights, served) if served else 0
            results[name, label] = result | {"share_of_peak": flops * result["per_second"] / peak}
            progress = f"[{mix}, round {number}/{arguments.rounds}] {name}, {label}"
            print(f"{progress}: {result['per_second']:.1f} series/s")
        self._add_ratios(results)
        return results

    def _add_ratios(self, results: Mapping[tuple[str, str], Figures]) -> None:
        """Add to each result of a round its ratios to the first side, and to its `quiet_twin`."""
        first_side = self._sides[0].name
        first_keys = [key for key in results if key[0] == first_side]
        is_fleet = self._arguments.load == "fleet"
        if not is_fleet and len(first_keys) == len(results):
            return
        twins = {side.name: side.quiet_twin for side in self._sides if side.quiet_twin}
        for (name, label), result in results.items():
            if name in twins and result["per_second"]:
                quiet = results[twins[name], label]
                result["slowdown"] = quiet["per_second"] / result["per_second"]
            if is_fleet:
                baseline = results[first_keys[0]]
            else:
                # If the first side has a limit on clients, its largest load stands in.
                baseline = results.get((first_side, label), results[first_keys[-1]])
            if baseline["per_second"] and result["per_second"]:
                result["speed_ratio"] = result["per_second"] / baseline["per_second"]
                if "p50_ms" in result:
                    result["p50_ratio"] = result["p50_ms"] / baseline["p50_ms"]

    def _call_runs(self, mix: str) -> Runs:
        """Warm up every side, and return the runs that send single calls."""
        arguments = self._arguments
        for side in self._sides:
            # A side with a cluster needs longer, to warm up the JVM.
            seconds = min(arguments.seconds, 5 if side.cluster else 1)
            self._closed(side, mix, _WARM_UP_CLIENTS, seconds)
        if arguments.load == "closed":
            return self._closed_loop_runs(mix)
        has_multiples = any(text.endswith("x") for text in arguments.rate)
        capacity = self._capacity(mix) if has_multiples else 0
        rates = [
            float(text[:-1]) * capacity if text.endswith("x") else float(text)
            for text in arguments.rate
        ]
        return {
            (side.name, f"{rate:.1f}/s"): partial(self._run_open, side, mix, rate)
            for side in self._sides
            for rate in rates
        }

    def _closed_loop_runs(self, mix: str) -> Runs:
        runs: Runs = {}
        for side in self._sides:
            counts = {min(count, side.clients or count) for count in self._arguments.clients}
            for clients in sorted(counts):
                label = "1 client" if clients == 1 else f"{clients} clients"
                runs[side.name, label] = partial(self._run_closed, side, mix, clients)
        return runs

    def _capacity(self, mix: str) -> float:
        """Return the last side's requests a second under a closed loop that saturates it."""
        seconds = min(self._arguments.seconds, 10)
        clients = 512 if self._gpu_uuid else 64
        capacity = figures(self._closed(self._sides[-1], mix, clients, seconds))["per_second"]
        print(f"[{mix}] capacity at {clients} clients: {capacity:.1f} requests/s")
        if not capacity:
            raise CommandError(f"{self._sides[-1].name} answered nothing.")
        return capacity

    def _run_closed(self, side: Side, mix: str, clients: int) -> Measured:
        with metered(side.node, self._gpu_uuid) as usage:
            samples = self._closed(side, mix, clients, self._arguments.seconds)
        usage |= {name: value for name, value in figures(samples).items() if name != "p100_ms"}
        return usage | cpu_costs(usage), [sample.order for sample in samples if sample.code == OK]

    def _run_open(self, side: Side, mix: str, rate: float) -> Measured:
        arguments = self._arguments
        load = MIXES[mix], rate, arguments.seconds, arguments.load == "bursts"
        with metered(side.node, self._gpu_uuid) as usage:
            end_s = time.monotonic() + arguments.seconds
            if side.cluster:
                samples = sql_load.open_loop(side.cluster, side.target.model, *load)
            else:
                samples, heartbeats = rpc_load.open_loop(side.target, *load, arguments.priorities)
                usage["heartbeat_max_ms"] = 1000 * max(heartbeats, default=0)
        usage |= figures(samples, end_s)
        if usage["refused"]:
            usage["p50_after_ms"] = figures(self._closed(side, mix, 1, 2)).get("p50_ms", 0)
        return usage | cpu_costs(usage), [sample.order for sample in samples if sample.code == OK]

    def _closed(self, side: Side, mix: str, clients: int, seconds: float) -> list[Sample]:
        if side.cluster:
            return sql_load.closed_loop(
                side.cluster, side.target.model, MIXES[mix], clients, seconds
            )
        return rpc_load.closed_loop(side.target, MIXES[mix], clients, seconds)


def _cpu_name() -> str:
    with contextlib.suppress(OSError):
        if match := re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text()):
            return match[1]
    return platform.processor() or platform.machine()
