"""Our node, with stock AINode's model store and pipelines.

Stock's own start-up is not run: it gives up on a ConfigNode that is not there yet, and on an id
that the cluster has forgotten. That also leaves out its InferenceManager and ten-thread server.
"""

from __future__ import annotations

import logging

from ...node import identity
from ...node.node import Node
from ...store.store import ModelStore
from ...tuning.settings import Settings
from . import stock
from .store import StockStore

_log = logging.getLogger(__name__)


def open_store(settings: Settings) -> ModelStore:
    stock.attach(settings)
    return StockStore(settings)


def run(settings: Settings, in_cluster: bool) -> None:
    node = Node(settings)
    # Before stock reads that file, in case it is damaged.
    identity.saved_id(settings)
    if misread := stock.attach(settings):
        _log.warning(
            "Stock AINode's own parser misreads %s in this file. The plugin has given it the right "
            "values, but stock would not get them if it were started alone",
            ", ".join(misread),
        )
    store = StockStore(settings)
    store.download_missing()
    node.run(store, in_cluster)
