"""The node as an operator meets it: probes, signals, logs, and the unit that runs it."""

import base64
import configparser
import contextlib
import importlib.metadata
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import sysconfig

import pytest

from ainode_batching._harness.local.node import LocalNode
from ainode_batching._harness.local.processes import free_port
from iotdb.ainode.core.inference.node.rpc.server import raise_descriptor_limit
from iotdb.ainode.core.inference.wire.client import forecast_request
from support.golden import WAVE
from support.nodes import (
    BLOCKS,
    ROOT,
    STAND_IN,
    WITH_TEST_PLUGINS,
    ask,
    eventually,
    stand_in_node,
    start_command,
)
from support.settings import write_properties
from support.web import get

LOG, ERROR_LOG = "logs/log_ainode_batching.log", "logs/log_ainode_batching_error.log"
LOGIN = {"Authorization": "Basic " + base64.b64encode(b"user:secret").decode()}
UNIT = ROOT / "conf" / "ainode-batching.service"


@pytest.fixture(scope="module")
def node(tmp_path_factory):
    keys = {
        "ain_metric_prometheus_reporter_username": "dXNlcg==",
        "ain_metric_prometheus_reporter_password": "c2VjcmV0",
    }
    with stand_in_node(tmp_path_factory.mktemp("home"), keys) as node:
        yield node


def test_version():
    printed = subprocess.check_output([*start_command()[:-1], "--version"], text=True, cwd=ROOT)
    assert printed == f"ainode-batching {importlib.metadata.version('ainode-batching')}\n"


def test_probes_need_no_password_and_metrics_do(node):
    assert get(node.metrics_port, "/health") == (200, "ok\n")
    assert get(node.metrics_port, "/ready?from=test") == (200, "ready\n")
    assert get(node.metrics_port, "/ready", "HEAD") == (200, "")
    assert get(node.metrics_port, "/ready", "POST")[0] == 405
    wrong = "Basic " + base64.b64encode(b"user:wrong").decode()
    for headers in ({}, {"Authorization": wrong}):
        assert get(node.metrics_port, "/metrics", **headers) == (401, "")


@pytest.mark.parametrize("path", ["/metrics", "/metrics/", "/"])
def test_the_usual_paths_give_metrics(node, path):
    status, text = get(node.metrics_port, path, **LOGIN)
    assert status == 200 and "ainode_inference_settings_info{" in text


@pytest.mark.parametrize("path", ["/nonsense", "/healthz", "/metrics/x"])
def test_any_other_path_is_not_found(node, path):
    status, text = get(node.metrics_port, path, **LOGIN)
    assert status == 404 and "/health" in text


def test_a_scraper_chooses_the_format_and_the_names(node):
    path = "/metrics?name[]=ainode_inference_settings_info"
    _, text = get(node.metrics_port, path, Accept="application/openmetrics-text", **LOGIN)
    assert text.count("# TYPE") == 1 and text.endswith("# EOF\n")


def test_1500_slow_scrapers_cost_no_threads_and_lock_nobody_out(node):
    raise_descriptor_limit()
    process = node.process.process_tree()[0]
    threads, descriptors = process.num_threads(), process.num_fds()
    with contextlib.ExitStack() as stack:
        for _ in range(1500):
            slow = stack.enter_context(socket.create_connection(("127.0.0.1", node.metrics_port)))
            slow.sendall(b"GET /metrics HTTP/1.1\r\n")
        assert get(node.metrics_port, "/metrics", **LOGIN)[0] == 200
        assert process.num_threads() <= threads
        assert process.num_fds() < descriptors + 200


@pytest.mark.parametrize(
    "request_bytes",
    [b"\x16\x03\x01\x02\x00\r\n\r\n", b"GET / HTTP/1.1\r\n" + b"A: b\r\n" * 50_000, b"\r\n\r\n"],
    ids=["tls", "endless", "empty"],
)
def test_what_is_not_http_costs_only_its_connection(node, request_bytes):
    with (
        socket.create_connection(("127.0.0.1", node.metrics_port), 30) as bad,
        contextlib.suppress(ConnectionError),
    ):
        bad.sendall(request_bytes)
        assert b"200 OK" not in bad.makefile("rb").read()
    assert get(node.metrics_port, "/health")[0] == 200
    assert "Traceback" not in node.log()


@pytest.mark.parametrize("name", ["SIGHUP", "SIGUSR1", "SIGUSR2"])
def test_a_reload_signal_reopens_the_logs_and_the_node_serves_on(node, name):
    (node.home / LOG).replace(node.home / "rotated.log")
    node.process.popen.send_signal(signal.Signals[name])
    eventually(lambda: (node.home / LOG).exists() or node.process.popen.poll() is not None)
    with node.client() as client:
        assert client.heartbeat().state == "Running"
    assert eventually(lambda: name in (node.home / LOG).read_text())


