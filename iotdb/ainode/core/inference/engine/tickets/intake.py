from __future__ import annotations

import functools
import logging
from collections.abc import Hashable
from dataclasses import replace
from itertools import repeat

import numpy as np

from ...api import Footprint, InferenceError, InvalidRequest, ModelFacts, Series
from ...api.batch import Batch, Params
from ...api.call import Call
from ...api.errors import describe
from ...api.plan import checked_footprint
from ...batching.packed import takes_ranges
from ...batching.registry import Strategy, find_batcher
from ...tuning import keys
from ...tuning.settings import Settings
from ..options import Options, read_options
from . import screening
from .ticket import Ticket, Verdict

_log = logging.getLogger(__name__)

_OPTIONS_KEPT = 256
_SHAPES_KEPT = 16_384
_UNPRICED = Footprint(None, 1, (1,))
"""Stands in until the batcher has seen the series' values."""
_VALUE_HOOKS = "context", "check", "known_answer", "constant_targets"
_OUR_PACKAGE = ModelFacts.__module__.removesuffix("api.facts")


class Intake:
    """Checks and prices calls under one strategy.

    What depends only on a call's options, or on a series' shape, is worked out once. What depends
    on values is one pass over the call's array, unless the facts have a user's own rules for them.
    """

    def __init__(self, strategy: Strategy, extras: bool, settings: Settings) -> None:
        self._name, self.facts = strategy
        self.extras = extras
        self._batcher = find_batcher(strategy.batcher)
        self.takes_ranges = takes_ranges(self._batcher)
        hooks = (getattr(self.facts, name) for name in _VALUE_HOOKS)
        self._own_rules = not all(hook.__module__.startswith(_OUR_PACKAGE) for hook in hooks)
        self._prices_shapes = self.takes_ranges and not self._own_rules
        self._max_horizon, self._timeout_s = settings[keys.MAX_HORIZON], settings.timeout_s
        self._options: dict[Hashable, Options] = {}
        self._params: dict[Hashable, Params] = {}
        self._judge_shape = functools.lru_cache(_SHAPES_KEPT)(self._judge_new_shape)

    def screen(self, ticket: Ticket) -> None:
        """Begins the ticket. Raises InferenceError for what is wrong with the whole call."""
        call = ticket.call
        if call.horizons and not 1 <= (least := min(call.horizons)) <= self._max_horizon:
            raise self._bad_horizon(least)
        options = self._read_options(call)
        shapes = list(map(self._judge_shape, repeat(options.params), call.points, call.horizons))
        read, verdicts = [points for points, _ in shapes], [verdict for _, verdict in shapes]
        values = call.values if read == call.points else _last_points(call, read)
        batch = Batch(options.params, values, read, call.horizons, call.future)
        known: dict[int, Series] = {}
        suspects = range(len(read)) if self._own_rules else screening.suspects(batch, self.facts)
        if read and (suspects or not self._prices_shapes):
            batch, known = self._look_closer(ticket, batch, verdicts, set(suspects))
        ticket.begin(options, batch, verdicts, known)

    def _read_options(self, call: Call) -> Options:
        key = len(call.values), call.covariates, call.quantiles, *call.options.items()
        if options := self._options.get(key):
            return options
        options = read_options(call, self.facts, self._timeout_s)
        if (call.covariates or call.quantiles) and not self.extras:
            raise InvalidRequest(
                f"Model {call.model_id} runs under the {self._name} strategy, which failed its "
                "self-check on quantiles and covariates. See the node's log."
            )
        if len(self._options) >= _OPTIONS_KEPT:
            self._options.clear()
            self._params.clear()
        # One object for each meaning, so that shapes are priced once and steps group by identity.
        params = self._params.setdefault(options.params.key, options.params)
        return self._options.setdefault(key, replace(options, params=params))

    def _judge_new_shape(self, params: Params, points: int, horizon: int) -> tuple[int, Verdict]:
        """How many points the model reads, and the verdict as far as the shape decides."""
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
        if self._own_rules:
            return points, _UNPRICED
        read = facts.points_read(points, params.options)
        zeros = np.broadcast_to(0.0, (params.targets + params.covariates, read))
        request = params.request(0, zeros, horizon)
        try:
            facts.check(request)
        except InvalidRequest as error:
            return points, error.with_traceback(None)
        if not self._prices_shapes:
            return read, _UNPRICED
        return read, checked_footprint(self._batcher.footprint(facts, request))

    def _look_closer(
        self, ticket: Ticket, batch: Batch, verdicts: list[Verdict], suspects: set[int]
    ) -> tuple[Batch, dict[int, Series]]:
        """Revises the verdicts one by one. Returns what the model reads, and what is known."""
        bounds, known, read = batch.bounds(), {}, []
        for index in suspects if self._prices_shapes else range(len(batch)):
            one = batch.cut(index, index + 1, bounds)
            try:
                if index in suspects and isinstance(verdicts[index], Footprint):
                    one = self._in_context(one) if self._own_rules else one
                    skipped_rows = max(0, ticket.call.points[index] - one.points[0])
                    screening.check_values(one, skipped_rows, self.facts)
                    if (answer := self._known_answer(one, ticket, index)) is not None:
                        known[index] = answer
                        verdicts[index] = verdicts[index] if np.isnan(answer).any() else None
                if verdicts[index] is _UNPRICED:
                    footprint = self._batcher.footprint(self.facts, one.request(ticket.id + index))
                    verdicts[index] = checked_footprint(footprint)
            except Exception as error:
                verdicts[index] = error_for(batch.params.model_id, error)
            read.append(one)
        return Batch.join(read) if self._own_rules else batch, known

    def _in_context(self, one: Batch) -> Batch:
        params = one.params
        series = self.facts.context(one.values[: params.targets], params.options)
        points = series.shape[1]
        past = one.values[params.targets :, -points:].reshape(params.covariates, points)
        return replace(one, values=np.concatenate([series, past]), points=[points])

    def _known_answer(self, one: Batch, ticket: Ticket, index: int) -> Series | None:
        """With NaN for the targets that need the model, or None if all do."""
        facts, params, request = self.facts, one.params, one.request(ticket.id + index)
        if self._own_rules:
            facts.check(request)
            if (answer := facts.known_answer(request)) is not None:
                answer, shape = np.array(answer, np.float64), (params.outputs, request.horizon)
                # A lone series may get any table, as a detector's does.
                if answer.ndim != 2 or (ticket.bulk and answer.shape != shape):
                    raise ValueError(f"a known answer has the shape {answer.shape}, not {shape}")
                return answer
        constants = facts.constant_targets(request.series, params.options)
        if np.isnan(constants).all():
            return None
        return np.tile(constants.repeat(1 + len(params.quantiles))[:, None], request.horizon)

    def _bad_horizon(self, horizon: int) -> InvalidRequest:
        # IoTDB's own tests match this text.
        return InvalidRequest(
            f"Attribute output_length expect value between 1 and {self._max_horizon}, "
            f"got {horizon} instead."
        )


def error_for(model_id: str, error: Exception) -> InferenceError:
    """What a caller is told. Any but our own errors come from faulty code, and are logged."""
    if isinstance(error, InferenceError):
        # The traceback would keep the input alive.
        return error.with_traceback(None)
    _log.error("Model %s failed", model_id, exc_info=error)
    return InferenceError(f"Model {model_id} failed: {describe(error)}")


def _last_points(call: Call, read: list[int]) -> Series:
    if len(read) == 1:
        return call.values[:, call.points[0] - read[0] :]
    stretches = np.column_stack([np.subtract(call.points, read), read]).ravel()
    kept = np.tile([False, True], len(read)).repeat(stretches)
    return call.values[0][kept][None] if len(call.values) == 1 else call.values[:, kept]
