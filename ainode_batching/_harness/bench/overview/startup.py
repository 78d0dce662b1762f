"""How long each command takes before it does the user's work."""

from __future__ import annotations

import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

from ...local import fleet
from ...local.cluster import LocalCluster
from ...local.node import LocalNode
from ...local.runs import install_sql, require_success, run_program, run_statement
from .inputs import FleetSize

# These commands work for as long as the user asks, so only their imports are timed.
_IMPORTED = {
    "verify": "ainode_batching._verify",
    "demo": "ainode_batching._harness.demo.command",
    "bench": "ainode_batching._harness.bench.command",
    "the Python call": "ainode_batching.client",
}


def startup_seconds(cluster: LocalCluster, model_id: str, scratch: Path) -> dict[str, float]:
    """Time each command's start. This also installs the SQL functions, which the cases need."""
    home = scratch / "starting"
    began_s = time.perf_counter()
    with LocalNode(home, {}):
        seconds = {"start, until it serves": time.perf_counter() - began_s}
    programs: dict[str, Callable[[], subprocess.CompletedProcess[str]]] = {
        "explain": partial(run_program, ["explain", "--home", str(home)]),
        "install-sql": partial(install_sql, cluster, model_id),
        "run --dry-run": partial(_dry_run, cluster, model_id),
        **{f"{name}, imports": partial(_import, module) for name, module in _IMPORTED.items()},
    }
    for name, program in programs.items():
        began_s = time.perf_counter()
        require_success(program())
        seconds[name] = time.perf_counter() - began_s
    return seconds


def _import(module: str) -> subprocess.CompletedProcess[str]:
    command = [sys.executable, "-c", f"import {module}"]
    return subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


def _dry_run(cluster: LocalCluster, model_id: str) -> subprocess.CompletedProcess[str]:
    table = FleetSize(1).table
    statement = (
        f"INSERT INTO {table} SELECT time, id, value FROM fleet_forecast(data => "
        f"(SELECT time, id, value FROM {table} WHERE {{slice}}) ORDER BY (id, time), "
        f"model_id => '{model_id}')"
    )
    return run_statement(cluster, statement, fleet.DATABASE, table, "--dry-run")
