"""Framed Thrift messages, in the binary or the compact protocol.

Thrift's C extension reads and writes the content, but leaves the envelope to slow Python. So the
binary envelope, which is nearly all traffic, is a single struct call here.
"""

from __future__ import annotations

import functools
import itertools
import struct
import threading
from typing import Any, NamedTuple, TypeVar

from thrift.protocol.TBinaryProtocol import TBinaryProtocol, TBinaryProtocolAccelerated
from thrift.protocol.TCompactProtocol import TCompactProtocol, TCompactProtocolAccelerated
from thrift.Thrift import TApplicationException, TMessageType, TType
from thrift.transport.TTransport import TMemoryBuffer

from .structs import Struct

FRAME_SIZE = struct.Struct(">i")
S = TypeVar("S", bound=Struct)

_COMPACT_MARK = b"\x82"
_BINARY_VERSION = 0x8001
# AINode's IDL gives its arguments no id, which Thrift numbers -1.
_ARGUMENT, _RESULT = -1, 0
_LONGEST_CONTAINER = 10_000
_VERSION_AND_NAME_LENGTH = struct.Struct(">H2xI")
_SEQUENCE_AND_FIELD_TYPE = struct.Struct(">ib")
_FIELD_HEAD_BYTES = 3
_WORTH_JOINING_BYTES = 4096


class _Parts(list[bytes]):
    """A transport that keeps what is written to it, and copies nothing."""

    write = list.append


class Envelope(NamedTuple):
    method: str
    sequence: int = 0
    compact: bool = False

    def call(self, argument: Struct) -> bytes:
        return self._frame(TMessageType.CALL, _ARGUMENT, argument)

    def reply(self, result: Struct) -> bytes:
        return self._frame(TMessageType.REPLY, _RESULT, result)

    def reply_in_parts(self, result: Struct) -> list[bytes]:
        """With its large blocks as they are. The C extension would copy them three times."""
        in_python = TCompactProtocol if self.compact else TBinaryProtocol
        parts = self._parts(in_python, TMessageType.REPLY, _RESULT, result)
        runs = itertools.groupby(parts, lambda part: len(part) < _WORTH_JOINING_BYTES)
        return [b"".join(run) for _, run in runs]

    def unknown_method(self) -> bytes:
        error = TApplicationException(TApplicationException.UNKNOWN_METHOD, "Unknown method")
        return b"".join(self._parts(_protocol(self.compact), TMessageType.EXCEPTION, None, error))

    def _frame(self, kind: int, field_id: int, content: Struct) -> bytes:
        if self.compact:
            return b"".join(self._parts(TCompactProtocolAccelerated, kind, field_id, content))
        protocol, name = _reused.binary, self.method.encode()
        protocol.trans = parts = _Parts()
        content.write(protocol)
        body, head = b"".join(parts), _binary_head(len(name))
        size = head.size - FRAME_SIZE.size + len(body) + 1
        fields = size, _BINARY_VERSION, kind, len(name), name, self.sequence, TType.STRUCT, field_id
        return b"".join((head.pack(*fields), body, b"\0"))

    def _parts(self, speaking: Any, kind: int, field_id: int | None, content: Any) -> list[bytes]:
        protocol = speaking(parts := _Parts())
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
        return [FRAME_SIZE.pack(sum(map(len, parts))), *parts]


class Incoming:
    """A message whose envelope has been read. Malformed bytes raise an error of any kind."""

    __slots__ = ("_body", "_content_at", "_slow", "envelope")

    def __init__(self, body: bytes) -> None:
        self._body, self._slow = body, None
        version, length = _VERSION_AND_NAME_LENGTH.unpack_from(body.ljust(8))
        if version == _BINARY_VERSION:
            end = _VERSION_AND_NAME_LENGTH.size + length
            sequence, field_type = _SEQUENCE_AND_FIELD_TYPE.unpack_from(body, end)
            self.envelope = Envelope(body[end - length : end].decode(), sequence, False)
            self._content_at = end + 4 + _FIELD_HEAD_BYTES if field_type == TType.STRUCT else 0
            return
        # The first byte names the protocol, so both are served whatever the settings say.
        compact = body.startswith(_COMPACT_MARK)
        self._slow = _protocol(compact)(
            TMemoryBuffer(body),
            string_length_limit=len(body),
            container_length_limit=_LONGEST_CONTAINER,
        )
        method, _, sequence = self._slow.readMessageBegin()
        self.envelope = Envelope(method, sequence, compact)

    def content(self, expected: type[S]) -> S:
        """The call's one argument, or the reply's result."""
        content = expected()
        if self._slow:
            self._slow.readStructBegin()
            if self._slow.readFieldBegin()[1] == TType.STRUCT:
                content.read(self._slow)
        elif self._content_at:
            protocol = _reused.binary
            protocol.trans = TMemoryBuffer(self._body, self._content_at)
            protocol.string_length_limit = len(self._body)
            content.read(protocol)
            protocol.trans = None
        return content


class _Reused(threading.local):
    """Making a protocol costs more than reading a request with it. The binary one has no state."""

    def __init__(self) -> None:
        self.binary = TBinaryProtocolAccelerated(None, container_length_limit=_LONGEST_CONTAINER)


_reused = _Reused()


@functools.lru_cache(maxsize=32)
def _binary_head(name_bytes: int) -> struct.Struct:
    return struct.Struct(f">iHHI{name_bytes}sibh")


def _protocol(compact: bool) -> Any:
    return TCompactProtocolAccelerated if compact else TBinaryProtocolAccelerated
