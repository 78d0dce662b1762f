import contextlib
import signal
import sys

import psutil

from ainode_batching._harness.local.processes import Process

from .nodes import WITH_TEST_PLUGINS, all_gone, eventually

_SMALL_DEMO = """
from ainode_batching import cli
from ainode_batching._harness.demo import single_calls as calls
calls.SENSORS, calls.CLIENTS, calls.ROUNDS = 8, 8, 1
cli.main(["demo", "--keep"])
"""


@contextlib.contextmanager
def kept_demo(folder, python=sys.executable, **env):
    """Run a small `demo --keep`, and yield its output and children. Ctrl-C must end them all."""
    command = [str(python), "-c", _SMALL_DEMO]
    demo = Process("The demo", command, folder / "demo.log", WITH_TEST_PLUGINS | env)
    try:
        demo.wait_until(lambda: "Press Ctrl-C" in demo.log.read_text(), patience_s=500)
        children = psutil.Process(demo.popen.pid).children(recursive=True)
        yield demo.log.read_text(), children
        demo.popen.send_signal(signal.SIGINT)
        assert demo.popen.wait(60) == 0
    finally:
        demo.stop()
    assert eventually(lambda: all_gone(children))
