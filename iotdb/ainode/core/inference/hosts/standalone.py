"""The node on its own, for where stock AINode cannot be imported."""

from __future__ import annotations

from ..node.node import Node
from ..store.store import ModelStore
from ..tuning.settings import Settings


def open_store(settings: Settings) -> ModelStore:
    return ModelStore(settings.path("ain_models_dir"))


def run(settings: Settings, in_cluster: bool) -> None:
    node, store = Node(settings), open_store(settings)
    store.download_missing()
    node.run(store, in_cluster)
