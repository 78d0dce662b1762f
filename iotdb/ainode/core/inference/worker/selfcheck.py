"""Compares a strategy with the reference before it may serve."""

from __future__ import annotations

import logging
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from ..api import Footprint, ModelFacts, Request, Series
from ..api.bound import error_in_bounds
from ..api.errors import describe
from ..batching.base import Batcher, Model
from ..batching.registry import Strategy, find_batcher
from .probes import extra_requests, probe_requests

_log = logging.getLogger(__name__)

UNLIMITED_WORK = 2**62


class CheckedStrategy(NamedTuple):
    strategy: int
    batcher: Batcher
    extras: bool
    """Whether its quantiles and covariates are right too. Point forecasts serve without them."""


def reference_answers(model: Model, requests: Sequence[Request]) -> list[Series]:
    return [model.pipeline.reference(request) for request in requests]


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


def first_correct(
    strategies: Sequence[Strategy], open_model: Callable[[ModelFacts], Model]
) -> CheckedStrategy:
    """The first strategy that matches the reference.

    The last one is the reference itself, so it is taken on trust.
    """
    model: Model | None = None
    for index, (strategy, fallback) in enumerate(pairwise(strategies)):
        if model is None or model.facts is not strategy.facts:
            model = open_model(facts := strategy.facts)
            _ = model.pipeline  # A model that cannot load at all is an error, not a mismatch.
            plain = _Comparison(model, probe_requests(facts, facts.probes(), model.model_id))
            extras = _Comparison(model, extra_requests(facts, model.model_id))
        try:
            batcher = open_trusted(strategy.batcher, model)
        except Exception as failure:
            fault: str | None = describe(failure)
        else:
            if not (fault := plain.fault_of(batcher)):
                if fault := extras.fault_of(batcher):
                    message = "%s: the %s strategy takes no quantiles or covariates (%s)"
                    _log.warning(message, model.model_id, strategy.batcher, fault)
                return CheckedStrategy(index, batcher, not fault)
            del batcher
        message = "%s: the %s strategy failed its self-check (%s); trying %s"
        _log.warning(message, model.model_id, strategy.batcher, fault, fallback.batcher)
    if model is None or model.facts is not strategies[-1].facts:
        model = open_model(strategies[-1].facts)
    return CheckedStrategy(len(strategies) - 1, open_trusted(strategies[-1].batcher, model), True)


class _Comparison:
    """Some requests, and the reference's answers to them or else why it has none."""

    def __init__(self, model: Model, requests: Sequence[Request]) -> None:
        self._requests = requests
        try:
            self._expected: list[Series] | str = reference_answers(model, requests)
        except Exception as failure:
            self._expected = describe(failure)

    def fault_of(self, batcher: Batcher) -> str | None:
        if isinstance(self._expected, str):
            return self._expected
        try:
            answers = run_together(batcher, self._requests)
            inputs = (request.series for request in self._requests)
            error = max(map(error_in_bounds, inputs, answers, self._expected), default=0)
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
