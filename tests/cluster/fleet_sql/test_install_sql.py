"""`ainode-batching install-sql` against a real IoTDB."""

import contextlib
import os
import pty
import select
import shutil
import socket
import socketserver
import ssl
import subprocess
import sys
import threading

import pytest
import trustme

from ainode_batching._errors import CommandError
from ainode_batching._harness.local.processes import LOOPBACK, free_port
from ainode_batching._sql import build
from ainode_batching._sql.install import CheckFailed, install_function
from ainode_batching._sql.session import Server
from iotdb.ainode.core.inference.fleet.functions import fleet_functions
from iotdb.ainode.core.inference.wire import frame
from support.fleet_sql import Sql
from support.scripted_node import sums

ONE_SERIES = (
    "SELECT * FROM fleet_forecast(data => t ORDER BY time, model_id => 'm', output_length => 1)"
)


@pytest.fixture
def sql(cluster, scripted):
    with Sql(cluster, "installing") as sql:
        sql.execute("CREATE TABLE IF NOT EXISTS t (v DOUBLE FIELD)")
        sql.execute("INSERT INTO t VALUES (1, 2), (2, 3)")
        yield sql


@pytest.fixture
def server(cluster):
    return Server(port=cluster.sql_port)


@pytest.fixture
def command(cluster, current_jars):
    address = f"{LOOPBACK}:{cluster.sql_port}"
    return [
        sys.executable,
        "-m",
        "ainode_batching",
        "install-sql",
        current_jars,
        "--address",
        address,
    ]


def run(command, *more, **env):
    done = subprocess.run(
        [*command, *more],
        env=os.environ | env,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
    )
    return done.returncode, done.stdout + done.stderr


@pytest.fixture
def next_release(server, current_jars, scripted, tmp_path, monkeypatch):
    """Edits a copy of the source. Afterwards the real one is installed again."""
    source = shutil.copytree(build.SOURCE, tmp_path / "java")

    def edit(name, old, new):
        text = (source / name).read_text()
        assert old in text
        (source / name).write_text(text.replace(old, new))
        monkeypatch.setattr(build, "SOURCE", source)

    yield edit
    monkeypatch.undo()
    install_function(server, current_jars)


INSTALLED = sorted(map(str.upper, fleet_functions()))


def ours(sql):
    names = sql("SHOW FUNCTIONS")["FunctionName"]
    return sorted(names[names.str.startswith("FLEET")])


def test_it_compiles_with_no_warning(current_jars, tmp_path):
    assert build.Builder(current_jars).build(tmp_path / "f.jar") == ""


def test_awkward_paths_and_a_second_run(sql, command, current_jars, tmp_path):
    home = tmp_path / """it's "my" @IoTDB: é $HOME"""
    home.mkdir()
    (home / "lib").symlink_to(current_jars)
    command[command.index(current_jars)] = home
    for function in INSTALLED:
        sql.execute(f"DROP FUNCTION {function}")
    for outcome in ("Installed", "Up to date"):
        assert run(command, "--jar", home / "it's a.jar", "--model", "o'clock") == (
            0,
            f"{outcome}: {', '.join(fleet_functions())}. A test query reached the AINode, which "
            "accepts requests for o'clock. The test does not show that the model loads or runs.\n",
        )
    assert sql(ONE_SERIES)["v"].tolist() == [5]


def test_an_upgrade_runs_the_new_code(sql, server, current_jars, next_release):
    next_release("Output.java", "writeDouble(values[row])", "writeDouble(-values[row])")
    assert "Upgraded: " in install_function(server, current_jars)
    assert sql(ONE_SERIES)["v"].tolist() == [-5]
    assert ours(sql) == INSTALLED


def test_an_upgrade_that_fails_its_check_leaves_the_old(sql, server, current_jars, next_release):
    next_release("Frame.java", f"VERSION = {frame.VERSION}", "VERSION = 99")
    with pytest.raises(CheckFailed, match=r"The old fleet_forecast stays.*version 99"):
        install_function(server, current_jars)
    assert sql(ONE_SERIES)["v"].tolist() == [5]
    assert ours(sql) == INSTALLED


