"""Calls to the cluster's ConfigNode."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

from thrift.protocol.TBinaryProtocol import TBinaryProtocol
from thrift.protocol.TCompactProtocol import TCompactProtocol
from thrift.Thrift import TException
from thrift.transport.TSocket import TSocket
from thrift.transport.TSSLSocket import TSSLSocket
from thrift.transport.TTransport import TFramedTransport

from iotdb.thrift.confignode import IConfigNodeRPCService

from ...api.address import parse_address
from ...telemetry.client_logs import silence_client_logs
from ...tuning.settings import Settings
from ..rpc.tls import tls_context

REDIRECT = 400
CONNECTION_ERRORS = (TException, OSError)
_CALL_TIMEOUT_MS = 10_000


class ConfigNode:
    """Calls the leader, as far as it is known. Every call blocks."""

    def __init__(self, settings: Settings) -> None:
        self.seed = parse_address(settings["ain_seed_config_node"])
        self._leader: tuple[str, int] = self.seed
        self._tls = tls_context(settings, server=False)
        compact = settings["ain_thrift_compression_enabled"]
        self._protocol = TCompactProtocol if compact else TBinaryProtocol
        silence_client_logs()

    def call(self, method: Callable[[Any], Any]) -> Any:
        """Run `method` once on Thrift's client, and return its reply.

        The next call goes where a redirect points, or to the seed after one of CONNECTION_ERRORS.
        """
        try:
            with contextlib.closing(TFramedTransport(self._socket())) as transport:
                transport.open()
                reply = method(IConfigNodeRPCService.Client(self._protocol(transport)))
        except CONNECTION_ERRORS:
            self._leader = self.seed
            raise
        if reply.status.code == REDIRECT and (leader := reply.status.redirectNode):
            self._leader = (leader.ip, leader.port)
        return reply

    def _socket(self) -> Any:
        if self._tls:
            # Stock AINode does not check the name either.
            connection = TSSLSocket(
                *self._leader, ssl_context=self._tls, validate_callback=lambda *_: None
            )
        else:
            connection = TSocket(*self._leader)
        connection.setTimeout(_CALL_TIMEOUT_MS)
        return connection
