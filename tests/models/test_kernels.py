"""The accelerated paths equal the plain one: on a GPU, or else in Triton's interpreter."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from iotdb.ainode.core.inference.api import Request
from iotdb.ainode.core.inference.nn import attention, launch
from iotdb.ainode.core.inference.nn.checkpoint import PLAIN, Setup, open_executor
from iotdb.ainode.core.inference.nn.packer import ExecutorPipeline
from iotdb.ainode.core.inference.worker.acceleration import OverflowGuard
from support.golden import WAVE, assert_within_bound, cases
from support.small_models import ARCHITECTURES, facts_of

pytest.importorskip("triton", reason="Triton is not on this platform")
pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("ignore::RuntimeWarning")]

DEVICE = "cuda:0" if torch.cuda.is_available() else "cpu"
MODELS = ARCHITECTURES
GOLDEN_ONES = "timer_xl", "sundial"
SPLIT = Setup("split float16", fused=True)


@pytest.fixture
def opened(small):
    def forecaster(name, setup=PLAIN, guarded=False, folder=None):
        folder = folder or small[name]
        facts = facts_of(name, folder)
        executor = open_executor(facts, folder, DEVICE, setup)
        if guarded:
            executor = OverflowGuard(executor, open_executor(facts, folder, DEVICE))
        return ExecutorPipeline(facts, executor).forecast

    return forecaster


def request(points, horizon, targets=1, **options):
    rng = np.random.default_rng(points)
    series = 20 + 5 * np.sin(np.arange(points) / 4) + rng.normal(size=(targets, points))
    return Request(0, "m", series, horizon, options)


def varied(name):
    """Several tiles of tokens, several passes, and all that the model takes."""
    if name == "timer_xl":
        return [request(96, 24), request(96 * 18, 200), request(192, 100, revin=False)]
    if name == "sundial":
        banded = replace(request(21, 30), quantiles=(0.1, 0.9), seed=5)
        return [request(53, 24), request(280, 730, num_samples=2), banded]
    gaps, informed = request(300, 24), request(37, 20, targets=2)
    gaps.series[:, :20] = gaps.series[:, 100:140] = np.nan
    if name not in ("chronos2", "chronos3"):
        banded = replace(request(30, 130 if name == "timesfm" else 65), quantiles=(0.1, 0.7))
        return [request(1, 1), gaps, banded, request(530, 1)]
    past, future = np.split(np.cos(np.arange(57.0))[None], [37], axis=1)
    informed = replace(informed, past_covariates=past, future_covariates=future, quantiles=(0.3,))
    unrolled = request(30, 20, max_output_patches=1, unrolled_quantiles=(0.2, 0.8))
    if name == "chronos3":
        # Upsampled and negated, the longer ones would take the interpreter eight times as long.
        plain = {"context_upsampling": False, "symmetric_averaging": False}
        gaps, informed = (replace(one, options=plain) for one in (gaps, informed))
        return [request(1, 1), gaps, informed, unrolled, request(9, 3, targets=2)]
    return [request(1, 1), gaps, informed, unrolled]


def assert_same(requests, answers, expected):
    for asked, answer, wanted in zip(requests, answers, expected, strict=True):
        assert_within_bound(asked.series.repeat(1 + len(asked.quantiles), axis=0), answer, wanted)


def largest_shift(requests, answers, expected):
    moved = zip(requests, answers, expected, strict=True)
    return max(np.abs(a - b).max() / np.nanstd(r.series) for r, a, b in moved if r.points > 1)


@pytest.mark.parametrize("setup", [Setup(fused=True), Setup("split float16"), SPLIT], ids=str)
@pytest.mark.parametrize("name", MODELS)
def test_an_exact_acceleration_equals_the_plain_path(name, setup, opened):
    requests = varied(name)
    assert_same(requests, opened(name, setup)(requests), opened(name)(requests))


@pytest.mark.parametrize("name", MODELS)
def test_a_gpus_plain_attention_equals_the_cpus(name, small, monkeypatch):
    def answers():
        facts = facts_of(name, small[name])
        return ExecutorPipeline(facts, open_executor(facts, small[name], "cpu")).forecast(requests)

    requests = [*varied(name), request(96 * 3, 1), request(96 * 4, 1)]
    expected = answers()
    monkeypatch.setattr(attention, "_RunAttention", attention._GroupedAttention)
    assert_same(requests, answers(), expected)


def test_the_fused_kernels_give_stocks_answers(opened):
    chosen = [case for case in cases("timer_xl") if not case.options and case.horizon <= 200]
    requests = [
        Request(0, "m", case.series[:, case.series.size % 96 :], case.horizon) for case in chosen
    ]
    assert_same(requests, opened("timer_xl", SPLIT)(requests), [case.expected for case in chosen])


@pytest.mark.parametrize(
    ("setup", "least", "most"),
    [
        (Setup("float16", fused=True), 1e-5, 0.02),
        (Setup("float16"), 1e-5, 0.02),
        (Setup("bfloat16"), 1e-4, 0.1),
        (Setup("int8"), 1e-4, 0.5),
    ],
    ids=str,
)
@pytest.mark.parametrize("name", MODELS)
def test_a_fast_arithmetic_is_near_and_ignores_a_huge_neighbour(name, setup, least, most, opened):
    if setup.arithmetic == "int8" and name in GOLDEN_ONES and DEVICE != "cpu":
        pytest.skip("cuBLAS takes bytes only in widths that are multiples of 8")
    requests, forecast = [request(192, 24)], opened(name, setup)
    alone = forecast(requests)
    shift = largest_shift(requests, alone, opened(name)(requests))
    assert least < shift < most
    huge = Request(0, "m", 30 * WAVE[None], 24, {"revin": False} if name in GOLDEN_ONES else {})
    assert largest_shift(requests, forecast([huge, *requests])[1:], alone) <= shift


@pytest.mark.parametrize("name", MODELS)
def test_graphs_equal_the_plain_path_and_take_the_smallest_bucket(
    name, opened, few_graphs, monkeypatch
):
    replayed, replay = [], launch._Graph.replay

    def watch(graph, work):
        if "rows" in work.arrays:
            replayed.append((len(work.arrays["rows"]), graph._packing._regions["rows"][1]))
        replay(graph, work)

    monkeypatch.setattr(launch._Graph, "replay", watch)
    forecast, plain = opened(name, replace(SPLIT, graphs=True)), opened(name)
    requests = varied(name)
    # A small pass follows a larger one in the same graph, and two passes share one.
    for batch in [*([one] for one in requests[::-1]), requests[:2]]:
        assert_same(batch, forecast(batch), plain(batch))
    assert {room for _, room in replayed} == {16, 48}
    assert all(room == 16 for tokens, room in replayed if tokens <= 4)
    replayed.clear()
    too_large = [request(50 * (96 if name == "timer_xl" else 16), 1)]
    assert_same(too_large, forecast(too_large), plain(too_large))
    assert not replayed


@pytest.mark.parametrize("name", MODELS)
def test_no_value_crosses_into_a_neighbour(name, opened):
    healthy, poisoned = [request(96, 24), request(192, 24)], request(96, 24)
    poisoned.series[0, 9] = np.inf
    first, spoiled, last = opened(name, SPLIT)([healthy[0], poisoned, healthy[1]])
    assert not np.isfinite(spoiled).any()
    assert_same(healthy, [first, last], opened(name)(healthy))


@pytest.mark.parametrize("arithmetic", ["split float16", "float16"])
@pytest.mark.parametrize(("name", "horizon"), [("timer_xl", 100), ("sundial", 24)])
def test_a_value_past_half_precision_takes_the_plain_path(name, horizon, arithmetic, opened):
    huge = Request(0, "m", 1e7 * WAVE[None], horizon, {"revin": False})
    requests = [huge, request(96, horizon), huge, replace(huge, series=WAVE[None] / 9), huge]
    setup = Setup(arithmetic, fused=True)
    narrow, guarded = opened(name, setup)(requests), opened(name, setup, guarded=True)(requests)
    assert [np.isfinite(answer).all() for answer in narrow] == [False, True, False, True, False]
    np.testing.assert_allclose(guarded[::2], opened(name)(requests[::2]), rtol=1e-4, atol=1e-4)
    assert largest_shift(requests[1::2], guarded[1::2], narrow[1::2]) < 0.01