def test_an_upgrade_that_fails_halfway_restores_the_old(
    sql, scripted, server, current_jars, next_release, tmp_path
):
    next_release("Output.java", "writeDouble(values[row])", "writeDouble(2 * values[row])")
    jar = tmp_path / "f.jar"

    def lose_the_jar(chunk):
        jar.unlink(missing_ok=True)
        return sums(chunk)

    scripted.script = lose_the_jar
    with pytest.raises(CommandError, match="The DataNode cannot read"):
        install_function(server, current_jars, jar=jar)
    assert sql(ONE_SERIES)["v"].tolist() == [5]


def test_a_jar_that_the_datanode_cannot_see(sql, server, current_jars, next_release, tmp_path):
    next_release("Output.java", "writeDouble(values[row])", "writeDouble(3 * values[row])")
    with pytest.raises(CommandError, match=r"The DataNode cannot read file:.*--jar.*--uri"):
        install_function(server, current_jars, uri=(tmp_path / "elsewhere.jar").as_uri())
    assert sql(ONE_SERIES)["v"].tolist() == [5]


def test_the_function_outlives_its_class_loader(cluster, sql, current_jars):
    # Registered anew and not yet run, as after a restart.
    sql.execute("DROP FUNCTION fleet_forecast")
    class_name = build.Builder(current_jars).class_names["fleet_forecast"]
    sql.execute(f"CREATE FUNCTION fleet_forecast AS '{class_name}'")
    # The tree model's functions share the loader, and ours is not reloaded with them.
    with contextlib.closing(cluster.tree_session()) as tree:
        tree.execute_non_query_statement(
            "CREATE FUNCTION my_sin AS 'org.apache.iotdb.commons.udf.builtin.UDTFSin'"
        )
    assert sql(ONE_SERIES)["v"].tolist() == [5]


def test_a_failed_check_exits_1(command, scripted, monkeypatch):
    monkeypatch.setattr(frame, "VERSION", 3)
    status, output = run(command)
    assert status == 1 and "is installed, but its check failed" in output


def test_wrong_credentials(command, sql):
    status, output = run(command, IOTDB_PASSWORD="not this")
    assert status == 2 and "refused the user root: 801" in output and "not this" not in output


def test_a_user_without_the_privilege(command, sql, server, current_jars, next_release):
    sql.execute("CREATE USER reader 'Reader-2026-pass'")
    next_release("Output.java", "writeDouble(values[row])", "writeDouble(4 * values[row])")
    reader = Server(port=server.port, user="reader", password="Reader-2026-pass")
    with pytest.raises(CommandError, match=r"refused the user reader: 803"):
        install_function(reader, current_jars)


def test_a_terminal_is_asked_for_the_password(command, sql):
    keyboard, terminal = pty.openpty()
    with subprocess.Popen(
        command, stdin=terminal, stderr=subprocess.PIPE, start_new_session=True
    ) as child:
        assert child.stderr.read(23) == b"IoTDB password for root"
        os.write(keyboard, b"not this\n")
        assert b"801" in child.stderr.read()
    os.close(keyboard)
    os.close(terminal)


def test_a_wrong_port(cluster, command):
    for port in (free_port(), cluster.config_node_port):
        status, output = run(command, "--address", f"{LOOPBACK}:{port}")
        assert status == 2 and f"Cannot talk to IoTDB at {LOOPBACK}:{port}" in output


def test_tls(cluster, command, sql, tmp_path):
    authority, context = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert(LOOPBACK).configure_cert(context)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")

    class Terminator(socketserver.BaseRequestHandler):
        def handle(self):
            with (
                context.wrap_socket(self.request, server_side=True) as outer,
                socket.create_connection((LOOPBACK, cluster.sql_port)) as inner,
            ):
                while source := select.select([outer, inner], [], [])[0][0]:
                    if not (data := source.recv(1 << 16)):
                        return
                    (inner if source is outer else outer).sendall(data)

    with socketserver.TCPServer((LOOPBACK, 0), Terminator) as front:
        threading.Thread(target=front.handle_request, daemon=True).start()
        address = f"{LOOPBACK}:{front.server_address[1]}"
        status, output = run(command, "--address", address, "--ca-certs", tmp_path / "ca.pem")
    assert (status, "Up to date: " in output) == (0, True), output
