"""Runs stock AINode's start-up with our node in place of its RPC handler and service.

Replacing those two also leaves out stock's InferenceManager and its ten-thread server, which only
they create. Registration, the model store and the pipelines stay stock's.
"""

from __future__ import annotations

import logging
import threading

from ...api.errors import describe
from ...tuning.settings import Settings
from .. import identity
from ..identity import StartError
from ..node import Node
from ..store import ModelStore
from . import stock
from .store import StockStore

_log = logging.getLogger(__name__)


def open_store(settings: Settings) -> ModelStore:
    stock.attach(settings)
    return StockStore(settings)


def run(settings: Settings, in_cluster: bool) -> None:
    if misread := stock.attach(settings):
        _log.warning(
            "Stock AINode's own parser misreads %s in this file. The plugin has given it the right "
            "values, but stock would not get them if it were started alone",
            ", ".join(misread),
        )
    node = Node(settings)
    if not in_cluster:
        store = StockStore(settings)
        node.stop_on_signals()
        node.serve(store, 0)
        return
    # Stock looks for its saved id before it has read ain_system_dir.
    if (node_id := identity.saved_id(settings)) is not None:
        stock.config().set_ainode_id(node_id)
    service, ai_node = _Service(node, settings), stock.module("ai_node")
    ai_node.AINodeRPCServiceHandler = lambda ainode: service
    ai_node.AINodeRPCService = lambda handler: service
    try:
        ai_node.AINode().start()
    except Exception as error:
        raise StartError(
            f"Stock AINode could not join the cluster at {settings['ain_seed_config_node']} "
            f"({describe(error)}). Check ain_seed_config_node, or start with --no-cluster."
        ) from error
    if service.exit_code:
        raise StartError("The node failed; see the log above.")


class _Service(threading.Thread):
    """What stock's AINode class expects of its handler and of its service."""

    def __init__(self, node: Node, settings: Settings) -> None:
        super().__init__(name="ainode-batching")
        self.exit_code = 0
        self._node, self._settings = node, settings

    def start(self) -> None:
        self._store = StockStore(self._settings)
        self._node.stop_on_signals()
        super().start()

    def run(self) -> None:
        try:
            self._node.serve(self._store, stock.config().get_ainode_id())
        except Exception:
            self.exit_code = 1
            _log.exception("The node failed")

    def stop(self) -> None:
        self._node.stop()
