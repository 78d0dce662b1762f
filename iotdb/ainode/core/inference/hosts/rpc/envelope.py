"""Framed Thrift messages, in the binary or the compact protocol."""

from __future__ import annotations

import struct
from dataclasses import dataclass
from typing import Any, TypeVar

from thrift.protocol.TBinaryProtocol import TBinaryProtocolAccelerated
from thrift.protocol.TCompactProtocol import TCompactProtocolAccelerated
from thrift.Thrift import TApplicationException, TMessageType, TType
from thrift.transport.TTransport import TMemoryBuffer

from .structs import Struct

FRAME_SIZE = struct.Struct(">i")
S = TypeVar("S", bound=Struct)

_COMPACT_MARK = b"\x82"
# AINode's IDL gives its arguments no id, which Thrift numbers -1.
_ARGUMENT, _RESULT = -1, 0
_LONGEST_CONTAINER = 10_000


@dataclass(frozen=True)
class Envelope:
    method: str
    sequence: int = 0
    compact: bool = False

    def call(self, argument: Struct) -> bytes:
        return self._frame(TMessageType.CALL, _ARGUMENT, argument)

    def reply(self, result: Struct) -> bytes:
        return self._frame(TMessageType.REPLY, _RESULT, result)

    def unknown_method(self) -> bytes:
        error = TApplicationException(TApplicationException.UNKNOWN_METHOD, "Unknown method")
        return self._frame(TMessageType.EXCEPTION, None, error)

    def _frame(self, kind: int, field_id: int | None, content: Any) -> bytes:
        buffer = TMemoryBuffer()
        protocol = _protocol(self.compact)(buffer)
        protocol.writeMessageBegin(self.method, kind, self.sequence)
        if field_id is None:
            content.write(protocol)
        else:
            protocol.writeStructBegin("")
            protocol.writeFieldBegin("", TType.STRUCT, field_id)
            content.write(protocol)
            protocol.writeFieldEnd()
            protocol.writeFieldStop()
            protocol.writeStructEnd()
        body = buffer.getvalue()
        return FRAME_SIZE.pack(len(body)) + body


class Incoming:
    """A message whose envelope has been read. Malformed bytes raise whatever Thrift raises."""

    def __init__(self, body: bytes) -> None:
        # The first byte names the protocol, so both are served whatever the settings say.
        compact = body.startswith(_COMPACT_MARK)
        self._protocol = _protocol(compact)(
            TMemoryBuffer(body),
            string_length_limit=len(body),
            container_length_limit=_LONGEST_CONTAINER,
        )
        method, _, sequence = self._protocol.readMessageBegin()
        self.envelope = Envelope(method, sequence, compact)

    def content(self, expected: type[S]) -> S:
        """The call's one argument, or the reply's result."""
        content = expected()
        self._protocol.readStructBegin()
        if self._protocol.readFieldBegin()[1] == TType.STRUCT:
            content.read(self._protocol)
        return content


def _protocol(compact: bool) -> Any:
    return TCompactProtocolAccelerated if compact else TBinaryProtocolAccelerated
