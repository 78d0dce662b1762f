"""Installed outside the checkout, beside the real IoTDB client's `iotdb` package."""

import contextlib
import importlib.metadata
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from ainode_batching._harness.demo.fleet_job import STATEMENT
from ainode_batching._harness.local.jars import MissingProgram, iotdb_jars
from ainode_batching._harness.local.node import LocalNode
from support.demo import kept_demo
from support.golden import assert_within_bound, cases
from support.manual import PAGES
from support.nodes import ROOT, ask
from support.programs import require


def run(*command, folder=None):
    subprocess.run(list(map(str, command)), cwd=folder, check=True, capture_output=True)


def files_in(folder):
    files = (file for file in folder.rglob("*.*") if file.suffix != ".pyc")
    return {file.relative_to(folder): file.read_bytes() for file in files}


@pytest.fixture
def source(tmp_path):
    """The working tree as a git repository of its own, so that building leaves nothing behind."""
    require("git")
    folder = tmp_path / "source"
    for name in ("ainode_batching", "conf", "iotdb"):
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("setup.py", "pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, folder)
    run("git", "init", folder=folder)
    run("git", "add", ".", folder=folder)
    run(
        "git",
        "-c",
        "user.name=test",
        "-c",
        "user.email=test@example.invalid",
        "commit",
        "-m",
        "test",
        folder=folder,
    )
    return folder


@contextlib.contextmanager
def installed(package, target):
    """Yields the new environment's `bin`. It must hold all our files, and uninstall cleanly."""
    venv.create(target)
    packages = Path(sysconfig.get_path("purelib", vars={"base": target}))
    # The client is copied, to share its folder with us. The large dependencies are borrowed.
    client = importlib.metadata.distribution("apache-iotdb").locate_file("iotdb")
    shutil.copytree(client, packages / "iotdb", ignore=shutil.ignore_patterns("__pycache__"))
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    before = files_in(packages / "iotdb")
    pip = [sys.executable, "-m", "pip", "--python", target / "bin" / "python"]
    run(*pip, "install", "--no-deps", "--no-compile", "--ignore-installed", package)
    for name in "ainode_batching", "iotdb/ainode":
        assert files_in(packages / name) == files_in(ROOT / name)
    assert files_in(target / "share/ainode-batching") == files_in(ROOT / "conf")
    yield target / "bin"
    run(*pip, "uninstall", "--yes", "ainode-batching")
    assert files_in(packages / "iotdb") == before


def test_a_wheel_runs_the_demo_which_without_java_says_so(source, weights, tmp_path):
    run(sys.executable, "-m", "build", "--outdir", tmp_path / "dist", source)
    (wheel,) = tmp_path.glob("dist/*.whl")
    with installed(wheel, tmp_path / "venv") as commands:
        command, bare = [commands / "ainode-batching", "demo"], {"PATH": str(commands)}
        refused = subprocess.run(command, cwd=tmp_path, env=bare, capture_output=True, text=True)
        assert refused.returncode == 2 and refused.stderr.startswith("Java is not installed")
        require("javac")
        try:
            iotdb_jars()
        except MissingProgram as error:
            pytest.skip(str(error))
        with kept_demo(tmp_path, commands / "python", PYTHONPATH="") as (printed, children):
            assert sorted(child.name() == "java" for child in children) == [0, 0, 1, 1]
    assert "62 meters have 1,488 rows of forecast" in printed
    assert "Largest difference from the unbatched answers" in printed


def test_a_git_url_gives_a_command_that_serves(source, weights, tmp_path):
    case, models = cases("timer_xl")[3], {"timer_xl": weights["timer_xl"]}
    with installed(f"git+file://{source}", tmp_path / "venv") as commands:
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
    said = subprocess.run(command, cwd=tmp_path, input="", capture_output=True, text=True)
    assert said.stderr.startswith("Cannot talk to IoTDB")
