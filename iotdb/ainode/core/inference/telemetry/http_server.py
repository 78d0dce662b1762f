"""Serves the metrics port with cheroot."""

from __future__ import annotations

import contextlib
import logging
import socket
import ssl
import threading
from concurrent.futures import Future
from wsgiref.types import WSGIApplication

from cheroot import wsgi
from cheroot.makefile import MakeFile
from cheroot.server import HTTPConnection

_log = logging.getLogger(__name__)

_MAX_CONNECTIONS = 32
_BACKLOG = 2048
# A connection that sends nothing for this long is closed.
_SILENCE_S = 30
_MAX_REQUEST_BYTES = 16 * 1024
# A TLS connection begins with this byte, and no HTTP request does.
_TLS_HANDSHAKE = b"\x16"


def start_http_server(
    address: str, port: int, app: WSGIApplication, tls: ssl.SSLContext | None = None
) -> None:
    """Serve in the background until the process ends. Raises OSError if it cannot listen.

    With `tls`, the port takes HTTPS as well as HTTP, and the app finds "HTTPS" in its environ.
    """
    server = _Server(address, port, app, tls)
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
    """A connection that uses TLS if its first byte asks for that."""

    server: _Server

    def communicate(self) -> bool:
        try:
            if self.server.tls and self.socket.recv(1, socket.MSG_PEEK) == _TLS_HANDSHAKE:
                self._start_tls(self.server.tls)
            return super().communicate()
        except OSError:
            return False

    def _start_tls(self, tls: ssl.SSLContext) -> None:
        """Shake hands on this connection's thread, where a slow client can be cut off.

        cheroot's own TLS would do it on the one thread that accepts all connections.
        """
        with self.server.lock:
            self.socket = tls.wrap_socket(
                self.socket, server_side=True, do_handshake_on_connect=False
            )
        self.rfile = MakeFile(self.socket, "rb", self.rbufsize)
        self.wfile = MakeFile(self.socket, "wb", self.wbufsize)
        self.ssl_env = {"HTTPS": "on"}
        self.socket.do_handshake()

    def close(self) -> None:
        self.server.forget(self)
        super().close()


class _Server(wsgi.Server):
    """A server that cuts off its oldest connection when every thread is taken.

    Otherwise a few slow clients could keep a probe waiting, and get a healthy node restarted.
    """

    ConnectionClass = _Connection
    keep_alive_conn_limit = 0
    max_request_header_size = _MAX_REQUEST_BYTES
    max_request_body_size = _MAX_REQUEST_BYTES

    def __init__(
        self, address: str, port: int, app: WSGIApplication, tls: ssl.SSLContext | None
    ) -> None:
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
        self.lock = threading.Lock()
        """Guards `_oldest_first`, and the sockets of the connections in it."""
        self.tls = tls

    def process_conn(self, conn: HTTPConnection) -> None:
        with self.lock:
            self._oldest_first.append(conn)
            if len(self._oldest_first) > _MAX_CONNECTIONS:
                oldest = self._oldest_first.pop(0)
                with contextlib.suppress(OSError):
                    # An SSLSocket's own method would switch TLS off under the thread that uses it.
                    socket.socket.shutdown(oldest.socket, socket.SHUT_RDWR)
        super().process_conn(conn)

    def forget(self, connection: HTTPConnection) -> None:
        """Stop tracking a connection that is being closed."""
        with self.lock, contextlib.suppress(ValueError):
            self._oldest_first.remove(connection)

    def error_log(self, msg: str = "", level: int = logging.INFO, traceback: bool = False) -> None:
        _log.log(level, "The metrics port: %s", msg, exc_info=traceback)
