"""What the tests of the SQL function share."""

import contextlib
import re
import shutil
import subprocess
import time
from pathlib import Path

import psutil

from ainode_batching._harness.local.cluster import LocalCluster
from ainode_batching._harness.local.processes import LOOPBACK
from ainode_batching._harness.local.tables import store
from ainode_batching._sql.install import CheckFailed, install_function
from ainode_batching._sql.query import query
from ainode_batching._sql.session import Server
from iotdb.table_session import TableSession, TableSessionConfig
from iotdb.utils.exception import StatementExecutionException

from .scripted_node import ScriptedNode
from .sql import remove_ainode

HOUR_MS = 3_600_000
START_MS = 1_767_225_600_000


@contextlib.contextmanager
def cluster_with_function(home, jars, properties=None):
    with LocalCluster(home, jars, properties) as cluster:
        cluster.home = home
        try:
            install_function(Server(port=cluster.sql_port), jars)
        except CheckFailed as failure:
            assert "no AINode can be reached" in str(failure)
        yield cluster


@contextlib.contextmanager
def removed_afterwards(cluster):
    """Remove the AINode at the end. Enter it after the node: removing a stopped one is slow."""
    try:
        yield
    finally:
        remove_ainode(cluster)


@contextlib.contextmanager
def scripted_node(cluster, home):
    with ScriptedNode() as node:
        node.join(cluster, home)
        with removed_afterwards(cluster):
            yield node


class Sql:
    """A table session. Calling it runs a query."""

    def __init__(self, cluster, database=None, zone="UTC"):
        urls = [f"{LOOPBACK}:{cluster.sql_port}"]
        self.session = TableSession(
            TableSessionConfig(urls, time_zone=zone, enable_redirection=False)
        )
        if database:
            self.execute(f"CREATE DATABASE IF NOT EXISTS {database}")
            self.execute(f"USE {database}")

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.session.close()

    def __call__(self, statement):
        # IoTDB may keep what a finished query reserved for sorting for another second.
        for _ in range(30):
            try:
                return query(self.session, statement)
            except StatementExecutionException as error:
                if "not enough memory to execute current fragment" not in str(error):
                    raise
                time.sleep(0.5)
        return query(self.session, statement)

    def execute(self, statement):
        self.session.execute_non_query_statement(statement)

    def store(self, table, frame, tags):
        store(self.session, table, frame, tags)


def texts_of(column):
    """Return the column as a list, with None for NULL, which pandas 3 would give as NaN."""
    return column.to_numpy(object, na_value=None).tolist()


def ticks(times, unit="ms"):
    return times.dt.as_unit(unit).astype("int64").to_numpy()


def function_is_running(cluster, inside=""):
    """Whether any thread of the DataNode is in our code, or in that class of it."""
    (data_node,) = (
        process
        for process in psutil.Process().children()
        if process.status() != psutil.STATUS_ZOMBIE
        and f"-DIOTDB_HOME={cluster.home}" in process.cmdline()
        and "org.apache.iotdb.db.service.DataNode" in process.cmdline()
    )
    jcmd = Path(shutil.which("javac")).resolve().with_name("jcmd")
    dump = subprocess.check_output([jcmd, str(data_node.pid), "Thread.print"], text=True)
    return bool(re.search(rf"ainodebatching\.fleet\.\w+\.{inside}", dump))
