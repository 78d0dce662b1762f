"""Installed outside the checkout, beside the real IoTDB client's `iotdb` package."""

import subprocess
import sys
import venv

import pytest

from ainode_batching._harness.demo.fleet_job import STATEMENT
from ainode_batching._harness.local.node import LocalNode
from support.golden import assert_within_bound, cases
from support.installs import installed, run, source_copy
from support.manual import PAGES
from support.nodes import ask


@pytest.fixture
def source(tmp_path):
    return source_copy(tmp_path)


def test_a_git_url_gives_a_command_that_serves_and_names_a_missing_java(source, weights, tmp_path):
    case, models = cases("timer_xl")[3], {"timer_xl": weights["timer_xl"]}
    with installed(f"git+file://{source}", tmp_path / "venv") as commands:
        demo, bare = [commands / "ainode-batching", "demo"], {"PATH": str(commands)}
        refused = subprocess.run(demo, cwd=tmp_path, env=bare, capture_output=True, text=True)
        assert refused.returncode == 2 and refused.stderr.startswith("Java is not installed")
        command = [str(commands / "ainode-batching"), "start"]
        with LocalNode(tmp_path / "home", models, command=command, env={"PYTHONPATH": ""}) as node:
            answer = ask(node, "timer_xl", case.series, case.horizon)
    assert_within_bound(case.series, answer, case.expected)


def test_the_manuals_recipe_for_a_machine_that_only_calls(source, weights, tmp_path):
    section = PAGES["installing.md"].read_text().partition("only calls the node")[2]
    venv.create(target := tmp_path / "venv")
    pip = [sys.executable, "-m", "pip", "--python", python := target / "bin" / "python"]
    for line in section.split("```")[1].splitlines()[1:]:
        words = line.replace("/path/to/this/clone", str(source)).split()
        run(*pip, *words[1:], "--no-compile")
    assert sum(file.lstat().st_size for file in target.rglob("*")) < 200e6
    script = (
        "import pandas, sys; from ainode_batching.client import fleet_forecast\n"
        "frame = pandas.DataFrame({'time': range(99), 'v': [0, 1, 2] * 33})\n"
        "assert len(fleet_forecast(frame, sys.argv[1], model_id='timer_xl').dropna()) == 96\n"
        "import ainode_batching._sql.install"
    )
    with LocalNode(tmp_path / "home", {"timer_xl": weights["timer_xl"]}) as node:
        run(python, "-I", "-c", script, f"127.0.0.1:{node.port}", folder=tmp_path)
    (tmp_path / "job.sql").write_text(STATEMENT)
    command = [target / "bin/ainode-batching", "run", "job.sql", "--database=d", "--table=t"]
    command.append(f"--address=127.0.0.1:{node.port}")
    process = subprocess.run(command, cwd=tmp_path, input="", capture_output=True, text=True)
    assert process.stderr.startswith("Cannot talk to IoTDB")
