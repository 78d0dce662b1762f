"""The node on its own, for where stock AINode cannot be imported."""

from __future__ import annotations

from ..store.store import ModelStore
from ..tuning.settings import Settings


def open_store(settings: Settings) -> ModelStore:
    return ModelStore(settings.path("ain_models_dir"))
