"""The strategies that leave the computing to the host's pipeline."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import replace

from ..api import Footprint, ModelFacts, Request, Series
from .base import Batcher
from .sampling import MustRunAlone


class ExactBatcher(Batcher):
    """Shares a pass between identical shapes only, so it suits any pipeline."""

    @classmethod
    def footprint(cls, facts: ModelFacts, request: Request) -> Footprint:
        key = _key(facts, request, (request.series.shape, request.horizon))
        return Footprint(key, request.columns, (sum(facts.passes(request)),))

    def step(self, requests: Sequence[Request], max_work: int) -> Sequence[Series | Footprint]:
        try:
            return self.model.pipeline.forecast(requests)
        except MustRunAlone:
            return _one_by_one(self, requests)


class SingleBatcher(ExactBatcher):
    """One request at a time: the last resort, and all that some models allow."""

    @classmethod
    def footprint(cls, facts: ModelFacts, request: Request) -> Footprint:
        return replace(super().footprint(facts, request), key=None)


class PaddedBatcher(Batcher):
    """Pads to the batch's longest by the model's own exact rule, runs once, and cuts."""

    @classmethod
    def footprint(cls, facts: ModelFacts, request: Request) -> Footprint:
        per_row = -(-sum(facts.passes(request)) // request.columns)
        inputs = facts.input_tokens(request)
        return Footprint(
            _key(facts, request, facts.merge_key(request)),
            request.columns,
            (request.columns * per_row,),
            padded_shape=(inputs, per_row - inputs),
        )

    def step(self, requests: Sequence[Request], max_work: int) -> Sequence[Series | Footprint]:
        if len(requests) == 1:
            return self.model.pipeline.forecast(requests)
        # Some pipelines apply the first input's length to the whole list.
        ordered = sorted(requests, key=lambda request: -request.points)
        inputs = self.model.facts.pad([request.series for request in ordered])
        horizon = max(request.horizon for request in requests)
        padded = [
            replace(r, series=x, horizon=horizon) for r, x in zip(ordered, inputs, strict=True)
        ]
        try:
            answers = self.model.pipeline.forecast(padded, ordered)
        except MustRunAlone:
            return _one_by_one(self, requests)
        by_request = dict(zip(ordered, answers, strict=True))
        return [by_request[request] for request in requests]


def _one_by_one(batcher: Batcher, requests: Sequence[Request]) -> list[Series]:
    forecast = batcher.model.pipeline.forecast
    return [answer for request in requests for answer in forecast([request])]


def _key(facts: ModelFacts, request: Request, shape: Hashable) -> Hashable | None:
    if facts.runs_alone(request) or request.past_covariates is not None:
        return None
    return shape, request.seed, tuple(sorted(request.options.items()))
