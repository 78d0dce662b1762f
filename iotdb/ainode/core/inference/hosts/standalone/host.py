from __future__ import annotations

from ...tuning.settings import Settings
from ..node import Node
from ..store import ModelStore


def open_store(settings: Settings) -> ModelStore:
    return ModelStore(settings.path("ain_models_dir"))


def run(settings: Settings, in_cluster: bool) -> None:
    node, store, node_id = Node(settings), open_store(settings), 0
    store.download_missing()
    if in_cluster:
        from .membership import join_cluster

        node_id = join_cluster(settings)
    node.stop_on_signals()
    node.serve(store, node_id)
