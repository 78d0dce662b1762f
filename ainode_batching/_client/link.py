"""Fleet calls on one connection."""

from __future__ import annotations

import contextlib
import re
import ssl
from collections.abc import Iterator
from dataclasses import dataclass

from iotdb.ainode.core.inference.api import InvalidRequest
from iotdb.ainode.core.inference.api.errors import describe
from iotdb.ainode.core.inference.wire import frame
from iotdb.ainode.core.inference.wire.client import Client, Refused
from iotdb.ainode.core.inference.wire.structs import ForecastRequest

from .error import FleetError

_CONNECT_S = 10
_SILENCE_S = 600
# How stock AINode, and our releases without the fleet call, fail to read the frame as a TsBlock.
_NOT_SERVED = re.compile(r"Invalid data type encountered|Input has -[0-9]+ columns")


@dataclass(frozen=True)
class Route:
    host: str
    port: int
    tls: ssl.SSLContext | None
    model_id: str
    horizon: int
    options: dict[str, str]


class Link:
    """Raises Refused for the node's refusals, and FleetError for all else."""

    def __init__(self, route: Route) -> None:
        self._route = route
        self._node = f"The node at {route.host}:{route.port}"
        try:
            self._client = Client(route.port, route.host, _CONNECT_S, tls=route.tls)
        except (OSError, UnicodeError) as error:
            how = " over TLS" if route.tls else ""
            raise FleetError(f"{self._node} cannot be reached{how}: {error}") from None
        self._client.socket.settimeout(_SILENCE_S)

    def close(self) -> None:
        """The node drops the work of a connection that closes."""
        self._client.close()

    def send(self, fleet: frame.Fleet) -> None:
        route, self._backtest = self._route, fleet.arguments.backtest > 0
        block = frame.encode_request(fleet)
        request = ForecastRequest(route.model_id, block, route.horizon, options=route.options)
        with self._explained():
            self._client.send("forecast", request)

    def receive(self) -> frame.Forecasts:
        with self._explained():
            (block,) = self._client.receive().blocks
            return frame.decode_reply(block, with_origins=self._backtest)

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except Refused as refusal:
            if _NOT_SERVED.match(refusal.message):
                raise FleetError(
                    f"{self._node} does not serve the fleet call: it is stock AINode, or an older "
                    "ainode-batching. Start it with this release's `ainode-batching start`."
                ) from None
            raise
        except InvalidRequest as error:
            raise FleetError(str(error)) from None
        except Exception as error:  # Thrift raises many types for bytes that are not its own.
            hint = "" if self._route.tls else " If it uses TLS, give its certificate file as tls."
            raise FleetError(
                f"{self._node} gave no usable answer ({describe(error)}). Check that "
                f"it is running, and that this is AINode's RPC port.{hint}"
            ) from error
