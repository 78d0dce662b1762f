"""`make gpu-check`, with quick stand-ins for its steps."""

import runpy
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

from ainode_batching.cli import _parser
from iotdb.ainode.core.inference.tuning.gpus import list_gpus

ROOT = Path(__file__).parents[2]
SCRIPT = ROOT / "scripts" / "gpu_check.py"
HANGS = """
import signal, subprocess, time
signal.signal(signal.SIGINT, signal.SIG_IGN)
print(subprocess.Popen(["sleep", "600"], start_new_session=True).pid, flush=True)
time.sleep(600)
"""


@pytest.fixture(scope="module")
def script():
    return SimpleNamespace(**runpy.run_path(str(SCRIPT)))


def python(code):
    return [sys.executable, "-c", code]


def test_it_goes_on_after_a_failure_and_a_hang_and_leaves_nothing_running(script, monkeypatch):
    monkeypatch.setitem(script.run.__globals__, "GRACE_S", 0.1)
    results = []
    fails = python("raise SystemExit('the reason')")
    together = {"fails": fails, "hangs": python(HANGS)}
    script.check(together, {"last": python("print('a figure')")}, time.monotonic() + 6, results)
    assert [result.verdict for result in results] == ["FAILED", "TIMED OUT", "ok"]
    assert all(text in script.report("0", results) for text in ("the reason", "a figure"))
    child = int(results[1].output)
    assert not psutil.pid_exists(child) or psutil.Process(child).status() == psutil.STATUS_ZOMBIE


@pytest.mark.parametrize("device", ["cpu", "0"])
def test_its_commands_are_valid_and_it_runs_every_file_that_has_gpu_tests(script, device, tmp_path):
    steps = script.checks(device, tmp_path) | script.benchmarks(device, tmp_path)
    files = {name for name in steps if name.startswith("tests/")}
    marked = (f for f in ROOT.glob("tests/*/*.py") if "pytest.mark." + "gpu" in f.read_text())
    assert files == {str(file.relative_to(ROOT)) for file in marked}
    for name in steps.keys() - files:
        assert _parser(steps[name][3]).parse_args(steps[name][3:]).device == device


@pytest.mark.skipif(bool(list_gpus()), reason="needs a machine with no GPU")
def test_with_no_card_it_fails_at_once_and_says_so(script, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["gpu_check.py", "--report", str(tmp_path / "report")])
    assert script.main() == 1
    report = (tmp_path / "report").read_text()
    assert "There is no GPU 0" in report
    assert "Every required package can be imported" in report


def test_in_a_bare_python_it_names_every_missing_package_and_writes_its_report(script, tmp_path):
    without_site_packages = [sys.executable, "-I", "-S", SCRIPT]
    ended = subprocess.run(without_site_packages, cwd=tmp_path, capture_output=True, text=True)
    assert (ended.returncode, ended.stderr) == (1, "")
    report = (tmp_path / "gpu-check.txt").read_text()
    for package in {"javaproperties", "psutil", "pytest", *script.required_packages()}:
        assert f"  {package}: No module named" in ended.stdout
        assert f"  {package}: No module named" in report


def test_it_names_a_module_that_an_installed_package_lacks(script, tmp_path, monkeypatch):
    (tmp_path / "javaproperties.py").write_text("import its_own_dependency")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "javaproperties", raising=False)
    result = script.check_imports()
    assert result.verdict == "FAILED"
    assert result.output.splitlines()[1:] == [
        "  javaproperties: No module named 'its_own_dependency'"
    ]
