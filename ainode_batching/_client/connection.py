"""Fleet calls on one connection."""

from __future__ import annotations

import contextlib
import re
import ssl
from collections.abc import Iterator

from iotdb.ainode.core.inference.api import InvalidRequest
from iotdb.ainode.core.inference.api.address import Address
from iotdb.ainode.core.inference.api.errors import describe
from iotdb.ainode.core.inference.wire import frame
from iotdb.ainode.core.inference.wire.client import Client, Refused
from iotdb.ainode.core.inference.wire.structs import ForecastRequest

from .error import FleetError

_CONNECT_S = 10
_SILENCE_S = 600
# How stock AINode, and our releases that lack this version of the frame, fail to read it.
_NOT_SERVED = re.compile(
    r"Invalid data type encountered|Input has -[0-9]+ columns|this side reads version 1"
    r"|Model \[fleet_\w+\] is not registered"
)


class Disconnected(FleetError):
    """The node is not there, or has hung up."""


class NodeConnection:
    """Raises Refused for the node's refusals, and FleetError for all else."""

    def __init__(self, address: Address, tls: ssl.SSLContext | None, model_id: str) -> None:
        self._node = f"The node at {address}"
        self._tls = tls
        self._model_id = model_id
        try:
            self._client = Client(address.port, address.host, _CONNECT_S, tls=tls)
        except (OSError, UnicodeError) as error:
            how = " over TLS" if tls else ""
            raise Disconnected(f"{self._node} cannot be reached{how}: {error}") from None
        self._client.socket.settimeout(_SILENCE_S)

    def close(self) -> None:
        """The node drops the work of a connection that closes."""
        self._client.close()

    def send(self, block: bytes) -> None:
        with self._explained():
            self._client.send("forecast", ForecastRequest(self._model_id, block, 1))

    def receive(self) -> frame.Frame:
        with self._explained():
            (block,) = self._client.receive().blocks
            return frame.decode(block)

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except Refused as refusal:
            if _NOT_SERVED.search(refusal.message):
                raise FleetError(
                    f"{self._node} does not serve this fleet call: it is stock AINode, or an older "
                    "ainode-batching. Start it with this release's `ainode-batching start`."
                ) from None
            raise
        except InvalidRequest as error:
            raise FleetError(str(error)) from None
        except Exception as error:  # Thrift raises many types for bytes that are not its own.
            hint = "" if self._tls else " If it uses TLS, give its certificate file as tls."
            hung_up = isinstance(error, OSError) and not isinstance(error, TimeoutError)
            raise (Disconnected if hung_up else FleetError)(
                f"{self._node} gave no usable answer ({describe(error)}). Check that "
                f"it is running, and that this is AINode's RPC port.{hint}"
            ) from error
