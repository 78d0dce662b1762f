"""Serves the metrics port with cheroot."""

from __future__ import annotations

import contextlib
import logging
import socket
import threading
from concurrent.futures import Future
from wsgiref.types import WSGIApplication

from cheroot import wsgi
from cheroot.server import HTTPConnection

_log = logging.getLogger(__name__)

_MAX_CONNECTIONS = 32
_BACKLOG = 2048
_SILENCE_S = 30
_MAX_REQUEST_BYTES = 16 * 1024


def start_http_server(address: str, port: int, app: WSGIApplication) -> None:
    """Serve in the background until the process ends. Raises OSError if it cannot listen."""
    server = _Server(address, port, app)
    listening: Future[None] = Future()

    def serve() -> None:
        try:
            server.prepare()
        except Exception as error:
            listening.set_exception(error)
        else:
            listening.set_result(None)
            server.serve()

    # cheroot's threads are started from this one, so they are daemons too.
    threading.Thread(target=serve, daemon=True).start()
    listening.result()


class _Connection(HTTPConnection):
    server: _Server

    def close(self) -> None:
        self.server.forget(self)
        super().close()


class _Server(wsgi.Server):
    """A connection holds a thread. When none is free, the oldest connection is cut off.

    Otherwise a few slow clients could keep a probe waiting, and get a healthy node restarted.
    """

    ConnectionClass = _Connection
    keep_alive_conn_limit = 0
    max_request_header_size = _MAX_REQUEST_BYTES
    max_request_body_size = _MAX_REQUEST_BYTES

    def __init__(self, address: str, port: int, app: WSGIApplication) -> None:
        super().__init__(
            (address, port),
            app,
            numthreads=_MAX_CONNECTIONS,
            request_queue_size=_BACKLOG,
            timeout=_SILENCE_S,
            # Newcomers wait in the system's backlog, where they take none of our descriptors.
            accepted_queue_size=1,
        )
        self._oldest_first: list[HTTPConnection] = []
        self._lock = threading.Lock()

    def process_conn(self, conn: HTTPConnection) -> None:
        with self._lock:
            self._oldest_first.append(conn)
            if len(self._oldest_first) > _MAX_CONNECTIONS:
                with contextlib.suppress(OSError):
                    self._oldest_first.pop(0).socket.shutdown(socket.SHUT_RDWR)
        super().process_conn(conn)

    def forget(self, connection: HTTPConnection) -> None:
        with self._lock, contextlib.suppress(ValueError):
            self._oldest_first.remove(connection)

    def error_log(self, msg: str = "", level: int = logging.INFO, traceback: bool = False) -> None:
        _log.log(level, "The metrics port: %s", msg, exc_info=traceback)
