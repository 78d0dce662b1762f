"""Every strategy gives stock AINode's answers."""

import logging
import threading
from dataclasses import replace

import pytest
import torch

from iotdb.ainode.core.inference.batching import PackedBatcher
from iotdb.ainode.core.inference.batching.registry import find_batcher
from iotdb.ainode.core.inference.nn import attention, checkpoint, lanes
from iotdb.ainode.core.inference.nn.checkpoint import Setup, open_executor
from iotdb.ainode.core.inference.nn.kernels import Kernels
from iotdb.ainode.core.inference.worker.running import UNLIMITED_WORK, run_together
from support.golden import assert_within_bound, cases
from support.requests import request_for

pytestmark = pytest.mark.parametrize("model", ["chronos2", "timer_xl", "sundial"])


def answers_to(batcher, chosen, max_work=UNLIMITED_WORK):
    requests = [request_for(batcher, case.series, case.horizon, **case.options) for case in chosen]
    return run_together(batcher, requests, max_work)


def assert_golden(batcher, chosen, max_work=UNLIMITED_WORK):
    for case, answer in zip(chosen, answers_to(batcher, chosen, max_work), strict=True):
        assert_within_bound(case.series, answer, case.expected)


def test_packed_together(model, packed):
    assert_golden(packed(model), cases(model))


def test_packed_in_a_lane_for_each_core(model, packed, monkeypatch):
    for name, value in {"_MIN_LANE_TOKENS": 1, "_MIN_MODEL_WIDTH": 1, "_SHARING_COST": 3}.items():
        monkeypatch.setattr(lanes, name, value)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    inner, threads = packed(model).executor._executor, []
    finish_pass = inner.finish_pass

    def watched(groups):
        threads.append(threading.current_thread())
        return finish_pass(groups)

    monkeypatch.setattr(inner, "finish_pass", watched)
    assert_golden(packed(model), cases(model))
    assert threading.current_thread() not in threads[:3]


def test_packed_alone_and_pausing_between_layers(model, packed):
    for case in cases(model):
        assert_golden(packed(model), [case], max_work=30)


@pytest.mark.parametrize("strategy", ["padded", "exact"])
def test_through_the_pipeline(model, strategy, open_model, caplog):
    caplog.set_level(logging.INFO)
    short = [case for case in cases(model) if case.series.size <= 512 and case.horizon <= 720]
    # Under `exact` only a case's twin shares its batch, and the long ones would just run alone.
    others = cases(model) if strategy == "padded" else short
    assert_golden(find_batcher(strategy)(open_model(model)), others + short)
    assert "run alone" not in caplog.text


def test_the_accelerators_attention_and_kernel_on_the_cpu(model, open_model, monkeypatch):
    monkeypatch.setattr(attention, "_RunAttention", attention._GroupedAttention)
    monkeypatch.setattr(checkpoint, "cpu_kernels", lambda: Kernels)
    assert_golden(PackedBatcher(open_model(model)), cases(model))


@pytest.fixture
def on_a_gpu(model, open_model, packed, pytestconfig):
    """The model, and its cases. Random weights have no published answers, so the CPU gives them."""
    if not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")
    chosen = cases(model)
    if model == "chronos2" and pytestconfig.getoption("random_weights"):
        answers = answers_to(packed(model), chosen)
        chosen = [
            replace(case, expected=answer) for case, answer in zip(chosen, answers, strict=True)
        ]
    return open_model(model, "0"), chosen


@pytest.mark.gpu
@pytest.mark.parametrize("strategy", ["packed", "padded"])
def test_on_a_gpu(model, strategy, on_a_gpu):
    opened, chosen = on_a_gpu
    assert_golden(find_batcher(strategy)(opened), chosen)


@pytest.mark.gpu
def test_on_a_gpu_with_every_exact_acceleration(model, on_a_gpu):
    (opened, chosen), setup = on_a_gpu, Setup("split float16", fused=True, graphs=True)
    batcher = PackedBatcher(opened)
    batcher.executor = open_executor(opened.facts, opened.folder, opened.device, setup)
    for some in chosen, *([case] for case in chosen):
        assert_golden(batcher, some)
