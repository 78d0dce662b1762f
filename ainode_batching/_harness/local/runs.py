from __future__ import annotations

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from .cluster import LocalCluster
from .processes import LOOPBACK


def run_statement(
    cluster: LocalCluster, statement: str, database: str, table: str, *options: str
) -> subprocess.CompletedProcess[str]:
    """`ainode-batching run nightly.sql`, as a user starts it. All that it says is in `stdout`."""
    with tempfile.TemporaryDirectory() as scratch:
        (file := Path(scratch, "nightly.sql")).write_text(statement, "utf-8")
        command = [sys.executable, "-m", "ainode_batching", "run", str(file), *options]
        command += ["--database", database, "--table", table]
        return subprocess.run(
            [*command, "--address", f"{LOOPBACK}:{cluster.sql_port}"],
            # The user's own password is for another IoTDB.
            env=os.environ | {"IOTDB_PASSWORD": ""},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
