"""The benchmark and the demo are loaded only for their own commands."""

import subprocess
import sys

import pytest

from ainode_batching._harness.local.node import LocalNode

TRACED = [sys.executable, "-X", "importtime", "-m", "ainode_batching"]


def test_a_serving_node_has_imported_none_of_the_harness(tmp_path):
    with LocalNode(tmp_path, {}, command=[*TRACED, "start", "--standalone"]) as node:
        imported = [line for line in node.log().splitlines() if line.startswith("import time")]
    assert [line for line in imported if "ainode_batching.cli" in line]
    assert [line for line in imported if "ainode_batching._harness" in line] == []


@pytest.mark.parametrize(
    ("command", "shown"), [([], "Measure speed"), (["demo"], "--keep"), (["bench"], "--checkout")]
)
def test_help(command, shown):
    run = subprocess.run([*TRACED, *command, "--help"], capture_output=True, text=True, check=True)
    assert shown in run.stdout
    assert ("ainode_batching._harness" in run.stderr) == (command == ["bench"])
