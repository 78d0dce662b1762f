"""On their published weights, TimesFM and Chronos-Bolt equal their makers' libraries."""

import functools
from dataclasses import replace

import numpy as np
import pytest
import torch

from iotdb.ainode.core.inference.api import Footprint, InvalidRequest
from iotdb.ainode.core.inference.batching import PackedBatcher, PaddedBatcher
from iotdb.ainode.core.inference.nn.checkpoint import Setup, open_executor
from iotdb.ainode.core.inference.worker.running import UNLIMITED_WORK, run_together
from support.golden import assert_within_bound
from support.requests import request_for

pytestmark = pytest.mark.filterwarnings("ignore:We recommend keeping prediction length")

MODELS = "chronos_bolt", "timesfm"
DECILES = tuple(n / 10 for n in range(1, 10))


def wave(points, level=20.0, size=5.0):
    noise = np.random.default_rng(points).normal(size=points)
    return level + size * (np.sin(np.arange(points) / 4) + noise / 5)


def with_gaps(series, *gaps):
    for gap in gaps:
        series[gap] = np.nan
    return series


def cases(name):
    """(series, horizon)"""
    patch, step = (16, 64) if name == "chronos_bolt" else (32, 128)
    edges = [2, patch - 1, patch, patch + 1, 2 * patch - 1, 2 * patch, 2 * patch + 1]
    horizons = [1, step - 1, step, step + 1, 2 * step, 2 * step + 1, 24]
    return [
        *zip(map(wave, edges), horizons, strict=True),
        (with_gaps(wave(200), slice(40), slice(90, 160), slice(-5, None)), step + 1),
        (wave(100, level=1e6), 24),
        (wave(128, level=1e6), step + 1),
        (wave(100, level=0), 24),
        # Its forecast would pass under zero.
        (np.maximum(wave(120, level=-2), 0), 48),
        (np.concatenate([np.full(70, 0.1), wave(30)]), 24),
    ]


def open_bolt(folder):
    from chronos import ChronosBoltPipeline

    predict = ChronosBoltPipeline.from_pretrained(folder).predict
    return lambda series, horizon: predict(torch.tensor(series), horizon)[0].numpy()


def open_timesfm(folder):
    import timesfm

    model = timesfm.TimesFM_2p5_200M_torch(torch_compile=False)
    model.load_checkpoint(str(folder))
    flags = "normalize_inputs force_flip_invariance infer_is_positive fix_quantile_crossing"

    def predict(series, horizon):
        config = timesfm.ForecastConfig(
            max_context=min(len(series), 16_384 - 128 * -(-horizon // 128)),
            max_horizon=horizon,
            use_continuous_quantile_head=horizon <= 1024,
            **dict.fromkeys(flags.split(), True),
        )
        model.compile(config)
        return model.forecast(horizon, [series])[1][0, :, 1:].T

    return predict


@pytest.fixture(scope="module")
def assert_as_library(published):
    openers = {"chronos_bolt": open_bolt, "timesfm": open_timesfm}
    library, known = functools.cache(lambda name: openers[name](published(name))), {}

    def check(name, series, answer):
        if (key := (name, series.tobytes(), answer.shape[1])) not in known:
            known[key] = library(name)(series, answer.shape[1])
        expected = known[key][[4, *range(9)][: len(answer)]]
        assert_within_bound(np.tile(series, (len(answer), 1)), answer, expected)

    return check


def banded(batcher, series, horizon):
    return replace(request_for(batcher, series, horizon), quantiles=DECILES)


@pytest.mark.parametrize("name", MODELS)
def test_alone_with_quantiles(name, packed, assert_as_library):
    for series, horizon in cases(name):
        (answer,) = run_together(packed(name), [banded(packed(name), series, horizon)])
        assert answer.shape == (10, horizon)
        assert_as_library(name, series, answer)


@pytest.mark.parametrize("name", MODELS)
def test_in_a_batch_that_others_join_and_leave(name, packed, assert_as_library):
    batcher, inputs = packed(name), {}
    for n, (series, horizon) in enumerate(cases(name)):
        inputs[(banded if n % 3 else request_for)(batcher, series, horizon)] = series
    waiting, running, overlaps = list(inputs), [], 0
    while waiting or running:
        overlaps += bool(waiting and running)
        running, waiting = running + waiting[:6], waiting[6:]
        for request, outcome in zip([*running], batcher.step(running, UNLIMITED_WORK), strict=True):
            if not isinstance(outcome, Footprint):
                assert_as_library(name, inputs[request], outcome)
                running.remove(request)
    assert overlaps == 2


@pytest.mark.parametrize(
    ("name", "points", "horizon"),
    [
        ("chronos_bolt", 2047, 1),
        ("chronos_bolt", 2049, 1),
        ("chronos_bolt", 2000, 65),
        ("timesfm", 16_385, 129),
        ("timesfm", 40, 1024),
        ("timesfm", 40, 1025),
    ],
)
def test_at_the_limits_and_pausing_between_layers(name, points, horizon, packed, assert_as_library):
    (answer,) = run_together(packed(name), [banded(packed(name), wave(points), horizon)], 100)
    assert_as_library(name, wave(points), answer)


@pytest.mark.parametrize("name", MODELS)
def test_a_constant_is_the_librarys_in_the_executor_and_exact_in_the_node(
    name, packed, assert_as_library
):
    request = banded(packed(name), series := np.full(64, 1234.5), 24)
    assert_as_library(name, series, run_together(packed(name), [request])[0])
    # Chronos-Bolt's own band around a constant has a width in no unit: 0.09 here.
    known = packed(name).model.facts.known_answer(request)
    assert_as_library(name, series, known[:1])
    assert (known == 1234.5).all()


@pytest.mark.parametrize("name", MODELS)
def test_neither_the_unit_nor_the_level_nor_padding_costs_detail(name, packed, open_model):
    plain = wave(65, level=100, size=0.5)
    (expected,) = run_together(packed(name), [request_for(packed(name), plain, 24)])
    for batcher, level in (packed(name), 1e9), (PaddedBatcher(open_model(name)), 1e6):
        inputs = plain * 1e-9, plain + level, wave(300)
        tiny, high, _ = run_together(batcher, [request_for(batcher, x, 24) for x in inputs])
        assert_within_bound(plain, tiny * 1e9, expected)
        assert_within_bound(plain + level * (level < 1e9), high - level, expected)


@pytest.mark.parametrize("name", MODELS)
def test_a_level_that_it_was_not_trained_on_is_refused(name, packed):
    with pytest.raises(InvalidRequest, match=r"from 0\.1 to 0\.9 only"):
        packed(name).model.facts.check_quantiles([0.05])


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
@pytest.mark.parametrize("name", MODELS)
def test_on_a_gpu_with_and_without_accelerations(name, open_model, assert_as_library):
    batcher = PackedBatcher(model := open_model(name, "0"))
    for setup in Setup(), Setup("split float16", fused=True, graphs=True):
        batcher.executor = open_executor(model.facts, model.folder, model.device, setup)
        for some in cases(name), *([case] for case in cases(name)):
            answers = run_together(batcher, [banded(batcher, *case) for case in some])
            for (series, _), answer in zip(some, answers, strict=True):
                assert_as_library(name, series, answer)
