"""What `ainode-batching install-sql` says before it reaches any IoTDB."""

import os
import subprocess
import sys
import zipfile

import pytest

from ainode_batching._errors import CommandError
from ainode_batching._harness.local.processes import LOOPBACK, free_port
from ainode_batching._sql.build import Builder
from support.programs import require

TABLE_FUNCTIONS = "org/apache/iotdb/udf/api/relational/TableFunction.class"


def refusal(*arguments, **env):
    command = [sys.executable, "-m", "ainode_batching", "install-sql"]
    done = subprocess.run(
        [*command, "--address", f"{LOOPBACK}:{free_port()}", *arguments],
        env=os.environ | env,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 2 and "Traceback" not in done.stderr
    return done.stderr


def hollow_iotdb(folder, *api):
    (folder / "lib").mkdir()
    zipfile.ZipFile(folder / "lib/iotdb-server-1.3.3.jar", "w").close()
    with zipfile.ZipFile(folder / "lib/udf-api-1.3.3.jar", "w") as jar:
        for name in api:
            jar.writestr(name, "")
    return folder


def test_a_wrong_folder(tmp_path):
    assert "is not a folder" in refusal(tmp_path / "missing")
    assert f"{tmp_path} holds no iotdb-server jar" in refusal(tmp_path)


def test_an_iotdb_without_table_functions(tmp_path):
    message = refusal(hollow_iotdb(tmp_path))
    assert "(iotdb-server-1.3.3.jar) has no table functions" in message
    assert "ainode_batching.client.fleet_forecast" in message


def test_a_damaged_jar(tmp_path):
    (hollow_iotdb(tmp_path) / "lib/udf-api-1.3.3.jar").write_text("half a download")
    assert "Cannot read" in refusal(tmp_path)


def test_no_jdk(tmp_path):
    iotdb = hollow_iotdb(tmp_path, TABLE_FUNCTIONS)
    assert "Install a JDK" in refusal(iotdb, PATH=str(tmp_path), JAVA_HOME=str(tmp_path))


def test_an_iotdb_whose_classes_differ(tmp_path):
    require("javac")
    with pytest.raises(CommandError, match=r"does not compile against .* It needs IoTDB 2\.0\.10"):
        Builder(hollow_iotdb(tmp_path, TABLE_FUNCTIONS)).build(tmp_path / "f.jar")


@pytest.mark.parametrize("address", ["127.0.0.1:99999", "http://127.0.0.1:6667", ":6667"])
def test_a_bad_address(tmp_path, address):
    assert "must be a host and a port" in refusal(tmp_path, "--address", address)
