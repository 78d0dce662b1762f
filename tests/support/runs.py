import os
import subprocess
from types import SimpleNamespace

from ainode_batching._harness.local.runs import run_command


def start_run(cluster, file, database, table, *options, env=None, **streams):
    command = [*run_command(cluster, file, database, table), *options]
    streams = streams or {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    env = os.environ | {"TZ": "UTC"} | (env or {})
    return subprocess.Popen(command, stdin=subprocess.DEVNULL, text=True, env=env, **streams)


def ended(process):
    try:
        output = process.communicate(timeout=240)[0]
    finally:
        process.kill()
    print(output)
    return SimpleNamespace(status=process.returncode, output=output)
