"""Asks about GPUs without giving the node either torch or a CUDA context."""

from __future__ import annotations

import json
import logging
import os
import shutil
import subprocess
import sys
from typing import Any

import pynvml

_log = logging.getLogger(__name__)

# One line for each GPU, so that one which fails or hangs does not hide the others.
_LIST = """
import json, torch
for n in range(torch.cuda.device_count()):
    try:
        gpu = torch.cuda.get_device_properties(n)
        print(json.dumps([str(n), gpu.name, gpu.total_memory, str(gpu.uuid)]), flush=True)
    except Exception as error:
        print(json.dumps([str(n), repr(error)]), flush=True)
"""
_PATIENCE_S = 120


def list_gpus() -> list[tuple[str, str, int, str]]:
    """The id, name, size and UUID of each that torch can use."""
    if not (shutil.which("nvidia-smi") or any(map(os.path.exists, ("/dev/nvidiactl", "/dev/kfd")))):
        return []
    try:
        listed = subprocess.check_output([sys.executable, "-c", _LIST], timeout=_PATIENCE_S)
    except (subprocess.CalledProcessError, subprocess.TimeoutExpired) as error:
        _log.warning("The list of GPUs may be incomplete (%s)", type(error).__name__)
        listed = error.output or b""
    gpus = []
    for line in listed.splitlines():
        if line.startswith(b'["'):
            match json.loads(line):
                case [number, name, total, uuid]:
                    gpus.append((number, name, total, uuid))
                case [number, problem]:
                    _log.warning("GPU %s is not used: %s", number, problem)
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
