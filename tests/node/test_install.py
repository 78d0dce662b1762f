"""Installed outside the checkout, beside the real IoTDB client's `iotdb` package."""

import importlib.metadata
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from ainode_batching._local.node import LocalNode
from support.golden import assert_within_bound, cases
from support.nodes import ROOT, ask
from support.programs import require


def run(*command, folder=None):
    subprocess.run(list(map(str, command)), cwd=folder, check=True, capture_output=True)


def files_in(folder):
    return {file.relative_to(folder): file.read_bytes() for file in folder.rglob("*.*")}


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


@pytest.mark.parametrize("form", ["wheel", "git"])
def test_an_installed_copy_serves_a_forecast_and_uninstalls_cleanly(
    form, source, weights, tmp_path
):
    target = tmp_path / "venv"
    venv.create(target)
    packages = Path(sysconfig.get_path("purelib", vars={"base": target}))
    # The client is copied, to share its folder with us. The large dependencies are borrowed.
    client = importlib.metadata.distribution("apache-iotdb").locate_file("iotdb")
    shutil.copytree(client, packages / "iotdb")
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    before = set((packages / "iotdb").rglob("*.py"))
    pip = [sys.executable, "-m", "pip", "--python", target / "bin" / "python"]
    if form == "wheel":
        run(sys.executable, "-m", "build", "--outdir", tmp_path / "dist", source)
    package = next(tmp_path.glob("dist/*.whl")) if form == "wheel" else f"git+file://{source}"
    run(*pip, "install", "--no-deps", "--ignore-installed", package)

    command, case = [str(target / "bin" / "ainode-batching"), "start"], cases("timer_xl")[3]
    models = {"timer_xl": weights["timer_xl"]}
    with LocalNode(tmp_path / "home", models, command=command, env={"PYTHONPATH": ""}) as node:
        assert_within_bound(
            case.series, ask(node, "timer_xl", case.series, case.horizon), case.expected
        )

    assert (packages / "iotdb/ainode/core/inference/api/py.typed").exists()
    assert files_in(target / "share/ainode-batching") == files_in(ROOT / "conf")
    run(*pip, "uninstall", "--yes", "ainode-batching")
    assert set((packages / "iotdb").rglob("*.py")) == before
