"""Made-up requests, on which a pool checks and times itself."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ..api import ModelFacts, Request
from ..nn.facts import PackableFacts

Probe = tuple[int, int, int, dict[str, Any]]
_LEVELS = (0.1, 0.27, 0.9)
_MANY = 35


def probe_requests(facts: ModelFacts, probes: Sequence[Probe], model_id: str) -> list[Request]:
    """Seasonal series with noise, as the node would send them to a pool.

    The ids are negative, so they meet no real request's.
    """
    rng, requests = np.random.default_rng(0), []
    for index, (targets, points, horizon, options) in enumerate(probes):
        if points < facts.min_points:
            points += facts.min_points
        phase = np.arange(points) / rng.uniform(2, 9, (targets, 1))
        series = (
            rng.uniform(-9, 9) + rng.uniform(1, 5) * np.sin(phase) + rng.normal(size=phase.shape)
        )
        series = facts.context(series, options)
        requests.append(Request(-1 - index, model_id, series, horizon, options))
    return [request for request in requests if facts.known_answer(request) is None] or requests


def own_requests(facts: ModelFacts, model_id: str) -> list[Request]:
    """The model's own probes. Where our executor reads gaps, one more has each kind of them."""
    requests = probe_requests(facts, facts.probes(), model_id)
    if isinstance(facts, PackableFacts) and facts.accepts_gaps:
        patch = facts.patch_points
        (gapped,) = probe_requests(facts, [(1, 6 * patch, 24, {})], model_id)
        for gap in slice(patch + 3), slice(3 * patch - 2, 4 * patch + 1), slice(-2, None):
            gapped.series[:, gap] = np.nan
        requests.append(replace(gapped, id=-1 - len(facts.probes())))
    return requests


def typical_requests(
    facts: ModelFacts, count: int, model_id: str, targets: int = 1
) -> list[Request]:
    """For timing: all of one size."""
    return probe_requests(facts, [(targets, max(facts.min_points, 192), 16, {})] * count, model_id)


def long_requests(facts: ModelFacts, model_id: str) -> list[Request]:
    """With more tokens, outputs and columns than two tiles of a GPU's attention hold."""
    more = _MANY * facts.patch_points
    probes = [
        (targets, points + more, horizon, options)
        for targets, points, horizon, options in facts.probes()[-3:]
    ]
    probes.append((1, 2 * facts.patch_points, more, {}))
    if not facts.univariate:
        probes.append((_MANY, facts.patch_points, 1, {}))
    return probe_requests(facts, probes, model_id)


def hard_requests(facts: ModelFacts, model_id: str) -> list[Request]:
    """Growth, a late level shift and a lone spike. Their forecasts magnify a rounding error."""
    (usual,) = typical_requests(facts, 1, model_id)
    wave, steps = (usual.series - usual.series.mean()) / usual.series.std(), np.arange(usual.points)
    shapes = (
        np.exp(6 * steps / len(steps)) * (1 + wave / 100),
        wave + 40 * (steps >= len(steps) - 2),
        wave + 40 * (steps >= len(steps) - 5),
        wave + 100 * (steps == len(steps) - 1),
    )
    levels = _LEVELS if facts.gives_quantiles else ()
    return [
        replace(usual, id=-1 - index, series=series, horizon=24, quantiles=levels)
        for index, series in enumerate(shapes)
    ]


def extra_requests(facts: ModelFacts, model_id: str) -> list[Request]:
    """The model's own probes with the quantiles and the covariates that it takes."""
    if not (facts.gives_quantiles or facts.takes_covariates):
        return []
    rng, requests = np.random.default_rng(1), []
    for index, request in enumerate(probe_requests(facts, facts.probes()[-3:], model_id)):
        request = replace(request, quantiles=_LEVELS[index:] if facts.gives_quantiles else ())
        if facts.takes_covariates and index:
            # One whose future is known, with a gap, and one whose future is not.
            values = rng.normal(3, 2, (2, request.points + request.horizon))
            values[0, request.points + 2] = values[1, request.points :] = np.nan
            past, future = np.split(values, [request.points], axis=1)
            request = replace(request, past_covariates=past, future_covariates=future)
        requests.append(request)
    return requests
