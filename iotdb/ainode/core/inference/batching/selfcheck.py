"""Compares a strategy with the reference before it may serve."""

from __future__ import annotations

import logging
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from ..api import Footprint, ModelFacts, Request, Series
from ..api.errors import describe
from .base import Batcher
from .model import Model
from .registry import Strategy, find_batcher

_log = logging.getLogger(__name__)

Probe = tuple[int, int, int, dict[str, Any]]
UNLIMITED_WORK = 2**62


def error_in_bounds(series: Series, answer: Series, expected: Series) -> float:
    """The largest difference, where 1 is the most that we promise.

    The bound is 1e-4 of the input's standard deviation plus 8 float32 steps of its largest value.
    """
    if answer.shape != expected.shape or not np.isfinite(answer).all():
        return float("inf")
    level = np.nanmax(np.abs(series), axis=1).astype(np.float32)
    bound = 1e-4 * np.nanstd(series, axis=1) + 8 * np.spacing(level)
    if len(bound) != len(answer):
        bound = bound.min(keepdims=True)
    return float((np.abs(answer - expected).max(axis=1) / bound).max())


def probe_requests(facts: ModelFacts, probes: Sequence[Probe], model_id: str) -> list[Request]:
    """Seasonal series with noise. The ids are negative, so they meet no real request's."""
    rng, requests = np.random.default_rng(0), []
    for index, (targets, points, horizon, options) in enumerate(probes):
        phase = np.arange(points) / rng.uniform(2, 9, (targets, 1))
        series = (
            rng.uniform(-9, 9) + rng.uniform(1, 5) * np.sin(phase) + rng.normal(size=phase.shape)
        )
        series = facts.context(series, options)
        requests.append(Request(-1 - index, model_id, series, horizon, options))
    return requests


def reference_answers(model: Model, requests: Sequence[Request]) -> list[Series]:
    pipeline = model.pipeline
    alone = getattr(pipeline, "reference", lambda request: pipeline.forecast([request])[0])
    return [alone(request) for request in requests]


def run_together(
    batcher: Batcher, requests: Sequence[Request], max_work: int = UNLIMITED_WORK
) -> list[Series]:
    """Run requests to the end in the largest batches that the strategy allows."""
    outcomes: dict[Request, Series | Footprint] = {
        request: batcher.footprint(batcher.model.facts, request) for request in requests
    }
    while True:
        groups: defaultdict[Hashable, list[Request]] = defaultdict(list)
        for request, outcome in outcomes.items():
            if isinstance(outcome, Footprint):
                groups[request if outcome.key is None else outcome.key].append(request)
        if not groups:
            return [np.asarray(outcome) for outcome in outcomes.values()]
        for group in groups.values():
            outcomes.update(zip(group, batcher.step(group, max_work), strict=True))


def worst_error(batcher: Batcher, requests: Sequence[Request], expected: Sequence[Series]) -> float:
    answers = run_together(batcher, requests)
    return max(map(error_in_bounds, (request.series for request in requests), answers, expected))


def first_sound(
    strategies: Sequence[Strategy], open_model: Callable[[ModelFacts], Model]
) -> tuple[int, Batcher]:
    """The index and batcher of the first strategy that matches the reference.

    The last one is the reference itself, so it is taken on trust.
    """
    model: Model | None = None
    expected: list[Series] | None = None
    for index, (name, facts) in enumerate(strategies):
        if model is None or model.facts is not facts:
            model, expected = open_model(facts), None
        if index == len(strategies) - 1:
            return index, open_trusted(name, model)
        requests = probe_requests(facts, facts.probes(), model.model_id)
        _ = model.pipeline  # A model that cannot load at all is an error, not a mismatch.
        try:
            expected = expected or reference_answers(model, requests)
            if name == "packed":
                model.free_pipeline()
            batcher = find_batcher(name)(model)
            error = worst_error(batcher, requests, expected)
            if error <= 1:
                return index, batcher
            reason = f"its answers are off by {error:.3g} times the bound"
            del batcher
        except Exception as failure:
            reason = describe(failure)
        _log.warning(
            "%s: the %s strategy failed its self-check (%s); trying %s",
            model.model_id,
            name,
            reason,
            strategies[index + 1].batcher,
        )
    raise ValueError("no strategy to try")


def open_trusted(name: str, model: Model) -> Batcher:
    if name != "packed":
        _ = model.pipeline
    return find_batcher(name)(model)
