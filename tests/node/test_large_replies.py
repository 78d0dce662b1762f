"""Callers that do not read, or that hang up. tests/unit/node/test_call_memory.py has the policy."""

import contextlib
import socket
import ssl
import sys
from pathlib import Path

import psutil
import pytest
import trustme

from ainode_batching._harness.local.node import LocalNode
from iotdb.ainode.core.inference.wire import tsblock
from iotdb.ainode.core.inference.wire.client import Client, Refused
from iotdb.ainode.core.inference.wire.envelope import Envelope
from iotdb.ainode.core.inference.wire.structs import BlocksReply, Status
from support.compact_client import CompactClient
from support.large_replies import HORIZON, block_request, caller_that_waits, fleet_request
from support.nodes import WITH_TEST_PLUGINS, eventually
from support.small_memory import LIMIT_BYTES

MIB = 1024**2
REQUESTS = {"fleet": fleet_request(400), "block": block_request(512)}
COMMAND = [sys.executable, "-m", "support.small_memory", "start", "--standalone"]


@pytest.fixture(scope="module", params=["plain", "tls"])
def node(request, weights, tmp_path_factory):
    home, keys, tls = tmp_path_factory.mktemp("home"), {}, None
    if request.param == "tls":
        authority, tls = trustme.CA(), ssl.create_default_context()
        authority.configure_trust(tls)
        chain = authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem
        chain.write_to_path(home / "chain.pem")
        keys = {"ain_internal_ssl_enabled": "true", "ain_thrift_ssl_cert_file": "chain.pem"}
    models = {"chronos2": weights["chronos2"]}
    with LocalNode(home, models, keys, None, COMMAND, WITH_TEST_PLUGINS) as node:
        node.tls, node.at_start = tls, resident_bytes(node)
        yield node


def resident_bytes(node):
    return psutil.Process(node.process.popen.pid).memory_info().rss


@contextlib.contextmanager
def within_the_limit_and_given_back(node):
    files = Path("/proc", str(node.process.popen.pid))
    (files / "clear_refs").write_text("5")
    yield
    peak_bytes = 1024 * int((files / "status").read_text().split("VmHWM:")[1].split()[0])
    assert peak_bytes - node.at_start < LIMIT_BYTES + 64 * MIB
    eventually(lambda: resident_bytes(node) - node.at_start < 48 * MIB)


def answer(node, request):
    """For a healthy caller, which tries again when it is refused."""

    def attempt():
        with contextlib.suppress(Refused):
            return client.call("forecast", request).blocks[0]

    with Client(node.port, tls=node.tls) as client:
        return eventually(attempt)


@pytest.mark.parametrize("kind", REQUESTS)
def test_unread_replies_stay_within_the_limit_and_lock_nobody_out(node, kind):
    request = REQUESTS[kind]
    expected = answer(node, request)
    with within_the_limit_and_given_back(node), contextlib.ExitStack() as stack:
        for _ in range(40):
            stack.enter_context(caller_that_waits(node.port, request, node.tls)).socket.recv(1)
        assert answer(node, request) == expected


@pytest.mark.parametrize("kind", REQUESTS)
def test_callers_that_hang_up_leave_nothing_behind(node, kind):
    with within_the_limit_and_given_back(node):
        for number in range(60):
            with caller_that_waits(node.port, REQUESTS[kind], node.tls) as client:
                if number % 3 == 0:
                    client.socket.recv(1)
        answer(node, REQUESTS[kind])
    assert "Traceback" not in node.log()


def test_connections_that_stay_open_keep_nothing_of_what_they_read(node):
    with contextlib.ExitStack() as stack, within_the_limit_and_given_back(node):
        for _ in range(12):
            client = stack.enter_context(CompactClient(node.port, tls=node.tls))
            (block,) = client.call("forecast", REQUESTS["block"]).blocks
            assert (tsblock.decode(block) == 1).all()


def test_the_client_names_a_reply_that_is_cut_short():
    with (
        socket.create_server(("127.0.0.1", 0)) as server,
        Client(server.getsockname()[1]) as client,
    ):
        with server.accept()[0] as accepted:
            accepted.sendall(Envelope("forecast").reply(BlocksReply(Status(), [bytes(99)]))[:-9])
        with pytest.raises(ConnectionError, match="the node closed the connection"):
            client.receive()


def test_a_reply_that_is_being_read_outlasts_a_stop(weights, tmp_path):
    with (
        LocalNode(tmp_path, {"chronos2": weights["chronos2"]}) as node,
        caller_that_waits(node.port, block_request(512)) as client,
    ):
        eventually(lambda: node.metric("requests_total", outcome="ok"))
        node.process.popen.terminate()
        eventually(lambda: "Stopped" in node.log() or "Waiting for callers" in node.log())
        assert tsblock.decode(client.receive().blocks[0]).shape == (512, HORIZON)
