"""Joins the cluster through the ConfigNode."""

from __future__ import annotations

import contextlib
import logging
import math
import time
from collections.abc import Callable
from typing import Any

from iotdb.thrift.common import ttypes as common
from iotdb.thrift.confignode import ttypes as confignode

from ...api.errors import describe
from ...tuning.settings import Settings
from ...wire.structs import OK
from ..errors import StartError
from . import identity
from .config_node import CONNECTION_ERRORS, REDIRECT, ConfigNode
from .identity import version

_log = logging.getLogger(__name__)

# No cluster id yet, and the leader warming up.
_NOT_YET = (1009, 1014)
_PAUSE_S = 1.0
_REMIND_EVERY_S = 60


def join_cluster(settings: Settings) -> int:
    """Returns our id, however long the ConfigNode takes to appear. Raises StartError if refused."""
    registration = _Registration(settings)
    node_id = identity.saved_id(settings)
    if node_id is not None:
        refusal = registration.restart(node_id)
        if refusal is None:
            _log.info("Rejoined the cluster as node %d", node_id)
            return node_id
        _log.warning("The cluster does not take node %d back (%s); registering", node_id, refusal)
    node_id = registration.register()
    details = ("cluster_name", "ain_rpc_address", "ain_rpc_port")
    identity.save_id(settings, node_id, {key: settings[key] for key in details})
    _log.info("Joined the cluster as node %d", node_id)
    return node_id


class _Registration:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._config_node = ConfigNode(settings)
        self._endpoint = common.TEndPoint(settings["ain_rpc_address"], settings["ain_rpc_port"])

    def restart(self, node_id: int) -> str | None:
        """Returns the reason if it is refused."""
        request = confignode.TAINodeRestartReq(*self._introduction(node_id))
        status = self._call(lambda client: client.restartAINode(request)).status
        return None if status.code == OK else f"{status.code}: {status.message}"

    def register(self) -> int:
        request = confignode.TAINodeRegisterReq(*self._introduction(0))
        reply = self._call(lambda client: client.registerAINode(request))
        if reply.status.code == OK:
            return reply.aiNodeId
        # We may be the registered AINode ourselves, with our saved id lost.
        with contextlib.suppress(*CONNECTION_ERRORS):
            known = self._config_node.call(lambda client: client.getAINodeLocation()).aiNodeLocation
            is_us = known and known.internalEndPoint == self._endpoint
            if is_us and self.restart(known.aiNodeId) is None:
                return known.aiNodeId
        raise StartError(
            f"The ConfigNode refused this node ({reply.status.code}): {reply.status.message}"
        )

    def _introduction(self, node_id: int) -> tuple[str, Any, Any]:
        settings = self._settings
        resources = common.TNodeResource(
            settings["threads"], settings.devices["cpu"].device.total_bytes
        )
        location = common.TAINodeLocation(node_id, self._endpoint)
        build = confignode.TNodeVersionInfo(version(), "ainode-batching")
        return settings["cluster_name"], common.TAINodeConfiguration(location, resources), build

    def _call(self, call: Callable[[Any], Any]) -> Any:
        remind_s = -math.inf
        while True:
            try:
                reply = self._config_node.call(call)
            except CONNECTION_ERRORS as error:
                reason = describe(error)
            else:
                status = reply.status
                if status.code not in (REDIRECT, *_NOT_YET):
                    return reply
                reason = f"{status.code}: {status.message}"
            if time.monotonic() >= remind_s:
                remind_s = time.monotonic() + _REMIND_EVERY_S
                _log.warning(
                    "Waiting for the ConfigNode at %s (%s). If it is elsewhere, set "
                    "ain_seed_config_node; to do without one, start with --no-cluster",
                    self._config_node.seed,
                    reason,
                )
            time.sleep(_PAUSE_S)
