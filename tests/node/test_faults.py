"""Faults that only real processes and sockets show. One node serves them all."""

import contextlib
import signal
import struct
import threading

import numpy as np
import pytest
from safetensors.numpy import load_file

from ainode_batching._harness.local.node import LocalNode
from iotdb.ainode.core.inference.api.limits import (
    LARGE_FRAMES_BYTES,
    MAX_FRAME_BYTES,
    MAX_HEAVY_REQUESTS,
)
from iotdb.ainode.core.inference.wire import structs, tsblock
from iotdb.ainode.core.inference.wire.client import Refused, forecast_request
from iotdb.ainode.core.inference.wire.envelope import Envelope
from support.golden import WAVE, assert_within_bound
from support.nodes import WITH_TEST_PLUGINS, ask, at_once, eventually, pools_of

SMALL = ("timer_xl", "sundial")


@pytest.fixture(scope="module")
def node(weights, tmp_path_factory):
    # A fixed window, so that requests sent together meet.
    keys = {"ain_inference_batch_waiting_window_in_ms": 100}
    with LocalNode(tmp_path_factory.mktemp("home"), {m: weights[m] for m in SMALL}, keys) as node:
        node.load("timer_xl")
        (node.timer_pool,) = pools_of(node)
        node.load("sundial")
        yield node


def infer(node, block, **attributes):
    with node.client() as client:
        reply = client.call("inference", structs.InferenceRequest("timer_xl", block, attributes))
    return tsblock.decode(reply.blocks[0])


def test_two_requests_that_overflow_in_a_later_pass_fail_as_they_would_alone(node, weights):
    # With the signs of one row of the embedding, the products add up to more than float32 holds.
    tensors = load_file(weights["timer_xl"] / "model.safetensors")
    row = max(tensors["model.embed_layer.emb.weight"], key=lambda row: np.abs(row).sum())
    wild = 3.39e38 * np.tile(np.sign(row), 10).astype(float)
    refusals = at_once(
        lambda _: ask(node, "timer_xl", wild, 192, revin=False, timeout_ms=20_000), range(2)
    )
    assert [(refusal.code, "NaN or infinity" in refusal.message) for refusal in refusals] == [
        (1599, True)
    ] * 2


def test_rows_in_descending_time_give_the_same_forecast(node):
    header = struct.pack(">ibi3b", 1, 4, len(WAVE), 2, 2, 0)
    times = np.arange(len(WAVE), dtype=">i8")
    ascending, descending = (
        infer(node, header + times[::step].tobytes() + b"\0" + WAVE[::step].astype(">f8").tobytes())
        for step in (1, -1)
    )
    np.testing.assert_array_equal(descending, ascending)


@pytest.mark.parametrize("name", ["outputLength", "outputlength", "OUTPUTLENGTH"])
def test_the_horizons_name_ignores_case(node, name):
    assert infer(node, tsblock.encode(WAVE[None]), **{name: "24"}).shape == (1, 24)


def run_length_frame():
    """Four million values in a hundred bytes."""
    block = struct.pack(">i4si", 4, b"\4" * 4, 1_000_000) + b"\4" * 5 + (b"\2\0" + bytes(8)) * 5
    return Envelope("forecast").call(structs.ForecastRequest("timer_xl", block, 24))


def test_heavy_requests_past_their_own_queue_are_refused(node):
    codes = []
    with contextlib.ExitStack() as stack:
        clients = [stack.enter_context(node.client()) for _ in range(2 * MAX_HEAVY_REQUESTS)]
        for client in clients:
            client.heartbeat()
        node.process.popen.send_signal(signal.SIGSTOP)
        try:
            for client in clients:
                client.socket.sendall(run_length_frame())
        finally:
            node.process.popen.send_signal(signal.SIGCONT)
        for client in clients:
            with pytest.raises(Refused) as refusal:
                client.receive()
            codes.append(refusal.value.code)
    assert set(codes) == {1521, 1599} and codes.count(1599) >= MAX_HEAVY_REQUESTS


