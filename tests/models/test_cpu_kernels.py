"""The compiled kernels for the CPU equal plain torch."""

import os
import subprocess
import sys

import numpy as np
import pytest
import torch

from iotdb.ainode.core.inference.batching import PackedBatcher
from iotdb.ainode.core.inference.nn import checkpoint
from iotdb.ainode.core.inference.nn.attention import PositionBias, plan_attention
from iotdb.ainode.core.inference.nn.cpu.attention import CpuAttention
from iotdb.ainode.core.inference.nn.cpu.compiling import compiled
from iotdb.ainode.core.inference.nn.cpu.kernels import CpuKernels
from iotdb.ainode.core.inference.nn.cpu.linear import PanelLinear, SparseInputLinear
from iotdb.ainode.core.inference.nn.kernels import Kernels, Norm
from iotdb.ainode.core.inference.worker.running import run_together
from support.golden import assert_within_bound, cases
from support.requests import request_for

CPU = torch.device("cpu")
LAYERS = PanelLinear, SparseInputLinear


def noise(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


@pytest.fixture(params=[1, 3])
def threads(request):
    before = torch.get_num_threads()
    torch.set_num_threads(request.param)
    yield
    torch.set_num_threads(before)


@pytest.mark.parametrize("kind", LAYERS)
@pytest.mark.parametrize(("outputs", "inputs"), [(1, 1), (17, 5), (128, 48), (330, 130)])
def test_a_product_is_right_for_any_number_of_rows(kind, outputs, inputs, threads):
    weight = noise(outputs, inputs)
    bias = noise(outputs)
    layer = kind(weight, bias)
    for rows in *range(14), 120, 121, 513, 1100:
        x = noise(rows, inputs).relu()
        expected = (x.double() @ weight.double().T + bias).float()
        torch.testing.assert_close(layer(x), expected, atol=1e-4, rtol=0)
        torch.testing.assert_close(layer.relu(x), expected.relu(), atol=1e-4, rtol=0)


@pytest.mark.parametrize("kind", LAYERS)
def test_a_rows_product_does_not_depend_on_the_other_rows(kind, threads):
    layer = kind(noise(200, 70), None)
    x = noise(70, 131).T.relu()
    x[3, 5] = torch.nan
    x[4, 6] = torch.inf
    together = layer.relu(x)
    assert together[3].isnan().all() and not together[4].isfinite().all()
    for row in 0, 2, 5, 130:
        assert torch.equal(together[row], layer.relu(x[row : row + 1])[0])


@pytest.mark.parametrize("x", [noise(2, 9), noise(2, 8).double()], ids=["width", "type"])
def test_a_product_refuses_what_it_would_misread(x):
    with pytest.raises(ValueError, match="expected 8 float32 inputs"):
        PanelLinear(noise(4, 8), None)(x)


@pytest.mark.parametrize(
    "norm",
    [
        Norm(1e-6, centred=False),
        Norm(1e-6, centred=False, gain=noise(50), replaces=True),
        Norm(1e-5, gain=noise(50), shift=noise(51)[1:]),
        Norm(1e-6, gain=noise(3, 100)[:, :50], shift=noise(3, 100)[:, 50:]),
    ],
    ids=["rms", "rms with a gain", "layer", "a gain for each run"],
)
def test_a_norm_equals_torchs(norm):
    hidden = 3 + noise(12, 50)
    hidden[5] = 0
    expected = Kernels().normalise(hidden, norm)
    torch.testing.assert_close(CpuKernels().normalise(hidden, norm), expected)


@pytest.mark.parametrize("size", [32, 80, 20, 8])
@pytest.mark.parametrize(
    ("queries", "keys", "causal", "biased"),
    [
        ([1, 15, 16, 17, 32], [1, 15, 16, 17, 32], False, False),
        ([1, 15, 16, 17, 32], [1, 15, 16, 17, 32], False, True),
        ([3, 1, 20, 18], [3, 9, 20, 31], True, False),
        ([8, 2], [2, 21], False, False),
        ([5, 33, 64, 301], [5, 33, 64, 301], False, True),
        ([5, 33, 1, 70], [5, 33, 90, 135], True, False),
        ([1, 1], [40, 200], True, False),
    ],
    ids=["encoder", "position bias", "causal", "cross", "long", "long and causal", "decoding"],
)
def test_attention_equals_torchs(queries, keys, causal, biased, size, threads):
    heads = 3
    asking = noise(sum(queries), 2 * heads, size)[:, heads:]
    known = noise(sum(keys), 3 * heads, size)[:, heads:]
    bias = PositionBias(noise(heads, 21), 2 * torch.arange(sum(keys))) if biased else None
    plan = np.array(queries), np.array(keys), causal, CPU, bias
    expected = plan_attention(*plan)(asking, known, 0)
    torch.testing.assert_close(CpuAttention(*plan)(asking, known, 0), expected, atol=3e-5, rtol=0)


def test_attention_refuses_counts_that_are_not_those_of_its_tokens():
    lengths = np.array([5, 4])
    with pytest.raises(ValueError, match=r"expected \(9, 9\) queries and keys, but got \(9, 8"):
        CpuAttention(lengths, lengths, False, CPU, None)(noise(9, 1, 32), noise(8, 2, 32), 0)


def test_attention_weighs_two_keys_rightly_at_any_distance_between_their_scores():
    distances = torch.linspace(-200, 200, 4001)
    queries = torch.zeros(len(distances), 1, 32)
    queries[:, 0, 0] = distances
    # In each sequence the first key and its value are all ones, and the second pair all zeros.
    keys_values = torch.zeros(2 * len(distances), 2, 32)
    keys_values[::2] = 1
    one_each = np.ones(len(distances), np.int64)
    attended = CpuAttention(one_each, 2 * one_each, False, CPU, None)(queries, keys_values, 0)
    torch.testing.assert_close(attended[:, 0], distances.sigmoid(), rtol=1e-6, atol=1e-25)


@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
def test_no_value_crosses_into_a_neighbours_attention(poison):
    lengths = np.array([5, 4, 7])
    attend = CpuAttention(lengths, lengths, False, CPU, None)
    tokens = noise(16, 6, 32)
    healthy = attend(tokens[:, :2], tokens[:, 2:], 0)
    tokens[6] = poison
    mixed = attend(tokens[:, :2], tokens[:, 2:], 0)
    assert not mixed[5:9].isfinite().any()
    assert torch.equal(mixed[:5], healthy[:5]) and torch.equal(mixed[9:], healthy[9:])


def test_only_a_large_model_uses_them(weights):
    assert type(checkpoint.Checkpoint(weights["chronos2"], "cpu").kernels) is CpuKernels
    assert type(checkpoint.Checkpoint(weights["timer_xl"], "cpu").kernels) is Kernels


@pytest.mark.parametrize("model", ["timer_xl", "sundial"])
def test_they_give_stocks_answers_on_the_small_checkpoints(model, open_model, monkeypatch):
    monkeypatch.setattr(checkpoint, "_LEAST_COMPILED_BYTES", 0)
    batcher = PackedBatcher(open_model(model))
    golden = cases(model)
    requests = [request_for(batcher, case.series, case.horizon, **case.options) for case in golden]
    for case, answer in zip(golden, run_together(batcher, requests), strict=True):
        assert_within_bound(case.series, answer, case.expected)


def test_without_numba_torch_serves_and_the_log_says_so(monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, CpuKernels.__module__, None)
    assert checkpoint.cpu_kernels.__wrapped__() is Kernels
    assert "Without the compiled kernels" in caplog.text


def test_a_function_is_compiled_even_where_it_cannot_be_cached(caplog):
    from numba import njit

    # Numba finds no place for the cache of a function that has no file.
    double = compiled(njit, "int64(int64)")(eval("lambda number: 2 * number"))
    assert double(21) == 42
    assert "NUMBA_CACHE_DIR" in caplog.text


@pytest.mark.skipif(torch.backends.cpu.get_cpu_capability() != "AVX512", reason="needs AVX-512")
def test_the_narrower_panels_of_other_processors(tmp_path):
    other_processor = {
        "NUMBA_CPU_NAME": "haswell",
        "NUMBA_CPU_FEATURES": "+avx2,+fma",
        "NUMBA_CACHE_DIR": str(tmp_path),
    }
    code = """
import ainode_batching, torch
from iotdb.ainode.core.inference.nn.attention import plan_attention
from iotdb.ainode.core.inference.nn.cpu import attention, linear, products
assert products.DENSE_PANEL == 16
weight, x = torch.randn(150, 40), torch.randn(131, 40).relu()
for kind in linear.PanelLinear, linear.SparseInputLinear:
    torch.testing.assert_close(kind(weight, None)(x), x @ weight.T, atol=1e-4, rtol=0)
torch.set_num_threads(1)
lengths = torch.tensor([3, 50]).numpy()
plan = lengths, lengths, True, torch.device("cpu"), None
layer = torch.randn(53, 2, 24), torch.randn(53, 4, 24), 0
attended = attention.CpuAttention(*plan)(*layer)
torch.testing.assert_close(attended, plan_attention(*plan)(*layer), atol=3e-5, rtol=0)
"""
    subprocess.run([sys.executable, "-c", code], env=os.environ | other_processor, check=True)
