"""Derives every setting that the properties file leaves out.

The timing comes from the scheduling profile, and the sizes come from the devices' memory: a
device's budget is its memory times the ratio, and its largest batch is the number of typical series
whose activations fit in half of what a typical model leaves of that budget.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from ..api.errors import printable
from . import keys
from .file import Entry, FileSettings, SettingsError, read_file
from .keys import KEYS, PROFILES
from .probe import DeviceInfo, Resources
from .settings import DeviceBudget, Settings

PROPERTIES_FILE = Path("conf/iotdb-ainode.properties")
GPU_RATIO = 0.55
CPU_RATIO = 0.25

_MIB = 1024**2
# No model is loaded yet when the budgets are derived, so these stand for its weights and for the
# activations of one series.
_TYPICAL_MODEL_BYTES = 512 * _MIB
_TYPICAL_SERIES_BYTES = 4 * _MIB
# A pool gets this much for activations and caches even if its weights fill the budget.
_MIN_WORKING_BYTES = 128 * _MIB
_MAX_CPU_BATCH = 1024
# A GPU needs larger batches, since starting a step takes about as long as computing 100 series.
_MAX_GPU_BATCH = 4096
# Each queued request holds one of a DataNode's 1,000 connections.
_MAX_QUEUE_SIZE = 800
# Each model's queue may hold an eighth of the CPU's budget, within these bounds.
_QUEUE_BUDGET_DIVISOR = 8
_MIN_QUEUE_BYTES = 32 * _MIB
_MAX_QUEUE_BYTES = 512 * _MIB
_QUEUED_REQUEST_BYTES = 64 * 1024
# This is the default of the DataNode's dn_connection_timeout_ms.
_DATANODE_TIMEOUT_MS = 60_000

CheckValue = Callable[[Any], object]
"""Raises ValueError for a value that cannot be used."""


def load_settings(home: Path, resources: Resources, checks: Mapping[str, CheckValue]) -> Settings:
    """Return the settings of the node in `home`. Raises SettingsError, listing every problem.

    `checks` holds further checks by key, for values that the file sets.
    """
    file = _read_checked_file(home / PROPERTIES_FILE, checks)
    defaults = {name: Entry(key.default, "default") for name, key in KEYS.items()}
    entries = defaults | file.entries
    devices = {
        device.id: _derive_budget(device, entries) for device in (*resources.gpus, resources.cpu)
    }
    threads = _derive_threads(file.entries.get(keys.THREADS), resources, file.warnings)
    derived = _derive_from_profile(entries) | _derive_from_devices(devices)
    derived |= {keys.THREADS: threads, "threads": threads}
    # What the file sets wins over what is derived.
    entries |= derived | file.entries
    if entries[keys.TIMEOUT].value >= _DATANODE_TIMEOUT_MS:
        file.warnings.append(
            f"{entries[keys.TIMEOUT].source}: {keys.TIMEOUT} is not below a DataNode's default "
            "60 s, after which it sends the request again; raise dn_connection_timeout_ms too"
        )
    warnings = *file.warnings, *resources.warnings
    return Settings(home, entries, frozenset(file.entries), devices, warnings)


def remote_budget(device: DeviceInfo, settings: Settings) -> DeviceBudget:
    """Return a remote device's budget, ignoring what was derived for the node's own device."""
    entries = dict(settings.entries)
    for name in (keys.RATIO, keys.MAX_BATCH_SIZE):
        if name not in settings.written:
            entries[name] = Entry(None, "default")
    return _derive_budget(device, entries)


def _read_checked_file(path: Path, checks: Mapping[str, CheckValue]) -> FileSettings:
    file = read_file(path)
    for name, check in checks.items():
        if entry := file.entries.get(name):
            try:
                check(entry.value)
            except ValueError as error:
                file.problems.append(f"{entry.source}: {name}: {error}")
    if file.problems:
        raise SettingsError(file.problems + file.warnings)
    return file


def _derive_budget(device: DeviceInfo, entries: Mapping[str, Entry]) -> DeviceBudget:
    ratio = entries[keys.RATIO].value or (GPU_RATIO if device.is_gpu else CPU_RATIO)
    budget_bytes = int(ratio * device.total_bytes)
    model_bytes = max(entries[keys.MEMORY_MAP].value.values(), default=_TYPICAL_MODEL_BYTES)
    pool_bytes = model_bytes * entries[keys.EXTRA_MEMORY].value
    # Half of what the weights leave is for activations, and half for caches.
    activation_bytes = max(budget_bytes - model_bytes, _MIN_WORKING_BYTES) // 2
    largest = _MAX_GPU_BATCH if device.is_gpu else _MAX_CPU_BATCH
    ceiling = min(activation_bytes // _TYPICAL_SERIES_BYTES, largest)
    max_batch_size = entries[keys.MAX_BATCH_SIZE].value or ceiling
    suggested_pools = int(budget_bytes // pool_bytes)
    return DeviceBudget(device, ratio, budget_bytes, suggested_pools, max_batch_size)


def _derive_threads(written: Entry | None, resources: Resources, warnings: list[str]) -> Entry:
    """Return the file's thread count, or else the core count, capped by the environment."""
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
            outermost = text.partition(",")[0].strip()
            count = KEYS[keys.THREADS].read(outermost)
        except ValueError as expected:
            warnings.append(f"{name}='{printable(text)}' is ignored: it must be {expected}")
        else:
            limits.append(Entry(count, f"environment variable {name}"))
    return min(limits, key=lambda limit: limit.value)


def _derive_from_profile(entries: Mapping[str, Entry]) -> dict[str, Entry]:
    """Return the settings that follow from the profile and from an explicit window."""
    name = entries[keys.PROFILE].value
    profile = PROFILES[name]
    source = f"profile {name}"
    window = Entry(profile.window_ms, source)
    if entries[keys.WINDOW].value is not None:
        window = entries[keys.WINDOW]
    elif entries[keys.INTERVAL].value is not None:
        legacy = entries[keys.INTERVAL]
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


def _derive_from_devices(devices: Mapping[str, DeviceBudget]) -> dict[str, Entry]:
    """Return the settings that follow from the first device, which is a GPU if there is one."""
    main = next(iter(devices.values()))
    queue_bytes = devices["cpu"].budget_bytes // _QUEUE_BUDGET_DIVISOR
    queue_bytes = min(max(queue_bytes, _MIN_QUEUE_BYTES), _MAX_QUEUE_BYTES)
    probed = {
        keys.MAX_BATCH_SIZE: main.max_batch_size,
        keys.MAX_QUEUE_SIZE: min(queue_bytes // _QUEUED_REQUEST_BYTES, _MAX_QUEUE_SIZE),
        "device": main.device.name,
        "device_memory_bytes": main.device.total_bytes,
        "memory_budget_bytes": main.budget_bytes,
        "suggested_pools": main.suggested_pools,
        "max_queue_bytes": queue_bytes,
    }
    entries = {name: Entry(value, "probe") for name, value in probed.items()}
    kind = "GPU" if main.device.is_gpu else "CPU"
    entries[keys.RATIO] = Entry(main.ratio, f"default for a {kind}")
    entries[keys.MAX_BATCH_POINTS] = Entry(None, "probe: calibrated when each pool starts")
    return entries
