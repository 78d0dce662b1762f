"""Starts one IoTDB and one node, times every case on them, and prints the table."""

from __future__ import annotations

import argparse
import contextlib
import json
import tempfile
import time
from collections.abc import Collection, Iterator, Mapping
from dataclasses import asdict
from pathlib import Path

from iotdb.ainode.core.inference.families.registry import builtin_families

from ...._errors import CommandError
from ...local.cluster import LocalCluster
from ...local.jars import iotdb_jars
from ...local.node import LocalNode, cached_model
from ..random_weights import random_model
from .cases import function_cases, model_cases
from .inputs import GROWTH, MIN_SERIES, STATEMENT_ROWS, Inputs
from .interfaces import Interfaces
from .startup import startup_seconds
from .table import Cell, format_table
from .timing import CaseTimer

_MAX_SERIES = 2000
_FUNCTIONS = "functions"


def run_overview(arguments: argparse.Namespace, machine: str) -> int:
    """Run `bench --all`, and return its exit status."""
    chosen = _chosen_rows(arguments.only)
    max_series = max(arguments.series or _MAX_SERIES, GROWTH * MIN_SERIES)
    weights, random_ids = _find_weights({*chosen, arguments.model}, arguments)
    print("Starting IoTDB and the node")
    with (
        tempfile.TemporaryDirectory(prefix="ainode-bench-") as scratch,
        LocalCluster(Path(scratch, "iotdb"), iotdb_jars()) as cluster,
        LocalNode(Path(scratch, "node"), weights, {}, cluster.config_node_port) as node,
    ):
        inputs = Inputs(cluster, max_series)
        interfaces = Interfaces(cluster, node, inputs)
        timer = CaseTimer(interfaces, inputs, arguments.seconds, arguments.rounds)
        node.load(arguments.model, arguments.device)
        startups = startup_seconds(cluster, arguments.model, Path(scratch))
        cells = []
        for cell in _time_rows(chosen, weights, timer, node, arguments):
            print(f"{cell.case}, {cell.interface}: {cell.small_s:.3f} s and {cell.large_s:.3f} s")
            cells.append(cell)
    _print_results(cells, startups, random_ids, f"{machine}. The functions use {arguments.model}")
    results = {
        "machine": machine,
        "random_weights": random_ids,
        "startup_s": startups,
        "cells": [asdict(cell) for cell in cells],
    }
    arguments.output.mkdir(parents=True, exist_ok=True)
    file = arguments.output / f"all-{time.strftime('%Y%m%d-%H%M%S')}.json"
    file.write_text(json.dumps(results, indent=2))
    print(f"\nWrote {file}")
    return 0


def _chosen_rows(only: Collection[str]) -> list[str]:
    """Return the rows to time, among the models that the node can serve and "functions"."""
    rows = [
        name
        for name, family in builtin_families().items()
        if family.executor or (family.pipeline and not family.missing_modules())
    ]
    rows.append(_FUNCTIONS)
    if unknown := set(only) - set(rows):
        raise CommandError(
            f"--only has {', '.join(sorted(unknown))}. Choose among {', '.join(rows)}."
        )
    return [name for name in rows if name in only or not only]


def _find_weights(
    names: Collection[str], arguments: argparse.Namespace
) -> tuple[dict[str, Path], list[str]]:
    """Return the folders by model, and the models among them whose weights are random."""
    folders = {arguments.model: arguments.weights} if arguments.weights else {}
    random_ids = []
    for model_id, family in builtin_families().items():
        if model_id not in names or model_id in folders or not family.executor:
            continue
        if not arguments.random_weights:
            try:
                folders[model_id] = cached_model(model_id)
                continue
            except CommandError as error:
                print(f"{error} It is timed with random weights.")
        folders[model_id] = random_model(model_id)
        random_ids.append(model_id)
    return folders, random_ids


def _time_rows(
    chosen: Collection[str],
    weights: Mapping[str, Path],
    timer: CaseTimer,
    node: LocalNode,
    arguments: argparse.Namespace,
) -> Iterator[Cell]:
    for model_id, family in builtin_families().items():
        if model_id not in chosen:
            continue
        with contextlib.ExitStack() as stack:
            if model_id in weights and model_id != arguments.model:
                stack.enter_context(_loaded(node, model_id, arguments.device))
            for model_case in model_cases(family):
                yield from timer.time_model(model_case)
    if _FUNCTIONS in chosen:
        for fleet_case in function_cases(arguments.model):
            yield from timer.time_fleet(fleet_case)


@contextlib.contextmanager
def _loaded(node: LocalNode, model_id: str, device: str) -> Iterator[None]:
    """Load the model for the block only, since all models together may not fit the memory."""
    node.load(model_id, device)
    yield
    with node.client() as client:
        client.unload(model_id, device)


def _print_results(
    cells: list[Cell], startups: Mapping[str, float], random_ids: Collection[str], setting: str
) -> None:
    small_rows, large_rows = STATEMENT_ROWS
    print(f"\nMilliseconds for a small / a ten times larger input, on {setting}.")
    print(f"The two statements get {small_rows:,} / {large_rows:,} rows.")
    if random_ids:
        print(f"Random weights: {', '.join(random_ids)}.")
    print(f"\n{format_table(cells)}\n")
    steepest = max(cells, key=lambda cell: cell.growth)
    print(
        f"The steepest growth is {steepest.growth:.1f}-fold: {steepest.case}, {steepest.interface}."
    )
    print("\nStart-up, in seconds:")
    for name, seconds in startups.items():
        print(f"  {name}: {seconds:.2f}")
