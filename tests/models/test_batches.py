"""Ranges of series, quantiles and covariates, on the packed path and through the pipelines."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from chronos import Chronos2Pipeline

from iotdb.ainode.core.inference.api import Footprint, InvalidRequest
from iotdb.ainode.core.inference.api.batch import Batch
from iotdb.ainode.core.inference.batching import PaddedBatcher
from iotdb.ainode.core.inference.batching.registry import strategies_to_try
from iotdb.ainode.core.inference.families.chronos_encoder.rows import Rows
from iotdb.ainode.core.inference.worker.running import run_together
from iotdb.ainode.core.inference.worker.selfcheck import select_strategy
from support.golden import WAVE, assert_within_bound, cases
from support.requests import request_for

LEVELS = (0.025, 0.1, 0.5, 0.93)


@pytest.mark.parametrize(
    ("model", "max_work"), [("chronos2", 40), ("timer_xl", 4), ("timer_xl", 999), ("sundial", 40)]
)
def test_one_range_of_mixed_lengths_and_horizons_gives_stocks_answers(model, max_work, packed):
    batcher = packed(model)
    chosen = [case for case in cases(model) if len(case.series) == 1 and not case.options]
    requests = [request_for(batcher, case.series, case.horizon) for case in chosen]
    passes = max(len(batcher.footprint(batcher.model.facts, r).passes) for r in requests)
    batch = Batch.concat([Batch.from_request(request) for request in requests])
    outcomes = []
    while not outcomes or isinstance(outcomes[-1], Footprint):
        outcomes += batcher.step_batches({-len(batch): batch}, max_work)
    assert (len(outcomes) > passes) == (max_work < 999), "only a small step pauses within a pass"
    answers = np.split(outcomes[-1], np.cumsum(batch.horizons)[:-1], axis=1)
    assert passes > 1
    for case, answer in zip(chosen, answers, strict=True):
        assert_within_bound(case.series, answer, case.expected)


def with_covariates(batcher, targets, points, horizon, known, **options):
    """A temperature, a flag that was never set before, a past-only covariate and an empty one."""
    rng, time = np.random.default_rng(points), np.arange(points + horizon)
    temperature = 10 + 8 * np.sin(time / 5) + rng.normal(size=len(time))
    flag, past_only = (time > points + 3) * 1.0, np.where(time < points, np.cos(time), np.nan)
    covariates = np.stack([temperature, flag, past_only, time * np.nan])
    covariates[0, 9:30] = np.nan
    series = 50 + (2 + np.arange(targets))[:, None] * temperature + rng.normal(size=len(time))
    request = request_for(batcher, series[:, :points], horizon, **options)
    past, future = np.split(covariates, [points], axis=1)
    return replace(
        request, quantiles=LEVELS, past_covariates=past, future_covariates=future if known else None
    )


@pytest.fixture(scope="module")
def by_the_makers(weights):
    chronos = Chronos2Pipeline.from_pretrained(weights["chronos2"])

    def named(columns):
        return {} if columns is None else dict(zip("abcd", columns.astype("f4"), strict=True))

    def answer(request):
        item = {"target": torch.tensor(request.series).float()}
        item["past_covariates"] = named(request.past_covariates)
        item["future_covariates"] = named(request.future_covariates)
        levels = [0.5, *request.quantiles]
        (quantiles,), _ = chronos.predict_quantiles(
            [item], request.horizon, levels, **request.options
        )
        return quantiles.transpose(1, 2).flatten(0, 1).numpy()

    return answer


def test_chronos2_with_quantiles_and_covariates_equals_its_makers(
    packed, open_model, by_the_makers
):
    batcher, unrolled = (
        packed("chronos2"),
        {"max_output_patches": 1, "unrolled_quantiles": "0.2;0.8"},
    )
    requests = [
        with_covariates(batcher, 1, 100, 24, known=True),
        with_covariates(batcher, 1, 61, 40, known=True),
        with_covariates(batcher, 1, 70, 24, known=False),
        with_covariates(batcher, 2, 50, 20, known=True),
        with_covariates(batcher, 2, 45, 40, known=True, **unrolled),
        replace(request_for(batcher, WAVE, 24), quantiles=LEVELS),
        request_for(batcher, WAVE, 24),
    ]
    expected = list(map(by_the_makers, requests))
    for candidate in batcher, PaddedBatcher(open_model("chronos2")):
        for request, answer, wanted in zip(
            requests, run_together(candidate, requests), expected, strict=True
        ):
            inputs = request.series.repeat(1 + len(request.quantiles), axis=0)
            assert_within_bound(inputs, answer, wanted)
    (blind,) = run_together(batcher, [replace(requests[0], future_covariates=None)])
    assert np.abs(blind - expected[0]).max() > 0.1


def test_a_level_that_chronos2_was_not_trained_for_is_refused(packed):
    with pytest.raises(InvalidRequest, match=r"from 0\.01 to 0\.99"):
        packed("chronos2").model.facts.check_quantiles([0.5, 0.995])


def test_sundials_quantiles_leave_its_point_forecast_alone_and_span_its_samples(packed):
    batcher = packed("sundial")
    plain = request_for(batcher, WAVE, 800, num_samples=3)
    # Of three samples, these levels are the samples themselves.
    banded = replace(plain, id=-9, quantiles=(0.25, 0.5, 0.75))
    point, (again, *samples) = run_together(batcher, [plain, banded])
    assert_within_bound(WAVE, again, point)
    assert_within_bound(WAVE, np.mean(samples, axis=0), point)
    assert (np.diff(samples, axis=0) > 0).all()


def test_the_self_check_catches_an_executor_that_ignores_the_future(
    open_model, monkeypatch, caplog
):
    monkeypatch.setattr(Rows, "_futures", lambda self: ([], []))
    model = open_model("chronos2")
    sound = select_strategy(strategies_to_try([model.facts], "auto"), lambda _: model)
    assert (sound.strategy, sound.takes_extras) == (0, False)
    assert "takes no quantiles or covariates (its answers are off by" in caplog.text
