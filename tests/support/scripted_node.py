"""An AINode whose answers a test dictates, for the faults that a real one does not have on cue."""

import contextlib
import socket
import socketserver
import threading
from dataclasses import dataclass

import numpy as np

from ainode_batching._harness.local.processes import LOOPBACK
from iotdb.ainode.core.inference.api import InferenceError
from iotdb.ainode.core.inference.node.cluster.membership import join_cluster
from iotdb.ainode.core.inference.node.startup.settings import read_settings
from iotdb.ainode.core.inference.tuning.derive import PROPERTIES_FILE
from iotdb.ainode.core.inference.tuning.probe import probe
from iotdb.ainode.core.inference.wire import frame, structs
from iotdb.ainode.core.inference.wire.envelope import FRAME_SIZE, Incoming

from .fleets import reply_to


@dataclass
class Seen:
    request: structs.ForecastRequest
    rows: frame.Frame


def sums(seen):
    """Each target is the sum of the series' first one, at times 0, 1, 2 and so on."""
    rows = seen.rows
    length = int(rows.head["arguments"]["output_length"])
    totals = np.diff(np.nancumsum([0, *rows.doubles[0]])[rows.offsets])
    times = np.tile(np.arange(length), (1, rows.series))
    values = np.tile(totals.repeat(length), (len(rows.doubles), 1))
    statuses = [frame.Texts.from_runs(["ok"], [times.size])]
    return frame.encode(frame.Frame(length * np.arange(rows.series + 1), times, values, statuses))


class ScriptedNode(socketserver.ThreadingTCPServer):
    """An RPC server that passes each chunk to `script`.

    The script returns the reply's bytes, raises InferenceError to refuse, or raises
    ConnectionAbortedError to hang up.

    Layouts, and the rows of series that the client gave up on, come from the real function.
    """

    daemon_threads = True

    def __init__(self):
        super().__init__((LOOPBACK, 0), _Connection)
        self.reset()
        self.connections = []
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()
        # Otherwise the DataNode's pool would go on using them.
        for connection in self.connections:
            with contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)

    def reset(self):
        self.script = sums
        self.decode = frame.decode
        self.checks = []
        self.chunks = []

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
            (self.chunks if seen.rows.series else self.checks).append(seen)
            scripted = seen.rows.series and not seen.rows.head["abandoned"]
            reply = self.script(seen) if scripted else reply_to(argument)
        except InferenceError as error:
            return structs.BlocksReply(structs.Status(error.code, str(error)))
        return structs.BlocksReply(structs.Status(), [reply])


class _Connection(socketserver.StreamRequestHandler):
    def handle(self):
        self.server.connections.append(self.connection)
        while header := self.rfile.read(FRAME_SIZE.size):
            incoming = Incoming(self.rfile.read(FRAME_SIZE.unpack(header)[0]))
            method = incoming.envelope.method
            try:
                answer = self.server.answer(method, incoming.content(structs.CALLS[method][0]))
            except ConnectionAbortedError:
                return
            self.wfile.write(incoming.envelope.reply(answer))
