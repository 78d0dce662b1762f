from iotdb.ainode.core.inference.wire.client import Client
from iotdb.ainode.core.inference.wire.envelope import Envelope


class CompactClient(Client):
    """A client that uses the compact protocol, as IoTDB does with Thrift compression on."""

    def send(self, method, argument):
        self.socket.sendall(Envelope(method, compact=True).call(argument))
