"""Starts a pool's process, or another child of the node."""

from __future__ import annotations

import os
import socket
import subprocess
import sys

# The entry is in the top-level package, whose import makes our part of `iotdb` importable.
POOL_ENTRY = "ainode_batching._pool"


def spawn(entry: str, channel: socket.socket) -> subprocess.Popen[bytes]:
    """Run the module `entry` in a child, with the socket's file descriptor as its one argument.

    The socket is closed in this process.
    """
    # The child must find the same AINode, and the same user's classes, as the node did.
    path = os.pathsep.join(map(os.path.abspath, sys.path))
    with channel:
        return subprocess.Popen(
            [sys.executable, "-P", "-m", entry, str(channel.fileno())],
            pass_fds=[channel.fileno()],
            # The child exits when this pipe closes, even if its parent was killed.
            stdin=subprocess.PIPE,
            # Ctrl-C is for the node, which drains its pools before it ends them.
            start_new_session=True,
            env=pool_environment() | {"PYTHONPATH": path},
        )


def describe_exit(status: int) -> str:
    """Describe a process's return code, such as "signal 9" or "exit status 1"."""
    return f"signal {-status}" if status < 0 else f"exit status {status}"


def pool_environment() -> dict[str, str]:
    """Return a pool's environment, with the settings that torch and others read at import.

    The user's own variables override our defaults, but cannot make float32 less precise.
    """
    # OpenMP's threads spin for milliseconds by default. When another process wants the cores, as a
    # DataNode on the same machine does, that makes a step several times slower.
    defaults = {"GOMP_SPINCOUNT": "20000"}
    # oneDNN and torch each keep a kernel for every new shape, and those scatter through the heap.
    defaults |= {"ONEDNN_PRIMITIVE_CACHE_CAPACITY": "256", "LRU_CACHE_CAPACITY": "256"}
    # transformers 5 would draw a progress bar into the node's log at each load.
    defaults["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
    if sys.platform == "linux":
        # Huge pages under the weights save a few percent of each step.
        defaults["THP_MEM_ALLOC_ENABLE"] = "1"
    # Some container images cut float32 products to 11 or 8 bits, which would change answers.
    true_float32 = {
        "TORCH_ALLOW_TF32_CUBLAS_OVERRIDE": "0",
        "NVIDIA_TF32_OVERRIDE": "0",
        "ONEDNN_DEFAULT_FPMATH_MODE": "STRICT",
    }
    return defaults | dict(os.environ) | true_float32
