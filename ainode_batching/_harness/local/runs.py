from __future__ import annotations

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from .cluster import LocalCluster
from .processes import LOOPBACK


def run_command(cluster: LocalCluster, file: Path, database: str, table: str) -> list[str]:
    command = [sys.executable, "-m", "ainode_batching", "run", str(file), "--database", database]
    return [*command, "--table", table, "--address", f"{LOOPBACK}:{cluster.sql_port}"]


def run_statement(
    cluster: LocalCluster, statement: str, database: str, table: str, *options: str
) -> subprocess.CompletedProcess[str]:
    """`ainode-batching run nightly.sql`, as a user starts it. All that it says is in `stdout`."""
    with tempfile.TemporaryDirectory() as scratch:
        (file := Path(scratch, "nightly.sql")).write_text(statement, "utf-8")
        return subprocess.run(
            [*run_command(cluster, file, database, table), *options],
            # The user's own password is for another IoTDB.
            env=os.environ | {"IOTDB_PASSWORD": ""},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
