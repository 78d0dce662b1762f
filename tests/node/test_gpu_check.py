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


def test_it_goes_on_after_a_failure_and_a_hang_and_leaves_nothing_running(script):
    results, fails = [], python("raise SystemExit('the reason')")
    together = {"fails": fails, "hangs": python(HANGS)}
    script.check(together, {"last": python("print('a figure')")}, time.monotonic() + 20, results)
    assert [each.verdict for each in results] == ["FAILED", "TIMED OUT", "ok"]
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
def test_with_no_card_it_fails_at_once_and_says_so(tmp_path):
    ended = subprocess.run([sys.executable, SCRIPT], cwd=tmp_path, capture_output=True)
    assert ended.returncode == 1
    assert "There is no GPU 0" in (tmp_path / "gpu-check.txt").read_text()
