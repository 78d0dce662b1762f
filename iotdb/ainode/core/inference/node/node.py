"""Starts the node's parts, serves until it is told to stop, and shuts them down in order."""

from __future__ import annotations

import asyncio
import logging
import signal
import threading

from ..api.address import Address
from ..api.events import DataNode
from ..engine.engine import Engine
from ..engine.process import start_pool
from ..remote.devices import RemoteDevices
from ..remote.relay_link import start_relay
from ..store.store import ModelStore
from ..telemetry.health import Health
from ..tuning import keys
from ..tuning.probe import read_free_bytes
from ..tuning.settings import Settings
from .access import Access
from .cluster import identity
from .cluster.call_limits import CallLimits
from .errors import StartError
from .handler import Handler
from .housekeeping import Housekeeping
from .reporting import Reporting
from .rpc.memory import READER_PATIENCE_S, CallMemory
from .rpc.server import RpcServer, listen
from .rpc.tls import rpc_tls_context

_log = logging.getLogger(__name__)

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT)
# The transports get this long to send what has been written to them.
_FLUSH_REPLIES_S = 0.1
_HEALTH_PERIOD_S = 0.5
_STOPPING = "stopping"


class Node:
    """The AINode process: the engine behind an RPC port.

    The constructor binds the ports, so that a conflict shows before the node joins a cluster. It
    raises StartError.
    """

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        # This moves a damaged id file aside before stock AINode can read it.
        identity.saved_id(settings)
        self._tls = rpc_tls_context(settings)
        self._address = Address(settings["ain_rpc_address"], settings["ain_rpc_port"])
        try:
            self._listener = listen(*self._address)
        except OSError as error:
            raise StartError(
                f"Cannot listen on {self._address} (ain_rpc_port): {error}. Stop the program that "
                "uses the port, or change ain_rpc_port or ain_rpc_address."
            ) from None
        self._loop = asyncio.new_event_loop()
        self._stopping = asyncio.Event()
        self._memory = CallMemory()
        self._health = Health()
        self._reporting = Reporting(settings, self._health)
        self._call_limits = CallLimits(self._reporting.notify)

    def run(self, store: ModelStore, in_cluster: bool) -> None:
        """Serve until `stop` is called and the open requests have ended."""
        store.download_missing()
        node_id = 0
        if in_cluster:
            # The cluster modules are imported late, since the ConfigNode's client loads slowly.
            from .cluster.membership import join_cluster

            node_id = join_cluster(self._settings)
        for signal_number in STOP_SIGNALS:
            signal.signal(signal_number, lambda *_: self.stop())
        self._loop.run_until_complete(self._serve(store, node_id, in_cluster))

    def stop(self) -> None:
        """Ask the node to stop. Any thread may call this, any number of times."""
        self._loop.call_soon_threadsafe(self._stopping.set)

    def _watch_data_nodes(self) -> None:
        from .cluster.config_node import ConfigNode
        from .cluster.data_nodes import watch_data_nodes

        def on_change(data_nodes: tuple[DataNode, ...]) -> None:
            self._loop.call_soon_threadsafe(self._call_limits.set_data_nodes, data_nodes)

        watch_data_nodes(ConfigNode(self._settings), on_change)

    def _start_access(self, in_cluster: bool) -> Access:
        if not in_cluster:
            return Access(self._settings, cluster_hosts=lambda: ())
        from .cluster.config_node import ConfigNode
        from .cluster.machines import ClusterMachines

        return Access(self._settings, ClusterMachines(ConfigNode(self._settings)).read_hosts)

    async def _serve(self, store: ModelStore, node_id: int, in_cluster: bool) -> None:
        settings = self._settings
        reporting = self._reporting
        engine = Engine(settings, self._loop, start_pool, reporting.notify, self._free_bytes)
        reporting.start(node_id, engine, self._call_limits)
        if in_cluster:
            threading.Thread(target=self._watch_data_nodes, daemon=True).start()
        access = self._start_access(in_cluster)
        handler = Handler(
            settings, engine, store, self._memory, reporting.notify, self._leave_cluster, access
        )
        remote = None
        if settings[keys.RAY_ADDRESS]:
            remote = RemoteDevices(
                settings, self._loop, start_relay, engine, reporting.notify, handler.models.restore
            )
        server = RpcServer(handler, self._memory, self._call_limits.call_opened)
        await server.start(self._listener, self._tls)
        Housekeeping(self._memory).start()
        self._report_health(engine, _loading_models(engine))
        _log.info("Serving on %s", self._address)
        await self._stopping.wait()

        await self._drain(engine)
        server.close()
        if remote:
            remote.close()
        await asyncio.sleep(_FLUSH_REPLIES_S)
        handler.models.close()
        _log.info("Stopped")

    async def _drain(self, engine: Engine) -> None:
        """Refuse new requests, and wait for the open ones to be answered and read."""
        self._health.beat(_STOPPING)
        _log.info("Stopping: new requests are refused, and open ones may finish")
        drained = asyncio.Event()
        engine.close(drained.set)
        await drained.wait()
        await self._let_replies_be_read()

    def _report_health(self, engine: Engine, awaited_models: set[str]) -> None:
        """Tell the probes periodically that the event loop runs, and whether the node is ready.

        Readiness waits only for the models that began to load at start, until they serve or fail.
        """
        if awaited_models:
            awaited_models = awaited_models & _loading_models(engine)
        if self._stopping.is_set():
            self._health.beat(_STOPPING)
        elif awaited_models:
            self._health.beat(f"loading {', '.join(sorted(awaited_models))}")
        else:
            self._health.beat(None)
        self._loop.call_later(_HEALTH_PERIOD_S, self._report_health, engine, awaited_models)

    async def _let_replies_be_read(self) -> None:
        if self._memory.held_bytes:
            _log.info("Waiting for callers to read their replies")
        deadline_s = self._loop.time() + READER_PATIENCE_S
        while self._memory.held_bytes and self._loop.time() < deadline_s:
            await asyncio.sleep(_FLUSH_REPLIES_S)

    def _leave_cluster(self) -> None:
        identity.forget_id(self._settings)
        self.stop()

    def _free_bytes(self, device_id: str) -> int:
        return read_free_bytes(self._settings.devices[device_id].device)


def _loading_models(engine: Engine) -> set[str]:
    """Return the models that have a device on which no pool serves yet."""
    return {
        gauges.model
        for gauges in engine.gauges()
        if not all(device.pools for device in gauges.devices)
    }
