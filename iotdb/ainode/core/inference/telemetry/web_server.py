"""A WSGI application on one thread. Requests are gathered first, so slow clients hold nothing."""

from __future__ import annotations

import asyncio
import contextlib
import io
import socket
import threading
from collections.abc import Iterable
from typing import Any
from wsgiref.simple_server import WSGIRequestHandler
from wsgiref.types import StartResponse, WSGIApplication

_MAX_CONNECTIONS = 128
# Few enough that a prompt client has been answered before newcomers push it out.
_ACCEPTS_PER_TURN = 8
_BACKLOG = 2048
_PATIENCE_S = 30
_MAX_HEAD_BYTES = 16 * 1024


class WebServer:
    """Past the limit, the oldest connection gives way, so that none can lock a probe out."""

    def __init__(self, address: str, port: int, app: WSGIApplication) -> None:
        """Raises OSError if it cannot listen."""
        family = socket.AF_INET6 if ":" in address else socket.AF_INET
        self._listener = socket.create_server((address, port), family=family, backlog=_BACKLOG)
        self._app = app
        # This and `get_app` are what wsgiref's handler asks of its server.
        self.base_environ = {"SCRIPT_NAME": ""}
        self._open: dict[asyncio.StreamWriter, None] = {}
        threading.Thread(target=asyncio.run, args=[self._serve()], daemon=True).start()

    def get_app(self) -> WSGIApplication:
        return self._respond

    async def _serve(self) -> None:
        server = await asyncio.start_server(
            self._converse, sock=self._listener, limit=_MAX_HEAD_BYTES, backlog=_ACCEPTS_PER_TURN
        )
        # asyncio has just used its one number for the system's queue too.
        self._listener.listen(_BACKLOG)
        await server.serve_forever()

    async def _converse(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._open[writer] = None
        if len(self._open) > _MAX_CONNECTIONS:
            self._drop(next(iter(self._open)))
        try:
            with contextlib.suppress(OSError, EOFError, asyncio.LimitOverrunError):
                async with asyncio.timeout(_PATIENCE_S):
                    exchange = _Exchange(await _read_head(reader), ("", 0), self)  # type: ignore[arg-type]
                    writer.write(exchange.reply.getvalue())
                    writer.close()
                    await writer.wait_closed()
        finally:
            self._drop(writer)

    def _drop(self, writer: asyncio.StreamWriter) -> None:
        self._open.pop(writer, None)
        writer.transport.abort()

    def _respond(self, environ: dict[str, Any], start_response: StartResponse) -> Iterable[bytes]:
        body = self._app(environ, start_response)
        return [] if environ["REQUEST_METHOD"] == "HEAD" else body


async def _read_head(reader: asyncio.StreamReader) -> bytes:
    head = b""
    while (line := await reader.readuntil()).strip():
        head += line
        if len(head) > _MAX_HEAD_BYTES:
            raise asyncio.LimitOverrunError("The head is too long", len(head))
    return head


class _Exchange(WSGIRequestHandler):
    """The standard library's handler, from bytes to bytes."""

    def setup(self) -> None:
        self.rfile = io.BytesIO(self.request)
        self.wfile = self.reply = io.BytesIO()

    def finish(self) -> None:
        pass

    def log_message(self, format: str, *args: Any) -> None:
        pass
