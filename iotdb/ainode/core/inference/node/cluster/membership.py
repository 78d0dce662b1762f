"""Joins the cluster through the ConfigNode."""

from __future__ import annotations

import contextlib
import logging
import math
import ssl
import time
from collections.abc import Callable
from typing import Any

from thrift.protocol.TBinaryProtocol import TBinaryProtocol
from thrift.protocol.TCompactProtocol import TCompactProtocol
from thrift.Thrift import TException
from thrift.transport.TSocket import TSocket
from thrift.transport.TSSLSocket import TSSLSocket
from thrift.transport.TTransport import TFramedTransport

from iotdb.thrift.common import ttypes as common
from iotdb.thrift.confignode import IConfigNodeRPCService
from iotdb.thrift.confignode import ttypes as confignode

from ...api.errors import describe
from ...telemetry.client_logs import silence_client_logs
from ...tuning.settings import Settings
from ...wire.structs import OK
from ..errors import StartError
from ..rpc.tls import tls_context
from . import identity
from .identity import version

_log = logging.getLogger(__name__)

_REDIRECT = 400
# No cluster id yet, and the leader warming up.
_NOT_YET = (1009, 1014)
_PAUSE_S, _REMIND_EVERY_S = 1.0, 60
_CALL_TIMEOUT_MS = 10_000


def join_cluster(settings: Settings) -> int:
    """Returns our id, however long the ConfigNode takes to appear. Raises StartError if refused."""
    config_node = _ConfigNode(settings)
    node_id = identity.saved_id(settings)
    if node_id is not None:
        refusal = config_node.restart(node_id)
        if refusal is None:
            _log.info("Rejoined the cluster as node %d", node_id)
            return node_id
        _log.warning("The cluster does not take node %d back (%s); registering", node_id, refusal)
    node_id = config_node.register()
    details = ("cluster_name", "ain_rpc_address", "ain_rpc_port")
    identity.save_id(settings, node_id, {key: settings[key] for key in details})
    _log.info("Joined the cluster as node %d", node_id)
    return node_id


class _ConfigNode:
    def __init__(self, settings: Settings) -> None:
        host, _, port = settings["ain_seed_config_node"].rpartition(":")
        self._settings = settings
        self._seed = self._leader = host, int(port)
        self._tls: ssl.SSLContext | None = tls_context(settings, server=False)
        self._endpoint = common.TEndPoint(settings["ain_rpc_address"], settings["ain_rpc_port"])
        silence_client_logs()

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
        with contextlib.suppress(TException, OSError):
            known = self._call_once(lambda client: client.getAINodeLocation()).aiNodeLocation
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
                reply = self._call_once(call)
            except (TException, OSError) as error:
                reason, self._leader = describe(error), self._seed
            else:
                status = reply.status
                if status.code not in (_REDIRECT, *_NOT_YET):
                    return reply
                reason = f"{status.code}: {status.message}"
                if status.redirectNode:
                    self._leader = status.redirectNode.ip, status.redirectNode.port
            if time.monotonic() >= remind_s:
                remind_s = time.monotonic() + _REMIND_EVERY_S
                _log.warning(
                    "Waiting for the ConfigNode at %s:%d (%s). If it is elsewhere, set "
                    "ain_seed_config_node; to do without one, start with --no-cluster",
                    *(*self._seed, reason),
                )
            time.sleep(_PAUSE_S)

    def _call_once(self, call: Callable[[Any], Any]) -> Any:
        if self._tls:
            # Stock AINode does not check the name either.
            connection = TSSLSocket(
                *self._leader, ssl_context=self._tls, validate_callback=lambda *_: None
            )
        else:
            connection = TSocket(*self._leader)
        connection.setTimeout(_CALL_TIMEOUT_MS)
        transport = TFramedTransport(connection)
        compact = self._settings["ain_thrift_compression_enabled"]
        transport.open()
        with contextlib.closing(transport):
            protocol = (TCompactProtocol if compact else TBinaryProtocol)(transport)
            return call(IConfigNodeRPCService.Client(protocol))
