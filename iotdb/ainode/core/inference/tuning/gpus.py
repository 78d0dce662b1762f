"""Asks about GPUs without giving the node either torch or a CUDA context."""

from __future__ import annotations

import json
import os
import shutil
import subprocess
import sys
from collections.abc import Callable
from typing import Any

import pynvml

# One line for each GPU, so that one which fails or hangs does not hide the others. Where torch sees
# none, asking for the first gives the reason.
_LIST = """
import json, torch
for n in range(max(1, torch.cuda.device_count())):
    try:
        gpu = torch.cuda.get_device_properties(n)
        print(json.dumps([str(n), gpu.name, gpu.total_memory, str(gpu.uuid)]), flush=True)
    except Exception as error:
        print(json.dumps([str(n), repr(error)]), flush=True)
"""
_PATIENCE_S = 120
_NVIDIA_FILES, _UVM = ("/dev/nvidiactl", "/proc/driver/nvidia"), "/dev/nvidia-uvm"
_NO_UVM = f". {_UVM} is missing; as root, `nvidia-modprobe -u -c 0` makes it"


def list_gpus(warn: Callable[[str], object] = lambda _: None) -> list[tuple[str, str, int, str]]:
    """The id, name, size and UUID of each that torch can use. `warn` hears about the others."""
    nvidia = shutil.which("nvidia-smi") or any(map(os.path.exists, _NVIDIA_FILES))
    if not (nvidia or os.path.exists("/dev/kfd")):
        return []
    try:
        listed = subprocess.check_output([sys.executable, "-c", _LIST], timeout=_PATIENCE_S)
    except (subprocess.CalledProcessError, subprocess.TimeoutExpired) as error:
        warn(f"The list of GPUs may be incomplete ({type(error).__name__})")
        listed = error.output or b""
    gpus = []
    for line in listed.splitlines():
        if line.startswith(b'["'):
            match json.loads(line):
                case [number, name, total, uuid]:
                    gpus.append((number, name, total, uuid))
                case [number, problem]:
                    advice = _NO_UVM if nvidia and not os.path.exists(_UVM) else ""
                    warn(f"GPU {number} is not used: {problem}{advice}")
    return gpus


def gpu_free_bytes(uuid: str) -> int | None:
    """None where NVIDIA's driver does not know the GPU."""
    try:
        return pynvml.nvmlDeviceGetMemoryInfo(_handle(uuid)).free
    except pynvml.NVMLError:
        return None


def gpu_busy_share(uuid: str) -> float | None:
    """Of the driver's last sampling period, in which any kernel ran. None where it cannot tell."""
    try:
        return pynvml.nvmlDeviceGetUtilizationRates(_handle(uuid)).gpu / 100
    except pynvml.NVMLError:
        return None


def _handle(uuid: str) -> Any:
    pynvml.nvmlInit()
    return pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{uuid}")
