"""What this process may really use: a container's limits count, not the host's totals."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

import psutil

from .gpus import gpu_free_bytes, list_gpus

# Those that torch obeys. The other libraries' own variables reach the pools as they are.
_THREAD_VARIABLES = ("OMP_NUM_THREADS", "OMP_THREAD_LIMIT", "MKL_NUM_THREADS")


@dataclass(frozen=True)
class RemoteLocation:
    """Where a remote device is."""

    machine: str
    slot: str
    """Its id on that machine."""
    cores: int
    is_the_nodes: bool = False
    """Ray also offers what the node's own machine has, if it was started to."""


@dataclass(frozen=True)
class DeviceInfo:
    id: str
    """As in SQL: `cpu`, a GPU's number, or the number that a remote device was given."""
    name: str
    total_bytes: int
    free_bytes: int
    uuid: str = ""
    """A GPU's."""
    home: RemoteLocation | None = None
    """A remote device's."""

    @property
    def is_gpu(self) -> bool:
        return (self.home.slot if self.home else self.id) != "cpu"


@dataclass(frozen=True)
class Resources:
    cpu: DeviceInfo
    cores: int
    gpus: tuple[DeviceInfo, ...] = ()
    thread_limits: Mapping[str, str] = field(default_factory=dict)
    """What the environment says, by variable."""
    warnings: tuple[str, ...] = ()
    """Why a GPU is not among them."""


def probe() -> Resources:
    listed = list_gpus((warnings := list[str]()).append)
    gpus = [DeviceInfo(n, name, total, total, uuid) for n, name, total, uuid in listed]
    return Resources(
        *probe_cpu(),
        tuple(replace(gpu, free_bytes=free_now(gpu)) for gpu in gpus),
        {name: text for name in _THREAD_VARIABLES if (text := os.environ.get(name, "").strip())},
        tuple(warnings),
    )


def free_now(device: DeviceInfo) -> int:
    """Other programs come and go. Where a GPU's driver does not say, it is as last known."""
    free = gpu_free_bytes(device.uuid) if device.is_gpu else probe_cpu()[0].free_bytes
    return min(device.free_bytes if free is None else free, device.total_bytes)


def probe_cpu(root: Path = Path("/")) -> tuple[DeviceInfo, int]:
    memory = psutil.virtual_memory()
    total, free = memory.total, memory.available
    for folder in _cgroup_folders(root, "memory"):
        if limit := _number(folder, "memory.max") or _number(folder, "memory.limit_in_bytes"):
            used = _number(folder, "memory.current") or _number(folder, "memory.usage_in_bytes")
            total = min(total, limit)
            free = min(free, limit - max(0, used - _file_cache_bytes(folder)))

    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    # Two hyper-threads share one set of vector units.
    cores = min(allowed or 1, psutil.cpu_count(logical=False) or allowed or 1)
    for folder in _cgroup_folders(root, "cpu"):
        quota = _number(folder, "cpu.max") or _number(folder, "cpu.cfs_quota_us")
        period = _number(folder, "cpu.max", word=1) or _number(folder, "cpu.cfs_period_us")
        if quota and period:
            cores = min(cores, max(1, quota // period))
    return DeviceInfo("cpu", "cpu", total, max(0, free)), cores


def _cgroup_folders(root: Path, controller: str) -> Iterator[Path]:
    """This process's group and its ancestors, in v2 and v1. Any of them may hold the limit."""
    mount, own = root / "sys/fs/cgroup", {"": "", controller: ""}
    for line in _text(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        own.update({name: path.strip("/") for name in controllers.split(",") if name in own})
    for name, path in own.items():
        for level in (Path(path), *Path(path).parents):
            yield mount / name / level


def _file_cache_bytes(folder: Path) -> int:
    """Counted as used, but given up on demand."""
    words = _text(folder / "memory.stat").split()
    stat = dict(zip(words[::2], map(int, words[1::2]), strict=False))
    kinds = ("active_file", "inactive_file")
    return sum(stat.get(f"total_{kind}", stat.get(kind, 0)) for kind in kinds)


def _number(folder: Path, name: str, word: int = 0) -> int:
    """0 if the file is missing or says that there is no limit."""
    words = _text(folder / name).split()
    return int(words[word]) if len(words) > word and words[word].isdigit() else 0


def _text(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""
