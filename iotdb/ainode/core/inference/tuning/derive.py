"""The formulas. The manual's configuration page states each of them."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from ..api.errors import printable
from . import keys
from .file import Entry, SettingsError, read_file
from .keys import KEYS, PROFILES
from .probe import DeviceInfo, Resources
from .settings import DeviceBudget, Settings

PROPERTIES_FILE = Path("conf/iotdb-ainode.properties")
GPU_RATIO, CPU_RATIO = 0.55, 0.25

_MIB = 1024**2
_TYPICAL_MODEL_BYTES = 512 * _MIB
_TYPICAL_SERIES_BYTES = 4 * _MIB
_LEAST_WORKING_BYTES = 128 * _MIB
# A GPU takes about as long to begin a step as to compute a hundred series.
_LARGEST_CPU_BATCH, _LARGEST_GPU_BATCH = 1024, 4096
# Each queued request holds one of a DataNode's 1,000 connections.
_LONGEST_QUEUE = 800
_QUEUED_REQUEST_BYTES = 64 * 1024
_DATANODE_TIMEOUT_MS = 60_000

CheckValue = Callable[[Any], object]


def load_settings(home: Path, resources: Resources, checks: Mapping[str, CheckValue]) -> Settings:
    """Raises SettingsError with every problem. A check raises ValueError for a bad value."""
    file = read_file(home / PROPERTIES_FILE)
    for name, check in checks.items():
        if written := file.entries.get(name):
            try:
                check(written.value)
            except ValueError as error:
                file.problems.append(f"{written.source}: {name}: {error}")
    if file.problems:
        raise SettingsError(file.problems + file.warnings)

    entries = {name: Entry(key.default, "default") for name, key in KEYS.items()} | file.entries
    devices = {d.id: _budget(d, entries) for d in (*resources.gpus, resources.cpu)}
    derived = _from_profile(entries) | _from_probe(devices)
    threads = _threads(file.entries.get(keys.THREADS), resources, file.warnings)
    derived |= {keys.THREADS: threads, "threads": threads}
    entries |= derived | file.entries
    if entries[keys.TIMEOUT].value >= _DATANODE_TIMEOUT_MS:
        file.warnings.append(
            f"{entries[keys.TIMEOUT].source}: {keys.TIMEOUT} is not below a DataNode's default "
            "60 s, after which it sends the request again; raise dn_connection_timeout_ms too"
        )
    warnings = *file.warnings, *resources.warnings
    return Settings(home, entries, frozenset(file.entries), devices, warnings)


def remote_budget(device: DeviceInfo, settings: Settings) -> DeviceBudget:
    """What was derived for the node's own device does not apply to it."""
    derived = {keys.RATIO, keys.MAX_BATCH_SIZE} - settings.written
    return _budget(device, {**settings.entries, **dict.fromkeys(derived, Entry(None, "default"))})


def _budget(device: DeviceInfo, entries: Mapping[str, Entry]) -> DeviceBudget:
    ratio = entries[keys.RATIO].value or (GPU_RATIO if device.is_gpu else CPU_RATIO)
    budget = int(ratio * device.total_bytes)
    model_bytes = max(entries[keys.MEMORY_MAP].value.values(), default=_TYPICAL_MODEL_BYTES)
    pool_bytes = model_bytes * entries[keys.EXTRA_MEMORY].value
    # Half of what the weights leave is for activations, and half for caches.
    activations = max(budget - model_bytes, _LEAST_WORKING_BYTES) // 2
    largest = _LARGEST_GPU_BATCH if device.is_gpu else _LARGEST_CPU_BATCH
    ceiling = min(activations // _TYPICAL_SERIES_BYTES, largest)
    max_batch_size = entries[keys.MAX_BATCH_SIZE].value or ceiling
    return DeviceBudget(device, ratio, budget, int(budget // pool_bytes), max_batch_size)


def _threads(written: Entry | None, resources: Resources, warnings: list[str]) -> Entry:
    if written:
        if written.value > resources.cores:
            warnings.append(
                f"{written.source}: {keys.THREADS} is more than the {resources.cores} cores that "
                "this process may use, which usually makes steps slower"
            )
        return written
    limits = [Entry(resources.cores, "probe")]
    for name, text in resources.thread_limits.items():
        try:
            # OpenMP takes a list, whose first number is for the outermost level.
            count = KEYS[keys.THREADS].read(text.partition(",")[0].strip())
        except ValueError as expected:
            warnings.append(f"{name}='{printable(text)}' is ignored: it must be {expected}")
        else:
            limits.append(Entry(count, f"environment variable {name}"))
    return min(limits, key=lambda limit: limit.value)


def _from_profile(entries: Mapping[str, Entry]) -> dict[str, Entry]:
    name = entries[keys.PROFILE].value
    profile, source = PROFILES[name], f"profile {name}"
    window = Entry(profile.window_ms, source)
    if entries[keys.WINDOW].value is not None:
        window = entries[keys.WINDOW]
    elif (legacy := entries[keys.INTERVAL]).value is not None:
        window = Entry(legacy.value, f"legacy key {keys.INTERVAL}, {legacy.source}")
    deadline = Entry(profile.deadline_ms, source)
    if window.value > deadline.value:
        deadline = Entry(window.value, f"raised to the window, {window.source}")
    bucket = Entry(f"{profile.bucket_patches} x the model's patch", source)
    return {
        keys.WINDOW: window,
        keys.DEADLINE: deadline,
        keys.INPUT_BUCKET: bucket,
        keys.OUTPUT_BUCKET: bucket,
        "padding_limit": Entry(profile.padding_limit, source),
        "max_predicted_wait_in_ms": Entry(profile.max_predicted_wait_ms, source),
    }


def _from_probe(devices: Mapping[str, DeviceBudget]) -> dict[str, Entry]:
    main = next(iter(devices.values()))
    queue_bytes = min(max(devices["cpu"].budget_bytes // 8, 32 * _MIB), 512 * _MIB)
    probed = {
        keys.MAX_BATCH_SIZE: main.max_batch_size,
        keys.MAX_QUEUE_SIZE: min(queue_bytes // _QUEUED_REQUEST_BYTES, _LONGEST_QUEUE),
        "device": main.device.name,
        "device_memory_bytes": main.device.total_bytes,
        "memory_budget_bytes": main.budget_bytes,
        "suggested_pools": main.suggested_pools,
        "max_queue_bytes": queue_bytes,
    }
    return {name: Entry(value, "probe") for name, value in probed.items()} | {
        keys.RATIO: Entry(main.ratio, f"default for a {'GPU' if main.device.is_gpu else 'CPU'}"),
        keys.MAX_BATCH_POINTS: Entry(None, "probe: calibrated when each pool starts"),
    }
