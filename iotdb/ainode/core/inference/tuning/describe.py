"""Formats settings for the log, the metrics and `ainode-batching explain`."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from ..api.errors import printable
from ..api.units import size_text
from . import keys
from .keys import KEYS
from .probe import DeviceInfo
from .settings import DeviceBudget, Settings

_PREFIX = "ain_inference_"
_MAX_VALUE_CHARACTERS = 200


def summary_line(settings: Settings, remote: Iterable[DeviceBudget] = ()) -> str:
    """Return the line that a starting node logs: its devices, its profile and any overrides."""
    devices = "; ".join(map(_describe_budget, settings.devices.values()))
    elsewhere = "".join(
        f"remote device {budget.device.id}: {_describe_budget(budget)}; " for budget in remote
    )
    overrides = [
        f"{name.removeprefix(_PREFIX)}={format_setting(settings[name])}"
        for name in KEYS
        if name in settings.written and name.startswith(_PREFIX) and name != keys.PROFILE
    ]
    return (
        f"Dynamic batching: {devices}; {_threads_text(settings['threads'])}; {elsewhere}"
        f"profile {settings[keys.PROFILE]}, window {settings[keys.WINDOW]} ms, "
        f"deadline {settings[keys.DEADLINE]} ms; overrides: {', '.join(overrides) or 'none'}"
    )


def _describe_budget(budget: DeviceBudget) -> str:
    """Describe a device and what its memory allows."""
    device = budget.device
    if device.remote_location:
        hardware = device.name if device.is_gpu else _threads_text(device.remote_location.cores)
        device_text = f"{describe_device_type(device)}, {hardware},"
    else:
        device_text = f"GPU {device.id} {device.name}" if device.is_gpu else device.name
    pools = "1 pool fits" if budget.suggested_pools == 1 else f"{budget.suggested_pools} pools fit"
    return (
        f"{device_text} {size_text(device.total_bytes)}, budget {size_text(budget.budget_bytes)} "
        f"(ratio {budget.ratio:g}), {pools}, batch ceiling {budget.max_batch_size}"
    )


def _threads_text(count: int) -> str:
    return "1 thread" if count == 1 else f"{count} threads"


def describe_device_type(device: DeviceInfo) -> str:
    """Return the device's type as SHOW AI_DEVICES gives it, such as `cuda:0 on worker1`."""
    location = device.remote_location
    if location is None:
        return "cuda" if device.is_gpu else "cpu"
    kind = f"cuda:{location.slot}" if device.is_gpu else "cpu"
    return f"{kind} on {location.machine}"


def explain_settings(
    settings: Settings, remote: Iterable[DeviceBudget] = ()
) -> dict[str, dict[str, Any]]:
    """Return `{key: {"value": ..., "source": ...}}` for every setting, with passwords hidden."""
    explanation = {}
    for name, entry in settings.entries.items():
        is_secret = name in KEYS and KEYS[name].is_secret
        value = "***" if is_secret and entry.value else entry.value
        explanation[name] = {"value": value, "source": entry.source}
    for budget in remote:
        name = f"remote_device_{budget.device.id}"
        explanation[name] = {"value": _describe_budget(budget), "source": "Ray"}
    return explanation


def format_setting(value: Any) -> str:
    """Return a setting's value as it would be written in the file, or `-` if it is empty."""
    if value is None or value == () or value == {}:
        return "-"
    if isinstance(value, tuple):
        return ",".join(map(str, value))
    if isinstance(value, bool):
        return str(value).lower()
    return printable(str(value), _MAX_VALUE_CHARACTERS)
