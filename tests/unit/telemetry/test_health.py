"""What a real node cannot be made to do on cue. tests/node/test_service.py has the rest."""

import socket

from prometheus_client import CollectorRegistry

from ainode_batching._harness.local.processes import free_port
from iotdb.ainode.core.inference.node.reporting import Reporting
from iotdb.ainode.core.inference.telemetry import web_server
from iotdb.ainode.core.inference.telemetry.health import Health
from iotdb.ainode.core.inference.telemetry.routes import Routes
from support.settings import settings_from
from support.web import get


def serve(health):
    port, routes = free_port(), Routes(health, True, None)
    routes.registry = CollectorRegistry()
    web_server.WebServer("127.0.0.1", port, routes)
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
    monkeypatch.setattr(web_server, "_PATIENCE_S", 0.05)
    with socket.create_connection(("127.0.0.1", serve(Health())), 60) as slow:
        assert slow.recv(1) == b""


def test_a_request_typed_by_hand_needs_no_carriage_returns():
    with socket.create_connection(("127.0.0.1", serve(Health())), 60) as client:
        client.sendall(b"GET /health HTTP/1.0\n\n")
        assert client.makefile("rb").read().endswith(b"\r\n\r\nok\n")


def test_a_port_in_use_is_logged_and_is_not_fatal(caplog):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        key = f"ain_metric_prometheus_reporter_port={taken.getsockname()[1]}"
        Reporting(settings_from(key), Health())
    assert "Metrics are not served" in caplog.text
