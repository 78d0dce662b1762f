"""Settings as people read them."""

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


def summary_line(settings: Settings, remote: Iterable[DeviceBudget] = ()) -> str:
    devices = "; ".join(map(budget_text, settings.devices.values()))
    elsewhere = "".join(f"remote device {each.device.id}: {budget_text(each)}; " for each in remote)
    overrides = [
        f"{name.removeprefix(_PREFIX)}={value_text(settings[name])}"
        for name in KEYS
        if name in settings.written and name.startswith(_PREFIX) and name != keys.PROFILE
    ]
    return (
        f"Dynamic batching: {devices}; {_threads_text(settings['threads'])}; {elsewhere}"
        f"profile {settings[keys.PROFILE]}, window {settings[keys.WINDOW]} ms, "
        f"deadline {settings[keys.DEADLINE]} ms; overrides: {', '.join(overrides) or 'none'}"
    )


def budget_text(limits: DeviceBudget) -> str:
    device = limits.device
    if device.home:
        power = device.name if device.is_gpu else _threads_text(device.home.cores)
        what = f"{kind_text(device)}, {power},"
    else:
        what = f"GPU {device.id} {device.name}" if device.is_gpu else device.name
    pools = "1 pool fits" if limits.suggested_pools == 1 else f"{limits.suggested_pools} pools fit"
    return (
        f"{what} {size_text(device.total_bytes)}, budget {size_text(limits.budget_bytes)} "
        f"(ratio {limits.ratio:g}), {pools}, batch ceiling {limits.max_batch_size}"
    )


def _threads_text(count: int) -> str:
    return "1 thread" if count == 1 else f"{count} threads"


def kind_text(device: DeviceInfo) -> str:
    """As SHOW AI_DEVICES gives it."""
    if home := device.home:
        return f"{f'cuda:{home.slot}' if device.is_gpu else 'cpu'} on {home.machine}"
    return "cuda" if device.is_gpu else "cpu"


def explained(settings: Settings, remote: Iterable[DeviceBudget] = ()) -> dict[str, dict[str, Any]]:
    """`{key: {"value", "source"}}`, with passwords hidden."""
    return {
        name: {
            "value": "***"
            if name in KEYS and KEYS[name].is_secret and entry.value
            else entry.value,
            "source": entry.source,
        }
        for name, entry in settings.entries.items()
    } | {
        f"remote_device_{each.device.id}": {"value": budget_text(each), "source": "Ray"}
        for each in remote
    }


def value_text(value: Any) -> str:
    if value is None or value == () or value == {}:
        return "-"
    if isinstance(value, tuple):
        return ",".join(map(str, value))
    return str(value).lower() if isinstance(value, bool) else printable(str(value), 200)
