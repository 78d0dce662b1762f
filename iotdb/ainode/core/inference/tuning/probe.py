"""Finds the memory, cores and GPUs that this process may use, within any container's limits."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

import psutil

from .gpus import gpu_free_bytes, list_gpus

# torch follows these variables. Those of other libraries reach the pools unchanged.
_THREAD_VARIABLES = ("OMP_NUM_THREADS", "OMP_THREAD_LIMIT", "MKL_NUM_THREADS")


@dataclass(frozen=True)
class RemoteLocation:
    """Where a remote device is."""

    machine: str
    slot: str
    """Its id on that machine."""
    cores: int
    is_node_machine: bool = False
    """Whether this is the node's own machine, whose devices Ray may offer a second time."""


@dataclass(frozen=True)
class DeviceInfo:
    """A CPU or a GPU on which pools can run."""

    id: str
    """As in SQL: `cpu`, a GPU's number, or the number that a remote device was given."""
    name: str
    total_bytes: int
    free_bytes: int
    uuid: str = ""
    """A GPU's UUID. It is empty for a CPU."""
    remote_location: RemoteLocation | None = None
    """Where a remote device is. It is None for the node's own devices."""

    @property
    def is_gpu(self) -> bool:
        """Whether the device is a GPU, here or on another machine."""
        return (self.remote_location.slot if self.remote_location else self.id) != "cpu"


@dataclass(frozen=True)
class Resources:
    """What this process may use."""

    cpu: DeviceInfo
    cores: int
    gpus: tuple[DeviceInfo, ...] = ()
    thread_limits: Mapping[str, str] = field(default_factory=dict)
    """The environment variables that limit the threads, with their text."""
    warnings: tuple[str, ...] = ()
    """The reasons why any GPUs were left out."""


def probe() -> Resources:
    """Measure this machine. It can take seconds if there are GPUs."""
    warnings: list[str] = []
    gpus = []
    for gpu_id, name, total_bytes, uuid in list_gpus(warnings.append):
        gpu = DeviceInfo(gpu_id, name, total_bytes, free_bytes=total_bytes, uuid=uuid)
        gpus.append(replace(gpu, free_bytes=read_free_bytes(gpu)))
    thread_limits = {}
    for name in _THREAD_VARIABLES:
        if text := os.environ.get(name, "").strip():
            thread_limits[name] = text
    cpu, cores = probe_cpu()
    return Resources(cpu, cores, tuple(gpus), thread_limits, tuple(warnings))


def read_free_bytes(device: DeviceInfo) -> int:
    """Return a device's free memory now, or the last known figure if its driver gives none."""
    free = gpu_free_bytes(device.uuid) if device.is_gpu else probe_cpu()[0].free_bytes
    return min(device.free_bytes if free is None else free, device.total_bytes)


def probe_cpu(root: Path = Path("/")) -> tuple[DeviceInfo, int]:
    """Return the CPU with its usable memory, and the number of usable cores."""
    return _probe_memory(root), _probe_cores(root)


def _probe_memory(root: Path) -> DeviceInfo:
    memory = psutil.virtual_memory()
    total = memory.total
    free = memory.available
    for folder in _cgroup_folders(root, "memory"):
        if limit := _read_either(folder, "memory.max", "memory.limit_in_bytes"):
            used = _read_either(folder, "memory.current", "memory.usage_in_bytes")
            total = min(total, limit)
            free = min(free, limit - max(0, used - _file_cache_bytes(folder)))
    return DeviceInfo("cpu", "cpu", total, max(0, free))


def _probe_cores(root: Path) -> int:
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    # Two hyper-threads share one set of vector units.
    cores = min(allowed or 1, psutil.cpu_count(logical=False) or allowed or 1)
    for folder in _cgroup_folders(root, "cpu"):
        quota = _read_either(folder, "cpu.max", "cpu.cfs_quota_us")
        period = _read_either(folder, "cpu.max", "cpu.cfs_period_us", v2_word=1)
        if quota and period:
            cores = min(cores, max(1, quota // period))
    return cores


def _cgroup_folders(root: Path, controller: str) -> Iterator[Path]:
    """Yield the folders of this process's cgroup and its ancestors. Any may hold the limit."""
    mount = root / "sys/fs/cgroup"
    # Version 2 has one hierarchy with an empty name. Version 1 has one for each controller.
    group_paths = {"": "", controller: ""}
    for line in _read_text(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        for hierarchy in controllers.split(","):
            if hierarchy in group_paths:
                group_paths[hierarchy] = path.strip("/")
    for hierarchy, path in group_paths.items():
        for level in (Path(path), *Path(path).parents):
            yield mount / hierarchy / level


def _file_cache_bytes(folder: Path) -> int:
    """Return the group's page cache, which counts as used but is given up on demand."""
    words = _read_text(folder / "memory.stat").split()
    stat = dict(zip(words[::2], map(int, words[1::2]), strict=False))
    kinds = ("active_file", "inactive_file")
    return sum(stat.get(f"total_{kind}", stat.get(kind, 0)) for kind in kinds)


def _read_either(folder: Path, v2_name: str, v1_name: str, v2_word: int = 0) -> int:
    """Return a number from its cgroup v2 file, or else from its v1 file."""
    return _read_number(folder, v2_name, v2_word) or _read_number(folder, v1_name)


def _read_number(folder: Path, name: str, word: int = 0) -> int:
    """Return a number from a cgroup file, or 0 if the file is missing or sets no limit."""
    words = _read_text(folder / name).split()
    return int(words[word]) if len(words) > word and words[word].isdigit() else 0


def _read_text(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""
