"""`ainode-batching run` on large fleets, and with each process killed in mid-run.

python benchmarks/run_scale.py

Two DataNodes with 1 GiB of heap and a query timeout of 10 s, and the tests' small Timer-XL.
"""

import contextlib
import re
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
import psutil

from ainode_batching._harness.local.cluster import LocalCluster
from ainode_batching._harness.local.jars import iotdb_jars
from ainode_batching._harness.local.node import LocalNode
from ainode_batching._harness.local.processes import interrupt_on_sigterm
from ainode_batching._harness.local.runs import run_command
from ainode_batching._harness.local.tables import store
from ainode_batching._sql.install import install_function
from ainode_batching._sql.query import query
from ainode_batching._sql.session import Server

MODEL, POINTS, HORIZON, SITE = "timer_xl", 96, 24, 1000
WEIGHTS = Path(__file__).parents[1] / "tests/data/golden" / MODEL
SMALL, LARGE = 10_000, 100_000
COLUMNS = "site STRING TAG, meter STRING TAG, kw DOUBLE FIELD"
JOB = f"""INSERT INTO TARGET SELECT time, site, meter, kw FROM fleet_forecast(
  data => (SELECT time, site, meter, kw FROM SOURCE WHERE {{slice}}) ORDER BY (site, meter, time),
  model_id => '{MODEL}', output_length => {HORIZON})"""


def fill(session):
    meter, step = np.divmod(np.arange(SITE * POINTS), POINTS)
    one_site = {"time": 60_000 * step, "meter": meter.astype(str), "kw": np.sin(step + meter)}
    store(session, "one_site", pd.DataFrame(one_site), ["meter"])
    for size in SMALL, LARGE:
        session.execute_non_query_statement(f"CREATE TABLE fleet{size} ({COLUMNS})")
        for site in range(size // SITE):
            copy = f"INSERT INTO fleet{size} SELECT time, 's{site}', meter, kw FROM one_site"
            session.execute_non_query_statement(copy)
    session.execute_non_query_statement("FLUSH")


def measure(cluster, node, size, victim):
    name = f"{victim}{size}"
    file = node.home / f"{name}.sql"
    file.write_text(JOB.replace("TARGET", name).replace("SOURCE", f"fleet{size}"))
    with contextlib.closing(cluster.table_session("scale")) as session:
        session.execute_non_query_statement(f"CREATE TABLE {name} ({COLUMNS})")
    command = run_command(cluster, file, "scale", f"fleet{size}")

    def slices():
        return [*map(int, re.findall(rf"Run {name} ended a slice: ok=(\d+)", node.log()))]

    began_s, peak, runner = time.monotonic(), 0, psutil.Popen(command, stdin=subprocess.DEVNULL)
    while runner.poll() is None:
        peak = max(peak, runner.memory_info().rss)
        if victim != "none" and sum(slices()) > size // 3:
            if victim == "runner":
                runner.kill()
                runner.wait()
                runner = psutil.Popen(command, stdin=subprocess.DEVNULL)
            elif victim == "node":
                node.process.kill()
                node.start()
            else:
                cluster.restart(1)
            victim = "none"
        time.sleep(0.1)
    seconds, whole = time.monotonic() - began_s, 0
    with contextlib.closing(cluster.table_session("scale")) as session:
        for site in range(size // SITE):
            rows = f"SELECT meter, count(kw) AS n FROM {name} WHERE site = 's{site}' GROUP BY meter"
            whole += (query(session, rows)["n"] == HORIZON).sum()
    print(
        f"{name}: status {runner.returncode} after {seconds:.0f} s, peak {peak / 2**20:.0f} MiB; "
        f"{whole:,} series stored whole, {sum(slices()) - size:,} ended twice, "
        f"{len(slices())} slices of up to {max(slices()):,}",
        flush=True,
    )


def main():
    interrupt_on_sigterm()
    with (
        tempfile.TemporaryDirectory() as scratch,
        LocalCluster(
            Path(scratch), iotdb_jars(), {"query_timeout_threshold": 10_000}, 2
        ) as cluster,
        LocalNode(Path(scratch, "node"), {MODEL: WEIGHTS}, {}, cluster.config_node_port) as node,
    ):
        node.load(MODEL)
        install_function(Server(port=cluster.sql_port), cluster.jars, model_id=MODEL)
        with contextlib.closing(cluster.table_session()) as session:
            session.execute_non_query_statement("CREATE DATABASE scale")
            session.execute_non_query_statement("USE scale")
            fill(session)
        measure(cluster, node, SMALL, "none")
        for victim in "none", "runner", "node", "data_node":
            measure(cluster, node, LARGE, victim)


if __name__ == "__main__":
    main()
