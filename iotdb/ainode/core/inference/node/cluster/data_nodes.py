"""Reads from the ConfigNode how many query threads each DataNode has."""

from __future__ import annotations

import logging
import socket
import time
from collections.abc import Callable
from typing import Any, NoReturn

from ...api.errors import describe
from ...api.events import DataNode
from ...wire.structs import OK
from .config_node import ConfigNode

_log = logging.getLogger(__name__)

_POLL_PERIOD_S = 30
_ALL_DATA_NODES = -1


def watch_data_nodes(
    config_node: ConfigNode, on_change: Callable[[tuple[DataNode, ...]], object]
) -> NoReturn:
    """Poll the DataNodes' settings forever, and call `on_change` when they differ.

    DataNodes join and restart at any time. A failed poll keeps the last reading.
    """
    known: tuple[DataNode, ...] = ()
    failing = False
    while True:
        try:
            data_nodes = read_data_nodes(config_node)
        except Exception as error:
            if not failing:
                message = "Cannot read the DataNodes' query_thread_count (%s). Serving goes on"
                _log.warning(message, describe(error))
            failing = True
        else:
            failing = False
            if data_nodes != known:
                known = data_nodes
                on_change(data_nodes)
        time.sleep(_POLL_PERIOD_S)


def read_data_nodes(config_node: ConfigNode) -> tuple[DataNode, ...]:
    """Return the DataNodes that are up and report their settings, in the order of their ids."""
    listed = config_node.ask(lambda client: client.showDataNodes()).dataNodesInfoList
    reply = config_node.ask(lambda client: client.getDataNodeConfiguration(_ALL_DATA_NODES))
    registered = reply.dataNodeConfigurationMap or {}
    running_ids = {node.dataNodeId for node in listed or () if node.status != "Unknown"}
    data_nodes = []
    for node_id in sorted(running_ids & registered.keys()):
        if data_node := _read_data_node(config_node, registered[node_id]):
            data_nodes.append(data_node)
    return tuple(data_nodes)


def _read_data_node(config_node: ConfigNode, registration: Any) -> DataNode | None:
    location = registration.location
    reply = config_node.call(lambda client: client.showAppliedConfigurations(location.dataNodeId))
    if reply.status.code != OK or reply.data is None:
        return None
    # The key is listed only if the DataNode's file sets it. 0 or less means one thread per core.
    threads = int(reply.data.get("query_thread_count") or 0)
    if threads <= 0:
        threads = registration.resource.cpuCoreNum
    return DataNode(location.dataNodeId, _resolve(location.internalEndPoint.ip), threads)


def _resolve(host: str) -> str:
    """Return the IP address from which that machine's calls are expected."""
    try:
        return socket.gethostbyname(host)
    except OSError:
        # It is an IPv6 address, or a name that only the cluster's machines know.
        return host