def test_a_flood_of_run_length_frames_does_not_go_ahead_of_other_callers(node):
    before = node.metric("requests_total", outcome="invalid")
    with node.client() as flooder, node.client() as other:
        flooder.socket.sendall(run_length_frame() * 400)
        with pytest.raises(Refused, match="takes one column"):
            flooder.receive()
        assert other.heartbeat().state == "Running"
        assert node.metric("requests_total", outcome="invalid") - before < 200


def large_frame():
    padding = bytes(MAX_FRAME_BYTES - 1000)
    return Envelope("forecast").call(structs.ForecastRequest("nope", padding, 24))


def test_large_frames_that_have_hardly_begun_take_no_room(node):
    start = large_frame()[:300]
    with contextlib.ExitStack() as stack:
        for _ in range(2 * LARGE_FRAMES_BYTES // MAX_FRAME_BYTES):
            stack.enter_context(node.client()).socket.sendall(start)
        stack.enter_context(node.client()).heartbeat()
        assert ask(node, "timer_xl", np.tile(WAVE, 100), 24).shape == (1, 24)


def test_when_room_runs_out_the_sender_that_stalled_first_gives_way(node):
    frame = large_frame()
    with contextlib.ExitStack() as stack:
        count = LARGE_FRAMES_BYTES // MAX_FRAME_BYTES + 1
        stalled = [stack.enter_context(node.client()) for _ in range(count)]
        for client in stalled:
            client.socket.sendall(frame[:-1])
        assert ask(node, "timer_xl", np.tile(WAVE, 100), 24).shape == (1, 24)
        codes = []
        for client in stalled:
            client.socket.sendall(frame[-1:])
            with pytest.raises(Refused) as refusal:
                client.receive()
            codes.append(refusal.value.code)
            assert client.heartbeat().state == "Running"
    # The second gives way to the healthy request, if the node had read all the others by then.
    assert (codes[0], codes[2:]) == (1521, [1504] * (count - 2))


def test_a_stopped_pool_does_not_hold_up_another_model(node):
    node.timer_pool.send_signal(signal.SIGSTOP)
    with node.client() as stuck:
        try:
            stuck.send("forecast", forecast_request("timer_xl", WAVE, 24))
            eventually(lambda: node.metric("running_requests", model="timer_xl") == 1)
            assert ask(node, "sundial", WAVE, 24, timeout_ms=20_000).shape == (1, 24)
        finally:
            node.timer_pool.send_signal(signal.SIGCONT)
        assert stuck.receive().blocks


def test_unloading_and_loading_over_open_requests_keeps_the_processes_bounded(node):
    counts, answers, done = [], [], threading.Event()

    def work(number):
        if number:
            while not done.is_set():
                answers.append(ask(node, "timer_xl", WAVE, 2880))
            return
        with node.client() as client, contextlib.ExitStack() as stack:
            stack.callback(done.set)
            for _ in range(8):
                eventually(lambda: node.metric("queue_depth") + node.metric("running_requests"))
                client.unload("timer_xl")
                client.load("timer_xl")
                done.wait(0.2)
                counts.append(len(pools_of(node)))

    at_once(work, range(5))
    assert max(counts) <= 1 + 2
    assert {answer.shape for answer in answers} == {(1, 2880)}


def test_a_pool_whose_every_step_raises_is_replaced(weights, tmp_path):
    keys = {"ain_inference_batcher": "support.plugins:BreaksForGood"}
    with LocalNode(
        tmp_path, {"timer_xl": weights["timer_xl"]}, keys, env=WITH_TEST_PLUGINS
    ) as node:
        expected = ask(node, "timer_xl", WAVE, 24)
        (tmp_path / "break").touch()
        assert_within_bound(WAVE, ask(node, "timer_xl", WAVE, 24), expected)
        assert node.metric("pool_restarts_total") == 1
        assert "fails on any input (RuntimeError: CUDA error" in node.log()
