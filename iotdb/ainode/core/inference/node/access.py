"""Decides who may manage the node. docs/user-guide/security.md has the rules."""

from __future__ import annotations

import asyncio
import contextlib
import socket
import threading
import time
from collections.abc import Callable, Iterable
from ipaddress import IPv4Network, IPv6Network, ip_address, ip_network
from typing import NoReturn

from ..api import InferenceError
from ..tuning import keys
from ..tuning.settings import Settings
from .rpc.callers import Caller

_REFRESH_PERIOD_S = 30
# However many unknown callers there are, the ConfigNode is not asked more often than this.
_MIN_REFRESH_INTERVAL_S = 0.5
# A caller waits this long for a refresh. After 60 s IoTDB would send its request again.
_REFRESH_TIMEOUT_S = 25

_Networks = list[IPv4Network | IPv6Network]


class NotPermitted(InferenceError):
    """The caller may ask for forecasts, but not change the node."""

    code = 803
    """IoTDB's status code for a lack of permission."""


class Access:
    """Lets this machine, the cluster's machines and the listed ones manage the node.

    Use it on the event loop. A thread does the lookups, since they block.
    """

    def __init__(self, settings: Settings, cluster_hosts: Callable[[], Iterable[str]]) -> None:
        self._configured_hosts = settings[keys.MANAGEMENT_ADDRESSES]
        self._needs_certificate = settings[keys.TLS]
        self._cluster_hosts = cluster_hosts
        self._loop = asyncio.get_running_loop()
        self._networks: _Networks = []
        self._refresh_wanted = threading.Event()
        self._refreshed = asyncio.Event()
        threading.Thread(target=self._refresh_forever, daemon=True).start()

    async def require_manager(self, caller: Caller) -> None:
        """Raise NotPermitted unless the caller may manage the node."""
        if caller.is_local:
            return
        if self._needs_certificate and caller.certificate is None:
            raise NotPermitted(
                f"{caller} may not manage this AINode without a certificate. Present one that the "
                "node's ain_thrift_ssl_cert_file trusts."
            )
        if not self._is_known(caller):
            # It may just have joined the cluster, or its host name may have a new address.
            await self._refresh()
        if not self._is_known(caller):
            raise NotPermitted(
                f"{caller} may not manage this AINode, since it is not known as one of the "
                f"cluster's machines. To allow it, add {caller.address} to "
                f"{keys.MANAGEMENT_ADDRESSES} in the AINode's properties file."
            )

    def _is_known(self, caller: Caller) -> bool:
        if not caller.address:
            return False
        address = ip_address(caller.address)
        return any(address in network for network in self._networks)

    async def _refresh(self) -> None:
        self._refresh_wanted.set()
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._refreshed.wait(), _REFRESH_TIMEOUT_S)

    def _refresh_forever(self) -> NoReturn:
        while True:
            self._refresh_wanted.clear()
            hosts = {*self._configured_hosts, *self._cluster_hosts()}
            networks = [network for host in hosts for network in _resolve_networks(host)]
            self._loop.call_soon_threadsafe(self._publish, networks)
            time.sleep(_MIN_REFRESH_INTERVAL_S)
            self._refresh_wanted.wait(_REFRESH_PERIOD_S)

    def _publish(self, networks: _Networks) -> None:
        self._networks = networks
        self._refreshed.set()
        self._refreshed = asyncio.Event()


def _resolve_networks(host: str) -> _Networks:
    """Return the network that `host` spells out, or each address that the name resolves to."""
    with contextlib.suppress(ValueError):
        return [ip_network(host)]
    try:
        address_infos = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        return []
    return [ip_network(socket_address[0]) for *_, socket_address in address_infos]
