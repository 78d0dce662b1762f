"""What a real node cannot be made to do on cue. tests/node/test_service.py has the rest."""

import contextlib
import itertools
import socket

import pytest
from prometheus_client import CollectorRegistry

from ainode_batching._harness.local.processes import free_port
from iotdb.ainode.core.inference.node.reporting import Reporting
from iotdb.ainode.core.inference.telemetry import http_server
from iotdb.ainode.core.inference.telemetry.health import Health
from iotdb.ainode.core.inference.telemetry.routes import Routes
from support.settings import settings_from
from support.web import get


def serve(health):
    port, routes = free_port(), Routes(health, True, None)
    routes.registry = CollectorRegistry()
    http_server.start_http_server("127.0.0.1", port, routes)
    return port


def test_a_stalled_event_loop_fails_both_probes_and_the_scrape_until_it_turns_again():
    now_s = 0
    health, paths = Health(lambda: now_s), ("/health", "/ready", "/metrics")
    port = serve(health)
    now_s = 3600
    assert get(port, "/health")[0] == 200
    health.beat(None)
    now_s += 11
    assert {get(port, path) for path in paths} == {(503, "stalled for 11 s\n")}
    health.beat(None)
    assert {get(port, path)[0] for path in paths} == {200}


def test_a_client_that_never_finishes_its_request_is_dropped(monkeypatch):
    monkeypatch.setattr(http_server, "_SILENCE_S", 0.05)
    with socket.create_connection(("127.0.0.1", serve(Health())), 60) as slow:
        assert slow.makefile("rb").read().startswith(b"HTTP/1.1 408")


@pytest.mark.parametrize(
    "sent",
    [
        b"",
        b"GET /hea",
        b"POST /health HTTP/1.1\r\nContent-Length: 9\r\n\r\n",
        b"GET /large HTTP/1.1\r\n\r\n",
    ],
    ids=["idle", "slow request", "slow body", "slow reader"],
)
def test_slow_clients_do_not_keep_a_probe_from_being_answered(monkeypatch, sent):
    # Longer than the probe waits, so that a timeout cannot be what frees a thread.
    monkeypatch.setattr(http_server, "_SILENCE_S", 600)

    def app(environ, start_response):
        start_response("200 OK", [])
        return itertools.repeat(bytes(65536)) if environ["PATH_INFO"] == "/large" else [b"ok"]

    port = free_port()
    http_server.start_http_server("127.0.0.1", port, app)
    with contextlib.ExitStack() as stack:
        for _ in range(3 * http_server._MAX_CONNECTIONS):
            stack.enter_context(socket.create_connection(("127.0.0.1", port))).sendall(sent)
        assert get(port, "/health") == (200, "ok")


def test_a_request_without_carriage_returns_is_told_so():
    with socket.create_connection(("127.0.0.1", serve(Health())), 60) as client:
        client.sendall(b"GET /health HTTP/1.0\n\n")
        assert b"requires CRLF" in client.makefile("rb").read()


def test_a_head_request_gets_no_body():
    with socket.create_connection(("127.0.0.1", serve(Health())), 60) as client:
        client.sendall(b"HEAD /health HTTP/1.1\r\n\r\n")
        reply = client.makefile("rb").read()
    assert reply.startswith(b"HTTP/1.1 200")
    assert reply.partition(b"\r\n\r\n")[2] == b""


def test_a_port_in_use_is_logged_and_is_not_fatal(caplog):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        key = f"ain_metric_prometheus_reporter_port={taken.getsockname()[1]}"
        Reporting(settings_from(key), Health())
    assert "Metrics are not served" in caplog.text
