"""Compares a strategy with the reference before it may serve."""

from __future__ import annotations

import logging
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import numpy as np

from ..api import Footprint, ModelFacts, Request, Series
from ..api.bound import error_in_bounds as error_in_bounds
from ..api.errors import describe
from ..batching.base import Batcher
from ..batching.model import Model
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
    for index, (name, facts) in enumerate(strategies):
        if model is None or model.facts is not facts:
            model = open_model(facts)
            plain = _Comparison(model, probe_requests(facts, facts.probes(), model.model_id))
            extras = _Comparison(model, extra_requests(facts, model.model_id))
        if index == len(strategies) - 1:
            return CheckedStrategy(index, open_trusted(name, model), True)
        _ = model.pipeline  # A model that cannot load at all is an error, not a mismatch.
        plain.ask_reference()
        extras.ask_reference()
        try:
            if strategies[index].packed:
                model.free_pipeline()
            batcher = find_batcher(name)(model)
        except Exception as failure:
            fault: str | None = describe(failure)
        else:
            if not (fault := plain.fault_of(batcher)):
                if fault := extras.fault_of(batcher):
                    message = "%s: the %s strategy takes no quantiles or covariates (%s)"
                    _log.warning(message, model.model_id, name, fault)
                return CheckedStrategy(index, batcher, not fault)
            del batcher
        _log.warning(
            "%s: the %s strategy failed its self-check (%s); trying %s",
            model.model_id,
            name,
            fault,
            strategies[index + 1].batcher,
        )
    raise ValueError("no strategy to try")


class _Comparison:
    """Some requests, and the reference's answers to them."""

    def __init__(self, model: Model, requests: Sequence[Request]) -> None:
        self._model, self._requests = model, requests
        self._expected: list[Series] | str | None = None

    def ask_reference(self) -> None:
        try:
            self._expected = self._expected or reference_answers(self._model, self._requests)
        except Exception as failure:
            self._expected = describe(failure)

    def fault_of(self, batcher: Batcher) -> str | None:
        if not isinstance(self._expected, list):
            return self._expected
        try:
            answers = run_together(batcher, self._requests)
            inputs = (request.series for request in self._requests)
            error = max(map(error_in_bounds, inputs, answers, self._expected), default=0)
        except Exception as failure:
            return describe(failure)
        return None if error <= 1 else f"its answers are off by {error:.3g} times the bound"


def open_trusted(name: str, model: Model) -> Batcher:
    if not Strategy(name, model.facts).packed:
        _ = model.pipeline
    return find_batcher(name)(model)
