"""A real node process with real weights, through its RPC port."""

import contextlib
import random
import socket
import ssl
import struct
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import trustme

from ainode_batching._harness.local.node import LocalNode
from iotdb.ainode.core.inference.api.limits import MAX_CONNECTIONS, MAX_FRAME_BYTES
from iotdb.ainode.core.inference.node.rpc.server import raise_descriptor_limit
from iotdb.ainode.core.inference.wire import structs, tsblock
from iotdb.ainode.core.inference.wire.client import Client, Refused, forecast_request
from iotdb.ainode.core.inference.wire.envelope import Envelope
from support.compact_client import CompactClient
from support.golden import WAVE, assert_within_bound, cases
from support.nodes import WITH_TEST_PLUGINS, answer_to, ask, at_once, eventually, frozen_pools

CASE = cases("timer_xl")[3]


@pytest.fixture(scope="module")
def node(weights, tmp_path_factory):
    properties = {"ain_inference_stats_log_interval_in_sec": 1}
    # A fixed work budget, so that batch sizes do not depend on how fast this machine is.
    # It holds three of Sundial's requests.
    properties["ain_inference_max_batch_points"] = 16_384
    with LocalNode(tmp_path_factory.mktemp("home"), weights, properties) as node:
        yield node


def assert_serves(client):
    assert_within_bound(
        CASE.series, client.forecast("timer_xl", CASE.series, CASE.horizon), CASE.expected
    )


def refusal(call, *arguments):
    with pytest.raises(Refused) as raised:
        call(*arguments)
    return raised.value.code, raised.value.message


def test_three_models_at_once_give_stocks_answers(node):
    crowd = [
        (model, case) for model in ("chronos2", "timer_xl", "sundial") for case in cases(model)
    ]
    for model in ("chronos2", "timer_xl", "sundial"):
        node.load(model)
    random.Random(0).shuffle(crowd)

    def patiently(pair):
        model, case = pair
        return answer_to(node, model, case.series, case.horizon, **case.options)

    answers = at_once(patiently, crowd)
    for (_, case), answer in zip(crowd, answers, strict=True):
        assert_within_bound(case.series, answer, case.expected)
    assert node.log().count("strategy packed") == 3
    assert eventually(lambda: "Stats chronos2 on cpu: qps=" in node.log())


@pytest.mark.parametrize("model", ["chronos2", "timer_xl", "sundial"])
def test_requests_that_wait_together_share_steps(node, model):
    """Few and short, behind a stopped pool, so that the machine's speed plays no part."""

    def counts():
        return np.array([node.metric(f"batch_size_{n}", model=model) for n in ("sum", "count")])

    node.load(model)
    crowd, before = 4 * [cases(model)[0], cases(model)[1]], counts()
    with ThreadPoolExecutor(len(crowd)) as threads, frozen_pools(node):
        replies = [threads.submit(ask, node, model, c.series, c.horizon) for c in crowd]
        waiting = "queue_depth", "running_requests"
        eventually(lambda: sum(node.metric(name, model=model) for name in waiting) == len(crowd))
    for case, reply in zip(crowd, replies, strict=True):
        assert_within_bound(case.series, reply.result(), case.expected)
    series, steps = counts() - before
    assert series == len(crowd) and series > 1.5 * steps


def test_a_start_logs_its_host_and_exactly_one_summary_line(node):
    log = (node.home / "logs" / "log_ainode_batching.log").read_text()
    assert "Starting as the standalone host" in log
    assert log.count("Dynamic batching: ") == 1


def test_a_short_request_overtakes_a_running_one_of_horizon_2880(node):
    node.load("chronos2")
    with node.client() as long, node.client() as short:
        long.send("forecast", forecast_request("chronos2", np.tile(WAVE, 8), 2880))
        eventually(lambda: node.metric("running_requests", model="chronos2") == 1)
        short.forecast("chronos2", WAVE, 24)
        assert node.metric("running_requests", model="chronos2") == 1
        assert tsblock.decode(long.receive().blocks[0]).shape == (1, 2880)


def test_both_calls_agree_and_inference_defaults_to_96_points(node):
    with node.client() as client:
        request = structs.InferenceRequest("timer_xl", tsblock.encode(WAVE[None]))
        (block,) = client.call("inference", request).blocks
        np.testing.assert_array_equal(tsblock.decode(block), client.forecast("timer_xl", WAVE, 96))
        request.attributes = {"outputLength": "ten"}
        assert (
            "outputLength must be a whole number" in refusal(client.call, "inference", request)[1]
        )


@pytest.mark.parametrize("level", [60.0, 0.0, 0.1])
@pytest.mark.parametrize("model", ["chronos2", "timer_xl", "sundial"])
def test_a_constant_series_returns_its_constant(node, model, level):
    np.testing.assert_array_equal(
        ask(node, model, np.full(192, level), 120), np.full((1, 120), level)
    )


def test_a_constant_column_stays_constant_across_gaps_and_beside_one_that_moves(node):
    flat = np.where(np.arange(192) % 7, 60.0, np.nan)
    np.testing.assert_array_equal(ask(node, "chronos2", flat, 24), np.full((1, 24), 60))
    still, moving = ask(node, "chronos2", np.stack([flat, WAVE]), 24)
    assert (still == 60).all() and moving.std() > 1


