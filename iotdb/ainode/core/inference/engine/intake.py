from __future__ import annotations

import functools
import logging
from collections.abc import Hashable
from dataclasses import dataclass, replace
from itertools import repeat

import numpy as np

from ..api import Footprint, InferenceError, InvalidRequest, Series
from ..api.batch import Batch, Params
from ..api.errors import describe
from ..api.plan import checked_footprint
from ..batching.registry import Strategy, find_batcher
from ..batching.runner import takes_ranges
from ..tuning import keys
from ..tuning.settings import Settings
from . import screening
from .call import Call
from .options import Options, read_options

_log = logging.getLogger(__name__)

_TERMS_KEPT = 256
_SHAPES_KEPT = 16_384
_PASSED_SHAPE = Footprint(None, 1, (1,))
"""Stands in until a batcher that reads values has been asked."""

Fate = Footprint | InferenceError | None
"""What a series costs, or why it fails, or None if its answer is already known."""


@dataclass(slots=True)
class Screened:
    terms: Options
    batch: Batch
    """Cut to what the model reads."""
    fates: list[Fate]
    constants: dict[int, Series]
    """By series: the rows of its answer that are known, with NaN for the others."""


class Intake:
    """Checks and prices calls under one strategy.

    What depends only on a call's options, or on a series' shape, is worked out once. What depends
    on values is one pass over the call's array.
    """

    def __init__(self, strategy: Strategy, extras: bool, settings: Settings) -> None:
        self._name, self.facts = strategy
        self._extras = extras
        self._batcher = find_batcher(strategy.batcher)
        self.takes_ranges = takes_ranges(self._batcher)
        self._max_horizon, self._timeout_s = settings[keys.MAX_HORIZON], settings.timeout_s
        self._terms: dict[Hashable, Options] = {}
        self._asks: dict[Hashable, Params] = {}
        self._quote = functools.lru_cache(_SHAPES_KEPT)(self._quote_shape)

    def screen(self, call: Call, first_id: int) -> Screened:
        """Raises InvalidRequest for what is wrong with the whole call."""
        if call.horizons and not 1 <= (least := min(call.horizons)) <= self._max_horizon:
            raise self._bad_horizon(least)
        key = (
            call.model_id,
            len(call.values),
            call.covariates,
            call.quantiles,
            *call.options.items(),
        )
        terms = self._terms.get(key) or self._read_terms(call, key)
        quotes = list(map(self._quote, repeat(terms.params), call.points, call.horizons))
        read, fates = [points for points, _ in quotes], [fate for _, fate in quotes]
        values = call.values if read == call.points else _last_points(call, read)
        screened = Screened(
            terms, Batch(terms.params, values, read, call.horizons, call.future), fates, {}
        )
        if suspects := screening.suspects(screened.batch, self.facts):
            self._look_closer(screened, suspects, call)
        if not self.takes_ranges:
            self._ask_the_batcher(screened, first_id)
        return screened

    def _read_terms(self, call: Call, key: Hashable) -> Options:
        terms = read_options(call, self.facts, self._timeout_s)
        if (call.covariates or call.quantiles) and not self._extras:
            raise InvalidRequest(
                f"Model {call.model_id} runs under the {self._name} strategy, which failed its "
                "self-check on quantiles and covariates. See the node's log."
            )
        if len(self._terms) >= _TERMS_KEPT:
            self._terms.clear()
            self._asks.clear()
        # One object for each meaning, so that shapes are priced once and steps group by identity.
        params = self._asks.setdefault(terms.params.key, terms.params)
        terms = self._terms[key] = replace(terms, params=params)
        return terms

    def _quote_shape(self, params: Params, points: int, horizon: int) -> tuple[int, Fate]:
        """How many points the model reads, and the series' fate as far as its shape decides."""
        facts = self.facts
        if horizon > self._max_horizon:
            return points, self._bad_horizon(horizon)
        if points == 0:
            return points, InvalidRequest("Input is empty: it has no rows.")
        if points < facts.min_points:
            return points, InvalidRequest(
                f"Input length must be at least {facts.min_points} for model {params.model_id}, "
                f"but it is {points}."
            )
        read = facts.points_read(points, params.options)
        request = params.request(
            0, np.broadcast_to(0.0, (params.targets + params.covariates, read)), horizon
        )
        try:
            facts.check(request)
        except InvalidRequest as error:
            return points, error.with_traceback(None)
        return read, self._batcher.footprint(facts, request) if self.takes_ranges else _PASSED_SHAPE

    def _look_closer(self, screened: Screened, suspects: list[int], call: Call) -> None:
        batch, params, bounds = screened.batch, screened.batch.params, screened.batch.bounds()
        for index in suspects:
            if not isinstance(screened.fates[index], Footprint):
                continue
            one = batch.cut(index, index + 1, bounds)
            try:
                screening.check_values(one, call.points[index] - one.points[0], self.facts)
            except InvalidRequest as error:
                screened.fates[index] = error.with_traceback(None)
                continue
            constants = self.facts.constant_targets(one.values[: params.targets], params.options)
            if (known := ~np.isnan(constants)).any():
                screened.constants[index] = constants.repeat(1 + len(params.quantiles))
            if known.all():
                screened.fates[index] = None

    def _ask_the_batcher(self, screened: Screened, first_id: int) -> None:
        for index, one in enumerate(screened.batch.split([1] * len(screened.batch))):
            if screened.fates[index] is not _PASSED_SHAPE:
                continue
            try:
                footprint = self._batcher.footprint(self.facts, one.request(first_id + index))
                screened.fates[index] = checked_footprint(footprint)
            except Exception as error:
                _log.exception("The batcher of %s failed", one.params.model_id)
                screened.fates[index] = InferenceError(f"The batcher failed ({describe(error)}).")

    def _bad_horizon(self, horizon: int) -> InvalidRequest:
        # IoTDB's own tests match this text.
        return InvalidRequest(
            f"Attribute output_length expect value between 1 and {self._max_horizon}, "
            f"got {horizon} instead."
        )


def _last_points(call: Call, read: list[int]) -> Series:
    if len(read) == 1:
        return call.values[:, call.points[0] - read[0] :]
    stretches = np.column_stack([np.subtract(call.points, read), read]).ravel()
    kept = np.tile([False, True], len(read)).repeat(stretches)
    return call.values[0][kept][None] if len(call.values) == 1 else call.values[:, kept]
