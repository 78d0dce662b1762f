"""The exit status and the time zone of `run`, as far as they need no IoTDB."""

import os
import subprocess
import sys

import pytest

from ainode_batching._errors import CommandError
from ainode_batching._sql import session

CRASH = """
from ainode_batching import cli
from ainode_batching._run import command
command.run = lambda *_, **__: 1 / 0
cli.main(["run", "job.sql", "--database", "d", "--table", "t", "--dry-run"])
"""


def test_an_uncaught_exception_does_not_say_that_the_run_has_ended():
    crashed = subprocess.run([sys.executable, "-c", CRASH], capture_output=True, text=True)
    assert crashed.returncode == 3 and "ZeroDivisionError" in crashed.stderr


def test_a_log_on_a_full_disk_does_not_change_the_status(tmp_path):
    command = [sys.executable, "-m", "ainode_batching", "run", tmp_path / "missing.sql"]
    options = ["--database", "d", "--table", "t", "--dry-run"]
    with open("/dev/full", "w") as full:
        assert subprocess.run([*command, *options], stdout=full, stderr=full).returncode == 2


@pytest.mark.parametrize(
    ("setting", "zone"),
    [
        ("Europe/Berlin", "Europe/Berlin"),
        (":America/New_York", "America/New_York"),
        ("/usr/share/zoneinfo/Asia/Tokyo", "Asia/Tokyo"),
        ("CET", "CET"),
        ("", "UTC"),
        ("UTC0", "UTC"),
    ],
)
def test_tz_names_a_zone(setting, zone, monkeypatch):
    monkeypatch.setenv("TZ", setting)
    assert session.local_zone() == zone


@pytest.mark.parametrize("setting", ["Europe/Berln", "CET-1CEST", "UTC+2", "europe/berlin", "/tmp"])
def test_any_other_tz_is_refused_by_name(setting, monkeypatch):
    monkeypatch.setenv("TZ", setting)
    with pytest.raises(CommandError, match=r"TZ is '.*Set TZ to a name such as Europe/Berlin"):
        session.local_zone()


def test_a_reader_that_has_left_causes_no_traceback(tmp_path):
    read_end, write_end = os.pipe()
    os.close(read_end)
    command = [sys.executable, "-m", "ainode_batching", "explain", "--home", tmp_path]
    ended = subprocess.run(command, stdout=write_end, stderr=subprocess.PIPE, text=True)
    os.close(write_end)
    assert (ended.returncode, ended.stderr) == (3, "")
