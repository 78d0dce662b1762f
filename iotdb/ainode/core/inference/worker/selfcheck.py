"""The self-check, which compares a strategy with the reference before it may serve.

The reference is the model's own pipeline, run on one request at a time.
"""

from __future__ import annotations

import logging
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from ..api import ModelFacts, Request, Series
from ..api.bound import error_over_bound
from ..api.errors import describe
from ..batching.base import Batcher, Model
from ..batching.registry import Strategy, find_batcher
from .probes import basic_requests, extra_requests
from .running import run_as_fleet

_log = logging.getLogger(__name__)


class CheckedStrategy(NamedTuple):
    """The strategy that may serve, and its batcher."""

    strategy: int
    """An index into the strategies that were offered."""
    batcher: Batcher
    takes_extras: bool
    """Whether it also passed with "extras", which are quantiles and covariates.

    If not, it still serves the requests that have neither.
    """


def reference_answers(model: Model, requests: Sequence[Request]) -> list[Series]:
    """Return the reference's answer to each request."""
    return [model.pipeline.reference(request) for request in requests]


class Expected(NamedTuple):
    """The reference's answers to the basic probes, and to the extras (quantiles and covariates).

    Where the reference failed, a field holds the reason instead.
    """

    basic: list[Series] | str
    extras: list[Series] | str


def compute_expected(model: Model) -> Expected:
    """Run the self-check's probes on the reference."""
    # Load the pipeline first. A model that cannot load at all is an error, not a mismatch.
    _ = model.pipeline

    def answers_or_reason(requests: Sequence[Request]) -> list[Series] | str:
        try:
            answers = reference_answers(model, requests)
            if not all(np.isfinite(answer).all() for answer in answers):
                return "the reference's own answer holds NaN or infinity"
            return answers
        except Exception as error:
            return describe(error)

    basic, extras = _probes(model)
    return Expected(answers_or_reason(basic), answers_or_reason(extras))


def select_strategy(
    strategies: Sequence[Strategy],
    open_model: Callable[[ModelFacts], Model],
    expected: Expected | None = None,
) -> CheckedStrategy:
    """Return the first strategy whose answers match the reference's.

    The last strategy is the reference itself, so it is not checked. `expected` has the reference's
    answers under the first strategy's facts, if they are known already.
    """
    model = open_model(strategies[0].facts)
    for index, (strategy, fallback) in enumerate(pairwise(strategies)):
        expected = expected or compute_expected(model)
        result = _check_strategy(index, strategy.batcher, model, expected)
        if isinstance(result, CheckedStrategy):
            return result
        message = "%s: the %s strategy failed its self-check (%s); trying %s"
        _log.warning(message, model.model_id, strategy.batcher, result, fallback.batcher)
        if fallback.facts is not strategy.facts:
            model = open_model(fallback.facts)
            expected = None
    batcher = open_unchecked_batcher(strategies[-1].batcher, model)
    return CheckedStrategy(len(strategies) - 1, batcher, takes_extras=True)


def _check_strategy(
    index: int, name: str, model: Model, expected: Expected
) -> CheckedStrategy | str:
    """Return the strategy if its point forecasts are right, and otherwise what is wrong."""
    basic, extras = _probes(model)
    try:
        batcher = open_unchecked_batcher(name, model)
    except Exception as error:
        return describe(error)
    mismatch = _find_mismatch(batcher, basic, expected.basic)
    if mismatch:
        return mismatch
    extras_mismatch = _find_mismatch(batcher, extras, expected.extras)
    if extras_mismatch:
        message = "%s: the %s strategy takes no quantiles or covariates (%s)"
        _log.warning(message, model.model_id, name, extras_mismatch)
    return CheckedStrategy(index, batcher, takes_extras=not extras_mismatch)


def _probes(model: Model) -> tuple[list[Request], list[Request]]:
    return basic_requests(model.facts, model.model_id), extra_requests(model.facts, model.model_id)


def _find_mismatch(
    batcher: Batcher, requests: Sequence[Request], expected: list[Series] | str
) -> str | None:
    """Return why the batcher's answers do not match the expected ones, or None if they do."""
    if isinstance(expected, str):
        return expected
    try:
        answers = run_as_fleet(batcher, requests)
        errors = [
            error_over_bound(request.series, answer, reference)
            for request, answer, reference in zip(requests, answers, expected, strict=True)
        ]
        # Unlike Python's max, this never drops a NaN.
        largest = np.max(errors, initial=0)
    except Exception as error:
        return describe(error)
    return None if largest <= 1 else f"its answers are off by {largest:.3g} times the bound"


def open_unchecked_batcher(name: str, model: Model) -> Batcher:
    """Return a strategy's batcher, without checking its answers.

    Only one copy of the weights stays loaded: the executor's or the pipeline's.
    """
    if Strategy(name, model.facts).packed:
        model.free_pipeline()
    else:
        _ = model.pipeline
    return find_batcher(name)(model)
