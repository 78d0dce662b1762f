"""Compares a strategy with the reference before it may serve."""

from __future__ import annotations

import logging
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from ..api import ModelFacts, Request, Series
from ..api.bound import error_in_bounds
from ..api.errors import describe
from ..batching.base import Batcher, Model
from ..batching.registry import Strategy, find_batcher
from .probes import extra_requests, own_requests
from .running import run_as_fleet

_log = logging.getLogger(__name__)


class CheckedStrategy(NamedTuple):
    strategy: int
    batcher: Batcher
    extras: bool
    """Whether its quantiles and covariates are right too. Point forecasts serve without them."""


def reference_answers(model: Model, requests: Sequence[Request]) -> list[Series]:
    return [model.pipeline.reference(request) for request in requests]


class Expected(NamedTuple):
    """The reference's answers to each kind of probe, or else why it has none."""

    plain: list[Series] | str
    extras: list[Series] | str


def expected_of(model: Model) -> Expected:
    _ = model.pipeline  # A model that cannot load at all is an error, not a mismatch.

    def answers(requests: Sequence[Request]) -> list[Series] | str:
        try:
            return reference_answers(model, requests)
        except Exception as failure:
            return describe(failure)

    return Expected(*map(answers, _probes(model)))


def first_correct(
    strategies: Sequence[Strategy],
    open_model: Callable[[ModelFacts], Model],
    expected: Expected | None = None,
) -> CheckedStrategy:
    """The first strategy that matches the reference, whose answers may be known for the first.

    The last one is the reference itself, so it is taken on trust.
    """
    model = open_model(strategies[0].facts)
    for index, (strategy, fallback) in enumerate(pairwise(strategies)):
        expected = expected or expected_of(model)
        plain, extras = _probes(model)
        try:
            batcher = open_trusted(strategy.batcher, model)
        except Exception as failure:
            fault: str | None = describe(failure)
        else:
            if not (fault := _fault_of(batcher, plain, expected.plain)):
                if fault := _fault_of(batcher, extras, expected.extras):
                    message = "%s: the %s strategy takes no quantiles or covariates (%s)"
                    _log.warning(message, model.model_id, strategy.batcher, fault)
                return CheckedStrategy(index, batcher, not fault)
            del batcher
        message = "%s: the %s strategy failed its self-check (%s); trying %s"
        _log.warning(message, model.model_id, strategy.batcher, fault, fallback.batcher)
        if fallback.facts is not strategy.facts:
            model = open_model(fallback.facts)
            expected = None
    return CheckedStrategy(len(strategies) - 1, open_trusted(strategies[-1].batcher, model), True)


def _probes(model: Model) -> tuple[list[Request], list[Request]]:
    return own_requests(model.facts, model.model_id), extra_requests(model.facts, model.model_id)


def _fault_of(
    batcher: Batcher, requests: Sequence[Request], expected: list[Series] | str
) -> str | None:
    if isinstance(expected, str):
        return expected
    try:
        cases = zip(requests, run_as_fleet(batcher, requests), expected, strict=True)
        error = np.max([error_in_bounds(r.series, *both) for r, *both in cases], initial=0)
    except Exception as failure:
        return describe(failure)
    return None if error <= 1 else f"its answers are off by {error:.3g} times the bound"


def open_trusted(name: str, model: Model) -> Batcher:
    """With one copy of the weights: the executor's or the pipeline's."""
    if Strategy(name, model.facts).packed:
        model.free_pipeline()
    else:
        _ = model.pipeline
    return find_batcher(name)(model)
