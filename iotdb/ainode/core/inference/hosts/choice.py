from __future__ import annotations

import importlib.util
from collections.abc import Callable

from ..node.errors import StartError
from ..store.store import ModelStore
from ..tuning.settings import Settings
from .plugin import host as plugin


def stock_is_present() -> bool:
    return importlib.util.find_spec("iotdb.ainode.core.ai_node") is not None


def choose_host(wanted: str | None) -> tuple[str, Callable[[Settings], ModelStore]]:
    """Its name, and how it opens the store."""
    if wanted == "standalone" or not (wanted or stock_is_present()):
        return "standalone", _open_standalone
    if not stock_is_present():
        raise StartError(
            "--plugin needs stock AINode, and iotdb.ainode.core.ai_node is not installed."
        )
    return "plugin", plugin.open_store


def _open_standalone(settings: Settings) -> ModelStore:
    """For where stock AINode cannot be imported."""
    return ModelStore(settings.path("ain_models_dir"))
