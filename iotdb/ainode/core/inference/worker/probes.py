"""Synthetic requests, called probes, on which a pool checks and times itself."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ..api import InvalidRequest, ModelFacts, Request
from ..nn.facts import PackableFacts

ProbeShape = tuple[int, int, int, dict[str, Any]]
"""A request's number of targets, number of input points, horizon and options."""

# 0.27 lies between the levels that the models predict, so it must be interpolated.
_QUANTILE_LEVELS = (0.1, 0.27, 0.9)
# A tile of the GPU's attention holds 16 tokens.
_MORE_THAN_TWO_TILES = 35


def probe_requests(facts: ModelFacts, probes: Sequence[ProbeShape], model_id: str) -> list[Request]:
    """Return a noisy seasonal series for each probe, as the node would send it to a pool.

    Probes that the facts refuse or that need no model are left out, unless all are such. The ids
    are negative, so they never equal a real request's.
    """
    rng = np.random.default_rng(0)
    requests = []
    for index, (targets, points, horizon, options) in enumerate(probes):
        if points < facts.min_points:
            points += facts.min_points
        phase = np.arange(points) / rng.uniform(2, 9, (targets, 1))
        level = rng.uniform(-9, 9)
        amplitude = rng.uniform(1, 5)
        noise = rng.normal(size=phase.shape)
        series = level + amplitude * np.sin(phase) + noise
        request = Request(-1 - index, model_id, series, horizon, options)
        requests.append(_in_an_accepted_form(facts, request))
    reaching_the_model = [
        request
        for request in requests
        if is_accepted(facts, request) and facts.known_answer(request) is None
    ]
    return reaching_the_model or requests


def is_accepted(facts: ModelFacts, request: Request) -> bool:
    """Return whether the facts' `check` lets the request through."""
    try:
        facts.check(request)
    except InvalidRequest:
        return False
    return True


def _in_an_accepted_form(facts: ModelFacts, request: Request) -> Request:
    """Cut the request to its context. If its values are refused, try them as counts and as shares.

    Those two forms suit the usual rules, such as that all values must be positive.
    """
    counts = np.round(10 * (request.series - request.series.min())) + 1
    shares = counts / (counts.max() + 1)
    forms = [
        replace(request, series=facts.context(series, request.options))
        for series in (request.series, counts, shares)
    ]
    return next((form for form in forms if is_accepted(facts, form)), forms[0])


def basic_requests(facts: ModelFacts, model_id: str) -> list[Request]:
    """Return the probes that the model's facts name, and one with gaps if it can read them."""
    requests = probe_requests(facts, facts.probes(), model_id)
    if isinstance(facts, PackableFacts) and facts.accepts_gaps:
        patch = facts.patch_points
        (gapped,) = probe_requests(facts, [(1, 6 * patch, 24, {})], model_id)
        at_start = slice(patch + 3)
        around_a_patch = slice(3 * patch - 2, 4 * patch + 1)
        at_end = slice(-2, None)
        for gap in at_start, around_a_patch, at_end:
            gapped.series[:, gap] = np.nan
        requests.append(replace(gapped, id=-1 - len(facts.probes())))
    return requests


def typical_requests(
    facts: ModelFacts, count: int, model_id: str, targets: int = 1
) -> list[Request]:
    """Return `count` requests of one ordinary size, for timing."""
    points = max(facts.min_points, 192)
    probe: ProbeShape = (targets, points, 16, {})
    return probe_requests(facts, [probe] * count, model_id)


def long_requests(facts: ModelFacts, model_id: str) -> list[Request]:
    """Return probes whose inputs, horizons and columns span several tiles of a GPU's attention."""
    extra_points = _MORE_THAN_TWO_TILES * facts.patch_points
    probes = [
        (targets, points + extra_points, horizon, options)
        for targets, points, horizon, options in facts.probes()[-3:]
    ]
    probes.append((1, 2 * facts.patch_points, extra_points, {}))
    if not facts.univariate:
        probes.append((_MORE_THAN_TWO_TILES, facts.patch_points, 1, {}))
    return probe_requests(facts, probes, model_id)


def hard_requests(facts: ModelFacts, model_id: str) -> list[Request]:
    """Return probes whose forecasts magnify rounding errors: growth, level shifts and a spike."""
    (typical,) = typical_requests(facts, 1, model_id)
    wave = (typical.series - typical.series.mean()) / typical.series.std()
    points = typical.points
    steps = np.arange(points)
    growth = np.exp(6 * steps / points) * (1 + wave / 100)
    level_shifts = [wave + np.where(steps >= points - age, 40, 0) for age in (2, 5)]
    spike = wave + np.where(steps == points - 1, 100, 0)
    levels = _QUANTILE_LEVELS if facts.gives_quantiles else ()
    return [
        replace(typical, id=-1 - index, series=series, horizon=24, quantiles=levels)
        for index, series in enumerate([growth, *level_shifts, spike])
    ]


def extra_requests(facts: ModelFacts, model_id: str) -> list[Request]:
    """Return probes with quantiles and covariates, as far as the model takes them."""
    if not (facts.gives_quantiles or facts.takes_covariates):
        return []
    rng = np.random.default_rng(1)
    requests = []
    for index, request in enumerate(probe_requests(facts, facts.probes()[-3:], model_id)):
        levels = _QUANTILE_LEVELS[index:] if facts.gives_quantiles else ()
        request = replace(request, quantiles=levels)
        if facts.takes_covariates and index > 0:
            values = rng.normal(3, 2, (2, request.points + request.horizon))
            # The first covariate's future is known but for one gap. The second's is unknown.
            values[0, request.points + 2] = np.nan
            values[1, request.points :] = np.nan
            past, future = np.split(values, [request.points], axis=1)
            request = replace(request, past_covariates=past, future_covariates=future)
        requests.append(request)
    return requests
