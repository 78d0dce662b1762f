"""The `ainode-batching` command in a process of its own, against a local cluster."""

from __future__ import annotations

import os
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from ..._errors import CommandError
from .cluster import LocalCluster
from .processes import LOOPBACK, python_path

# With -P, a source tree in the working directory cannot hide the one on PYTHONPATH.
_PROGRAM = (sys.executable, "-P", "-m", "ainode_batching")


def run_command(cluster: LocalCluster, file: Path, database: str, table: str) -> list[str]:
    """Return the command line of `ainode-batching run` for this cluster."""
    return [*_PROGRAM, *_run_arguments(cluster, file, database, table)]


def run_statement(
    cluster: LocalCluster,
    statement: str,
    database: str,
    table: str,
    *options: str,
    checkout: Path | None = None,
) -> subprocess.CompletedProcess[str]:
    """Run `ainode-batching run nightly.sql`, as a user starts it."""
    with tempfile.TemporaryDirectory() as scratch:
        file = Path(scratch, "nightly.sql")
        file.write_text(statement, "utf-8")
        return run_program([*_run_arguments(cluster, file, database, table), *options], checkout)


def install_sql(
    cluster: LocalCluster, model_id: str, checkout: Path | None = None
) -> subprocess.CompletedProcess[str]:
    """Run `ainode-batching install-sql` on this cluster."""
    arguments = ["install-sql", str(cluster.jars), "--model", model_id, *_address(cluster)]
    return run_program(arguments, checkout)


def run_program(
    arguments: Sequence[str], checkout: Path | None = None
) -> subprocess.CompletedProcess[str]:
    """Run `ainode-batching` from this source tree or another. All its output is in `stdout`."""
    env = {
        "PYTHONPATH": python_path(checkout),
        # The user's password, if one is set, belongs to another IoTDB.
        "IOTDB_PASSWORD": "",
    }
    return subprocess.run(
        [*_PROGRAM, *arguments],
        env=os.environ | env,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def require_success(finished: subprocess.CompletedProcess[str]) -> None:
    """Raise CommandError with the program's output, unless its exit status is 0."""
    if finished.returncode:
        raise CommandError(f"{shlex.join(finished.args)} failed:\n{finished.stdout}")


def _run_arguments(cluster: LocalCluster, file: Path, database: str, table: str) -> list[str]:
    return ["run", str(file), "--database", database, "--table", table, *_address(cluster)]


def _address(cluster: LocalCluster) -> list[str]:
    return ["--address", f"{LOOPBACK}:{cluster.sql_port}"]
