"""Settings as people read them."""

from __future__ import annotations

from typing import Any

from ..api.errors import printable
from ..api.units import size_text
from . import keys
from .keys import KEYS
from .settings import Settings

_PREFIX = "ain_inference_"


def summary_line(settings: Settings) -> str:
    devices = "; ".join(
        f"{'GPU ' + each.device.id + ' ' if each.device.is_gpu else ''}{each.device.name} "
        f"{size_text(each.device.total_bytes)}, budget {size_text(each.budget_bytes)} "
        f"(ratio {each.ratio:g}), {each.suggested_pools} pools fit, "
        f"batch ceiling {each.max_batch_size}"
        for each in settings.devices.values()
    )
    overrides = [
        f"{name.removeprefix(_PREFIX)}={value_text(settings[name])}"
        for name in KEYS
        if name in settings.written and name.startswith(_PREFIX) and name != keys.PROFILE
    ]
    return (
        f"Dynamic batching: {devices}; {settings['threads']} threads; "
        f"profile {settings[keys.PROFILE]}, window {settings[keys.WINDOW]} ms, "
        f"deadline {settings[keys.DEADLINE]} ms; overrides: {', '.join(overrides) or 'none'}"
    )


def explained(settings: Settings) -> dict[str, dict[str, Any]]:
    """`{key: {"value", "source"}}`, with passwords hidden."""
    return {
        name: {
            "value": "***"
            if name in KEYS and KEYS[name].is_secret and entry.value
            else entry.value,
            "source": entry.source,
        }
        for name, entry in settings.entries.items()
    }


def value_text(value: Any) -> str:
    if value is None or value == () or value == {}:
        return "-"
    if isinstance(value, tuple):
        return ",".join(map(str, value))
    return str(value).lower() if isinstance(value, bool) else printable(str(value), 200)
