from __future__ import annotations

from ...tuning.settings import Settings
from ..node import Node
from ..store import ModelStore


def open_store(settings: Settings) -> ModelStore:
    return ModelStore(settings.path("ain_models_dir"))


def run(settings: Settings, in_cluster: bool) -> None:
    node, store = Node(settings), open_store(settings)
    store.download_missing()
    node.run(store, in_cluster)
