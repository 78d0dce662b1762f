from __future__ import annotations

import base64
import hmac
import logging
import socket
import threading
from collections.abc import Iterable
from socketserver import ThreadingMixIn
from typing import Any
from wsgiref.simple_server import WSGIRequestHandler, WSGIServer

from prometheus_client import CollectorRegistry, make_wsgi_app

_log = logging.getLogger(__name__)


class _Server(ThreadingMixIn, WSGIServer):
    daemon_threads = True

    def __init__(self, address: str, port: int) -> None:
        self.address_family = socket.AF_INET6 if ":" in address else socket.AF_INET
        super().__init__((address, port), _QuietHandler)

    def handle_error(self, request: Any, client_address: Any) -> None:
        _log.debug("A scrape failed", exc_info=True)


class _QuietHandler(WSGIRequestHandler):
    timeout = 30

    def log_message(self, format: str, *args: Any) -> None:
        pass


class PrometheusReporter:
    """Serves /metrics from its own threads. A port in use costs the metrics, not the node."""

    def __init__(
        self, registry: CollectorRegistry, address: str, port: int, login: tuple[str, str] | None
    ) -> None:
        self._serve_metrics = make_wsgi_app(registry)
        self._authorization = login and b"Basic " + base64.b64encode(":".join(login).encode())
        try:
            self._server: _Server | None = _Server(address, port)
        except OSError as error:
            self._server = None
            _log.warning(
                "Metrics are not served: cannot listen on %s:%d (%s). "
                "Set ain_metric_prometheus_reporter_port",
                address,
                port,
                error,
            )
            return
        self._server.set_app(self._respond)
        threading.Thread(target=self._server.serve_forever, daemon=True).start()

    def close(self) -> None:
        if self._server:
            self._server.shutdown()
            self._server.server_close()

    def _respond(self, environ: dict[str, Any], start_response: Any) -> Iterable[bytes]:
        given = environ.get("HTTP_AUTHORIZATION", "").encode()
        if self._authorization and not hmac.compare_digest(given, self._authorization):
            start_response("401 Unauthorized", [("WWW-Authenticate", 'Basic realm="metrics"')])
            return [b""]
        return self._serve_metrics(environ, start_response)