def test_management_errors_keep_stocks_codes_and_texts(node):
    with node.client() as client:
        code, message = refusal(client.forecast, "../nope\n", WAVE, 24)
        assert (code, message[:41]) == (1504, "Model [../nope\\n] is not registered yet. ")
        assert refusal(client.load, "timer_xl", "7")[0] == 1508
        twice = structs.PlacementRequest("timer_xl", ["cpu", "cpu"])
        assert refusal(client.call, "loadModel", twice) == (
            1509,
            "Device ID list contains duplicate entries.",
        )
        assert refusal(client.call, "unloadModel", twice)[0] == 1510
        assert refusal(client.call, "deleteModel", structs.ModelRequest("sundial"))[0] == 1506
        assert (
            refusal(client.call, "registerModel", structs.RegisterRequest("mine", "file:///x"))[0]
            == 1505
        )
        assert refusal(client.call, "createTuningTask")[0] == 1599
    assert node.metric("requests_total", model="../nope\n") == 0


def test_the_compact_protocol(node):
    with CompactClient(node.port) as client:
        assert_serves(client)
        heartbeat = client.heartbeat(sample_load=True)
    assert (heartbeat.timestamp, heartbeat.state) == (1, "Running")
    assert 0 < heartbeat.load.memory_percent < 100


@pytest.mark.parametrize("connect", [Client, CompactClient])
def test_an_unknown_method_gets_thrifts_own_exception(node, connect):
    with connect(node.port) as client:
        client.send("nonsense", structs.Ignored())
        assert b"Unknown method" in client.socket.recv(1000)
        assert_serves(client)


def test_2048_connections_each_get_an_answer(node):
    raise_descriptor_limit()
    with contextlib.ExitStack() as stack:
        clients = [stack.enter_context(node.client()) for _ in range(2048)]
        at_once(assert_serves, clients, threads=16)


def test_past_the_connection_limit_calls_are_refused_and_heartbeats_answered(node):
    limit = raise_descriptor_limit()
    assert limit == MAX_CONNECTIONS
    with contextlib.ExitStack() as stack:
        for _ in range(limit):
            stack.enter_context(node.client()).heartbeat()
        with node.client() as extra:
            assert extra.heartbeat().state == "Running"
            code, message = refusal(extra.forecast, "timer_xl", WAVE, 24)
            assert (code, message[:10]) == (1521, "Overloaded")
    assert eventually(lambda: not isinstance(ask(node, "timer_xl", WAVE, 24), Refused))


@pytest.mark.parametrize(
    "garbage",
    [b"GET / HTTP/1.1\r\n\r\n", struct.pack(">i", -5), struct.pack(">i", 3) + b"abc", bytes(4)],
    ids=["http", "negative-size", "no-envelope", "empty"],
)
def test_a_malformed_frame_costs_only_its_connection(node, garbage):
    with node.client() as healthy, socket.create_connection(("127.0.0.1", node.port), 30) as bad:
        bad.sendall(garbage)
        with contextlib.suppress(ConnectionResetError):
            assert bad.recv(1) == b""
        assert_serves(healthy)


@pytest.mark.parametrize(
    "body",
    [b"\x0c\xff\xff\x0b\x00\x02\x7f\xff\xff\xff", b"\x0c\x00\x09" * 30_000],
    ids=["long-string", "deep"],
)
def test_an_unreadable_argument_gets_a_status_not_an_exception(node, body):
    envelope = b"\x80\x01\x00\x01" + struct.pack(">i", 8) + b"forecast" + bytes(4)
    with node.client() as client:
        client.socket.sendall(struct.pack(">i", len(envelope + body)) + envelope + body)
        assert "cannot be read" in refusal(client.receive)[1]
        assert_serves(client)


def test_an_oversized_frame_is_refused_from_its_first_bytes(node):
    frame = Envelope("forecast").call(
        structs.ForecastRequest("timer_xl", bytes(MAX_FRAME_BYTES), 24)
    )
    with node.client() as client:
        client.socket.sendall(frame[:1000])
        assert "the limit is 32 MiB" in refusal(client.receive)[1]
        client.socket.sendall(frame[1000:])
        assert_serves(client)


def test_calls_sent_back_to_back_are_answered_in_order(node):
    with node.client() as client:
        for horizon in (700, 1, 5):
            client.send("forecast", forecast_request("timer_xl", np.tile(WAVE, 60), horizon))
        assert [tsblock.decode(client.receive().blocks[0]).shape[1] for _ in range(3)] == [
            700,
            1,
            5,
        ]


def test_tls(weights, tmp_path):
    authority = trustme.CA()
    leaf = authority.issue_cert("127.0.0.1")
    leaf.cert_chain_pems[0].write_to_path(tmp_path / "cert.pem")
    leaf.private_key_pem.write_to_path(tmp_path / "key.pem")
    keys = {
        "ain_internal_ssl_enabled": "true",
        "ain_thrift_ssl_cert_file": "cert.pem",
        "ain_thrift_ssl_key_file": "key.pem",
    }
    trusting = ssl.create_default_context()
    authority.configure_trust(trusting)
    with LocalNode(tmp_path, {"timer_xl": weights["timer_xl"]}, keys) as node:
        with pytest.raises(ConnectionError), node.client() as plain:
            plain.heartbeat()
        for connect in Client, CompactClient:
            with connect(node.port, tls=trusting) as client:
                assert_serves(client)
                code, message = refusal(client.forecast, "sundial", WAVE, 24)
                assert code == 1599 and message.startswith("Model sundial is ")


def test_with_a_broken_executor_callers_still_get_right_answers(weights, tmp_path):
    keys = {"ain_inference_batcher": "support.plugins:BrokenExecutor"}
    with LocalNode(tmp_path, weights, keys, env=WITH_TEST_PLUGINS) as node:
        chosen = cases("chronos2")[:8]
        answers = at_once(
            lambda case: answer_to(node, "chronos2", case.series, case.horizon), chosen
        )
        assert "BrokenExecutor strategy failed its self-check" in node.log()
    for case, answer in zip(chosen, answers, strict=True):
        assert_within_bound(case.series, answer, case.expected)
