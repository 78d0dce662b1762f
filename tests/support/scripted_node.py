"""An AINode whose answers a test dictates, for the faults that a real one does not have on cue."""

import contextlib
import socket
import socketserver
import threading
from dataclasses import dataclass

import numpy as np

from ainode_batching._harness.local.processes import LOOPBACK
from iotdb.ainode.core.inference.api import InferenceError
from iotdb.ainode.core.inference.node.membership import join_cluster
from iotdb.ainode.core.inference.node.startup import read_settings
from iotdb.ainode.core.inference.tuning.derive import PROPERTIES_FILE
from iotdb.ainode.core.inference.tuning.probe import probe
from iotdb.ainode.core.inference.wire import frame, structs
from iotdb.ainode.core.inference.wire.envelope import FRAME_SIZE, Incoming


@dataclass
class Seen:
    request: structs.ForecastRequest
    fleet: frame.Fleet


def sums(seen):
    """Column `c` is `c` plus the sum of the series' first target, at times 0, 1, 2 and so on."""
    fleet, given = seen.fleet, seen.fleet.arguments
    rows = given.windows * seen.request.horizon
    totals = np.diff(np.nancumsum([0, *fleet.values[0]])[fleet.offsets])
    columns = np.arange(given.targets * given.columns_per_target)
    times = np.tile(np.arange(rows), fleet.series)
    values = columns[:, None] + np.repeat(totals, rows)
    origins = -times if given.backtest else None
    counts = np.full(fleet.series, rows)
    return frame.encode_reply(frame.Forecasts(times, origins, values, counts, {}))


class ScriptedNode(socketserver.ThreadingTCPServer):
    """`script` gets each chunk, and returns the reply's bytes or raises an InferenceError."""

    daemon_threads = True

    def __init__(self):
        super().__init__((LOOPBACK, 0), _Connection)
        self.reset()
        self.connections = []
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()
        # Or the DataNode's pool would go on using them.
        for connection in self.connections:
            with contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)

    def reset(self):
        self.script, self.decode, self.checks, self.chunks = sums, frame.decode_request, [], []

    def join(self, cluster, home):
        (home / "conf").mkdir()
        (home / PROPERTIES_FILE).write_text(
            f"ain_rpc_port={self.server_address[1]}\n"
            f"ain_seed_config_node={LOOPBACK}:{cluster.config_node_port}\n"
        )
        join_cluster(read_settings(home, probe()))

    def answer(self, method, argument):
        if method == "getAIHeartbeat":
            return structs.HeartbeatReply(argument.timestamp)
        if method == "showModels":
            return structs.ModelsReply(structs.Status(InferenceError.code, "It has no models."))
        if method != "forecast":
            return structs.Status()
        try:
            seen = Seen(argument, self.decode(argument.block))
            (self.chunks if seen.fleet.series else self.checks).append(seen)
            reply = (self.script if seen.fleet.series else sums)(seen)
        except InferenceError as error:
            return structs.BlocksReply(structs.Status(error.code, str(error)))
        return structs.BlocksReply(structs.Status(), [reply])


class _Connection(socketserver.StreamRequestHandler):
    def handle(self):
        self.server.connections.append(self.connection)
        while header := self.rfile.read(FRAME_SIZE.size):
            incoming = Incoming(self.rfile.read(FRAME_SIZE.unpack(header)[0]))
            method = incoming.envelope.method
            answer = self.server.answer(method, incoming.content(structs.CALLS[method][0]))
            self.wfile.write(incoming.envelope.reply(answer))