def test_a_load_that_fails_is_in_the_error_log(weights, tmp_path):
    mixed_up = shutil.copytree(weights["sundial"], tmp_path / "mixed_up")
    shutil.copy(weights["timer_xl"] / "model.safetensors", mixed_up)
    with LocalNode(tmp_path, {"sundial": mixed_up}) as node, node.client() as client:
        client.load("sundial")
        errors = (tmp_path / ERROR_LOG).read_text
        assert eventually(lambda: "ERROR Model sundial cannot be loaded on cpu" in errors())
        assert " INFO " not in errors()
        assert get(node.metrics_port, "/ready")[0] == 200


def test_a_start_that_fails_is_in_the_error_log(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        write_properties(tmp_path, f"ain_rpc_port={taken.getsockname()[1]}")
        stopped = subprocess.run([*start_command(), "--home", tmp_path], capture_output=True)
    assert stopped.returncode == 2
    assert "Cannot listen on" in (tmp_path / ERROR_LOG).read_text()


@pytest.mark.parametrize("off", [{"ain_metric_reporter_list": "NONE"}, {"ain_metric_level": "OFF"}])
def test_with_metrics_off_a_port_that_is_set_serves_the_probes_alone(off, tmp_path):
    with LocalNode(tmp_path, {}, off) as node:
        assert get(node.metrics_port, "/ready")[0] == 200
        assert get(node.metrics_port, "/metrics") == (404, "Metrics are switched off.\n")


def test_with_metrics_off_and_no_port_set_only_the_rpc_port_is_open(tmp_path):
    node = LocalNode(tmp_path, {})
    write_properties(tmp_path, f"ain_rpc_port={node.port}\nain_metric_reporter_list=NONE")
    with node:
        sockets = node.process.process_tree()[0].net_connections()
        assert [sock.laddr.port for sock in sockets if sock.status == "LISTEN"] == [node.port]


def test_a_blocked_event_loop_is_unhealthy_until_it_turns_again(weights, tmp_path):
    command = [sys.executable, "-m", "support.stalling", "start"]
    keys = {"ain_inference_scheduler": "support.stalling:BlocksAtTheGate"}
    models = {"timer_xl": weights["timer_xl"]}
    node = LocalNode(tmp_path, models, keys, None, command, WITH_TEST_PLUGINS)
    with node, node.client() as client:
        (tmp_path / "gate").touch()
        client.send("forecast", forecast_request("timer_xl", WAVE, 2))
        assert eventually(lambda: get(node.metrics_port, "/health")[1].startswith("stalled"))
        (tmp_path / "gate").unlink()
        assert eventually(lambda: get(node.metrics_port, "/health")[0] == 200)


def test_a_node_that_drains_is_healthy_but_not_ready(tmp_path):
    with stand_in_node(tmp_path) as node, node.client() as client:
        client.send("forecast", forecast_request("last", [1.0, 2.0, BLOCKS], 2))
        eventually((tmp_path / "gate").exists)
        node.process.popen.terminate()
        eventually(lambda: "Stopping" in node.log())
        assert get(node.metrics_port, "/ready") == (503, "stopping\n")
        assert get(node.metrics_port, "/health")[0] == 200
        (tmp_path / "gate").unlink()


@pytest.mark.parametrize("host", ["standalone", "stand-in", "stock"])
def test_without_a_config_node_it_waits_unready_and_stops_in_good_order(host, tmp_path, request):
    python = request.getfixturevalue("stock_python") if host == "stock" else sys.executable
    env = STAND_IN if host == "stand-in" else {}
    node = LocalNode(tmp_path, {}, {}, free_port(), start_command(python), env)
    (tmp_path / "data/ainode/system").mkdir(parents=True)
    (tmp_path / "data/ainode/system/system.properties").write_text("#cut short\nainode_id=")
    node.launch()
    try:
        node.process.wait_until(lambda: "Waiting for the ConfigNode" in node.log())
        node.process.popen.send_signal(signal.SIGHUP)
        assert get(node.metrics_port, "/health")[0] == 200
        assert get(node.metrics_port, "/ready") == (503, "starting\n")
        assert get(node.metrics_port, "/metrics")[0] == 503
    finally:
        node.process.stop()
    assert node.process.popen.returncode == 0


@pytest.fixture
def unit():
    """As an operator would edit it, if the command is not where the unit expects it."""
    return UNIT.read_text().replace("/opt/ainode-batching/bin", sysconfig.get_path("scripts"))


def test_systemd_accepts_the_unit(unit, tmp_path):
    if not shutil.which("systemd-analyze"):
        pytest.skip("needs systemd-analyze")
    (file := tmp_path / UNIT.name).write_text(unit)
    checked = subprocess.run(["systemd-analyze", "verify", file], capture_output=True, text=True)
    # A misspelt key is only a remark, with exit status 0.
    assert (checked.returncode, UNIT.name in checked.stderr) == (0, False), checked.stderr


def test_the_units_command_serves(unit, weights, tmp_path):
    parser = configparser.ConfigParser(interpolation=None, strict=False)
    parser.read_string(unit)
    command = shlex.split(parser["Service"]["ExecStart"])
    with LocalNode(tmp_path, {"timer_xl": weights["timer_xl"]}, command=command[:-2]) as node:
        assert command[-2] == "--home"
        assert ask(node, "timer_xl", WAVE * 0 + 3, 2).tolist() == [[3, 3]]
